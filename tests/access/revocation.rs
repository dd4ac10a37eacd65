//! `tls.crl`, and `caddis cert --revoke`.

use std::fs;
use std::io::{Read, Write};
use std::process::Command;

use crate::fixtures::*;
use crate::support::*;

const OPENSSL_CA: &str = "[ca]\ndefault_ca = it\n[it]\ndatabase = index\ndefault_md = sha256\n\
    default_crl_days = 1\ncertificate = ca.crt\nprivate_key = ca.key\n";

/// Listeners of both kinds that check `ca.crl`, and certificates for ann, bob and cat.
fn with_list() -> Setup {
    let tls = MUTUAL_TLS.replace(" }", ", crl = 'ca.crl' }");
    let setup = Setup::new(&(listener("mqtt", &tls) + &listener("http", &tls)));
    let clients = "cert --client ann --client bob --client cat --dir".split(' ');
    succeed(caddis().args(clients).arg(folder_of(&setup)), "");
    setup.file("ca.cnf", OPENSSL_CA).file("index", "")
}

fn revoke(broker: &Broker, user: &str) -> Command {
    let mut command = caddis();
    command
        .args(["cert", "--revoke", user, "--dir"])
        .arg(broker.path(""));
    command
}

fn dial(broker: &Broker, user: &str) -> Client {
    TlsClient::new(&broker.path(""), Some(user)).dial(broker.address("mqtts"))
}

/// The verdict, which must be the same on both listeners once both have reloaded.
fn await_verdict(broker: &Broker, user: &str, is_admitted: bool) {
    let tls = TlsClient::new(&broker.path(""), Some(user));
    for scheme in ["mqtts", "https"] {
        eventually(
            &format!("{user} is admitted on {scheme}: {is_admitted}"),
            || (visit(broker, &tls, scheme).is_some() == is_admitted).then_some(()),
        );
    }
}

#[test]
fn a_revoked_certificate_loses_its_open_connections_of_every_kind_and_others_keep_theirs() {
    let broker = with_list().start();
    let (tls, https) = (
        TlsClient::new(&broker.path(""), Some("ann")),
        broker.address("https"),
    );
    let mut watcher = dial(&broker, "bob");
    watcher.connect(&Connect::new(V5, "watcher"));
    watcher.subscribe("gone", 1);
    let over_websocket = Client::over(https, |socket| {
        WebSocket::open(tls.wrap(socket), Http::new(https), "/mqtt", "mqtt").unwrap()
    });
    let mut stolen = [dial(&broker, "ann"), over_websocket];
    let will = Will {
        topic: "gone",
        payload: b"ann",
        ..Will::default()
    };
    for client in &mut stolen {
        client.connect(&Connect {
            will: Some(will.clone()),
            ..Connect::new(V311, "")
        });
    }
    let mut waiting = tls.wrap(socket(https));
    let wait = b"GET /v1/kv/keys/k?waitVersion=0 HTTP/1.1\r\nHost: localhost\r\n\r\n";
    waiting.write_all(wait).unwrap();
    let count_waits = |count: usize| {
        let bob = TlsClient::new(&broker.path(""), Some("bob"));
        eventually("the waits are counted", || {
            let page =
                Http::new(https).send_over(&mut bob.wrap(socket(https)), "GET", "/metrics", "");
            page.body
                .contains(&format!("caddis_waits {count}"))
                .then_some(())
        });
    };
    count_waits(1);

    // A broken certificate holds up no revocation.
    fs::write(broker.path("server.key"), "").unwrap();
    succeed(&mut revoke(&broker, "ann"), "");
    for client in &mut stolen {
        assert_eq!(client.read(), None);
    }
    count_waits(0);
    assert_eq!(waiting.read(&mut [0]).unwrap_or(0), 0);
    watcher.expect(["ann", "ann"]);
    broker.wait_for_log(&["its certificate has been revoked"]);
    await_verdict(&broker, "ann", false);
    broker.wait_for_log(&["CN=ann", "is revoked"]);

    succeed(&mut revoke(&broker, "cat"), "");
    for (user, is_admitted) in [("cat", false), ("ann", false), ("bob", true)] {
        await_verdict(&broker, user, is_admitted);
    }
    watcher.ping();
}

