//! Subscribers that fall behind, and a store that fills up.

use crate::*;

fn with_policy(policy: &str) -> Broker {
    Broker::with_config(&format!(
        "[sessions]\nmax_backlog = 10\nslow_consumer = \"{policy}\""
    ))
}

#[test]
fn drop_discards_the_oldest_that_is_not_in_flight() {
    let mut broker = with_policy("drop");
    let mut slow = broker.connect(&narrow("slowpoke", 2));
    slow.subscribe("t", 1);
    let mut publisher = broker.client("publisher");
    publisher.publish_all("t", numbers(0..2), 1);
    let in_flight = [(); 2].map(|()| slow.receive_unacked());
    publisher.publish_all("t", numbers(2..1_000), 1);

    let state = session(&broker, "slowpoke");
    assert_eq!(
        (&state["backlog"], &state["dropped"]),
        (&json!(10), &json!(990))
    );
    for message in &in_flight {
        slow.acknowledge(message);
    }
    slow.expect(numbers(992..1_000));
    slow.expect_silence();

    broker.wait_for_log(&["slowpoke", "drop"]);
    broker.stop();
    let lines = broker.log().matches("slowpoke").count();
    assert!(lines < 20, "990 drops took {lines} lines");
}

#[test]
fn what_was_dropped_stays_dropped_and_counted_after_a_restart() {
    let mut broker = with_policy("drop");
    subscribe_and_leave(&broker, "away", "t", 1);
    broker
        .client("publisher")
        .publish_all("t", numbers(0..500), 1);
    broker.stop();
    broker.restart();
    assert_eq!(session(&broker, "away")["dropped"], 490);
    let mut client = resume(&broker, "away");
    client.expect(numbers(490..500));
    client.expect_silence();
}

#[test]
fn disconnect_ends_the_session() {
    let broker = with_policy("disconnect");
    let mut slow = broker.connect(&narrow("slowpoke", 1));
    slow.subscribe("t", 1);
    subscribe_and_leave(&broker, "away", "t", 1);
    let mut publisher = broker.client("publisher");
    publisher.publish_all("t", numbers(0..10), 1);
    slow.ping();
    assert_eq!(session(&broker, "away")["backlog"], 10);

    publisher.publish("t", "one too many", 1);
    slow.expect_disconnect(Reason::QUOTA_EXCEEDED);
    for id in ["slowpoke", "away"] {
        broker.wait_for_log(&[id, "backlog"]);
        assert!(!broker.connect(&durable(V5, id)).accepted.session_present);
    }
}

#[test]
fn backpressure_refuses_messages_until_there_is_room() {
    let broker = with_policy("backpressure");
    subscribe_and_leave(&broker, "away", "t", 1);
    let mut prompt = subscriber(&broker, "prompt", "t", 0);
    let mut publisher = broker.client("publisher");
    publisher.publish_all("t", numbers(0..10), 1);
    for level in [1, 2] {
        let answer = publisher.try_publish(message("t", "refused", level));
        assert_eq!(answer.reason, Reason::QUOTA_EXCEEDED);
    }
    let mut older = broker.connect(&Connect::new(V311, "older"));
    send_publish(&mut older, 1, false, message("t", "refused", 1));
    assert_eq!(older.expect_close(), None);
    publisher.publish("elsewhere", "taken", 1);

    let mut away = resume(&broker, "away");
    away.expect(numbers(0..10));
    away.ping();
    publisher.publish("t", "10", 1);
    away.expect(["10"]);
    prompt.expect(numbers(0..11));
    subscriber(&broker, "reader", "$replay/earliest/t", 1).expect(numbers(0..11));
}

#[test]
fn a_replay_subscription_has_no_backlog_to_overflow() {
    for policy in ["drop", "disconnect", "backpressure"] {
        let broker = with_policy(policy);
        let mut slow = broker.connect(&narrow("c", 5));
        slow.subscribe("$replay/latest/t", 1);
        broker
            .client("publisher")
            .publish_all("t", numbers(0..200), 1);
        slow.expect(numbers(0..200));
    }
}

#[test]
fn a_subscriber_that_stops_reading_delays_no_one_and_loses_only_qos_0() {
    const COUNT: usize = 1_500;
    let broker = Broker::with_config("limits.max_output_buffer = \"1MiB\"");
    let owed = subscriber(&broker, "owed", "t", 1);
    let replaying = subscriber(&broker, "replaying", "$replay/latest/t", 0);
    let mut lossy = subscriber(&broker, "lossy", "t", 0);
    let mut prompt = subscriber(&broker, "prompt", "t", 1);
    for number in (0..COUNT).step_by(20) {
        let payloads: Vec<_> = (number..number + 20)
            .map(|it| bulky(it, 32 << 10))
            .collect();
        prompt.publish_all("t", &payloads, 1);
        prompt.expect(&payloads);
    }

    for mut client in [owed, replaying] {
        for number in 0..COUNT {
            assert_eq!(number_in(&client.receive()), number);
        }
    }
    let received: Vec<_> = lossy.drain().iter().map(number_in).collect();
    assert!(received.len() < COUNT && received.is_sorted());
    assert_eq!(session(&broker, "lossy")["dropped"], COUNT - received.len());
    broker.wait_for_log(&["lossy", "drop"]);
}

#[test]
fn a_full_store_refuses_writes_and_recovers_as_it_is_read() {
    const LIMIT: u64 = 64 << 20;
    let config = "storage.max_size = \"64MiB\"\nhistory.max_size = \"8MiB\"";
    let mut broker = Broker::with_config(config);
    subscribe_and_leave(&broker, "away", "t", 1);
    let mut publisher = broker.client("publisher");
    publisher.retain("state", "x");
    let mut taken = 0;
    let refusal = loop {
        let answer = publisher.try_publish(message("t", &bulky(taken, 512 << 10), 1));
        if answer.reason.is_failure() {
            break answer;
        }
        taken += 1;
        // The last message that is taken may cross the limit.
        assert!(broker.disk_usage() < LIMIT + (1 << 20));
    };
    assert_eq!(refusal.reason, Reason::QUOTA_EXCEEDED);
    assert!(
        taken as u64 * (512 << 10) >= LIMIT / 2,
        "full after {taken}"
    );

    let mut older = broker.connect(&Connect::new(V311, "older"));
    send_publish(&mut older, 1, false, message("t", &bulky(0, 512 << 10), 1));
    assert_eq!(older.expect_close(), None);
    publisher.retain("state", "");
    broker.restart();

    let mut away = resume(&broker, "away");
    for number in 0..taken {
        assert_eq!(number_in(&away.receive()), number);
    }
    let mut publisher = subscriber(&broker, "publisher", "state", 1);
    eventually("writes are taken again", || {
        let answer = publisher.try_publish(message("t", "room", 1));
        (!answer.reason.is_failure()).then_some(())
    });
    away.expect(["room"]);
    publisher.expect_silence();
}
