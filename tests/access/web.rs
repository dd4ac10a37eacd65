//! WebSocket, and what web pages may do.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use serde_json::json;

use crate::fixtures::{PASSWORD, *};
use crate::support::*;

type Socket = WebSocket<TcpStream>;

const FRIEND: &str = "https://app.example";
const STRANGER: &str = "https://elsewhere.example";

fn open(broker: &Broker, http: Http, path: &str, protocols: &str) -> Result<Socket, Response> {
    WebSocket::open(socket(broker.address("http")), http, path, protocols)
}

fn with_friend() -> String {
    listener("http", "allowed_origins = ['HTTPS://App.example:443/']")
}

#[test]
fn the_upgrade_is_answered_as_the_rfc_says() {
    let broker = Broker::start();
    let upgrade = broker
        .http()
        .header("Connection", "keep-alive, Upgrade")
        .header("Upgrade", "WebSocket")
        .header("Sec-WebSocket-Version", "13")
        .header("Sec-WebSocket-Key", "dGhlIHNhbXBsZSBub25jZQ==");
    let response = upgrade.get("/mqtt");
    let accept = response.header("Sec-WebSocket-Accept");
    assert_eq!(
        (response.status, accept),
        (101, Some("s3pPLMBiTxaQ9kYGzzhZRbK+xOo="))
    );
    assert_eq!(response.header("Sec-WebSocket-Protocol"), None);

    for name in ["Upgrade", "Connection"] {
        let response = upgrade.clone().header(name, "other").get("/mqtt");
        assert_eq!(response.status, 400, "{name}");
    }
    let response = upgrade.header("Sec-WebSocket-Version", "8").get("/mqtt");
    assert_eq!(
        (response.status, response.header("Sec-WebSocket-Version")),
        (400, Some("13"))
    );
    assert_says(&broker.http().get("/mqtt").body, &["WebSocket"]);

    for (path, offered, chosen) in [
        ("/", "mqtt", "mqtt"),
        ("/ws", "mqtt", "mqtt"),
        ("/any/other/path", "mqtt", "mqtt"),
        ("/mqtt?x", "chat, mqttv3.1", "mqttv3.1"),
    ] {
        let socket = open(&broker, broker.http(), path, offered).unwrap();
        assert_eq!(
            socket.response.header("Sec-WebSocket-Protocol"),
            Some(chosen)
        );
    }
    let refusal = open(&broker, broker.http(), "/mqtt", "chat").err().unwrap();
    assert_eq!(refusal.status, 400);
}

#[test]
fn an_upgrade_in_http_1_0_carries_mqtt_and_a_malformed_close_is_a_protocol_error() {
    let broker = Broker::start();
    for connection in ["Upgrade", "keep-alive, Upgrade"] {
        let mut socket = socket(broker.address("http"));
        let request = format!(
            "GET /ws HTTP/1.0\r\nConnection: {connection}\r\nUpgrade: websocket\r\n\
             Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n"
        );
        let connect = b"\x82\x8E\0\0\0\0\x10\x0c\0\x04MQTT\x04\x02\0\0\0\0";
        socket
            .write_all(&[request.as_bytes(), connect].concat())
            .unwrap();
        let mut answer = Vec::new();
        while !answer.ends_with(b"\r\n\r\n\x82\x04\x20\x02\0\0") {
            let mut byte = [0];
            socket.read_exact(&mut byte).unwrap();
            answer.extend(byte);
        }
        assert_says(
            &String::from_utf8_lossy(&answer),
            &[" 101 ", "connection: Upgrade\r\n"],
        );

        let mut close = [0; 4];
        socket.write_all(b"\x88\x81\0\0\0\0\x03").unwrap();
        socket.read_exact(&mut close).unwrap();
        assert_eq!(close, [0x88, 2, 0x03, 0xEA]);
    }
}

#[test]
fn a_request_is_answered_after_a_half_close_and_a_wait_is_not_kept_for_a_client_that_has_gone() {
    let send = |broker: &Broker, requests: &str| {
        let (mut socket, mut answer) = (socket(broker.address("http")), String::new());
        socket.write_all(requests.as_bytes()).unwrap();
        socket.shutdown(Shutdown::Write).unwrap();
        socket.read_to_string(&mut answer).unwrap();
        answer
    };
    let broker = Broker::start();
    let put = "PUT /v1/kv/keys/k HTTP/1.1\r\nContent-Length: 1\r\n\r\n7";
    assert_says(&send(&broker, put), &["200 OK"]);
    assert_eq!(send(&broker, &put.repeat(3)).matches("200 OK").count(), 3);
    assert_says(
        &send(&broker, "GET /v1/kv/keys/k HTTP/1.0\r\n\r\n"),
        &["\"value\":7"],
    );
    assert_eq!(send(&broker, ""), "");

    let broker = Broker::with_config("[limits]\nconnect_timeout = '1s'");
    assert_eq!(
        send(&broker, "GET /v1/kv/keys/k?waitVersion=0 HTTP/1.1\r\n\r\n"),
        ""
    );
    eventually("the wait has ended", || {
        (broker.metric("caddis_waits") == 0.0).then_some(())
    });
}

