//! Clients whose TLS is old or narrow, played by `openssl s_client`.

use std::fs;
use std::process::Command;

use crate::fixtures::*;
use crate::support::*;

const ONLY_RSA: &str = "-tls1_2 -cipher ECDHE-RSA-AES128-GCM-SHA256";

fn shakes_hands(broker: &Broker, options: &str) -> bool {
    let mut command = Command::new("openssl");
    let address = broker.address("mqtts").to_string();
    command.args([
        "s_client",
        "-verify_return_error",
        "-CAfile",
        "ca.crt",
        "-connect",
        &address,
    ]);
    command
        .args(options.split_whitespace())
        .current_dir(broker.path(""));
    output(&mut command, "").status.success()
}

#[test]
#[ignore = "needs openssl"]
fn a_handshake_that_must_fail_is_logged_with_its_cure() {
    let setup = Setup::new(&listener("mqtt", SERVER_TLS));
    make_certificates(&folder_of(&setup));
    let broker = setup.start();
    assert!(shakes_hands(&broker, ""));
    let cases = [
        (ONLY_RSA, ["kind of key", "caddis cert --rsa"]),
        (
            "-tls1_3 -sigalgs rsa_pss_rsae_sha256",
            ["kind of key", "caddis cert --rsa"],
        ),
        (
            "-tls1_2 -cipher ECDHE-ECDSA-AES128-SHA256",
            ["CBC", "TLS proxy"],
        ),
        ("-tls1_2 -cipher AES128-SHA", ["CBC", "TLS proxy"]),
        (
            "-tls1_1 -cipher DEFAULT:@SECLEVEL=0",
            ["neither TLS 1.3 nor", "TLS proxy"],
        ),
        ("-tls1_3 -groups X448", ["curves", "TLS proxy"]),
        ("-CAfile ann.crt", ["does not trust the broker", "CA file"]),
    ];
    for (nth, (options, parts)) in (1..).zip(cases) {
        assert!(!shakes_hands(&broker, options), "{options}");
        assert_says(&broker.wait_for_nth_log(nth, &["TLS failed"]), &parts);
    }
}

#[test]
#[ignore = "needs openssl"]
fn cert_rsa_serves_a_client_that_knows_only_rsa_and_later_users_get_rsa_too() {
    let setup = Setup::new(&listener("mqtt", MUTUAL_TLS));
    let cert = |arguments: &str| {
        let mut command = caddis();
        command
            .current_dir(folder_of(&setup))
            .arg("cert")
            .args(arguments.split(' '));
        command
    };
    succeed(&mut cert("--dir . --rsa --client ann"), "");
    succeed(&mut cert("--dir . --client bob"), "");
    make_certificates(&setup.path("other"));
    let mixed = fail(&mut cert("--dir other --rsa --client bob"), "", 1);
    assert_says(&mixed, &["ca.crt", "not RSA"]);
    assert!(!fs::exists(setup.path("other/bob.key")).unwrap());

    let options = format!("{ONLY_RSA} -sigalgs RSA+SHA256 -cert bob.crt -key bob.key");
    assert!(shakes_hands(&setup.start(), &options));
}
