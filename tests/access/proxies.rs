//! Clients behind proxies. Each comes from a loopback address of its own, which only Linux has.

use std::fs;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::process::Command;

use serde_json::json;
use socket2::{Domain, Socket, Type};

use crate::fixtures::{PASSWORD, *};
use crate::support::manual::blocks;
use crate::support::*;

const PAGE: &str = include_str!("../../docs/proxies.md");
const BEHIND_PROXY: &str = "proxy_protocol = true\ntrusted_proxies = ['127.0.0.0/30']";
const ONE_EACH: &str = "[log]\nlevel = 'debug'\n[limits]\nmax_connections_per_address = 1\n";

fn loopback(host: u8, port: u16) -> SocketAddr {
    (Ipv4Addr::new(127, 0, 0, host), port).into()
}

fn socket_from(host: u8, address: SocketAddr) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&loopback(host, 0).into()).unwrap();
    socket.connect(&address.into()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.into()
}

fn header(client: &str) -> String {
    format!("PROXY TCP4 {client} 127.0.0.1 4321 1883\r\n")
}

fn proxied(address: SocketAddr, header: &str) -> TcpStream {
    let mut socket = socket(address);
    socket.write_all(header.as_bytes()).unwrap();
    socket
}

#[test]
fn limits_and_the_core_see_the_address_in_a_proxy_header() {
    let broker = Broker::with_config(&format!("{ONE_EACH}{}", listener("mqtt", BEHIND_PROXY)));
    let connect = |client: &str| {
        let socket = proxied(broker.address("mqtt"), &header(client));
        let mut client = Client::on(socket, |socket| socket);
        client.try_connect(&Connect::new(V5, "")).map(|()| client)
    };
    let mut held = ["192.0.2.1", "192.0.2.2"].map(|client| connect(client).unwrap());
    let id = held[1].client_id.clone();
    let session = held[0].request("session/get", json!({"clientId": id}));
    assert_says(&session.to_string(), &["192.0.2.2:4321"]);
    let refusal = connect("192.0.2.1").err().unwrap();
    assert_eq!(refusal.reason, Reason::QUOTA_EXCEEDED);
    broker.wait_for_log(&["192.0.2.1:4321", "max_connections_per_address"]);
    broker.wait_for_log(&["no [auth]", "admin"]);
}

#[test]
fn a_header_is_demanded_and_believed_only_from_trusted_proxies() {
    let config = "[limits]\nconnect_timeout = '1s'\n".to_owned() + &listener("mqtt", BEHIND_PROXY);
    let broker = Broker::with_config(&config);
    for (host, header, cause) in [
        (4, header("192.0.2.1"), "not in its trusted_proxies"),
        (1, String::new(), "does not start with a valid PROXY header"),
        (
            2,
            header("nowhere"),
            "does not start with a valid PROXY header",
        ),
        (3, "PROXY TCP4 ".to_owned(), "no PROXY header in time"),
    ] {
        let mut client = Client::on(socket_from(host, broker.address("mqtt")), |it| it);
        let mut bytes = header.into_bytes();
        mqtt::client::connect(&mut bytes, &Connect::new(V311, "c"));
        client.send_bytes(&bytes);
        assert_eq!(client.read(), None);
        broker.wait_for_log(&["refused", &format!("127.0.0.{host}:"), cause]);
    }
}

#[test]
fn a_header_that_is_not_expected_is_named_on_every_kind_of_listener() {
    let kinds = [
        ("mqtt", ""),
        ("mqtt", SERVER_TLS),
        ("http", ""),
        ("http", SERVER_TLS),
    ];
    let setup = Setup::new(
        &kinds
            .map(|(protocol, tls)| listener(protocol, tls))
            .concat(),
    );
    make_certificates(&folder_of(&setup));
    let broker = setup.start();
    for scheme in ["mqtt", "mqtts", "http", "https"] {
        for header in [&header("192.0.2.1"), "\r\n\r\n\0\r\nQUIT\n \0\0\0"] {
            let socket = proxied(broker.address(scheme), header);
            let peer = socket.local_addr().unwrap().to_string();
            broker.wait_for_log(&[&peer, "a PROXY header arrived", "proxy_protocol"]);
        }
    }
}

