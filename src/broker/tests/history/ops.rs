//! What each op of history answers at its edges.

use std::sync::Arc;

use serde_json::{Value, json};

use super::super::rig::Rig;
use super::{column, noise};
use crate::auth::{Identity, Policy};

fn pairs(messages: &[(&str, &str)]) -> Vec<(String, String)> {
    Vec::from_iter(
        messages
            .iter()
            .map(|&(topic, payload)| (topic.into(), payload.into())),
    )
}

#[test]
fn an_error_names_the_filter_position_or_field() {
    let mut rig = Rig::new();
    for (op, fields, named) in [
        ("read", json!({"filter": "a/#/b"}), "filter"),
        ("read", json!({"filter": "a", "to": "yesterday"}), "to"),
        ("state", json!({"filter": "a", "at": "2026-02-30"}), "at"),
        ("state", json!({"filter": "$SYS/#"}), "filter"),
        ("series", json!({"filter": "a"}), "from"),
        ("series", json!({"filter": "a", "from": "30m1h"}), "from"),
        ("series", json!({"filter": "a", "from": 99}), "from"),
        (
            "series",
            json!({"filter": "a", "from": "2w", "field": "a..b"}),
            "field",
        ),
        (
            "series",
            json!({"filter": "a", "from": "2w", "field": ""}),
            "field",
        ),
        (
            "series",
            json!({"filter": "a", "from": "2w", "points": 5001}),
            "points",
        ),
    ] {
        let link = rig.ask("asker", &format!("history/{op}"), fields);
        let reply = rig.reply_to(link).unwrap().to_string();
        assert!(
            reply.contains("bad-request") && reply.contains(&format!("\"{named} ")),
            "{reply}"
        );
    }
}

#[test]
fn a_date_and_an_age_of_several_units_start_a_replay() {
    let mut rig = Rig::new();
    for payload in ["first", "second"] {
        rig.fill(pairs(&[("t", payload)]));
        rig.skip(25 * 3_600_000);
    }
    for (from, count) in [
        ("2w", 2),
        ("1d1h30m", 1),
        ("2027-01-02", 1),
        ("2027-01-03", 0),
    ] {
        assert_eq!(
            rig.look(&format!("$replay/{from}/t")).len(),
            count,
            "{from}"
        );
    }
}

#[test]
fn a_series_has_steps_that_start_at_from() {
    let mut rig = Rig::new();
    rig.fill(pairs(&[
        ("t", "1"),
        ("t", "\"5\""),
        ("t", "offline"),
        ("t", "3"),
    ]));
    rig.skip(2 * 3_600_000);
    rig.fill(pairs(&[("t", "1e308"), ("t", "1e308"), ("text", "on")]));
    let fields = json!({"filter": "#", "from": "2027-01-01", "to": "2027-01-02", "points": 24});
    let reply = rig.request("history/series", fields);
    let points = json!([
        {"time": "2027-01-01T00:00:00.000Z", "count": 3, "min": 1.0, "max": 5.0, "mean": 3.0, "last": 3.0},
        {"time": "2027-01-01T02:00:00.000Z", "count": 2, "min": 1e308, "max": 1e308, "mean": 1e308, "last": 1e308},
    ]);
    let series = json!([{"topic": "t", "points": points}]);
    assert_eq!(
        reply,
        json!({"ok": true, "series": series, "step": 3600, "more": false, "gap": false})
    );
}

#[test]
fn a_series_has_the_first_hundred_topics() {
    let mut rig = Rig::new();
    let topic = |number: u32| format!("t/{number:03}");
    rig.fill((0..240).rev().map(|it| (topic(it % 120), "1".into())));
    let reply = rig.request(
        "history/series",
        json!({"filter": "t/+", "from": "earliest"}),
    );
    assert!(
        column(&reply["series"], "topic").into_iter().eq((0..100)
            .map(|it| json!(topic(it)))
            .collect::<Vec<_>>()
            .iter())
    );
    assert!(
        column(&reply["series"], "points")
            .iter()
            .all(|it| it[0]["count"] == 2)
    );
    assert_eq!(reply["more"], true);
}

