//! `pub` and `sub`.

use serde_json::json;

use super::*;

fn publish_numbers(broker: &Broker, topic: &str, numbers: std::ops::RangeInclusive<u32>) {
    let lines: String = numbers.map(|number| format!("{number}\n")).collect();
    Running::start(&mut command(broker, &["pub", "--lines", topic]))
        .input(lines)
        .finish()
        .ok();
}

#[test]
fn pub_sends_its_argument_at_every_qos() {
    let broker = Broker::start();
    let mut subscriber = broker.client("s");
    subscriber.subscribe("t", 2);
    for level in 0..=2 {
        assert!(
            run(&broker, &["pub", "t", "-4.5", "-q", &level.to_string()])
                .ok()
                .is_empty()
        );
        let message = subscriber.receive();
        assert_eq!((message.text(), message.qos), ("-4.5", level));
    }
}

#[test]
fn pub_sends_standard_input_byte_for_byte() {
    let broker = Broker::start();
    let payload: Vec<u8> = (0..=255).cycle().take(3_000_000).collect();
    Running::start(&mut command(&broker, &["pub", "--retain", "t"]))
        .input(&payload)
        .finish()
        .ok();
    let mut subscriber = broker.client("s");
    subscriber.subscribe("t", 1);
    assert!(subscriber.receive().payload == payload);
}

#[test]
fn pub_lines_takes_a_file_as_people_save_it() {
    let broker = Broker::start();
    let mut subscriber = broker.client("s");
    subscriber.subscribe("t", 1);
    let publisher =
        Running::start(&mut command(&broker, &["pub", "-l", "t"])).input("\u{FEFF}one\r\n\r\n");
    subscriber.expect(["one"]);
    publisher.input("two\nthree").finish().ok();
    subscriber.expect(["two", "three"]);
    subscriber.expect_silence();
}

#[test]
fn pub_fails_when_the_message_is_refused_or_too_large() {
    let broker = Broker::with_config("[limits]\nmax_packet_size = \"2KiB\"");
    run(&broker, &["pub", "$SYS/x", "1"]).fails(1, "not authorized");
    run(&broker, &["pub", "$kv/x", "1"]).fails(1, "reserved for the broker");
    for size in [2045, 5000] {
        run(&broker, &["pub", "t", &"x".repeat(size)]).fails(1, "limit of 2048 bytes");
    }
}

#[test]
fn sub_replays_with_the_offsets_that_pub_reported() {
    let broker = Broker::start();
    let offsets = ["a", "b", "c"]
        .map(|text| run(&broker, &["pub", "t/1", text, "--json"]).json()["offset"].to_string());
    let lines = run(
        &broker,
        &["sub", "t/+", "--from", &offsets[1], "--count", "2"],
    )
    .ok();
    assert_eq!(lines.len(), 2);
    for (line, (offset, payload)) in lines.iter().zip([(&offsets[1], "b"), (&offsets[2], "c")]) {
        let fields: Vec<_> = line.split(' ').collect();
        assert_eq!([fields[0], fields[2], fields[3]], [offset, "t/1", payload]);
        fields[1].parse::<jiff::Timestamp>().unwrap();
    }
}

#[test]
fn sub_json_matches_history_read() {
    let broker = Broker::start();
    let mut client = broker.client("c");
    client.publish("t", b"\xFF\x00", 1);
    let stored = client.request("history/read", json!({"filter": "t"}));
    let printed = run(&broker, &["sub", "$replay/earliest/t", "-n", "1", "--json"]).json();
    assert_eq!(printed, stored["messages"][0]);
}

#[test]
fn sub_prints_retained_then_live_messages_until_interrupted() {
    let broker = Broker::start();
    let mut publisher = broker.client("p");
    publisher.retain("t", "old");
    let subscriber = Running::start(&mut command(&broker, &["sub", "t", "-q", "2"]));
    let first = subscriber.line();
    assert!(
        first.starts_with("- ") && first.ends_with(" t old"),
        "{first}"
    );
    publisher.publish("t", "new", 2);
    assert!(subscriber.line().ends_with(" t new"));
    subscriber.interrupt().ok();
}

#[test]
fn a_durable_sub_goes_on_after_the_last_message_that_it_printed() {
    let broker = Broker::start();
    publish_numbers(&broker, "jobs", 1..=5000);
    let mut printed = Vec::new();
    for count in ["3", "2500", "2497"] {
        let args = [
            "sub",
            "jobs",
            "--from",
            "earliest",
            "--durable",
            "-i",
            "worker",
            "--raw",
            "-n",
            count,
        ];
        printed.extend(run(&broker, &args).ok());
    }
    assert!(
        printed
            .into_iter()
            .eq((1..=5000).map(|number| number.to_string()))
    );
}

#[test]
fn sub_joins_a_consumer_group() {
    let broker = Broker::start();
    publish_numbers(&broker, "jobs", 1..=2);
    let lines = run(
        &broker,
        &[
            "sub",
            "$share/g/jobs",
            "--from",
            "earliest",
            "--raw",
            "-n",
            "2",
        ],
    )
    .ok();
    assert_eq!(lines, ["1", "2"]);
}

#[test]
fn sub_ends_quietly_when_its_reader_has_gone() {
    let broker = Broker::start();
    broker.client("p").retain("t", "x");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = command(&broker, &["sub", "t"])
        .stdout(writer)
        .output()
        .unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
}

#[test]
fn sub_fails_when_it_is_refused_or_the_broker_goes() {
    let mut broker = Broker::start();
    run(&broker, &["sub", "t", "--from", "999999"]).fails(1, "refused the subscription");
    broker.client("p").retain("t", "x");
    let subscriber = Running::start(&mut command(&broker, &["sub", "t"]));
    subscriber.line();
    broker.kill();
    subscriber.finish().fails(1, &broker.url("mqtt"));
}
