//! Wills while the broker runs. `durability` has those that outlive it.

use std::io::{self, Write};
use std::net::TcpStream;
use std::time::Instant;

use rustix::process::Signal;

use crate::*;

fn watched() -> (Broker, Client) {
    let broker = Broker::start();
    let watcher = subscriber(&broker, "watcher", "gone", 1);
    (broker, watcher)
}

#[test]
fn every_end_but_a_normal_disconnect_publishes_the_will() {
    let (broker, mut watcher) = watched();
    for version in VERSIONS {
        broker
            .connect(&with_will(version, "polite", 0))
            .disconnect();
        drop(broker.connect(&with_will(version, "closed", 0)));
        watcher.expect(["closed"]);
        broker.connect(&with_will(version, "reset", 0)).reset();
        watcher.expect(["reset"]);
        let mut faulty = broker.connect(&with_will(version, "faulty", 0));
        faulty.send_bytes(&[0, 0]);
        watcher.expect(["faulty"]);
    }
    leave_with_will(broker.connect(&with_will(V5, "asked", 0)));
    watcher.expect(["asked"]);
    watcher.expect_silence();
}

#[test]
fn a_will_keeps_its_properties_and_may_be_retained() {
    let (broker, mut watcher) = watched();
    let mut connect = with_will(V5, "c", 0);
    let will = connect.will.as_mut().unwrap();
    (will.retain, will.expiry) = (true, Some(3_600));
    mqtt::properties::put_user_property(&mut will.properties, "room", "7");
    drop(broker.connect(&connect));

    let live = watcher.receive();
    let retained = subscriber(&broker, "late", "gone", 1).receive();
    assert_eq!((live.retain, retained.retain), (false, true));
    for will in [live, retained] {
        assert_eq!(will.user_properties(), [("room", "7")]);
        assert!(matches!(will.expiry, Some(3_500..=3_600)), "{will:?}");
    }
}

#[test]
fn a_will_waits_for_its_delay_unless_the_client_returns() {
    let (broker, mut watcher) = watched();
    leave_with_will(broker.connect(&with_will(V5, "returns", 2)));
    let _returned = resume(&broker, "returns");
    let start = Instant::now();
    leave_with_will(broker.connect(&with_will(V5, "stays away", 2)));
    watcher.expect(["stays away"]);
    assert!(start.elapsed() >= Duration::from_millis(1_999));
    watcher.expect_silence();
}

#[test]
fn the_end_of_the_session_cuts_the_delay_short() {
    let (broker, mut watcher) = watched();
    for session_expiry in [0, 1] {
        drop(broker.connect(&Connect {
            session_expiry,
            ..with_will(V5, "expired", 3_600)
        }));
        watcher.expect(["expired"]);
    }
    leave_with_will(broker.connect(&with_will(V5, "replaced", 3_600)));
    let _clean_start = broker.client("replaced");
    watcher.expect(["replaced"]);
}

#[test]
fn a_takeover_within_the_delay_cancels_the_will() {
    let (broker, mut watcher) = watched();
    let mut first = broker.connect(&with_will(V5, "c", 3_600));
    let second = resume(&broker, "c");
    first.expect_disconnect(Reason::SESSION_TAKEN_OVER);
    second.disconnect();
    let _ends_the_session = broker.client("c");
    watcher.expect_silence();
}

#[test]
fn a_will_on_a_reserved_topic_is_refused_when_it_is_due() {
    let broker = Broker::start();
    let mut connect = with_will(V5, "c", 0);
    connect.will.as_mut().unwrap().topic = "$SYS/broker/version";
    drop(broker.connect(&connect));
    broker.wait_for_log(&["refused a will", "$SYS/broker/version"]);
    let version = subscriber(&broker, "late", "$SYS/broker/version", 0).receive();
    assert_ne!(version.text(), "c");
}

/// Sends a message on the will's topic and DISCONNECT, and reads nothing.
fn publish_and_close(mut client: Client, payload: &str) {
    client.send(&Packet::Publish(message("gone", payload, 0)));
    client.send(&Packet::Disconnect(Disconnect::default()));
}

#[test]
fn a_tight_loop_of_connections_with_one_id_loses_nothing_and_publishes_no_will() {
    let (broker, mut watcher) = watched();
    let connect = with_will(V311, "looper", 0);
    for number in numbers(0..300) {
        publish_and_close(broker.connect(&connect), &number);
    }
    for number in numbers(300..600) {
        let mut client = broker.dial();
        client.send_connect(&connect);
        publish_and_close(client, &number);
    }
    watcher.expect(numbers(0..600));
    watcher.expect_silence();
}

#[test]
fn connections_that_were_not_yet_accepted_come_before_a_newer_one() {
    let (broker, mut watcher) = watched();
    let connect = with_will(V5, "c", 0);
    broker.signal(Signal::STOP);
    for number in numbers(0..100) {
        let mut client = broker.dial();
        client.send_connect(&connect);
        publish_and_close(client, &number);
    }
    let mut newest = broker.dial();
    newest.send_connect(&connect);
    broker.signal(Signal::CONT);
    assert!(matches!(newest.read(), Some(Reply::Accepted(_))));
    watcher.expect(numbers(0..100));
    newest.ping();
    watcher.expect_silence();
}

#[test]
fn a_connection_that_never_stops_sending_is_taken_over_all_the_same() {
    let broker = Broker::start();
    let mut old = broker.client("c");
    let mut flood = Vec::new();
    mqtt::client::encode(&mut flood, V5, &Packet::Publish(message("$x", "", 0)));
    let flood = flood.repeat(10_000);
    thread::scope(|scope| {
        let newer = scope.spawn(|| broker.client("c").ping());
        while !newer.is_finished() {
            old.send_bytes(&flood);
        }
    });
    broker.wait_for_log(&["another connection took this client id"]);
}

#[test]
fn what_clients_send_during_a_stall_is_read_before_they_are_judged() {
    let broker = Broker::with_config("[limits]\nconnect_timeout = '2s'");
    let mut watcher = subscriber(&broker, "watcher", "gone", 1);
    let ids = Vec::from_iter(numbers(0..200));
    let mut pingers = Vec::from_iter(ids.iter().map(|id| {
        let mut client = broker.dial();
        client.send_connect(&Connect {
            keep_alive: 2,
            ..with_will(V5, id, 0)
        });
        client
    }));
    for client in &mut pingers {
        assert!(matches!(client.read(), Some(Reply::Accepted(_))));
    }
    let mut slow = broker.dial();
    let mut browser = TcpStream::connect(broker.address("http")).unwrap();
    let returning = Connect {
        session_expiry: 2,
        ..with_will(V5, "returning", 2)
    };
    leave_with_will(broker.connect(&returning));

    broker.signal(Signal::STOP);
    outlive(1);
    (pingers.iter_mut()).for_each(|client| client.send(&Packet::PingReq));
    slow.send_connect(&Connect::new(V5, "slow"));
    browser.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").unwrap();
    let mut returned = broker.dial();
    returned.send_connect(&returning);
    broker.dial().send_connect(&with_will(V5, "gave up", 0));
    outlive(3);
    broker.signal(Signal::CONT);

    for mut client in pingers {
        assert!(matches!(client.read(), Some(Reply::PingResp)));
        client.send(&Packet::Disconnect(Disconnect::default()));
    }
    assert!(matches!(slow.read(), Some(Reply::Accepted(_))));
    assert!(matches!(returned.read(), Some(Reply::Accepted(it)) if it.session_present));
    assert!(io::read_to_string(browser).unwrap().ends_with("ok\n"));
    watcher.expect_silence();
}
