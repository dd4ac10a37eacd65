//! `caddis group`, and `caddis sub --exec` as a group's worker.

use super::*;

const SHARED: &str = "$share/billing/orders/#";

#[test]
fn a_group_is_set_listed_and_deleted() {
    let broker = Broker::start();
    broker.client("p").publish("orders/1", "x", 1);
    let set = |flags: &[&str]| {
        run(
            &broker,
            &[&["group", "set", "billing", "orders/#"], flags].concat(),
        )
    };
    assert_eq!(
        set(&["--from", "earliest"]).ok(),
        [format!("created {SHARED}")]
    );
    assert_eq!(
        set(&["--order-by", "2", "--max-deliveries", "3"]).ok(),
        [format!("updated {SHARED}")]
    );
    set(&["--max-deliveries", "1"]).fails(2, "max-deliveries");
    set(&["--order-by", "0"]).fails(2, "a number of levels");
    run(&broker, &["group", "set", "a/b", "t"]).fails(1, "one level");
    run(&broker, &["group", "set", "a", "$share/a/t"]).fails(1, "cannot start with $share/");
    run(&broker, &["group", "set", "a", "t", "--from", "999999"]).fails(1, "beyond the next one");

    set(&["--order-by", "topic"]).ok();
    let [_, row] = run(&broker, &["group", "list"]).table().try_into().unwrap();
    assert!(
        row.starts_with("billing orders/# 0 1 ") && row.ends_with("s topic -"),
        "{row}"
    );
    let delete = || run(&broker, &["group", "delete", "billing", "orders/#"]);
    delete().ok();
    delete().fails(1, "there is no group");
}

#[test]
fn exec_acknowledges_only_successes_so_that_a_poison_message_becomes_a_dead_letter() {
    let mut broker = Broker::start();
    run(
        &broker,
        &[
            "group",
            "set",
            "billing",
            "orders/#",
            "--order-by",
            "topic",
            "--max-deliveries",
            "2",
        ],
    )
    .ok();
    let topic = "orders/$(echo no); 'x'";
    let mut publisher = broker.client("p");
    for payload in ["first", "poison", "last"] {
        publisher.publish(topic, payload, 1);
    }
    broker.kill();
    broker.restart();
    let script =
        r#"p=$(cat); [ "$p" != poison ] && echo "$p|$CADDIS_TOPIC|$CADDIS_OFFSET|$CADDIS_TIME""#;
    let work = |count| run(&broker, &["sub", SHARED, "--exec", script, "-n", count]);
    let [first] = work("3")
        .fails(1, "is not acknowledged")
        .lines
        .try_into()
        .unwrap();
    assert_eq!(work("3").fails(1, "exit status: 1").lines, [""; 0]);
    let [last] = work("1").ok().try_into().unwrap();

    let history = run(&broker, &["history", "orders/#", "--format", "jsonl"]).ok();
    for (line, stored) in [(first, &history[0]), (last, &history[2])] {
        let stored: Value = serde_json::from_str(stored).unwrap();
        let [payload, time] = ["payload", "time"].map(|name| stored[name].as_str().unwrap());
        assert_eq!(
            line,
            format!("{payload}|{topic}|{}|{time}", stored["offset"])
        );
    }
    let dead = run(
        &broker,
        &["sub", "$dead/#", "--from", "earliest", "-n", "1", "--json"],
    )
    .json();
    assert_eq!(dead["topic"], format!("$dead/group/billing/{topic}"));
    assert_eq!(dead["payload"], "poison");
    assert_eq!(
        run(&broker, &["group", "list", "--json"]).json()["groups"][0]["pending"],
        0
    );
}

#[test]
fn exec_lets_its_command_finish_at_a_signal_though_that_reads_no_input() {
    let broker = Broker::start();
    run(&broker, &["group", "set", "billing", "orders/#"]).ok();
    let mut publisher = broker.client("p");
    publisher.publish("orders/1", "x".repeat(200_000), 1);
    publisher.publish("orders/2", "x", 1);
    let script = "kill -TERM $PPID; sleep 1.2; echo $CADDIS_TOPIC";
    for topic in ["orders/1", "orders/2"] {
        assert_eq!(
            run(&broker, &["sub", SHARED, "--exec", script]).ok(),
            [topic]
        );
    }
}

#[test]
fn the_metrics_show_a_groups_lag_and_count_its_dead_letters() {
    let broker = Broker::start();
    run(
        &broker,
        &["group", "set", "a\"b", "t", "--max-deliveries", "2"],
    )
    .ok();
    broker.client("p").publish("t", "x", 1);
    let await_lag = |is_behind: bool| {
        eventually("the group's lag changes", || {
            let page = broker.http().get("/metrics").body;
            let series = r#"caddis_group_lag_seconds{group="a\"b",filter="t"} "#;
            let lag = page.lines().find_map(|it| it.strip_prefix(series))?;
            ((lag != "0") == is_behind).then_some(())
        });
    };
    await_lag(true);
    for _ in 0..2 {
        run(&broker, &["sub", "$share/a\"b/t", "--exec", "false"]).fails(1, "not acknowledged");
    }
    await_lag(false);
    assert_eq!(
        broker.metric(r#"caddis_dead_letters_total{source="group"}"#),
        1.0
    );
}

#[test]
fn the_first_example_of_the_groups_page_prints_what_it_says() {
    let (broker, page) = (Broker::start(), include_str!("../../docs/groups.md"));
    let [commands, output] =
        ["sh", "text"].map(|it| support::manual::block(page, "Consumer groups", it));
    assert_eq!(
        support::manual::Shell::against(&broker)
            .run(commands)
            .trim_end(),
        output.trim_end()
    );
}