#[test]
fn a_list_that_is_broken_or_not_the_cas_changes_nothing() {
    let broker = with_list().start();
    succeed(&mut revoke(&broker, "ann"), "");
    await_verdict(&broker, "ann", false);
    make_certificates(&broker.path("other"));
    let [ours, foreign] =
        ["ca.crl", "other/ca.crl"].map(|it| fs::read_to_string(broker.path(it)).unwrap());
    for (broken, cause) in [
        ("", "no revocation list"),
        (&ours[..100], "cut short"),
        (&foreign, "another key"),
    ] {
        fs::write(broker.path("ca.crl"), broken).unwrap();
        broker.wait_for_log(&["cannot reload", "ca.crl", cause]);
        await_verdict(&broker, "ann", false);
        await_verdict(&broker, "bob", true);
        assert_says(&broker.refusal(), &["ca.crl", cause]);
        assert_says(&fail(&mut revoke(&broker, "bob"), "", 1), &["ca.crl"]);
    }

    fs::write(broker.path("ca.crl"), untidy(&ours)).unwrap();
    fs::copy(broker.path("other/ann.crt"), broker.path("eve.crt")).unwrap();
    assert_says(
        &fail(&mut revoke(&broker, "eve"), "", 1),
        &["eve.crt", "did not sign"],
    );
    assert_says(
        &fail(&mut revoke(&broker, "dan"), "", 1),
        &["dan.crt", "No such file"],
    );
}

#[test]
fn a_list_does_not_vouch_for_the_clients_of_another_ca_of_the_same_name() {
    let setup = with_list();
    let other = setup.path("other");
    make_certificates(&other);
    let read = |name: &str| fs::read(setup.path(name)).unwrap();
    let [cas, lists] =
        ["ca.crt", "ca.crl"].map(|it| [read(it), read(&format!("other/{it}"))].concat());
    for ending in ["crt", "key"] {
        let from = other.join(format!("ann.{ending}"));
        fs::copy(from, setup.path(&format!("ann.{ending}"))).unwrap();
    }
    let broker = setup.file("ca.crt", cas).start();
    broker.wait_for_log(&["some CAs have no revocation list"]);
    await_verdict(&broker, "bob", true);
    await_verdict(&broker, "ann", false);
    fs::write(broker.path("ca.crl"), lists).unwrap();
    await_verdict(&broker, "ann", true);
}

#[test]
#[ignore = "needs openssl"]
fn lists_made_by_openssl_count_in_either_version_and_form_and_after_they_expire() {
    let expired = "-crl_lastupdate 20200101000000Z -crl_nextupdate 20200102000000Z";
    for (reason, dates, form) in [
        ("", "", "PEM"),
        ("-crl_reason keyCompromise", "", "DER"),
        ("", expired, "PEM"),
    ] {
        let setup = with_list();
        for step in [
            format!("ca -config ca.cnf -revoke ann.crt {reason}"),
            format!("ca -config ca.cnf -gencrl -out list {dates}"),
            format!("crl -in list -outform {form} -out ca.crl"),
        ] {
            openssl(&setup, step.trim());
        }
        let broker = setup.start();
        await_verdict(&broker, "bob", true);
        await_verdict(&broker, "ann", false);
        broker.wait_for_log(&["CN=ann", "is revoked"]);
        assert_eq!(broker.log().contains("list has expired"), dates == expired);
    }
}

#[test]
#[ignore = "needs openssl"]
fn openssl_reads_the_list_of_caddis_cert() {
    let broker = with_list().start();
    succeed(&mut revoke(&broker, "ann"), "");
    let verify = |user: &str| {
        let mut command = Command::new("openssl");
        let options = "verify -x509_strict -crl_check -CRLfile ca.crl -CAfile ca.crt".split(' ');
        command.current_dir(broker.path("")).args(options).arg(user);
        command
    };
    succeed(&mut verify("bob.crt"), "");
    assert_says(
        &fail(&mut verify("ann.crt"), "", 2),
        &["certificate revoked"],
    );
}
