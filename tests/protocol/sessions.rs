//! Connecting, keepalive, takeover and the life of a session.

use std::time::Instant;

use crate::*;

#[test]
fn an_empty_client_id_is_assigned_one() {
    let broker = Broker::start();
    let (mut first, mut second) = (broker.client(""), broker.client(""));
    assert_ne!(first.client_id, second.client_id);
    assert!(!first.client_id.is_empty());
    first.ping();
    second.ping();
    assert_eq!(broker.client("named").accepted.assigned_client_id, None);

    let mut lasting = broker.connect(&durable(V5, ""));
    lasting.subscribe("t", 1);
    let assigned = lasting.client_id.clone();
    lasting.disconnect();
    first.publish("t", "kept", 1);
    resume(&broker, &assigned).expect(["kept"]);
}

#[test]
fn an_older_durable_session_needs_a_client_id() {
    let broker = Broker::start();
    for version in [V31, V311] {
        let refusal = broker.dial().try_connect(&durable(version, ""));
        assert_eq!(
            refusal.unwrap_err().reason,
            Reason::CLIENT_IDENTIFIER_NOT_VALID
        );
    }
}

#[test]
fn an_authentication_method_is_refused() {
    let broker = Broker::start();
    let refusal = broker.dial().try_connect(&Connect {
        authentication_method: Some("SCRAM-SHA-1"),
        ..Connect::new(V5, "c")
    });
    assert_eq!(
        refusal.unwrap_err().reason,
        Reason::BAD_AUTHENTICATION_METHOD
    );
}

#[test]
fn packets_may_follow_connect_without_waiting() {
    let broker = Broker::start();
    let mut watcher = subscriber(&broker, "watcher", "t", 1);
    let mut bytes = Vec::new();
    mqtt::client::connect(&mut bytes, &Connect::new(V5, "hasty"));
    let farewell = Packet::Disconnect(Disconnect::default());
    for packet in [Packet::Publish(message("t", "hello", 0)), farewell] {
        mqtt::client::encode(&mut bytes, V5, &packet);
    }
    let mut hasty = broker.dial();
    hasty.send_bytes(&bytes);
    watcher.expect(["hello"]);
}

#[test]
fn a_silent_client_is_dropped_at_one_and_a_half_keepalives() {
    let broker = Broker::start();
    let mut watcher = subscriber(&broker, "watcher", "gone", 1);
    let mut unwatched = broker.client("keepalive-0");
    let start = Instant::now();
    let mut silent = broker.connect(&Connect {
        keep_alive: 1,
        ..with_will(V5, "silent", 0)
    });
    silent.expect_disconnect(Reason::KEEP_ALIVE_TIMEOUT);
    // The broker's clock counts whole milliseconds.
    assert!(start.elapsed() >= Duration::from_millis(1_499));
    watcher.expect(["silent"]);
    unwatched.ping();
}

#[test]
fn a_takeover_closes_the_first_connection_and_spares_the_second() {
    let broker = Broker::start();
    let mut watcher = subscriber(&broker, "watcher", "gone", 1);
    for (version, id) in [(V311, "older"), (V5, "newer")] {
        let mut first = broker.connect(&with_will(version, id, 0));
        first.subscribe(id, 1);
        let mut second = broker.connect(&durable(version, id));
        assert!(second.accepted.session_present);
        first.expect_disconnect(Reason::SESSION_TAKEN_OVER);
        drop(first);
        watcher.expect([id]);

        watcher.publish(id, "still subscribed", 1);
        second.expect(["still subscribed"]);
    }
    watcher.expect_silence();
}

#[test]
fn of_many_racing_connections_one_keeps_the_client_id() {
    let broker = Broker::start();
    let mut racers: Vec<Client> = (0..20).map(|_| broker.dial()).collect();
    for racer in &mut racers {
        racer.send_connect(&durable(V5, "same"));
    }
    // One that is taken over at once may be closed before its CONNACK is on disk.
    racers.retain_mut(|racer| matches!(racer.try_reply(), Some(Reply::Accepted(_))));
    racers.retain_mut(|racer| {
        racer.send(&Packet::PingReq);
        racer.try_reply() == Some(Reply::PingResp)
    });
    assert_eq!(racers.len(), 1);
    racers[0].expect_silence();
}

