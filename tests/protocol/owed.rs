//! What is owed stays, unless the operator has set a limit.

use crate::*;

const SMALLEST: &str = "history.max_size = '8MiB'";

/// Publishes 20 MB on another topic, and waits until history has lost its start.
fn flood(broker: &Broker) {
    let before = history(broker, "next");
    let payloads = (0..320).map(|number| bulky(number, 64 << 10));
    broker.client("flooder").publish_all("flood", payloads, 1);
    eventually("history has moved on", || {
        (history(broker, "earliest") > before).then_some(())
    });
}

#[test]
fn over_a_million_messages_wait_for_an_absent_subscriber() {
    const COUNT: usize = 1_000_050;
    let broker = Broker::start();
    subscribe_and_leave(&broker, "away", "t", 1);
    let mut publisher = broker.client("publisher");
    publisher.publish_all("t", numbers(0..COUNT), 1);
    let mut away = resume(&broker, "away");
    for number in 0..COUNT {
        assert_eq!(number_in(&away.receive()), number);
    }
    away.expect_silence();
}

#[test]
fn a_durable_replay_keeps_its_messages_through_a_flood_and_a_crash() {
    for crashes in [false, true] {
        let mut broker = Broker::with_config(SMALLEST);
        subscribe_and_leave(&broker, "member", "$share/g/$replay/latest/orders/#", 1);
        subscribe_and_leave(&broker, "reader", "$replay/latest/orders/#", 2);
        let mut shop = broker.client("shop");
        shop.publish_all("orders/1", numbers(0..5), 1);
        shop.publish_all("orders/2", numbers(5..10), 0);
        flood(&broker);
        if crashes {
            broker.restart();
            flood(&broker);
        }
        broker.client("shop").publish("orders/1", "10", 1);
        for id in ["member", "reader"] {
            let messages = resume(&broker, id).expect(numbers(0..11));
            assert!(!messages.iter().any(Message::follows_gap), "{messages:?}");
        }
    }
}

#[test]
fn a_cursor_that_is_not_owed_is_counted_and_logged_when_retention_passes_it() {
    let broker = Broker::with_config(SMALLEST);
    subscribe_and_leave(&broker, "casual", "$replay/latest/orders", 0);
    broker.client("shop").publish("orders", "old", 1);
    flood(&broker);
    broker.wait_for_log(&["retention passed", "casual"]);
    assert!(broker.metric("caddis_messages_dropped_total{cause=\"retention\"}") >= 1.0);
    broker.client("shop").publish("orders", "new", 1);
    assert!(resume(&broker, "casual").expect(["new"])[0].follows_gap());
}

#[test]
fn max_absence_ends_absent_sessions_of_every_version_and_no_others() {
    let broker = Broker::with_config("sessions.max_absence = '2s'");
    let mut present = broker.connect(&durable(V5, "present"));
    subscribe_and_leave(&broker, "owed", "t", 1);
    present.publish_all("t", numbers(0..2), 1);
    for (version, id) in VERSIONS.into_iter().zip(["a", "b", "c"]) {
        broker.connect(&durable(version, id)).disconnect();
    }
    for (version, id) in VERSIONS.into_iter().zip(["a", "b", "c"]) {
        eventually("it ends", || session(&broker, id).is_null().then_some(()));
        let client = broker.connect(&durable(version, id));
        assert!(!client.accepted.session_present);
    }
    present.ping();
    broker.wait_for_log(&["max_absence", "owed"]);
    let dropped = broker.metric("caddis_messages_dropped_total{cause=\"absence\"}");
    assert_eq!(dropped, 2.0);
}

#[test]
fn a_payload_over_the_limit_is_refused_and_its_client_stays() {
    let broker = Broker::with_config("limits.max_payload_size = 4");
    let mut reader = subscriber(&broker, "reader", "t", 1);
    for version in VERSIONS {
        let mut client = broker.connect(&Connect::new(version, "writer"));
        for level in 0..=2 {
            let answer = client.try_publish(message("t", "12345", level));
            let is_told = version == V5 && level > 0;
            assert_eq!(answer.reason == Reason::NOT_AUTHORIZED, is_told);
        }
        client.publish("t", "1234", 1);
        reader.expect(["1234"]);
    }
    let request = json!({"topic": "t", "payload": "12345"});
    assert_eq!(broker.http().request("publish", request)["ok"], false);
    broker.wait_for_log(&["limits.max_payload_size"]);
    reader.publish("t", "end", 1);
    reader.expect(["end"]);
}

#[test]
fn slow_consumer_without_max_backlog_stops_the_start() {
    let said = Setup::new("sessions.slow_consumer = 'drop'").refusal();
    assert!(said.contains("max_backlog"), "{said}");
}

#[test]
fn backlogs_that_fill_their_memory_refuse_the_largest_holder_and_lose_nothing() {
    let broker = Broker::with_config("limits.max_backlog_memory = '16KiB'");
    subscribe_and_leave(&broker, "hoarder", "t", 1);
    let mut publisher = broker.client("publisher");
    let mut accepted = 0;
    // Offsets that do not follow one another each take memory.
    eventually("messages are refused", || {
        let batch = (0..1000).map(|it| message(["t", "other"][it % 2], "", 1));
        let answers = publisher.try_publish_all(batch);
        let passed = answers.iter().step_by(2);
        let passed = passed.filter(|it| !it.reason.is_failure()).count();
        accepted += passed;
        (passed < 500).then_some(())
    });
    broker.wait_for_log(&["limits.max_backlog_memory", "hoarder"]);
    let mut hoarder = resume(&broker, "hoarder");
    hoarder.expect(vec![""; accepted]);
    eventually("messages are accepted again", || {
        let answer = publisher.try_publish(message("t", "again", 1));
        (!answer.reason.is_failure()).then_some(())
    });
    hoarder.expect(["again"]);
}

#[test]
fn a_will_over_the_payload_limit_is_refused_when_it_is_due() {
    let broker = Broker::with_config("limits.max_payload_size = 4");
    let mut watcher = subscriber(&broker, "watcher", "gone", 1);
    for id in ["too long", "fits"] {
        leave_with_will(broker.connect(&with_will(V5, id, 0)));
    }
    watcher.expect(["fits"]);
}
