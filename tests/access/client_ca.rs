//! Which certificates `tls.client_ca` admits, on a first connection and on later ones.

use std::fs;

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CustomExtension, DnType, ExtendedKeyUsagePurpose,
    GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose, NameConstraints, SanType,
    date_time_ymd,
};
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::version::{TLS12, TLS13};
use tokio_rustls::rustls::{HandshakeKind, SupportedProtocolVersion};

use crate::fixtures::*;
use crate::support::*;

const TLS_VERSIONS: [&SupportedProtocolVersion; 2] = [&TLS12, &TLS13];

/// A certificate and its key.
struct Holder {
    params: CertificateParams,
    key: KeyPair,
    pem: String,
}

/// `traits` are words that each set something. With no `issuer` the certificate signs itself.
fn issue(name: &str, traits: &str, issuer: Option<&Holder>) -> Holder {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    for word in traits.split_whitespace() {
        match word {
            "ca" => params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained),
            "pathlen:0" => params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0)),
            "pathlen:1" => params.is_ca = IsCa::Ca(BasicConstraints::Constrained(1)),
            "leaf" => params.is_ca = IsCa::ExplicitNoCa,
            "keyCertSign" => params.key_usages = vec![KeyUsagePurpose::KeyCertSign],
            "digitalSignature" => params.key_usages = vec![KeyUsagePurpose::DigitalSignature],
            "serverAuth" => params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth],
            "expired" => params.not_after = date_time_ymd(2001, 1, 1),
            "until-2200" => params.not_after = date_time_ymd(2200, 1, 1),
            "future" => params.not_before = date_time_ymd(4000, 1, 1),
            "b.example" => params.subject_alt_names = vec![SanType::DnsName(word.parse().unwrap())],
            "only-a.example" => {
                params.name_constraints = Some(NameConstraints {
                    permitted_subtrees: vec![GeneralSubtree::DnsName("a.example".into())],
                    excluded_subtrees: Vec::new(),
                });
            }
            "critical" => {
                let mut unknown = CustomExtension::from_oid_content(&[2, 999, 1], vec![5, 0]);
                unknown.set_criticality(true);
                params.custom_extensions.push(unknown);
            }
            _ => panic!("{word} is not a trait"),
        }
    }
    params.use_authority_key_identifier_extension = issuer.is_some();
    let key = KeyPair::generate().unwrap();
    let certificate = match issuer {
        Some(by) => params.signed_by(&key, &Issuer::from_params(&by.params, &by.key)),
        None => params.self_signed(&key),
    };
    let pem = certificate.unwrap().pem();
    Holder { params, key, pem }
}

/// The text of `client_ca`, the chain that a client sends, and its key, all as PEM.
struct Attempt {
    trusted: String,
    sent: String,
    key: String,
}

/// Reads a chain from the top down, such as `[ca] > ca > leaf`. Each certificate signs the next,
/// those in brackets are in `client_ca`, and the client sends the last and the other intermediates.
fn attempt(chain: &str) -> Attempt {
    let links: Vec<_> = chain.split(" > ").collect();
    let (mut trusted, mut sent, mut issuer) = (String::new(), String::new(), None);
    for (depth, link) in links.iter().enumerate() {
        let traits = link.trim_matches(['[', ']']);
        let holder = issue(&format!("level {depth}"), traits, issuer.as_ref());
        let is_trusted = link.starts_with('[');
        if is_trusted {
            trusted += &holder.pem;
        }
        if depth + 1 == links.len() || (depth > 0 && !is_trusted) {
            sent.insert_str(0, &holder.pem);
        }
        issuer = Some(holder);
    }
    let key = issuer.unwrap().key.serialize_pem();
    Attempt { trusted, sent, key }
}

impl Attempt {
    fn setup(&self) -> Setup {
        let tls = MUTUAL_TLS.replace("ca.crt", "clients.crt");
        let setup = Setup::new(&(listener("mqtt", &tls) + &listener("http", &tls)));
        make_certificates(&folder_of(&setup));
        setup.file("clients.crt", &self.trusted)
    }

