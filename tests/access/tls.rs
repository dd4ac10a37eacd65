//! TLS, and `caddis cert`.

use std::fs;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::json;
use tokio_rustls::rustls::version::{TLS12, TLS13};

use crate::fixtures::{AUTH, *};
use crate::support::*;

fn with_certificates(config: &str) -> Setup {
    let setup = Setup::new(config);
    make_certificates(&folder_of(&setup));
    setup
}

#[test]
fn both_versions_carry_mqtt_websocket_and_https_whatever_alpn_is_offered() {
    let config = listener("mqtt", SERVER_TLS) + &listener("http", SERVER_TLS);
    let broker = with_certificates(&config).start();
    let https = broker.address("https");
    for version in [&TLS12, &TLS13] {
        let mut tls = TlsClient::with_versions(&broker.path(""), None, &[version]);
        tls.0.alpn_protocols = vec![b"x-vendor-mqtt".to_vec()];
        let over_websocket = Client::over(https, |socket| {
            WebSocket::open(tls.wrap(socket), Http::new(https), "/mqtt", "mqtt").unwrap()
        });
        for mut client in [tls.dial(broker.address("mqtts")), over_websocket] {
            client.connect(&Connect::new(V5, ""));
            assert_round_trip(&mut client, &[7; 1 << 20]);
            client.disconnect();
        }
        let health =
            Http::new(https).send_over(&mut tls.wrap(socket(https)), "GET", "/healthz", "");
        assert_eq!(health.status, 200);
    }
}

#[test]
fn a_client_certificate_names_the_user_whatever_else_is_claimed() {
    let config = [
        AUTH,
        &listener("mqtt", MUTUAL_TLS),
        &listener("http", MUTUAL_TLS),
    ]
    .concat();
    let broker = with_certificates(&config)
        .file("passwd", passwords(&["admin"]))
        .file("acl", "pattern readwrite users/%u")
        .start();
    let tls = TlsClient::new(&broker.path(""), Some("ann"));

    let mut client = tls.dial(broker.address("mqtts"));
    client.connect(&login("admin", "c"));
    client.publish("users/ann", "x", 1);
    let answer = client.try_publish(message("users/admin", "x", 1));
    assert_eq!(answer.reason, Reason::NOT_AUTHORIZED);

    let https = broker.address("https");
    for (topic, status) in [("users/ann", 200), ("users/admin", 403)] {
        let body = json!({"topic": topic, "payload": "x"}).to_string();
        let stream = &mut tls.wrap(socket(https));
        let response = Http::new(https).send_over(stream, "POST", "/v1/publish", body);
        assert_eq!(response.status, status);
    }
}

#[test]
fn a_client_without_an_acceptable_certificate_is_refused_and_the_log_says_why() {
    let broker = with_certificates(&listener("mqtt", MUTUAL_TLS)).start();
    make_certificates(&broker.path("other"));
    fs::copy(broker.path("ca.crt"), broker.path("other/ca.crt")).unwrap();
    let address = broker.address("mqtts");
    let cases = [
        (
            Some(TlsClient::new(&broker.path(""), None)),
            "sent no certificate",
        ),
        (
            Some(TlsClient::new(&broker.path("other"), Some("ann"))),
            "was made with another key",
        ),
        (None, "not speaking TLS"),
    ];
    for (tls, cause) in cases {
        match tls {
            Some(tls) => {
                let mut client = tls.dial(address);
                client.send_connect(&Connect::new(V5, "c"));
                assert_eq!(client.read(), None);
            }
            None => Client::dial(address).send_connect(&Connect::new(V5, "c")),
        }
        broker.wait_for_log(&["refused", cause]);
    }
}

#[test]
fn pem_files_may_be_joined_with_no_newline_between_them() {
    let setup = with_certificates(&listener("mqtt", MUTUAL_TLS));
    make_certificates(&setup.path("other"));
    let tls = TlsClient::new(&folder_of(&setup), Some("ann"));
    let read = |name| fs::read_to_string(setup.path(name)).unwrap();
    let join = |names: [_; 2]| names.map(|name| untidy(&read(name))).concat();
    let authorities = join(["other/ca.crt", "ca.crt"]);
    let both = join(["server.crt", "server.key"]);
    let setup = setup.file("ca.crt", authorities).file("server.key", both);
    let broker = setup.start();
    tls.dial(broker.address("mqtts"))
        .connect(&Connect::new(V5, ""));
}

