//! Listeners on Unix sockets.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use crate::fixtures::*;
use crate::support::*;

fn on_socket(protocol: &str, path: &str, more: &str) -> String {
    listener(protocol, more).replace("127.0.0.1:0", &format!("unix:{path}"))
}

fn open(path: &Path) -> UnixStream {
    let socket = UnixStream::connect(path).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

#[track_caller]
fn assert_connects(mut stream: impl Read + Write) {
    let mut connack = [0; 4];
    stream
        .write_all(b"\x10\x0c\0\x04MQTT\x04\x02\0\0\0\0")
        .unwrap();
    stream.read_exact(&mut connack).unwrap();
    assert_eq!(&connack, b"\x20\x02\0\0");
}

#[test]
fn a_socket_serves_either_protocol_to_its_owner_and_group_and_outlasts_no_broker() {
    let proxied = "proxy_protocol = true\ntrusted_proxies = ['127.0.0.1']";
    let sockets = [("mqtt", "m", ""), ("http", "h", ""), ("mqtt", "p", proxied)];
    let config = sockets.map(|(protocol, path, more)| on_socket(protocol, path, more));
    let mut broker = Broker::with_config(&config.concat());
    assert_says(&broker.stdout(), &["listening on mqtt://unix:m"]);
    broker.restart();

    assert_connects(open(&broker.path("m")));
    let http = Http::new(([127, 0, 0, 1], 80).into());
    assert_connects(WebSocket::open(open(&broker.path("h")), http, "/", "mqtt").unwrap());
    let mut proxy = open(&broker.path("p"));
    proxy.write_all(b"PROXY UNKNOWN\r\n").unwrap();
    assert_connects(proxy);
    let mode = fs::metadata(broker.path("m")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o660);

    broker.stop();
    assert!(!broker.path("m").exists());
}

#[test]
fn neither_a_live_socket_nor_another_file_is_replaced() {
    let broker = Broker::with_config(&on_socket("mqtt", "m", ""));
    for name in ["m", "caddis.toml"] {
        let second = Setup::new(&on_socket("mqtt", broker.path(name).to_str().unwrap(), ""));
        assert_says(&second.refusal(), &[name, "Another program listens there"]);
    }
    assert!(broker.path("caddis.toml").is_file());
    assert_connects(open(&broker.path("m")));

    let nowhere = Setup::new(&on_socket("mqtt", "no/m", ""));
    assert_says(&nowhere.refusal(), &["unix:no/m", "folder must exist"]);
    let twice = Setup::new(&on_socket("mqtt", "m", "").repeat(2));
    assert_says(&twice.refusal(), &["overlap"]);
}