#[test]
fn frames_are_only_a_byte_stream() {
    let broker = Broker::start();
    let mut socket = open(&broker, broker.http(), "/mqtt", "mqtt").unwrap();
    let mut connect = Vec::new();
    mqtt::client::connect(&mut connect, &Connect::new(V311, "c"));
    let (last, start) = connect.split_last().unwrap();
    socket.send_frame(Socket::BINARY, &[]).unwrap();
    for &byte in start {
        socket.send_frame(Socket::CONTINUATION, &[byte]).unwrap();
    }
    socket
        .send_frame(Socket::FINAL | Socket::PING, b"there?")
        .unwrap();
    assert_eq!(
        socket.read_frame().unwrap(),
        (Socket::PONG, b"there?".to_vec())
    );

    let pingreq_and_a_half = [*last, 0xC0, 0, 0xC0];
    let opcode = Socket::FINAL | Socket::CONTINUATION;
    socket.send_frame(opcode, &pingreq_and_a_half).unwrap();
    socket.write_all(&[0]).unwrap();
    let mut answers = [0; 8];
    socket.read_exact(&mut answers).unwrap();
    assert_eq!(answers, [0x20, 2, 0, 0, 0xD0, 0, 0xD0, 0]);

    socket
        .send_frame(Socket::FINAL | Socket::CLOSE, &[])
        .unwrap();
    assert_eq!(socket.read_frame().unwrap().0, Socket::CLOSE);
}

#[test]
fn a_text_frame_closes_the_connection() {
    let broker = Broker::start();
    let mut socket = open(&broker, broker.http(), "/mqtt", "mqtt").unwrap();
    socket
        .send_frame(Socket::FINAL | Socket::TEXT, b"hi")
        .unwrap();
    let protocol_error = 1002_u16.to_be_bytes().to_vec();
    assert_eq!(
        socket.read_frame().unwrap(),
        (Socket::CLOSE, protocol_error)
    );
    broker.wait_for_log(&["binary"]);
}

#[test]
fn a_page_from_another_origin_cannot_use_an_open_listener() {
    let broker = Broker::with_config(&with_friend());
    let port = broker.address("http").port();
    let lookalikes = [
        STRANGER,
        "null",
        "http://app.example",
        "https://app.example.elsewhere.example",
        "http://127.0.0.1:1",
        &format!("http://127.0.0.1:{port}.elsewhere.example"),
    ];
    for origin in lookalikes {
        let page = broker.http().header("Origin", origin);
        let response = page.send("PUT", "/v1/kv/keys/k", "1");
        assert_eq!(response.json()["error"]["code"], "forbidden", "{origin}");
        assert_eq!(response.header("Access-Control-Allow-Origin"), None);
        assert_eq!(
            open(&broker, page, "/mqtt", "mqtt").err().unwrap().status,
            403
        );
    }
    let image = broker.http().header("Sec-Fetch-Site", "cross-site");
    assert_eq!(image.clone().get("/v1/kv/keys/k").status, 403);
    assert_eq!(
        image
            .header("Sec-Fetch-Dest", "document")
            .get("/healthz")
            .status,
        200
    );
    assert_eq!(
        broker.http().request("kv/get", json!({"key": "k"}))["exists"],
        false
    );

    for origin in [FRIEND, &broker.url("http")] {
        let page = broker.http().header("Origin", origin);
        assert_eq!(page.send("PUT", "/v1/kv/keys/k", "1").status, 200);
        websocket(broker.address("http"), page).connect(&Connect::new(V5, ""));
    }
}

#[test]
fn an_allowed_page_gets_its_preflight_without_a_login_and_can_read_refusals() {
    let broker = guarded(&with_friend(), &["ann"], "").start();
    let page = broker.http().header("Origin", FRIEND);
    let preflight = page
        .clone()
        .header("Access-Control-Request-Method", "PUT")
        .header("Access-Control-Request-Headers", "authorization")
        .send("OPTIONS", "/v1/kv/keys/k", "");
    assert_eq!(preflight.status, 204);
    assert_eq!(
        preflight.header("Access-Control-Allow-Headers"),
        Some("authorization")
    );
    assert_says(
        preflight.header("Access-Control-Allow-Methods").unwrap(),
        &["PUT"],
    );
    for response in [preflight, page.get("/v1/kv/keys/k")] {
        assert_eq!(response.header("Access-Control-Allow-Origin"), Some(FRIEND));
    }
}

#[test]
fn a_page_from_another_origin_may_open_a_websocket_with_a_password_only() {
    let broker = guarded("allow_anonymous = true", &["ann"], "").start();
    // A browser adds a cached Basic login to any page's request.
    let page = broker
        .http()
        .header("Origin", STRANGER)
        .login("ann", PASSWORD);
    let dial = || websocket(broker.address("http"), page.clone());
    dial().connect(&login("ann", ""));
    for connect in [Connect::new(V5, ""), login("", "")] {
        let refusal = dial().try_connect(&connect).unwrap_err();
        assert_eq!(refusal.reason, Reason::NOT_AUTHORIZED);
    }
    assert_eq!(page.send("POST", "/v1/kv/list", "").status, 403);
}

#[test]
fn a_loopback_listener_that_needs_no_login_answers_only_to_a_loopback_host() {
    let status = |broker: &Broker, host| broker.http().header("Host", host).get("/healthz").status;
    let anonymous = guarded("allow_anonymous = true", &[], "").start();
    for broker in [Broker::start(), anonymous] {
        for host in [
            "localhost",
            "LOCALHOST:8083",
            "app.localhost",
            "127.0.0.2:1",
            "[::1]:8083",
        ] {
            assert_eq!(status(&broker, host), 200, "{host}");
        }
        for host in [
            "rebound.example",
            "localhost.rebound.example",
            "127.0.0.1.example",
            "",
        ] {
            assert_eq!(status(&broker, host), 403, "{host}");
        }
        let rebound = broker.http().header("Host", "rebound.example");
        let rebound = rebound.header("Origin", "http://rebound.example");
        assert_eq!(
            open(&broker, rebound, "/mqtt", "mqtt")
                .err()
                .unwrap()
                .status,
            403
        );
    }
    assert_eq!(status(&guarded("", &[], "").start(), "proxy.example"), 200);
}
