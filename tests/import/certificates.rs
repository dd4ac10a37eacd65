//! Mosquitto and Caddis, on one configuration, admit the same certificates.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::{Verdict, imported, mosquitto};
use Verdict::{Both, Neither, OnlyCaddis, OnlyMosquitto};

const P256: &str = "ec -pkeyopt ec_paramgen_curve:P-256";
const P521: &str = "ec -pkeyopt ec_paramgen_curve:P-521";
const BRAINPOOL: &str = "ec -pkeyopt ec_paramgen_curve:brainpoolP256r1";
const CA: &str = "basicConstraints=critical,CA:TRUE";
const LEAF: &str = "basicConstraints=CA:FALSE";
/// With no extension, OpenSSL 3.0 makes X.509 v1.
const V1: &str = "";

/// Each section after the second is a choice for `-crlexts`.
const CA_CONFIG: &str = "[ca]\ndefault_ca=it\n[it]\ndatabase=index\ndefault_md=sha256\n\
    [delta]\n2.5.29.27=critical,ASN1:INTEGER:1\n\
    [unknown]\n1.2.3=critical,ASN1:NULL\n\
    [of-cas]\nissuingDistributionPoint=critical,onlyCA:TRUE\n\
    [of-users]\nissuingDistributionPoint=critical,onlyuser:TRUE\n\
    [reasons]\nissuingDistributionPoint=critical,onlysomereasons:superseded\n\
    [part]\nissuingDistributionPoint=critical,fullname:URI:urn:part:1\n";

const MUTUAL: &str = "listener PORT 127.0.0.1\ncertfile localhost.crt\nkeyfile localhost.key\n\
    cafile trusted\nrequire_certificate true\nuse_identity_as_username true\nacl_file acl\n";

/// A folder of certificates. Each `NAME.crt` is for the user `NAME`.
struct Pki(TempDir);

