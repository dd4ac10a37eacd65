//! Usage, logins, TLS and failures to connect.

use std::io::Read;
use std::net::{TcpListener, TcpStream};

use super::*;

fn run_alone(args: &[&str]) -> Finished {
    Running::start(caddis().args(args)).finish()
}

#[test]
fn every_command_has_an_example_in_its_help() {
    let commands = "pub, sub, request, kv, kv get, kv set, kv delete, kv list, kv wait, service, service register, \
        service list, room, room list, session, session list, session get, session seek, session delete, \
        serve, check, passwd, cert, import, data, completions";
    for command in commands.split(", ") {
        let help = Running::start(caddis().args(command.split(' ')).arg("--help"))
            .finish()
            .ok()
            .concat();
        assert!(help.contains(&format!("  caddis {command}")), "{help}");
    }
}

#[test]
fn wrong_usage_exits_2() {
    let broker = Broker::start();
    for (args, cause) in [
        (&["pub", "a/#", "x"][..], "a/#"),
        (&["pub", "a", "x", "-q", "3"], "0, 1 or 2"),
        (&["sub", "a/#/b"], "a/#/b"),
        (&["sub", "a", "--from", "yesterday"], "earliest"),
        (&["sub", "a", "--durable"], "--client-id"),
        (&["kv", "wait", "k", "--timeout", "NaN"], "seconds"),
        (&["kv", "list", "--url", "localhost"], "mqtt://HOST"),
        (&["kv", "list", "--ca", "ca.crt"], "mqtts://"),
        (&["kv", "list", "-i", "a+b"], "--reply-topic"),
    ] {
        run(&broker, args).fails(2, cause);
    }
}

#[test]
fn a_password_is_never_repeated() {
    let refused =
        run_alone(&["kv", "list", "--url", "mqtt://ann:hunter2@127.0.0.1"]).fails(2, "--user");
    assert!(!refused.stderr.contains("hunter2"));
    let help = Running::start(
        caddis()
            .args(["pub", "--help"])
            .env("CADDIS_PASSWORD", "hunter2"),
    );
    assert!(!help.finish().ok().concat().contains("hunter2"));
}

#[test]
fn a_failure_to_connect_names_the_address() {
    let mut broker = Broker::start();
    let wrong_port = format!("mqtt://{}", broker.address("http"));
    run(&broker, &["pub", "t", "x", "--url", &wrong_port]).fails(1, &wrong_port);
    broker.stop();
    run(&broker, &["pub", "t", "x"]).fails(1, &format!("cannot connect to {}", broker.url("mqtt")));
}

/// A `sub` that has been let in, and the broker's end of its connection.
fn subscriber_with_socket(start: impl FnOnce(&mut Command) -> Running) -> (Running, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("mqtt://{}", listener.local_addr().unwrap());
    let subscriber = start(caddis().args(["sub", "t", "--keepalive", "1", "--url", &url]));
    let (mut socket, _) = listener.accept().unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let connack = [0x20, 3, 0, 0, 0];
    socket.write_all(&connack).unwrap();
    (subscriber, socket)
}

#[test]
fn a_broker_that_falls_silent_is_given_up() {
    let (subscriber, _socket) = subscriber_with_socket(Running::start);
    subscriber.finish().fails(1, "stopped answering");
}

#[test]
fn a_sub_whose_output_is_not_read_pings_acknowledges_nothing_and_can_be_stopped() {
    const PUBACK: u8 = 0x40;
    const PINGREQ: u8 = 0xC0;
    let (_unread, pipe) = std::io::pipe().unwrap();
    let (subscriber, mut socket) = subscriber_with_socket(|command| Running {
        child: command.stdout(pipe).stderr(Stdio::piped()).spawn().unwrap(),
        lines: mpsc::channel().1,
    });
    // A QoS 1 message of 2 MiB, which no pipe holds.
    let mut publish = vec![0x32, 0x80, 0x80, 0x80, 1, 0, 1, b't', 0, 1, 0];
    publish.resize(5 + (2 << 20), b'x');
    socket.write_all(&publish).unwrap();

    let mut sent = Vec::new();
    while !sent.contains(&PINGREQ) {
        assert_eq!((&socket).take(1).read_to_end(&mut sent).unwrap(), 1);
    }
    subscriber.interrupt().ok();
    socket.read_to_end(&mut sent).unwrap();
    assert!(!sent.contains(&PUBACK), "{sent:?}");
}

#[test]
fn a_login_gets_what_the_acl_grants() {
    let setup = Setup::new("[auth]\npassword_file = \"passwd\"\nacl_file = \"acl\"").file(
        "acl",
        "pattern readwrite reply/%c\npattern readwrite $kv/%u/#",
    );
    let mut passwd = caddis();
    passwd
        .arg("passwd")
        .arg(setup.path("passwd"))
        .args(["ann", "--iterations", "1"]);
    Running::start(&mut passwd).input("sésame\n").finish().ok();
    let broker = setup.start();
    let as_ann = |args| {
        Running::start(
            command(&broker, args)
                .env("CADDIS_USER", "ann")
                .env("CADDIS_PASSWORD", "sésame"),
        )
        .finish()
    };

    run(&broker, &["kv", "list"]).fails(1, "refused the connection");
    as_ann(&["kv", "list", "-P", "wrong"]).fails(1, "refused the connection");
    as_ann(&["kv", "set", "ann/a", "1"]).ok();
    as_ann(&["kv", "set", "bob/a", "1"]).fails(1, "forbidden");
    as_ann(&["session", "list"]).fails(1, "forbidden");
    as_ann(&["kv", "list", "--reply-topic", "elsewhere"]).fails(1, "\"elsewhere\"");
}

#[test]
fn tls_checks_the_server_and_presents_a_certificate() {
    let setup = Setup::new(
        r#"[[listener]]
        protocol = "mqtt"
        bind = "127.0.0.1:0"
        tls = { cert = "certs/server.crt", key = "certs/server.key", client_ca = "certs/ca.crt" }"#,
    );
    let certs = setup.path("certs");
    Running::start(
        caddis()
            .args(["cert", "--client", "ann", "--dir"])
            .arg(&certs),
    )
    .finish()
    .ok();
    let broker = setup.start();
    let url = broker.url("mqtts");
    let with = |files: &str| {
        let mut command = caddis();
        command
            .current_dir(&certs)
            .args(["pub", "t", "x", "--url", &url])
            .args(files.split(' '));
        Running::start(&mut command).finish()
    };
    with("--ca ca.crt --cert ann.crt --key ann.key").ok();
    with("--cert ann.crt --key ann.key").fails(1, "UnknownIssuer");
    with("--ca ca.crt").fails(1, &url);
    with("--ca ca.crt --cert ann.crt").fails(2, "--key");
    with("--ca missing.crt").fails(1, "missing.crt");
}
