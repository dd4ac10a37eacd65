//! `history`, `state`, `series`, `retained` and `erase`.

use super::*;

/// The lines of a table, without the column of times.
fn without_times(finished: Finished) -> Vec<String> {
    let is_time = |cell: &&str| *cell == "TIME" || cell.ends_with('Z');
    let strip = |line: String| Vec::from_iter(line.split(' ').filter(|it| !is_time(it))).join(" ");
    finished.table().into_iter().map(strip).collect()
}

#[test]
fn history_prints_what_http_gives_and_only_what_its_user_may_read() {
    let config = "auth = { allow_anonymous = true, acl_file = 'acl' }";
    let acl = "topic write #\ntopic read open/#\npattern reply/%c";
    let broker = Setup::new(config).file("acl", acl).start();
    let mut client = broker.client("publisher");
    client.publish("open/1", r#"{"t":-1}"#, 1);
    client.publish("secret/1", "hidden", 1);
    client.publish("open/2", "=1+1", 1);

    for (options, query, end) in [
        (&[][..], "", ",open/2,'=1+1"),
        (
            &["--field", "t", "--to", "3"],
            "&field=t&to=3",
            ",open/1,-1",
        ),
        (&["--json"], "&format=jsonl", r#""payload":"=1+1"}"#),
    ] {
        let lines = run(&broker, &[&["history", "#"], options].concat())
            .ok()
            .join("\n");
        assert!(lines.ends_with(end) && !lines.contains("secret"), "{lines}");
        let response = broker.http().get(&format!("/v1/history?filter=%23{query}"));
        assert_eq!(response.body, lines + "\n");
    }
    run(&broker, &["history", "#", "--field", ".a"]).fails(2, "field \".a\"");
    run(&broker, &["history", "$SYS/#"]).fails(1, "no topic that history keeps");
}

#[test]
fn state_and_series_show_the_past() {
    let broker = Broker::start();
    let mut client = broker.client("publisher");
    for (topic, payload) in [("s/b", "1"), ("s/a", "on"), ("s/b", "4")] {
        client.publish(topic, payload, 1);
    }
    let state = |at| without_times(run(&broker, &["state", "s/#", "--at", at]));
    assert_eq!(state("3"), ["TOPIC PAYLOAD", "s/a on", "s/b 1"]);
    assert_eq!(state("last-2"), ["TOPIC PAYLOAD", "s/b 1"]);
    assert_eq!(state("latest")[2], "s/b 4");
    assert_eq!(state("1h"), ["TOPIC PAYLOAD"]);

    let series = run(&broker, &["series", "s/#", "--from", "1h", "--points", "1"]);
    let [titles, point] = without_times(series).try_into().unwrap();
    assert_eq!(titles, "COUNT MIN MAX MEAN LAST TOPIC");
    assert_eq!(point.replace(".0", ""), "2 1 4 2.5 4 s/b");
    let none = run(&broker, &["series", "s/a", "--from", "1h"]);
    assert!(none.stderr.contains("--field"), "{none:?}");
}

#[test]
fn retained_messages_are_listed_and_cleared() {
    let broker = Broker::start();
    let mut client = broker.client("device");
    client.retain("d/1/config", b"\xFF");
    client.retain("d/2/config", "two\x1B");
    client.retain("d/2/state", "on");
    let list = || without_times(run(&broker, &["retained", "list", "d/#"]));
    assert_eq!(
        list()[1..],
        [
            "d/1/config base64:/w==",
            r"d/2/config two\u001b",
            "d/2/state on"
        ]
    );

    client.subscribe("d/2/config", 1);
    client.expect(["two\x1B"]);
    let deleted = run(&broker, &["retained", "delete", "d/+/config"]).ok();
    assert_eq!(deleted, ["deleted 2 retained messages"]);
    client.expect([""]);
    assert_eq!(list()[1..], ["d/2/state on"]);
    run(&broker, &["retained", "delete", "$kv/#"]).fails(1, "their own ops");
}

#[test]
fn erase_shows_the_counts_and_goes_on_only_after_a_yes() {
    let broker = Broker::start();
    let mut client = broker.client("device");
    client.publish("d/1", "early", 1);
    client.publish("d/1", "secret", 1);
    client.retain("d/2", "secret");
    let erase = |answer: &str| {
        let args = ["erase", "d/#", "--from", "last-2"];
        Running::start(&mut command(&broker, &args))
            .input(answer)
            .finish()
    };
    let rows = || run(&broker, &["history", "d/#"]).ok().len() - 1;
    erase("\n").fails(1, "d/# has 2 messages and 1 retained message");
    erase("").fails(1, "no --yes");
    assert_eq!(rows(), 3);
    assert_eq!(
        erase("Y\r\n").ok(),
        ["erased 2 messages and 1 retained message"]
    );
    assert_eq!(rows(), 1);
    let all = run(&broker, &["erase", "#", "--yes", "--json"]).json();
    assert_eq!((all["messages"].as_u64(), rows()), (Some(1), 0));
}
