//! Each limit, against a broker whose memory is capped: going past it is refused by name, and
//! other clients go on.

use std::io::{Read, Write};
use std::time::Instant;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::json;

use crate::fixtures::*;
use crate::support::*;

const MIB: usize = 1 << 20;
/// How far the broker may grow. Its size at rest is mostly thread stacks that it never touches.
const MEMORY_CAP: usize = 96 * MIB;

/// `config` continues the `[limits]` table.
fn with_limits(config: &str) -> Setup {
    Setup::new(&format!("[storage]\nsync = '1s'\n[limits]\n{config}"))
}

fn capped(config: &str) -> Broker {
    start_capped(with_limits(config))
}

/// The broker starts under the open-file limits that `ulimit` sets.
fn capped_after(ulimit: &str) -> Broker {
    let script = format!("set -e\n{ulimit}\nexec \"$@\"");
    start_capped(with_limits("").file("run.sh", script).under("sh run.sh"))
}

fn start_capped(setup: Setup) -> Broker {
    let broker = setup.start();
    let cap = broker.memory("VmData") + MEMORY_CAP as u64;
    set_limit(&broker, Resource::Data, cap, cap);
    broker
}

/// Returns the soft limit that was in force.
fn set_limit(broker: &Broker, resource: Resource, soft: u64, hard: u64) -> Option<u64> {
    let pid = Pid::from_raw(broker.pid().cast_signed());
    let (current, maximum) = (Some(soft), Some(hard));
    prlimit(pid, resource, Rlimit { current, maximum })
        .unwrap()
        .current
}

#[track_caller]
fn assert_refused(answer: &Answer, reason: Reason, limit: &str) {
    assert_eq!(answer.reason, reason, "{answer:?}");
    assert_says(answer.why.as_deref().unwrap_or_default(), &[limit]);
}

/// Waits until there is room again.
fn reconnect(broker: &Broker) -> Client {
    eventually("a connection is admitted", || {
        let mut client = broker.dial();
        client.send_connect(&Connect::new(V5, ""));
        matches!(client.read(), Some(Reply::Accepted(_))).then_some(client)
    })
}

#[test]
fn connections_of_every_kind_count_in_all_and_by_address() {
    for limit in ["max_connections", "max_connections_per_address"] {
        let broker = capped(&format!("{limit} = 3"));
        let mut over_websocket = websocket(broker.address("http"), broker.http());
        over_websocket.connect(&Connect::new(V5, ""));
        let mut admitted = vec![over_websocket, broker.client("a"), broker.client("b")];

        let refusal = broker
            .dial()
            .try_connect(&Connect::new(V5, ""))
            .unwrap_err();
        assert_refused(
            &refusal,
            Reason::QUOTA_EXCEEDED,
            &format!("limits.{limit})"),
        );
        let refusal = broker
            .dial()
            .try_connect(&Connect::new(V311, ""))
            .unwrap_err();
        assert_eq!(refusal.reason, Reason::SERVER_UNAVAILABLE);
        let response = broker.http().get("/healthz");
        assert_eq!(response.status, 429);
        assert_says(&response.body, &[limit]);

        admitted.iter_mut().for_each(Client::ping);
        admitted.remove(0).disconnect();
        reconnect(&broker).ping();
    }
}

#[test]
fn a_connection_that_dawdles_is_closed_at_every_stage() {
    let listeners = [
        ("mqtt", ""),
        ("mqtt", SERVER_TLS),
        ("http", ""),
        ("http", SERVER_TLS),
    ];
    let listeners = listeners
        .map(|(protocol, tls)| listener(protocol, tls))
        .concat();
    let setup = with_limits(&format!("connect_timeout = '1s'\n{listeners}"));
    make_certificates(&folder_of(&setup));
    let broker = start_capped(setup);
    let mut prompt = reconnect(&broker);

    let beginnings: [(&str, &[u8]); 6] = [
        ("mqtt", b""),
        ("mqtt", b"\x10\x20\x00\x04MQ"),
        ("mqtts", b"\x16\x03\x01"),
        ("https", b""),
        ("http", b""),
        ("http", b"GET / HTTP/1.1\r\nHost: loc"),
    ];
    let mut upgraded = websocket(broker.address("http"), broker.http());
    let sockets = beginnings.map(|(scheme, bytes)| {
        let mut socket = socket(broker.address(scheme));
        socket.write_all(bytes).unwrap();
        socket
    });
    let [mut uploading, mut not_reading] = [(); 2].map(|()| socket(broker.address("http")));
    let half_a_value = b"PUT /v1/kv/keys/k HTTP/1.1\r\nContent-Length: 4\r\n\r\n12";
    uploading.write_all(half_a_value).unwrap();
    // The responses are more than the kernel's buffers hold.
    let download = b"GET /assets/vendor/uPlot.iife.min.js HTTP/1.1\r\n\r\n";
    not_reading.write_all(&download.repeat(1000)).unwrap();

    for mut socket in sockets {
        socket.read_to_end(&mut Vec::new()).unwrap();
    }
    let response = std::io::read_to_string(uploading).unwrap();
    assert_says(&response, &["400 Bad Request", "limits.connect_timeout"]);
    assert_eq!(broker.http().get("/v1/kv/keys/k").status, 404);
    broker.wait_for_log(&["stopped reading", "connect_timeout"]);
    assert_eq!(upgraded.read(), None);
    broker.wait_for_log(&["CONNECT", "connect_timeout"]);
    broker.wait_for_log(&["TLS", "connect_timeout"]);
    prompt.ping();
}