#[test]
fn each_request_has_the_address_that_a_trusted_proxy_forwards() {
    let config =
        listener("http", "trusted_proxies = ['127.0.0.1']") + &listener("http", BEHIND_PROXY);
    let broker = guarded(&format!("{ONE_EACH}{config}"), &["ann"], "").start();
    let [forwarding, passing] = broker.addresses("http")[..] else {
        panic!("there are two listeners");
    };
    let from = |client: &str| Http::new(forwarding).header("X-Forwarded-For", client);
    let guess = |socket: &mut TcpStream, user: &str, forwarded: &str| {
        let http = from(forwarded).header("Connection", "keep-alive");
        http.login(user, "wrong")
            .send_over(socket, "GET", "/metrics", "")
            .status
    };

    let mut held = websocket(forwarding, from("192.0.2.1"));
    held.connect(&login("ann", "c"));
    broker.wait_for_log(&["connected", "192.0.2.1:0"]);
    let shared = &mut socket(forwarding);
    assert_eq!(guess(shared, "bob", "192.0.2.2"), 401);
    assert_eq!(guess(shared, "cat", "192.0.2.2, 192.0.2.3"), 401);
    assert_eq!(guess(shared, "dan", "192.0.2.1"), 429);
    assert_eq!(
        guess(&mut socket_from(9, forwarding), "eve", "192.0.2.1"),
        401
    );
    let through = &mut proxied(passing, &header("127.0.0.2"));
    assert_eq!(guess(through, "fay", "192.0.2.1"), 401);
    for (user, peer) in [
        ("bob", "192.0.2.2:0"),
        ("cat", "192.0.2.3:0"),
        ("eve", "127.0.0.9:"),
        ("fay", "127.0.0.2:4321"),
    ] {
        broker.wait_for_log(&["refused", user, peer]);
    }
}

#[test]
fn a_wrong_password_sends_only_its_own_address_to_the_queue_of_logins() {
    let config = "[limits]\nconnect_timeout = '2s'\n".to_owned()
        + &listener("mqtt", BEHIND_PROXY)
        + &listener("http", "trusted_proxies = ['127.0.0.1']");
    let endless = entry("slow", "").replace("$7$1$", "$7$2000000000$");
    let setup = guarded(&config, &[], "").file("passwd", endless);
    // A hash of one round would need no turn.
    let options = ["ann", "--iterations", "2"];
    let mut passwd = caddis();
    passwd.arg("passwd").arg(setup.path("passwd")).args(options);
    succeed(&mut passwd, PASSWORD);
    let broker = setup.start();
    let dial = |client| Client::on(proxied(broker.address("mqtt"), &header(client)), |it| it);
    let status = |client, password| {
        let http = broker.http().header("X-Forwarded-For", client);
        let socket = &mut socket(broker.address("http"));
        (http
            .login("ann", password)
            .send_over(socket, "GET", "/metrics", ""))
        .status
    };
    let (guesser, other) = ("192.0.2.1", "192.0.2.2");
    assert_eq!(status(other, PASSWORD), 200);
    assert_eq!(status(guesser, "wrong"), 401);

    // These take every hashing thread for good.
    let mut flood = [(); 8].map(|()| dial("192.0.2.3"));
    (flood.iter_mut()).for_each(|it| it.send_connect(&login("slow", "")));
    (flood.iter_mut()).for_each(|it| it.expect_disconnect(Reason::SERVER_BUSY));

    let mut queued = dial(guesser);
    queued.send_connect(&login("ann", ""));
    assert_eq!(status(guesser, PASSWORD), 503);
    queued.expect_disconnect(Reason::SERVER_BUSY);
    assert_eq!(status(other, PASSWORD), 200);
    dial(other).connect(&login("ann", ""));
}

#[test]
fn settings_that_would_do_nothing_stop_the_start() {
    let crl = SERVER_TLS.replace(" }", ", crl = 'ca.crl' }");
    for (protocol, keys, parts) in [
        (
            "http",
            "proxy_protocol = true",
            ["trusted_proxies", "missing"],
        ),
        (
            "mqtt",
            "trusted_proxies = ['::1']",
            ["trusted_proxies", "proxy_protocol"],
        ),
        (
            "http",
            "trusted_proxies = ['10.0.0.0/33']",
            ["trusted_proxies", "10.0.0.0/33"],
        ),
        ("mqtt", &crl, ["tls.crl", "client_ca"]),
    ] {
        assert_says(&Setup::new(&listener(protocol, keys)).refusal(), &parts);
    }
}

