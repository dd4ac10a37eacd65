//! Each subscription's `pending` and `lag`.

use serde_json::{Value, json};

use crate::support::{Broker, V5, durable, eventually};
use crate::{column, ok};

const MAX_LAG: &str = "caddis_max_lag_seconds";

/// One field of each of a session's subscriptions, which are in order of name.
fn shown(broker: &Broker, client_id: &str, field: &str) -> Value {
    let request = json!({ "clientId": client_id });
    let reply = ok(broker.http().request("session/get", request));
    column(&reply["session"]["subscriptions"], field)
}

#[test]
fn pending_counts_matching_messages_of_every_kind_of_subscription_across_a_crash() {
    let mut broker = Broker::start();
    let mut away = broker.connect(&durable(V5, "away"));
    let groups = ["$share/g/a", "$share/g/$replay/latest/b"];
    for filter in groups.into_iter().chain(["c", "$replay/latest/d", "e"]) {
        away.subscribe(filter, 1);
    }
    away.disconnect();
    for round in 1..=2 {
        let mut writer = broker.client("writer");
        for (topic, count) in [("a", 1), ("b", 2), ("other", 50), ("c", 3), ("d", 4)] {
            writer.publish_all(topic, vec![""; count], 1);
        }
        let expected = json!([1, 2, 3, 4, 0].map(|count| count * round));
        assert_eq!(shown(&broker, "away", "pending"), expected);
        broker.restart();
        assert_eq!(shown(&broker, "away", "pending"), expected);
    }

    let mut away = broker.connect(&durable(V5, "away"));
    let messages = [(); 20].map(|()| away.receive_unacked());
    assert_eq!(shown(&broker, "away", "pending"), json!([2, 4, 6, 8, 0]));
    messages.iter().for_each(|it| away.acknowledge(it));
    away.ping();
    for field in ["pending", "lag"] {
        assert_eq!(shown(&broker, "away", field), json!([0, 0, 0, 0, 0]));
    }
}

#[test]
fn every_member_shows_its_groups_count() {
    let broker = Broker::start();
    let mut idle = broker.connect(&durable(V5, "idle"));
    idle.subscribe("$share/g/t", 1);
    idle.disconnect();
    let mut busy = broker.client("busy");
    busy.subscribe("$share/g/t", 1);
    broker.client("writer").publish_all("t", ["1", "2", "3"], 1);
    busy.expect(["1"]);
    busy.ping();
    for member in ["idle", "busy"] {
        assert_eq!(shown(&broker, member, "pending"), json!([2]));
    }
}

#[test]
fn lag_is_the_age_of_the_oldest_message_until_it_is_acknowledged() {
    for filter in ["t", "$share/g/$replay/latest/t"] {
        let broker = Broker::start();
        let mut away = broker.connect(&durable(V5, "away"));
        away.subscribe(filter, 1);
        away.disconnect();
        assert_eq!(broker.metric(MAX_LAG), 0.0);
        broker.client("writer").publish("t", "old", 1);
        let largest = eventually("it ages", || {
            Some(broker.metric(MAX_LAG)).filter(|&lag| lag >= 2.0)
        });
        broker.client("writer").publish("t", "new", 1);
        let lag = shown(&broker, "away", "lag")[0].as_f64().unwrap();
        let uptime = broker.metric("caddis_uptime_seconds");
        assert!((largest..uptime + 2.0).contains(&lag), "{lag}");

        let mut away = broker.connect(&durable(V5, "away"));
        away.expect(["old", "new"]);
        eventually("none is left", || {
            (broker.metric(MAX_LAG) == 0.0).then_some(())
        });
    }
}