impl Pki {
    /// The broker's certificate is from an intermediate, which clients do not have.
    fn new() -> Self {
        let pki = Self(TempDir::new().unwrap());
        pki.write("acl", "pattern write %u\n");
        pki.issue("root", "root", CA);
        pki.issue("middle", "root", CA);
        pki.issue("localhost", "middle", "subjectAltName=IP:127.0.0.1");
        pki
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn join(&self, name: &str, parts: &str, ending: &str) {
        let read =
            |part| fs::read_to_string(self.0.path().join(format!("{part}{ending}"))).unwrap();
        self.write(name, &String::from_iter(parts.split(' ').map(read)));
    }

    fn openssl(&self, arguments: &str) {
        let mut command = Command::new("openssl");
        command
            .args(arguments.split_whitespace())
            .current_dir(&self.0);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{arguments}: {output:?}");
    }

    fn issue(&self, name: &str, issuer: &str, extensions: &str) {
        self.issue_with(name, issuer, extensions, P256, "");
    }

    /// `request` follows `-newkey`, and `signing` are further options of `x509`.
    fn issue_with(&self, name: &str, issuer: &str, extensions: &str, request: &str, signing: &str) {
        self.openssl(&format!(
            "req -nodes -subj /CN={name} -keyout {name}.key -out csr -newkey {request}"
        ));
        self.write("ext", extensions);
        let extensions = if extensions == V1 { "" } else { "-extfile ext" };
        let signer = match issuer == name {
            true => format!("-key {name}.key"),
            false => format!("-CA {issuer}.crt -CAkey {issuer}.key"),
        };
        self.openssl(&format!(
            "x509 -req -in csr -out {name}.crt {signer} {extensions} {signing}"
        ));
    }

    /// Writes `ISSUER.crl`.
    fn list(&self, issuer: &str, revoked: &str, options: &str) {
        self.write("index", "");
        self.write("ca.cnf", CA_CONFIG);
        let ca = format!("ca -config ca.cnf -cert {issuer}.crt -keyfile {issuer}.key");
        for name in revoked.split_whitespace() {
            self.openssl(&format!("{ca} -revoke {name}.crt"));
        }
        self.openssl(&format!("{ca} -gencrl -out {issuer}.crl {options}"));
    }

    /// Whether the first of these certificates, sent with the rest, may publish as its user.
    fn gets_in(&self, port: u16, chain: &str) -> bool {
        self.join("sent", chain, ".crt");
        let user = chain.split(' ').next().unwrap();
        let options = format!(
            "-h 127.0.0.1 -p {port} --cafile root.crt --cert sent --key {user}.key -V 5 -q 1 -n -t {user}"
        );
        let mut command = Command::new("mosquitto_pub");
        let output = command
            .args(options.split(' '))
            .current_dir(&self.0)
            .output()
            .unwrap();
        output.status.success() && output.stderr.is_empty()
    }

    fn compare(&self, config: &str, table: &[(&str, Verdict)]) {
        let original = mosquitto(self.0.path(), config);
        let broker = imported(self.0.path(), &original);
        let ports = [original.port, broker.address("mqtts").port()];
        let found = table
            .iter()
            .map(|(chain, verdict)| (chain, ports.map(|port| self.gets_in(port, chain)), verdict));
        let wrong =
            Vec::from_iter(found.filter(|(_, found, verdict)| *found != verdict.expected()));
        assert!(wrong.is_empty(), "{wrong:#?}");
    }
}

#[test]
#[ignore = "needs mosquitto, mosquitto_pub and openssl"]
fn the_same_certificates_get_in() {
    let pki = Pki::new();
    for (name, issuer, extensions) in [
        ("v3", "root", LEAF),
        ("v1", "root", V1),
        ("v1-below", "middle", V1),
        ("marked-ca", "root", CA),
        ("sent", "root", CA),
        ("v1-below-sent", "sent", V1),
        ("own", "own", LEAF),
        ("own-ca", "own-ca", CA),
        ("own-v1", "own-v1", V1),
        ("stranger", "stranger", CA),
        ("by-stranger", "stranger", V1),
        ("by-v1", "v1", LEAF),
        ("v1-by-v1", "v1", V1),
        ("by-v3", "v3", V1),
        ("by-own", "own", V1),
        ("server-only", "root", "extendedKeyUsage=serverAuth"),
        ("policy", "root", "certificatePolicies=critical,1.2.3"),
        ("unknown", "root", "1.2.3=critical,ASN1:NULL"),
        (
            "narrow",
            "root",
            "basicConstraints=CA:TRUE\nnameConstraints=permitted;DNS:a.example",
        ),
        ("inside", "narrow", "subjectAltName=DNS:a.example"),
        ("outside", "narrow", "subjectAltName=DNS:b.example"),
        ("v1-inside", "narrow", V1),
        ("in.a.example", "narrow", LEAF),
        ("out.b.example", "narrow", LEAF),
        ("not-a.example", "narrow", LEAF),
        ("by.b.example", "narrow", "subjectAltName=DNS:a.example"),
        (
            "wary",
            "root",
            "basicConstraints=CA:TRUE\nnameConstraints=excluded;DNS:.b.example,permitted;email:a.example",
        ),
        ("b.example", "wary", LEAF),
        ("in.B.example", "wary", LEAF),
        (
            "ours",
            "root",
            "basicConstraints=CA:TRUE\nnameConstraints=permitted;dirName:dn\n[dn]\nCN=of-ours",
        ),
        ("of-ours", "ours", LEAF),
        ("not-ours", "ours", LEAF),
    ] {
        pki.issue(name, issuer, extensions);
    }
    for (name, mask) in [("t61", "0x4"), ("bmp", "0x800")] {
        let config = format!("[req]\ndistinguished_name=dn\nstring_mask=MASK:{mask}\n[dn]\n");
        pki.write("req.cnf", &config);
        pki.issue_with(name, "root", V1, &format!("{P256} -config req.cnf"), "");
    }
    for (name, issuer, extensions, request, signing) in [
        ("expired", "root", V1, P256, "-days -1"),
        ("nameless", "root", LEAF, P256, "-subj /O=nameless"),
        (
            "mail",
            "wary",
            LEAF,
            P256,
            "-subj /CN=mail/emailAddress=x@b.example",
        ),
        ("p521", "root", V1, P521, ""),
        ("sha512", "root", LEAF, P256, "-sha512"),
        ("sha224", "root", LEAF, P256, "-sha224"),
        ("ed25519", "root", V1, "ed25519", ""),
        ("brainpool", "brainpool", CA, BRAINPOOL, ""),
        ("by-brainpool", "brainpool", LEAF, P256, ""),
        ("rsa", "rsa", CA, "rsa:2048", "-sha1"),
        ("by-rsa", "rsa", V1, P256, ""),
        (
            "pss",
            "rsa",
            LEAF,
            P256,
            "-sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest",
        ),
        ("p521-ca", "p521-ca", CA, P521, "-sha512"),
        ("by-p521", "p521-ca", LEAF, P256, "-sha384"),
    ] {
        pki.issue_with(name, issuer, extensions, request, signing);
    }
    pki.join(
        "trusted",
        "root middle narrow wary ours own own-ca own-v1 rsa p521-ca brainpool",
        ".crt",
    );

    let admitted = "v3,v1,v1-below,marked-ca,v1-below-sent sent,own,own-ca,own-v1,policy,inside,t61,\
        p521,sha512,ed25519,by-rsa,pss,by-p521,in.a.example,by.b.example,b.example";
    let refused = "v1-below-sent,stranger,by-stranger stranger,by-v1 v1,v1-by-v1 v1,by-v3 v3,\
        by-own own,server-only,unknown,outside,bmp,expired,nameless,out.b.example,not-a.example,\
        in.B.example,mail,not-ours";
    let mut table = vec![
        ("sha224", OnlyMosquitto("SHA-224")),
        ("by-brainpool", OnlyMosquitto("Brainpool")),
        ("v1-inside", OnlyMosquitto("name constraints")),
        ("of-ours", OnlyMosquitto("directory names")),
    ];
    table.extend(admitted.split(',').map(|chain| (chain, Both)));
    table.extend(refused.split(',').map(|chain| (chain, Neither)));
    pki.compare(MUTUAL, &table);
}

#[test]
#[ignore = "needs mosquitto, mosquitto_pub and openssl"]
fn the_same_certificates_are_revoked() {
    let pki = Pki::new();
    for (name, issuer, extensions) in [
        ("good", "root", V1),
        ("lost", "root", V1),
        ("below", "middle", LEAF),
        ("lost-below", "middle", LEAF),
        ("silent", "root", CA),
        ("by-silent", "silent", LEAF),
        ("late", "root", CA),
        ("by-late", "late", LEAF),
        ("lost-by-late", "late", LEAF),
        ("lost-ca", "root", CA),
        ("by-lost-ca", "lost-ca", LEAF),
        ("own", "own", LEAF),
    ] {
        pki.issue(name, issuer, extensions);
    }
    pki.list("root", "lost lost-ca", "-crldays 1");
    pki.list("middle", "lost-below", "-crldays 1");
    pki.list("lost-ca", "", "-crldays 1");
    let expired = "-crl_lastupdate 20200101000000Z -crl_nextupdate 20200102000000Z";
    pki.list("late", "lost-by-late", expired);
    pki.join("lists", "root middle lost-ca late", ".crl");
    pki.join("trusted", "root middle silent late own", ".crt");
    let table = [
        ("good", Both),
        ("below", Both),
        ("lost", Neither),
        ("lost-below", Neither),
        ("by-silent", Neither),
        ("lost-by-late", Neither),
        ("by-late", OnlyCaddis("revocation list has expired")),
        ("own", OnlyCaddis("is itself in `cafile`")),
        (
            "by-lost-ca lost-ca",
            OnlyMosquitto("intermediate is revoked"),
        ),
    ];
    pki.compare(&format!("{MUTUAL}crlfile lists\n"), &table);
}

#[test]
#[ignore = "needs mosquitto, mosquitto_pub and openssl"]
fn a_list_that_may_leave_a_client_out_does_not_vouch_for_it() {
    const KINDS: &str = "delta unknown of-cas of-users reasons part";
    let pki = Pki::new();
    for kind in KINDS.split(' ') {
        pki.issue(kind, "root", CA);
        pki.issue(&format!("by-{kind}"), kind, LEAF);
        pki.list(kind, "", &format!("-crldays 1 -crlexts {kind}"));
    }
    pki.issue("in-part-1", "part", "crlDistributionPoints=URI:urn:part:1");
    pki.issue("in-part-2", "part", "crlDistributionPoints=URI:urn:part:2");
    pki.join("lists", KINDS, ".crl");
    pki.join("trusted", &format!("root middle {KINDS}"), ".crt");
    let mut table = vec![("by-of-users", Both), ("in-part-1", Both)];
    let refused = "by-delta by-unknown by-of-cas by-reasons by-part in-part-2";
    table.extend(refused.split(' ').map(|chain| (chain, Neither)));
    pki.compare(&format!("{MUTUAL}crlfile lists\n"), &table);
}
