//! A wrong wall clock removes nothing, and marks only the messages of its own time.

use crate::*;

const YEAR: i32 = 365;

/// A broker with something of each kind that can age, in a segment that is finished.
fn broker_with_things_that_age() -> Broker {
    let mut broker = Setup::new("").with_fake_clock().start();
    let mut away = broker.connect(&Connect {
        session_expiry: 3600,
        ..durable(V5, "away")
    });
    away.subscribe("t", 1);
    away.disconnect();
    let mut client = broker.client("client");
    client.publish_with(Publish {
        retain: true,
        expiry: Some(3600),
        ..message("t", "kept", 1)
    });
    let lease = json!({"key": "lease", "value": 1, "expire": 3600});
    assert_eq!(client.request("kv/set", lease)["ok"], true);
    broker.stop();
    broker.restart();
    broker
}

fn read(broker: &Broker, from: &str) -> Vec<Value> {
    let request = json!({"filter": "t", "from": from});
    let page = broker.http().request("history/read", request);
    page["messages"].as_array().unwrap().clone()
}

fn payloads(messages: &[Value]) -> Value {
    messages.iter().map(|it| it["payload"].clone()).collect()
}

#[track_caller]
fn expect_everything(broker: &Broker) {
    assert_eq!(payloads(&read(broker, "earliest")), json!(["kept"]));
    assert_eq!(broker.http().get("/v1/kv/keys/lease").status, 200);
    let retained = subscriber(broker, "late", "t", 1).drain();
    assert_eq!(texts(&retained), ["kept"]);
    assert_eq!(texts(&resume(broker, "away").drain()), ["kept"]);
}

#[test]
#[ignore = "needs libfaketime"]
fn a_clock_that_is_eight_days_ahead_for_a_moment_removes_nothing() {
    let mut broker = broker_with_things_that_age();
    broker.upset_clock(8);
    broker.restart();
    expect_everything(&broker);
}

#[test]
#[ignore = "needs libfaketime"]
fn one_start_with_a_clock_that_is_years_out_removes_nothing() {
    for days in [5 * YEAR, -20 * YEAR] {
        let mut broker = broker_with_things_that_age();
        broker.stop();
        broker.set_clock(days);
        broker.restart();
        // The periodic tasks run at least once by the wrong clock.
        outlive(1);
        broker.kill();
        broker.set_clock(0);
        broker.restart();
        expect_everything(&broker);
    }
}

#[test]
#[ignore = "needs libfaketime"]
fn a_downtime_in_doubt_is_logged_and_withholds_what_it_would_expire() {
    let mut broker = broker_with_things_that_age();
    broker.stop();
    broker.set_clock(30);
    broker.restart();
    broker.wait_for_log(&["down for over a day"]);
    subscriber(&broker, "early", "t", 1).expect_silence();
    broker.set_clock(0);
    broker.client("client").publish("other", "", 1);
    broker.wait_for_log(&["the downtime now counts"]);
    expect_everything(&broker);
}

#[test]
#[ignore = "needs libfaketime"]
fn message_times_follow_the_clock_back_and_a_future_one_drags_in_no_other() {
    let mut broker = Setup::new("").with_fake_clock().start();
    let publish_at = |broker: &Broker, days, payload| {
        broker.set_clock(days);
        broker.client("client").publish("t", payload, 1);
    };
    publish_at(&broker, 0, "before");
    publish_at(&broker, 10 * YEAR, "future");
    publish_at(&broker, 0, "after");
    broker.restart();
    publish_at(&broker, 0, "restarted");
    publish_at(&broker, 2, "later");

    let all = read(&broker, "earliest");
    let time = |index: usize| all[index]["time"].as_str().unwrap();
    assert!([0, 2, 3, 4, 1].map(time).is_sorted(), "{all:?}");
    assert!(time(4)[..4] < time(1)[..4], "{all:?}");
    let since_later = read(&broker, time(4));
    assert_eq!(payloads(&since_later), json!(["future", "later"]));
    let filter = format!("$replay/{}/t", time(4));
    subscriber(&broker, "reader", &filter, 1).expect(["future", "later"]);
}

#[test]
#[ignore = "needs libfaketime"]
fn history_still_ages_after_the_clock_was_years_ahead() {
    let setup = Setup::new("history.max_age = '1s'").with_fake_clock();
    let broker = setup.start();
    for days in [10 * YEAR, 0] {
        broker.set_clock(days);
        broker.client("client").publish("t", "", 1);
    }
    eventually("both have left history", || {
        read(&broker, "earliest").is_empty().then_some(())
    });
}