#[test]
fn an_announced_length_costs_nothing_until_its_bytes_come() {
    let broker = capped("");
    let publish_of_15_mib = b"\x30\x80\x80\xC0\x07\x00\x01a";
    let frame_of_15_mib = b"\x82\xFF\0\0\0\0\0\xF0\0\0mask";
    let post_of_15_mib = b"POST /v1/publish HTTP/1.1\r\nContent-Length: 15728640\r\n\r\n{";
    let mut held = Vec::new();
    for _ in 0..40 {
        let mut client = broker.client("");
        client.send_bytes(publish_of_15_mib);
        let [mut upgraded, mut posting] = [(); 2].map(|()| socket(broker.address("http")));
        WebSocket::open(&upgraded, broker.http(), "/mqtt", "mqtt").unwrap();
        upgraded.write_all(frame_of_15_mib).unwrap();
        posting.write_all(post_of_15_mib).unwrap();
        held.push((client, upgraded, posting));
    }
    assert_round_trip(&mut broker.client("other"), &[7; MIB]);
}

#[test]
fn a_packet_or_body_that_is_too_large_is_refused_from_its_header() {
    let broker = capped("max_packet_size = '1KiB'");
    let mut client = broker.client("c");
    client.publish("a", [0; 1000], 1);
    client.send_bytes(b"\x30\xFF\xFF\xFF\x7F");
    assert_refused(
        &client.expect_close().unwrap(),
        Reason::PACKET_TOO_LARGE,
        "limits.max_packet_size",
    );

    let mut stranger = broker.dial();
    stranger.send_bytes(b"\x10\xFF\xFF\xFF\x7F");
    assert_eq!(stranger.read(), None);
    broker.wait_for_log(&["CONNECT", "max_packet_size"]);

    let body = json!({"topic": "a", "payload": "x".repeat(2000)}).to_string();
    assert_eq!(broker.http().send("POST", "/v1/publish", body).status, 413);
    let padded = broker.http().header("Cookie", &"x".repeat(66_000));
    assert_eq!(padded.get("/healthz").status, 431);

    // Most clients read nothing until they have sent it all, and give up if that fails.
    let mut uploading = socket(broker.address("http"));
    let head = b"POST /v1/publish HTTP/1.1\r\nContent-Length: 8388608\r\n\r\n";
    uploading.write_all(head).unwrap();
    uploading.write_all(&vec![b' '; 8 * MIB]).unwrap();
    let response = std::io::read_to_string(uploading).unwrap();
    assert_says(&response, &["413", "limits.max_packet_size"]);
}

#[test]
fn topic_levels() {
    let broker = capped("max_topic_levels = 3");
    let mut client = broker.client("c");
    client.subscribe("$share/g/$replay/latest/a/b/c", 1);
    client.publish("a/b/c", "x", 1);
    for deep in ["a/b/c/d", &"/".repeat(65_000)] {
        let subscribed = client.try_subscribe(deep, 1);
        assert_refused(
            &subscribed,
            Reason::TOPIC_FILTER_INVALID,
            "max_topic_levels",
        );
        let published = client.try_publish(message(deep, "x", 1));
        assert_refused(&published, Reason::TOPIC_NAME_INVALID, "max_topic_levels");
        let reply = client.request("publish", json!({"topic": deep, "payload": "x"}));
        assert_says(&reply["error"].to_string(), &["max_topic_levels"]);
    }
}

#[test]
fn subscriptions_of_one_session() {
    let broker = capped("max_subscriptions = 3");
    let mut client = broker.client("c");
    for filter in ["reply/c", "$replay/latest/b", "$share/g/c"] {
        client.subscribe(filter, 1);
    }
    for filter in ["d", "$replay/latest/d", "$share/g/d"] {
        let answer = client.try_subscribe(filter, 1);
        assert_refused(&answer, Reason::QUOTA_EXCEEDED, "max_subscriptions");
    }
    let reply = client.request("session/seek", json!({"filter": "d", "from": "latest"}));
    assert_eq!(reply["error"]["code"], "limit");
    broker.client("other").subscribe("d", 1);
    client.unsubscribe("$share/g/c");
    client.subscribe("d", 1);
}