/// The manual's broker and proxy. The proxy's ports become its addresses 127.0.0.11 to 14.
fn behind_haproxy() -> (Broker, Peer) {
    const PORTS: [u16; 4] = [1883, 8883, 8083, 8885];
    let config = blocks(PAGE, "toml")
        .next()
        .unwrap()
        .replace("10.0.0.2", "127.0.0.1");
    let any_port = |text: String, port| text.replace(&format!("10.0.0.5:{port}"), "127.0.0.1:0");
    let setup = Setup::new(&(PORTS.into_iter().fold(config, any_port) + ONE_EACH));
    let cert = ["cert", "--rsa", "--client", "ann", "--dir"];
    succeed(caddis().args(cert).arg(folder_of(&setup)), "");
    let pem = ["server.crt", "server.key"].map(|it| fs::read(setup.path(it)).unwrap());
    let broker = (setup
        .file("server.pem", pem.concat())
        .file("passwd", passwords(&["ann"])))
    .start();

    let proxy = Peer::start("haproxy", "as the polling mechanism", |command, port| {
        let mut config = String::from_iter(blocks(PAGE, "haproxy"));
        for (theirs, scheme) in PORTS.into_iter().zip(["mqtt", "mqtts", "http"]) {
            let address = format!("{} source 127.0.0.1", broker.address(scheme));
            config = config.replace(&format!("10.0.0.5:{theirs}"), &address);
        }
        for (theirs, host) in PORTS.into_iter().zip(11..) {
            config = config.replace(
                &format!("bind :{theirs}"),
                &format!("bind {}", loopback(host, port)),
            );
        }
        fs::write(broker.path("haproxy.cfg"), config).unwrap();
        command
            .args(["-d", "-n", "64", "-f", "haproxy.cfg"])
            .current_dir(broker.path(""));
    });
    // HAProxy prints that line before it binds its addresses.
    for host in 11..=14 {
        eventually("HAProxy listens", || {
            TcpStream::connect(loopback(host, proxy.port)).ok()
        });
    }
    (broker, proxy)
}

#[test]
#[ignore = "needs haproxy and openssl"]
fn haproxy_as_in_the_manual_gives_each_clients_address_and_lets_old_devices_in() {
    let (broker, proxy) = behind_haproxy();
    let front = |host| loopback(host, proxy.port);
    let tls = TlsClient::new(&broker.path(""), Some("ann"));
    let forged = Http::new(front(13)).header("X-Forwarded-For", "192.0.2.1");
    let dial = |from, way| {
        let socket = socket_from(from, front(way));
        match way {
            11 => Client::on(socket, |socket| socket),
            12 => Client::on(socket, |socket| tls.wrap(socket)),
            _ => Client::on(socket, |it| {
                WebSocket::open(it, forged.clone(), "/mqtt", "mqtt").unwrap()
            }),
        }
    };
    let mut held = Vec::new();
    for way in 11..=13 {
        let mut client = dial(way + 10, way);
        client.connect(&login("ann", ""));
        assert_round_trip(&mut client, &[7; 100_000]);
        broker.wait_for_log(&["connected", &format!("127.0.0.{}:", way + 10)]);
        held.push(client);
    }
    for (from, way) in [(22, 11), (23, 12)] {
        let refusal = dial(from, way).try_connect(&login("ann", "")).unwrap_err();
        assert_eq!(refusal.reason, Reason::QUOTA_EXCEEDED);
    }
    let response = forged.send_over(&mut socket_from(21, front(13)), "GET", "/healthz", "");
    assert_eq!(response.status, 429);

    let mut packets = Vec::new();
    mqtt::client::connect(
        &mut packets,
        &Connect {
            version: V311,
            ..login("ann", "modem")
        },
    );
    mqtt::client::encode(
        &mut packets,
        V311,
        &Packet::Publish(message("round/trip", &"old", 0)),
    );
    fs::write(broker.path("packets"), [&packets[..], b"\xE0\0"].concat()).unwrap();
    let modem = "openssl s_client -quiet -tls1 -cipher AES128-SHA:@SECLEVEL=0 -bind 127.0.0.24:0";
    let script = format!("{modem} -connect {} < packets", front(14));
    output(
        Command::new("sh")
            .args(["-c", &script])
            .current_dir(broker.path("")),
        "",
    );
    assert_eq!(held[2].receive().text(), "old");
    broker.wait_for_log(&["connected", "modem", "127.0.0.24:"]);
}