#[test]
fn a_state_is_cut_by_size_and_goes_on_after_its_last_topic() {
    let mut rig = Rig::new();
    rig.fill(["c", "a", "b"].map(|topic| (topic.into(), "x".repeat(3 << 20))));
    let mut fields = json!({"filter": "#"});
    for topic in ["a", "b", "c"] {
        let reply = rig.request("history/state", fields.clone());
        assert_eq!(column(&reply["messages"], "topic"), [topic]);
        assert_eq!(reply["more"], topic != "c");
        fields["after"] = topic.into();
    }
}

#[test]
fn a_state_from_a_position_has_only_the_topics_that_have_changed_since() {
    let mut rig = Rig::new();
    rig.fill(pairs(&[("a", "1"), ("b", "1"), ("c", "1")]));
    let from = rig.core().journal.next_offset();
    rig.fill(pairs(&[("d", "2"), ("b", "2"), ("b", "3")]));
    for is_stored in [false, true] {
        if is_stored {
            rig.crash_for(0);
        }
        let reply = rig.request("history/state", json!({"filter": "#", "from": from}));
        assert_eq!(column(&reply["messages"], "topic"), ["b", "d"]);
        assert_eq!(column(&reply["messages"], "payload"), ["3", "2"]);
        assert_eq!(reply["gap"], false);
    }
}

#[test]
fn a_payload_is_cut_between_characters_and_then_has_its_size() {
    let mut rig = Rig::new();
    for (topic, payload) in [("a", "abcd"), ("b", "abc\u{e9}"), ("c", "abcde")] {
        rig.request(
            "publish",
            json!({"topic": topic, "payload": payload, "retain": true}),
        );
    }
    rig.request(
        "publish",
        json!({"topic": "d", "payloadBase64": "/wABAgME", "retain": true}),
    );
    for op in ["history/read", "history/state", "retained/list"] {
        let reply = rig.request(op, json!({"filter": "#", "maxPayload": 4}));
        let shown = ["payload", "payloadBase64", "size"].map(|it| column(&reply["messages"], it));
        let expected = json!([
            ["abcd", "abc", "abcd", null],
            [null, null, null, "/wABAg=="],
            [null, 5, 5, 6]
        ]);
        assert_eq!(json!(shown), expected, "{op}");
    }
}

#[test]
fn a_state_finds_its_topics_behind_thousands_that_came_later() {
    let mut rig = Rig::new();
    rig.fill(pairs(&[("t/0500", "old"), ("t/2500", "old"), ("u", "old")]));
    let at = rig.core().journal.next_offset();
    rig.fill((0..4000).map(|it| (format!("t/{it:04}"), "new".repeat(50))));
    for is_stored in [false, true] {
        if is_stored {
            rig.crash_for(0);
        }
        let reply = rig.request(
            "history/state",
            json!({"filter": "#", "at": at, "limit": 5}),
        );
        assert_eq!(
            column(&reply["messages"], "topic"),
            ["t/0500", "t/2500", "u"]
        );
        let reply = rig.request("history/state", json!({"filter": "t/+", "after": "t/3997"}));
        assert_eq!(column(&reply["messages"], "topic"), ["t/3998", "t/3999"]);
    }
}

/// One topic that is published once, and then many rounds of fifty others in many segments.
fn rig_with_rounds(rounds: usize) -> Rig {
    let (mut rig, mut rng) = (
        Rig::with(|it| it.history.max_size = 2 << 20),
        fastrand::Rng::with_seed(1),
    );
    rig.fill(pairs(&[("rare", "once")]));
    rig.fill((0..50 * rounds).map(|it| (format!("t/{}", it % 50), noise(&mut rng, 500))));
    rig.checkpoint();
    rig
}

fn state_of_all(rig: &mut Rig) -> (Value, u64) {
    let before = rig.disk.bytes_read();
    let reply = rig.request("history/state", json!({"filter": "#"}));
    (reply, rig.disk.bytes_read() - before)
}