    /// A client that sends what it is given, even with the wrong key.
    fn client(&self, broker: &Broker, version: &'static SupportedProtocolVersion) -> TlsClient {
        let mut tls = TlsClient::with_versions(&broker.path(""), None, &[version]);
        let chain = CertificateDer::pem_slice_iter(self.sent.as_bytes()).map(Result::unwrap);
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap();
        let key = tls.0.crypto_provider().key_provider.load_private_key(key);
        let own = CertifiedKey::new(chain.collect(), key.unwrap());
        tls.0.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(own));
        tls
    }

    /// The verdict, which must be the same for every version and listener.
    fn is_admitted(&self) -> bool {
        let broker = self.setup().start();
        let [old, new] = TLS_VERSIONS.map(|it| is_admitted(&broker, &self.client(&broker, it)));
        assert_eq!(old, new);
        new
    }

    fn satisfies_openssl(&self, options: &[&str]) -> bool {
        let files = Setup::new("").file("trusted", &self.trusted);
        let files = files.file("sent", &self.sent);
        let mut verify = Command::new("openssl");
        verify.current_dir(folder_of(&files));
        verify.arg("verify").args(options);
        verify.args("-purpose sslclient -CAfile trusted -untrusted sent sent".split(' '));
        output(&mut verify, "").status.success()
    }
}

fn is_admitted(broker: &Broker, tls: &TlsClient) -> bool {
    let [mqtt, http] = ["mqtts", "https"].map(|scheme| visit(broker, tls, scheme).is_some());
    assert_eq!(mqtt, http);
    mqtt
}

const ADMITTED: &[&str] = &[
    "[ca] > leaf",
    "[ca keyCertSign] > leaf digitalSignature",
    "[keyCertSign] > leaf",
    "[pathlen:0] > leaf",
    "[pathlen:1] > ca > leaf",
    "[pathlen:1] > [ca] > leaf",
    "[ca] > [ca] > ca > leaf",
    "[leaf]",
    "[ca]",
    "[ca] > ca",
    "[ca only-a.example] > leaf",
];

/// OpenSSL admits these with `-partial_chain`.
const ADMITTED_WITHOUT_A_ROOT: &[&str] = &["ca > [ca] > leaf", "ca > [leaf]"];

const REFUSED: &[&str] = &[
    "[leaf] > leaf",
    "[leaf] > ca > leaf",
    "[leaf keyCertSign] > leaf",
    "ca > [leaf] > leaf",
    "[ca] > [leaf] > leaf",
    "[ca] > leaf > leaf",
    "[b.example] > leaf",
    "[ca digitalSignature] > leaf",
    "[ca] > ca digitalSignature > leaf",
    "[ca serverAuth] > leaf",
    "[ca critical] > leaf",
    "[ca expired] > leaf",
    "[ca future] > leaf",
    "[ca expired] > [ca] > leaf",
    "[ca] > [ca expired] > leaf",
    "[ca] > ca expired > leaf",
    "[ca] > ca future > leaf",
    "[ca] > keyCertSign > leaf",
    "[ca] > [keyCertSign] > leaf",
    "[ca] > ca serverAuth > leaf",
    "[ca] > ca critical > leaf",
    "[ca] > pathlen:0 > ca > leaf",
    "[ca] > ca only-a.example > leaf b.example",
    "[ca] > leaf critical",
    "[ca] > leaf future",
    "[pathlen:0] > ca > leaf",
    "[pathlen:0] > [ca] > leaf",
    "[pathlen:1] > [ca] > ca > leaf",
    "[ca only-a.example] > [ca] > leaf b.example",
    "[ca] > leaf keyCertSign",
    "[ca] > leaf serverAuth",
    "[ca] > leaf expired",
    "[leaf expired]",
    "[leaf future]",
    "[leaf serverAuth]",
];