#[test]
fn tls_or_http_on_a_plain_mqtt_listener_is_explained() {
    let broker = with_certificates("").start();
    let mut tls = TlsClient::new(&broker.path(""), None).wrap(socket(broker.address("mqtt")));
    assert!(tls.write_all(b"x").is_err());
    broker.wait_for_log(&["speaks TLS"]);
    broker.dial().send_bytes(b"GET /mqtt HTTP/1.1\r\n\r\n");
    broker.wait_for_log(&["speaks HTTP"]);
}

/// A socket that keeps a copy of what it reads.
struct Recorder(TcpStream, Arc<Mutex<Vec<u8>>>);

impl Read for Recorder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read(buffer)?;
        self.1.lock().unwrap().extend(&buffer[..len]);
        Ok(len)
    }
}

impl Write for Recorder {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[test]
fn no_record_is_larger_than_max_fragment_size() {
    let tls = SERVER_TLS.replace(" }", ", max_fragment_size = 256 }");
    let broker = with_certificates(&listener("mqtt", &tls)).start();
    for version in [&TLS12, &TLS13] {
        let wire = Arc::default();
        let tls = TlsClient::with_versions(&broker.path(""), None, &[version]);
        let mut client = Client::over(broker.address("mqtts"), |socket| {
            tls.wrap(Recorder(socket, Arc::clone(&wire)))
        });
        client.connect(&Connect::new(V311, ""));
        assert_round_trip(&mut client, &[7; 5000]);

        let wire = wire.lock().unwrap();
        let (mut rest, mut largest) = (&wire[..], 0);
        while let [_, _, _, high, low, ..] = *rest {
            let len = 5 + usize::from(u16::from_be_bytes([high, low]));
            (rest, largest) = (rest.get(len..).unwrap_or_default(), largest.max(len));
        }
        assert!((200..=256).contains(&largest), "{version:?}: {largest}");
    }
}

#[test]
fn a_bad_certificate_or_key_stops_the_start_and_names_the_file() {
    let setup = with_certificates(&listener("mqtt", MUTUAL_TLS));
    let read = |name: &str| fs::read_to_string(setup.path(name)).unwrap();
    let (key, cert) = (read("server.key"), read("server.crt"));
    let cases = [
        ("server.key", read("ann.key"), "not the key"),
        ("server.key", cert.clone(), "no PEM private key"),
        ("server.key", key[..100].to_owned(), "cut short"),
        (
            "server.key",
            key.replace("PRIVATE", "ENCRYPTED PRIVATE"),
            "encrypted",
        ),
        ("server.crt", key.clone(), "no PEM certificate"),
        (
            "server.crt",
            key.replace("PRIVATE KEY", "CERTIFICATE"),
            "bad certificate",
        ),
        ("ca.crt", String::new(), "no PEM certificate"),
    ];
    for (name, broken, cause) in cases {
        let good = read(name);
        fs::write(setup.path(name), broken).unwrap();
        let message = setup.refusal();
        assert_says(&message, &[&format!("{name}: "), cause]);
        assert!(!message.contains(key.lines().nth(1).unwrap()));
        fs::write(setup.path(name), good).unwrap();
    }
}

#[test]
#[ignore = "needs openssl"]
fn every_kind_of_key_is_served_with_its_chain() {
    let extensions = "[ca]\nbasicConstraints=CA:TRUE\n[server]\nsubjectAltName=DNS:localhost";
    let kinds = [
        (
            "genrsa -traditional -out server.key 2048",
            "BEGIN RSA PRIVATE",
        ),
        ("genpkey -algorithm RSA -out server.key", "BEGIN PRIVATE"),
        (
            "ecparam -genkey -name secp521r1 -out server.key",
            "BEGIN EC PRIVATE",
        ),
        (
            "ecparam -genkey -name prime256v1 -out server.key",
            "BEGIN EC PRIVATE",
        ),
        (
            "ecparam -genkey -name secp384r1 -out server.key",
            "BEGIN EC PARAMETERS",
        ),
        (
            "genpkey -algorithm ed25519 -out server.key",
            "BEGIN PRIVATE",
        ),
    ];
    for (generate, label) in kinds {
        let tls = SERVER_TLS.replace(" }", ", chain = 'pool' }");
        let setup = Setup::new(&listener("mqtt", &tls)).file("ext", extensions);
        let new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
        let sign = "x509 -req -in csr -extfile ext -extensions";
        for step in [
            &format!("req -x509 {new_key} -subj /CN=root -keyout ca.key -out ca.crt"),
            &format!("req {new_key} -subj /CN=middle -keyout middle.key -out csr"),
            &format!("{sign} ca -CA ca.crt -CAkey ca.key -out middle.crt"),
            generate,
            "req -new -key server.key -subj /CN=localhost -out csr",
            &format!("{sign} server -CA middle.crt -CAkey middle.key -out leaf.crt"),
        ] {
            openssl(&setup, step);
        }
        let read = |name| fs::read_to_string(setup.path(name)).unwrap();
        assert_says(&read("server.key"), &[label]);
        // The intermediate is in the certificate's own file, or among others in `tls.chain`.
        let [leaf, middle, root] = ["leaf.crt", "middle.crt", "ca.crt"].map(read);
        let (own, pool) = match label {
            "BEGIN PRIVATE" => (leaf + &middle, root),
            _ => (leaf, root + &middle),
        };
        let broker = setup.file("server.crt", own).file("pool", pool).start();
        for version in [&TLS12, &TLS13] {
            let tls = TlsClient::with_versions(&broker.path(""), None, &[version]);
            tls.dial(broker.address("mqtts"))
                .connect(&Connect::new(V5, ""));
        }
    }
}

#[test]
#[ignore = "needs openssl"]
fn keys_that_openssl_encrypted_are_reported_as_such() {
    for form in ["pkey -aes128", "ec -aes128"] {
        let setup = with_certificates(&listener("mqtt", &SERVER_TLS.replace("server.key", "k")));
        openssl(
            &setup,
            &format!("{form} -passout pass:secret -in server.key -out k"),
        );
        assert_says(&setup.refusal(), &["k: the key is encrypted"]);
    }
}

#[test]
#[ignore = "needs openssl and mosquitto_pub"]
fn a_version_1_certificate_serves_the_broker() {
    let setup = with_certificates(&listener("mqtt", MUTUAL_TLS));
    sign_as_version_1(&setup, "server", "127.0.0.1");
    let broker = setup.start();
    let publish = |user: &str| {
        let port = broker.address("mqtts").port();
        let arguments = format!(
            "-h 127.0.0.1 -p {port} --cafile ca.crt --cert {user}.crt --key {user}.key -q 1 -t a -n"
        );
        let mut command = Command::new("mosquitto_pub");
        command.current_dir(broker.path(""));
        output(command.args(arguments.split(' ')), "")
    };
    assert!(publish("ann").status.success());
}

#[test]
fn cert_keeps_keys_private_adds_users_to_its_ca_and_overwrites_nothing() {
    let broker = with_certificates(&listener("mqtt", MUTUAL_TLS)).start();
    let cert = |arguments: &[&str]| {
        let mut command = caddis();
        command.current_dir(broker.path(""));
        command.args(["cert", "--dir", "."]).args(arguments);
        command
    };
    let read_all =
        || ["ca.key", "server.key", "ann.key"].map(|n| fs::read(broker.path(n)).unwrap());
    let before = read_all();

    succeed(&mut cert(&["--client", "sensor 7.eu"]), "");
    let tls = TlsClient::new(&broker.path(""), Some("sensor 7.eu"));
    tls.dial(broker.address("mqtts"))
        .connect(&Connect::new(V5, ""));

    assert_says(
        &fail(&mut cert(&["--client", "ann"]), "", 1),
        &["ann.crt", "exists"],
    );
    assert_says(
        &fail(&mut cert(&["--host", "a.example"]), "", 1),
        &["server.crt"],
    );
    fail(&mut cert(&["--client", "../ann"]), "", 2);
    assert_eq!(read_all(), before);
    for name in ["ca.key", "server.key", "sensor 7.eu.key"] {
        let mode = fs::metadata(broker.path(name))
            .unwrap()
            .permissions()
            .mode();
        assert_eq!(mode & 0o077, 0, "{name}");
    }

    fs::copy(broker.path("ann.key"), broker.path("ca.key")).unwrap();
    assert_says(&fail(&mut cert(&["--client", "bob"]), "", 1), &["not a CA"]);
}

#[test]
#[ignore = "needs openssl"]
fn cert_satisfies_openssl_at_its_strictest() {
    let setup = Setup::new("");
    let arguments = ["cert", "--dir", ".", "--host", "broker.example"];
    succeed(caddis().current_dir(folder_of(&setup)).args(arguments), "");
    let verify = "verify -x509_strict -CAfile ca.crt -purpose";
    for name in ["-verify_hostname broker.example", "-verify_ip ::1"] {
        openssl(&setup, &format!("{verify} sslserver {name} server.crt"));
    }
    openssl(&setup, &format!("{verify} sslclient client.crt"));
}
