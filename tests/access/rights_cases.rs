//! What the table of rights leaves out.

use serde_json::json;

use crate::fixtures::*;
use crate::sites::{Site, Source};
use crate::support::*;

#[test]
fn a_subscription_is_refused_only_where_a_deny_covers_all_of_it() {
    let broker = Site::lone(Source::Files);
    let mut client = broker.connect(&login("denied", "c"));
    for prefix in [
        "",
        "$share/g/",
        "$replay/earliest/",
        "$share/g/$replay/latest/",
    ] {
        let cases = [
            ("t/1/secret", true),
            ("$kv/+", true),
            ("t/#", false),
            ("unlisted", false),
        ];
        for (filter, is_refused) in cases {
            let answer = client.try_subscribe(&format!("{prefix}{filter}"), 1);
            let expected = if is_refused {
                Reason::NOT_AUTHORIZED
            } else {
                qos(1).into()
            };
            assert_eq!(answer.reason, expected, "{prefix}{filter}");
        }
    }
}

#[test]
fn a_groups_message_goes_to_a_member_who_may_read_it() {
    let broker = Site::lone(Source::Files);
    let [mut nobody, mut reader] = ["nobody", "reader"].map(|user| {
        let mut member = broker.connect(&login(user, user));
        member.subscribe("$share/g/t/#", 1);
        member
    });
    let mut admin = broker.connect(&login("admin", "admin"));
    admin.publish_all("t/1/secret", ["1", "2", "3", "4"], 1);
    reader.expect(["1", "2", "3", "4"]);
    reader.disconnect();
    admin.publish("t/1/end", "end", 1);
    nobody.expect(["end"]);
}

#[test]
fn a_reply_reaches_only_the_user_who_asked() {
    let broker = Site::lone(Source::Files);
    let mut admin = broker.connect(&login("admin", "admin"));
    admin.subscribe("reply/#", 1);
    broker
        .connect(&login("both", "c"))
        .request("kv/get", json!({"key": "k"}));
    admin.expect_silence();
}

#[test]
fn not_even_an_admin_publishes_to_the_brokers_own_topics() {
    let broker = Broker::start();
    let mut admin = broker.client("admin");
    let own = [
        "$SYS/x",
        "$kv/k",
        "$services/s/1",
        "$rooms/1",
        "$replay/1/a",
        "$share/g/a",
    ];
    let ordinary = ["$SYS/broker/connection/b/state", "$aws/things", "$kvx/k"];
    for topic in own.into_iter().chain(ordinary) {
        let answer = admin.try_publish(message(topic, "x", 1));
        let reply = admin.request("publish", json!({"topic": topic, "payload": "x"}));
        let refused = [answer.reason.is_failure(), reply["ok"] == false];
        assert_eq!(refused, [own.contains(&topic); 2], "{topic}");
    }
}
