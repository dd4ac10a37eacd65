//! Wills while the broker runs. `durability` has those that outlive it.

use std::time::Instant;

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
fn a_will_cannot_name_a_reserved_topic() {
    let broker = Broker::start();
    let mut connect = with_will(V5, "c", 0);
    connect.will.as_mut().unwrap().topic = "$SYS/broker/version";
    let refusal = broker.dial().try_connect(&connect).unwrap_err();
    assert_eq!(refusal.reason, Reason::NOT_AUTHORIZED);
}