#[test]
fn stored_sessions() {
    let broker = capped("max_sessions = 2");
    for id in ["a", "b"] {
        broker.connect(&durable(V5, id)).disconnect();
    }
    let refusal = broker.dial().try_connect(&durable(V5, "c")).unwrap_err();
    assert_refused(&refusal, Reason::QUOTA_EXCEEDED, "max_sessions");
    assert!(broker.connect(&durable(V5, "a")).accepted.session_present);
    broker.client("b").disconnect();
    broker.connect(&durable(V5, "c"));
}

#[test]
fn retained_messages() {
    for (limit, value) in [("max_retained", "4"), ("max_retained_bytes", "'4.5MiB'")] {
        let broker = capped(&format!("{limit} = {value}"));
        let (mut client, payload) = (broker.client("c"), vec![7; MIB]);
        for topic in ["1", "2", "3", "4", "4"] {
            client.retain(topic, &payload);
        }
        // More in all than the broker's memory could hold.
        for number in 5..120 {
            let answer = client.try_publish(Publish {
                retain: true,
                ..message(&number.to_string(), &payload, 1)
            });
            assert_refused(&answer, Reason::QUOTA_EXCEEDED, limit);
        }
        client.publish("not retained", "x", 1);
        client.retain("1", "");
        client.retain("5", &payload);
    }
}

#[test]
fn keys() {
    for (limit, value) in [("max_keys", "4"), ("max_key_bytes", "'45KB'")] {
        let broker = capped(&format!("{limit} = {value}"));
        let set = |key: u32| {
            let path = format!("/v1/kv/keys/{key}");
            broker
                .http()
                .send("PUT", &path, json!("x".repeat(10_000)).to_string())
        };
        assert_eq!([1, 2, 3, 4, 4].map(|key| set(key).status), [200; 5]);
        let refusal = set(5);
        assert_eq!(refusal.status, 429);
        assert_says(&refusal.body, &[limit]);
        broker.http().send("DELETE", "/v1/kv/keys/1", "");
        assert_eq!(set(5).status, 200);
    }
}

#[test]
fn publish_rate() {
    let broker = capped("max_publish_rate = 10");
    let started = Instant::now();
    let answers = broker
        .client("fast")
        .try_publish_all((0..500).map(|_| message("a", "x", 1)));
    let allowance = 10 * (2 + started.elapsed().as_secs() as usize);
    let (refused, taken): (Vec<_>, Vec<_>) = answers.iter().partition(|a| a.reason.is_failure());
    assert!((10..=allowance).contains(&taken.len()), "{}", taken.len());
    assert_refused(refused[0], Reason::QUOTA_EXCEEDED, "max_publish_rate");
    broker.client("other").publish("a", "x", 1);
}

#[test]
fn a_subscriber_that_does_not_read_costs_a_bounded_buffer() {
    let broker = capped("max_output_buffer = '1MiB'");
    let _stalled = [0, 1].map(|level| {
        let mut subscriber = broker.client("");
        subscriber.subscribe("flood", level);
        subscriber
    });
    let (mut publisher, payload) = (broker.client("p"), vec![7; MIB / 4]);
    let more_than_the_cap = (MEMORY_CAP + 16 * MIB) / payload.len();
    publisher.publish_all("flood", vec![&payload; more_than_the_cap], 1);
    assert_round_trip(&mut broker.client("other"), b"x");
}

#[test]
fn connections_leave_the_log_its_descriptors() {
    let broker = capped_after("ulimit -n 128");
    let mut early = broker.connect(&durable(V5, "early"));
    let mut admitted = Vec::new();
    let refusal = loop {
        let mut client = broker.dial();
        match client.try_connect(&Connect::new(V5, "")) {
            Ok(()) => admitted.push(client),
            Err(refusal) => break refusal,
        }
    };
    assert_refused(&refusal, Reason::QUOTA_EXCEEDED, "open-file limit");
    let _crowd: Vec<_> = (0..100).map(|_| socket(broker.address("mqtt"))).collect();
    assert_round_trip(&mut early, &[7; MIB]);
    admitted.clear();
    reconnect(&broker).ping();
}

#[test]
fn the_open_file_limit_is_raised_and_running_out_is_survived() {
    let broker = capped_after("ulimit -n 512; ulimit -S -n 64");
    let mut early = broker.client("early");
    assert_eq!(set_limit(&broker, Resource::Nofile, 3, 512), Some(512));

    let mut waiting = broker.dial();
    broker.wait_for_log(&["cannot accept", "Too many open files"]);
    early.ping();
    set_limit(&broker, Resource::Nofile, 512, 512);
    waiting.connect(&Connect::new(V5, "waiting"));
}
