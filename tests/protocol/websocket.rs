//! MQTT over WebSocket, where frames are only a byte stream.

use std::net::TcpStream;

use crate::*;

type Socket = WebSocket<TcpStream>;

/// `prepare` may use the WebSocket before the client does.
fn dial(broker: &Broker, path: &str, offer: &str, prepare: impl FnOnce(&mut Socket)) -> Client {
    Client::over(broker.address("http"), |tcp| {
        let mut socket = WebSocket::open(tcp, broker.http(), path, offer).unwrap();
        prepare(&mut socket);
        socket
    })
}

#[test]
fn both_paths_and_both_subprotocols_carry_mqtt() {
    let broker = Broker::start();
    let mut tcp = subscriber(&broker, "tcp", "up", 2);
    for (path, offer, chosen, version) in [
        ("/mqtt", "mqtt", "mqtt", V5),
        ("/", "mqttv3.1", "mqttv3.1", V31),
        ("/mqtt", "chat, mqtt", "mqtt", V311),
    ] {
        let mut web = dial(&broker, path, offer, |socket| {
            assert_eq!(
                socket.response.header("Sec-WebSocket-Protocol"),
                Some(chosen)
            );
        });
        web.connect(&Connect::new(version, "web"));
        web.subscribe("down", 2);
        for payload in [bulky(1, 1), bulky(2, 300_000)] {
            web.publish("up", &payload, 2);
            tcp.expect([&payload]);
            tcp.publish("down", &payload, 2);
            web.expect([&payload]);
        }
    }
}

#[test]
fn frames_may_split_and_join_packets_anywhere() {
    let broker = Broker::start();
    let mut watcher = subscriber(&broker, "watcher", "t", 1);
    let mut bytes = Vec::new();
    mqtt::client::connect(&mut bytes, &Connect::new(V5, "web"));
    for payload in numbers(0..3) {
        mqtt::client::encode(&mut bytes, V5, &Packet::Publish(message("t", &payload, 0)));
    }
    let whole = Socket::FINAL | Socket::BINARY;
    for frame_len in [1, 5, bytes.len()] {
        let _web = dial(&broker, "/mqtt", "mqtt", |socket| {
            for piece in bytes.chunks(frame_len) {
                socket.send_frame(whole, piece).unwrap();
                socket.send_frame(whole, &[]).unwrap();
            }
        });
        watcher.expect(numbers(0..3));
    }

    let _web = dial(&broker, "/mqtt", "mqtt", |socket| {
        socket.send_frame(Socket::BINARY, &bytes[..7]).unwrap();
        socket
            .send_frame(Socket::FINAL | Socket::PING, b"?")
            .unwrap();
        assert_eq!(socket.read_frame().unwrap(), (Socket::PONG, b"?".into()));
        socket
            .send_frame(Socket::FINAL | Socket::CONTINUATION, &bytes[7..])
            .unwrap();
    });
    watcher.expect(numbers(0..3));
}

#[test]
fn a_text_frame_or_a_close_frame_ends_the_connection_and_publishes_the_will() {
    let broker = Broker::start();
    let mut watcher = subscriber(&broker, "watcher", "gone", 1);
    for (opcode, payload) in [(Socket::TEXT, &b"hello"[..]), (Socket::CLOSE, b"\x03\xE8")] {
        let mut web = dial(&broker, "/mqtt", "mqtt", |socket| {
            let mut connect = Vec::new();
            mqtt::client::connect(&mut connect, &with_will(V5, "web", 0));
            socket
                .send_frame(Socket::FINAL | Socket::BINARY, &connect)
                .unwrap();
            assert_eq!(socket.read_frame().unwrap().1[0], 0x20);
            socket.send_frame(Socket::FINAL | opcode, payload).unwrap();
        });
        watcher.expect(["web"]);
        web.expect_close();
    }
}