#[test]
fn only_a_valid_ca_signs_for_others_and_only_within_its_limits() {
    let wrong = REFUSED.iter().filter(|it| attempt(it).is_admitted());
    let wrong: Vec<_> = wrong.collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_ca_admits_its_clients_and_any_other_certificate_admits_itself() {
    let chains = ADMITTED.iter().chain(ADMITTED_WITHOUT_A_ROOT);
    let wrong = chains.filter(|it| !attempt(it).is_admitted());
    let wrong: Vec<_> = wrong.collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
#[ignore = "needs openssl"]
fn openssl_gives_the_same_verdicts() {
    for (chains, options, verdict) in [
        (ADMITTED, &[][..], true),
        (ADMITTED_WITHOUT_A_ROOT, &[], false),
        (ADMITTED_WITHOUT_A_ROOT, &["-partial_chain"], true),
        (REFUSED, &[], false),
    ] {
        for chain in chains {
            let found = attempt(chain).satisfies_openssl(options);
            assert_eq!(found, verdict, "{chain}");
        }
    }
}

#[test]
#[ignore = "needs openssl"]
fn a_version_1_certificate_is_a_ca_only_if_it_is_a_root() {
    let files = Setup::new("").file("ext", "extendedKeyUsage=clientAuth");
    let new_key = "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out";
    for name in ["ca", "ann", "ops"] {
        openssl(&files, &format!("{new_key} {name}.key"));
    }
    sign_as_version_1(&files, "ca", "root");
    sign_as_version_1(&files, "ann", "ann");
    openssl(&files, "req -new -key ops.key -subj /CN=ops -out csr");
    let read = |name: &str| fs::read_to_string(files.path(name)).unwrap();
    for (signer, verdict) in [("ca", true), ("ann", false)] {
        let by = format!("-CA {signer}.crt -CAkey {signer}.key");
        openssl(
            &files,
            &format!("x509 -req -in csr -extfile ext {by} -out ops.crt"),
        );
        let attempt = Attempt {
            trusted: read(&format!("{signer}.crt")),
            sent: read("ops.crt"),
            key: read("ops.key"),
        };
        assert_eq!(attempt.is_admitted(), verdict, "{signer}");
        assert_eq!(attempt.satisfies_openssl(&["-partial_chain"]), verdict);
    }
}

#[test]
#[ignore = "needs openssl"]
fn a_version_1_client_gets_in_with_its_own_key_and_signs_for_nobody_even_under_its_cas_name() {
    let files = Setup::new("");
    let new_key = "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out";
    for (name, common_name) in [("ca", "root"), ("ann", "ann"), ("twin", "root")] {
        openssl(&files, &format!("{new_key} {name}.key"));
        sign_as_version_1(&files, name, common_name);
    }
    for signer in ["ann", "twin"] {
        openssl(&files, "req -new -key ann.key -subj /CN=ops -out csr");
        let by = format!("-CA {signer}.crt -CAkey {signer}.key");
        openssl(
            &files,
            &format!("x509 -req -in csr {by} -out by-{signer}.crt"),
        );
    }
    let read = |name: &str| fs::read_to_string(files.path(name)).unwrap();
    for (sent, key, verdict) in [
        ("ann.crt", "ann.key", true),
        ("ann.crt", "twin.key", false),
        ("by-ann.crt ann.crt", "ann.key", false),
        ("by-twin.crt twin.crt", "ann.key", false),
    ] {
        let attempt = Attempt {
            trusted: read("ca.crt"),
            sent: sent.split(' ').map(read).collect(),
            key: read(key),
        };
        assert_eq!(attempt.is_admitted(), verdict, "{sent} with {key}");
    }
}

#[test]
fn every_link_of_a_chain_must_be_signed_by_the_next() {
    let [root, impostor] = [(); 2].map(|()| issue("root", "ca", None));
    let [middle, unsigned] = [&root, &impostor].map(|by| issue("middle", "ca", Some(by)));
    for (signer, sent, verdict) in [
        (&middle, &middle, true),
        (&unsigned, &unsigned, false),
        (&unsigned, &middle, false),
    ] {
        let client = issue("ann", "leaf", Some(signer));
        let attempt = Attempt {
            trusted: root.pem.clone(),
            sent: client.pem + &sent.pem,
            key: client.key.serialize_pem(),
        };
        assert_eq!(attempt.is_admitted(), verdict);
    }
}

#[test]
fn a_listed_certificate_is_useless_without_its_key() {
    let key = KeyPair::generate().unwrap().serialize_pem();
    assert!(
        !Attempt {
            key,
            ..attempt("[leaf]")
        }
        .is_admitted()
    );
}

#[test]
fn a_ca_is_judged_apart_from_others_of_its_name() {
    let roots = ["ca expired", "ca", "pathlen:0", "leaf"].map(|it| issue("root", it, None));
    let verdicts = roots.each_ref().map(|root| {
        let middle = issue("middle", "ca", Some(root));
        let client = issue("ann", "leaf", Some(&middle));
        let attempt = Attempt {
            trusted: roots.iter().map(|root| &root.pem[..]).collect(),
            sent: client.pem + &middle.pem,
            key: client.key.serialize_pem(),
        };
        attempt.is_admitted()
    });
    assert_eq!(verdicts, [false, true, false, false]);
}

#[test]
fn the_log_names_an_entry_that_keeps_a_client_out() {
    for (chain, cause) in [
        ("[ca expired] > leaf", "has expired"),
        ("[pathlen:0] > ca > leaf", "pathlen:0"),
        ("[leaf] > leaf", "admits only itself"),
    ] {
        let attempt = attempt(chain);
        let broker = attempt.setup().start();
        assert!(!is_admitted(&broker, &attempt.client(&broker, &TLS13)));
        broker.wait_for_log(&["CN=level 0", cause]);
    }
}

#[test]
fn a_session_is_resumed_only_where_no_certificate_has_to_be_checked() {
    let attempt = attempt("[ca] > leaf");
    let mutual = attempt.setup().start();
    let plain = Setup::new(&(listener("mqtt", SERVER_TLS) + &listener("http", SERVER_TLS)));
    make_certificates(&folder_of(&plain));
    let plain = plain.start();
    for (broker, second) in [
        (mutual, HandshakeKind::Full),
        (plain, HandshakeKind::Resumed),
    ] {
        for (version, scheme) in every_way_in() {
            let tls = attempt.client(&broker, version);
            assert_eq!(visit(&broker, &tls, scheme), Some(HandshakeKind::Full));
            assert_eq!(visit(&broker, &tls, scheme), Some(second));
        }
    }
}

fn every_way_in() -> impl Iterator<Item = (&'static SupportedProtocolVersion, &'static str)> {
    (TLS_VERSIONS.into_iter()).flat_map(|version| [(version, "mqtts"), (version, "https")])
}

/// Checks that clients get in, and that after `change` the sessions that they hold are of no use.
fn assert_shut_out_by(attempt: &Attempt, broker: &Broker, change: impl FnOnce()) {
    let clients = every_way_in().map(|(version, it)| (attempt.client(broker, version), it));
    let clients: Vec<_> = clients.collect();
    let visit_all = || clients.iter().map(|(tls, it)| visit(broker, tls, it));
    assert!(visit_all().all(|outcome| outcome.is_some()));
    change();
    assert_eq!(visit_all().collect::<Vec<_>>(), [None; 4]);
}

fn replace(file: &Path, text: &str) {
    fs::write(file.with_extension("new"), text).unwrap();
    fs::rename(file.with_extension("new"), file).unwrap();
}

#[test]
fn a_client_whose_ca_has_left_the_file_cannot_come_back() {
    let attempt = attempt("[ca] > leaf");
    let broker = attempt.setup().start();
    assert_shut_out_by(&attempt, &broker, || {
        replace(&broker.path("clients.crt"), &issue("other", "ca", None).pem);
        let newcomer = || attempt.client(&broker, &TLS13);
        for scheme in ["mqtts", "https"] {
            eventually("the file is reloaded", || {
                visit(&broker, &newcomer(), scheme).is_none().then_some(())
            });
        }
    });
}

#[test]
#[ignore = "needs faketime"]
fn a_client_whose_chain_has_expired_cannot_come_back() {
    for chain in [
        "[ca] > leaf until-2200",
        "[ca] > ca until-2200 > leaf",
        "[ca until-2200] > leaf",
        "[leaf until-2200]",
    ] {
        let attempt = attempt(chain);
        let setup = attempt.setup().file("clock", "2199-12-31 23:59:00");
        let clock = setup.path("clock");
        let broker = (setup.env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1"))
            .env("FAKETIME_TIMESTAMP_FILE", clock.to_str().unwrap())
            .env("FAKETIME_NO_CACHE", "1")
            .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
            .env("TZ", "UTC")
            .start();
        assert_shut_out_by(&attempt, &broker, || replace(&clock, "2200-01-01 00:01:00"));
    }
}