#[test]
fn a_state_reads_little_of_the_segments_that_add_nothing() {
    let mut rig = rig_with_rounds(60);
    let (reply, bytes_read) = state_of_all(&mut rig);
    assert_eq!(
        (column(&reply["messages"], "topic").len(), &reply["gap"]),
        (51, &json!(false))
    );
    assert!(bytes_read < 60 * 50 * 500 / 10, "{bytes_read}");
}

#[test]
fn a_damaged_table_of_topics_changes_no_state_and_damaged_messages_are_a_gap() {
    let mut rig = rig_with_rounds(30);
    let (sound, _) = state_of_all(&mut rig);
    let files = rig.disk.files();
    let first = |suffix| files.keys().find(|it| it.ends_with(suffix)).unwrap();
    let index = first(".index");
    let table = files[index]
        .windows(4)
        .position(|it| it == b"rare")
        .unwrap();
    for position in [table, files[index].len() - 8] {
        rig.disk.edit(index, |bytes| bytes[position] ^= 1);
        assert_eq!(state_of_all(&mut rig).0, sound);
        assert_eq!(state_of_all(&mut rig).0, sound);
        assert!(rig.disk.files()[index] == files[index], "it is built again");
    }
    let segment = index.replace(".index", ".log");
    rig.disk.edit(&segment, |bytes| bytes[64..1000].fill(1));
    assert_eq!(state_of_all(&mut rig).0["gap"], true);
    let series = rig.request("history/series", json!({"filter": "#", "from": "1h"}));
    assert_eq!(series["gap"], true);
}

#[test]
fn info_shows_the_oldest_time_and_tells_admins_what_takes_the_room() {
    let mut rig = Rig::with(|it| it.history.max_size = 1 << 20);
    let acl = "user admin\ntopic readwrite #\nuser guest\ntopic readwrite #\n";
    rig.policy = Arc::new(Policy::with_acl(acl, &["admin"]));
    rig.identity = Identity::Certificate("admin".into());
    rig.crash_for(0);
    let empty = rig.request("history/info", json!({}));
    assert_eq!(
        (empty.get("earliestAt"), &empty["trees"]),
        (None, &json!([]))
    );

    let mut rng = fastrand::Rng::with_seed(1);
    rig.skip(1000);
    for round in 0..30 {
        let sizes = [
            ("sensor/a", 1000),
            ("camera/1", 10_000),
            ("lamp", 10),
            ("sensor/b", 1000),
        ];
        rig.fill(sizes.map(|(topic, len)| (format!("{topic}/{round}"), noise(&mut rng, len))));
    }
    let info = rig.request("history/info", json!({}));
    assert_eq!(info["earliestAt"], "2027-01-01T00:00:01.000Z");
    assert_eq!(
        column(&info["trees"], "prefix"),
        ["camera", "sensor", "lamp"]
    );
    let bytes = info["trees"][0]["bytes"].as_u64().unwrap();
    assert!((200_000..310_000).contains(&bytes), "{bytes}");

    rig.identity = Identity::Certificate("guest".into());
    assert_eq!(rig.request("history/info", json!({})).get("trees"), None);
}

#[test]
fn info_does_not_show_the_time_of_an_erased_message() {
    let mut rig = Rig::new();
    rig.fill(pairs(&[("secret", "x")]));
    rig.skip(60_000);
    rig.fill(pairs(&[("t", "y")]));
    rig.request("history/erase", json!({"filter": "secret"}));
    let oldest = rig.request("history/read", json!({"filter": "#"}))["messages"][0].take();
    assert_eq!(oldest["topic"], "t");
    assert_eq!(
        rig.request("history/info", json!({}))["earliestAt"],
        oldest["time"]
    );
}

#[test]
fn an_export_of_many_fields_has_short_pages() {
    let mut rig = Rig::new();
    let payload = json!({"pad": "x".repeat(30_000)}).to_string();
    rig.fill((0..5).map(|_| ("t".into(), payload.clone())));
    let names = Vec::from_iter((0..100).map(|it| format!("f{it}")));
    let reply = rig.request(
        "history/export",
        json!({"filter": "t", "format": "csv", "fields": names}),
    );
    assert_eq!((&reply["next"], &reply["more"]), (&json!(3), &json!(true)));
}