#[test]
fn a_clean_start_discards_the_session() {
    let broker = Broker::start();
    subscribe_and_leave(&broker, "c", "t", 1);
    let mut publisher = broker.client("publisher");
    publisher.publish("t", "owed", 1);
    let mut client = broker.client("c");
    assert!(!client.accepted.session_present);
    publisher.publish("t", "live", 1);
    client.expect_silence();
    client.disconnect();
    assert!(!broker.connect(&durable(V5, "c")).accepted.session_present);
}

#[test]
fn a_backlog_follows_connack_and_precedes_live_messages() {
    let broker = Broker::start();
    let mut publisher = broker.client("publisher");
    for version in VERSIONS {
        let id = format!("{version:?}");
        let mut client = broker.connect(&durable(version, &id));
        client.subscribe(&id, 1);
        client.disconnect();
        publisher.publish_all(&id, numbers(0..3_000), 1);

        let mut client = broker.connect(&durable(version, &id));
        // MQTT 3.1 cannot say so.
        assert_eq!(client.accepted.session_present, version != V31);
        publisher.publish_all(&id, numbers(3_000..3_100), 1);
        client.expect(numbers(0..3_100));
        client.expect_silence();
    }
}

#[test]
fn what_was_in_flight_is_sent_again_under_the_same_packet_ids() {
    let broker = Broker::start();
    let mut client = broker.connect(&durable(V5, "c"));
    client.subscribe("t", 2);
    let mut publisher = broker.client("publisher");
    for (payload, level) in [("a", 1), ("acked", 1), ("b", 2), ("received", 2)] {
        publisher.publish("t", payload, level);
    }
    let [a, acked, b, received] = [(); 4].map(|()| client.receive_unacked());
    client.acknowledge(&acked);
    client.send_ack(AckKind::PubRec, received.packet_id);
    client.expect_ack(AckKind::PubRel, received.packet_id);
    client.disconnect();

    let mut client = resume(&broker, "c");
    client.expect_ack(AckKind::PubRel, received.packet_id);
    client.send_ack(AckKind::PubComp, received.packet_id);
    for first in [a, b] {
        assert_eq!(client.receive(), Message { dup: true, ..first });
    }
    client.expect_silence();
}

#[test]
fn a_packet_id_is_not_reused_while_its_message_is_unacknowledged() {
    const PAST_THE_WRAP: usize = 66_000;
    let broker = Broker::start();
    let mut client = subscriber(&broker, "c", "t", 1);
    let mut publisher = broker.client("publisher");
    publisher.publish("t", "held", 1);
    let held = client.receive_unacked();
    thread::scope(|scope| {
        scope.spawn(|| publisher.publish_all("t", numbers(0..PAST_THE_WRAP), 1));
        for number in 0..PAST_THE_WRAP {
            let message = client.receive();
            assert_eq!(number_in(&message), number);
            assert_ne!(message.packet_id, held.packet_id);
        }
    });
}

#[test]
fn a_session_is_reclaimed_when_it_expires() {
    let broker = Broker::start();
    let brief = Connect {
        session_expiry: 1,
        ..durable(V5, "brief")
    };
    let client = broker.connect(&brief);
    let start = Instant::now();
    client.disconnect();
    eventually("the session has gone", || {
        session(&broker, "brief").is_null().then_some(())
    });
    assert!(start.elapsed() >= Duration::from_millis(999));
    assert!(!broker.connect(&brief).accepted.session_present);
}

#[test]
fn disconnect_may_shorten_a_session_but_not_make_one_durable() {
    let broker = Broker::start();
    let expiring_in = |seconds| Disconnect {
        reason: Reason::SUCCESS,
        session_expiry: Some(seconds),
    };
    broker
        .connect(&durable(V5, "a"))
        .disconnect_with(expiring_in(0));
    let mut clean = broker.client("b");
    clean.send(&Packet::Disconnect(expiring_in(60)));
    clean.expect_disconnect(Reason::PROTOCOL_ERROR);
    for id in ["a", "b"] {
        assert!(!broker.connect(&durable(V5, id)).accepted.session_present);
    }
}

#[test]
fn a_session_may_return_in_another_version() {
    let broker = Broker::start();
    subscribe_and_leave(&broker, "c", "t", 1);
    broker.client("publisher").publish_with(Publish {
        expiry: Some(3_600),
        ..message("t", "owed", 1)
    });
    broker.connect(&durable(V311, "c")).expect(["owed"]);
}
