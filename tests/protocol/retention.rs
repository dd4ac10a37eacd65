//! History is bounded by size and age. What is owed or retained is not.

use crate::*;

const MIB: u64 = 1 << 20;
const SMALLEST: &str = "history.max_size = \"8MiB\"";
const FLOOD: usize = 640;

/// Publishes 40 MiB on `flood`, with a small message on `rare` after each 4 MiB.
fn flood(broker: &Broker) {
    let mut publisher = broker.client("publisher");
    for (index, start) in (0..FLOOD).step_by(64).enumerate() {
        let payloads = (start..start + 64).map(|number| bulky(number, 64 << 10));
        publisher.publish_all("flood", payloads, 1);
        publisher.publish("rare", index.to_string(), 1);
    }
    await_trimming(broker);
}

fn await_trimming(broker: &Broker) {
    eventually("history and the disk use are near the limit", || {
        (history(broker, "bytes") <= 8 * MIB && broker.disk_usage() < 12 * MIB).then_some(())
    });
}

#[test]
fn a_flood_evicts_old_history_but_nothing_owed_or_retained() {
    let mut broker = Broker::with_config(SMALLEST);
    subscribe_and_leave(&broker, "owed", "rare", 1);
    broker.client("publisher").retain("state", "kept");
    flood(&broker);
    broker.restart();
    await_trimming(&broker);

    resume(&broker, "owed").expect(numbers(0..10));
    subscriber(&broker, "late", "state", 1).expect(["kept"]);

    // What outlives history for those reasons is not replayed.
    let first = subscriber(&broker, "rare", "$replay/earliest/rare", 1).receive();
    assert!(number_in(&first) > 5, "{first:?}");

    let mut reader = subscriber(&broker, "reader", "$replay/earliest/flood", 1);
    let first = number_in(&reader.receive());
    let kept = (FLOOD - first) as u64 * (64 << 10);
    assert!((4 * MIB..12 * MIB).contains(&kept), "{kept} bytes are kept");
    for number in first + 1..FLOOD {
        assert_eq!(number_in(&reader.receive()), number);
    }
}

#[test]
fn a_reader_that_retention_passed_is_told_once() {
    let broker = Broker::with_config(SMALLEST);
    subscribe_and_leave(&broker, "cursor", "$replay/latest/rare", 0);
    subscribe_and_leave(&broker, "member", "$share/g/$replay/latest/rare", 0);
    flood(&broker);

    let by_offset = subscriber(&broker, "by offset", "$replay/1/rare", 1);
    let from_earliest = subscriber(&broker, "from earliest", "$replay/earliest/rare", 1);
    broker.client("publisher").publish("rare", "10", 1);
    for (mut reader, is_told) in [
        (resume(&broker, "cursor"), true),
        (resume(&broker, "member"), true),
        (by_offset, true),
        (from_earliest, false),
    ] {
        let first = reader.receive();
        assert_eq!(first.follows_gap(), is_told, "{}", reader.client_id);
        let rest = reader.expect(numbers(number_in(&first) + 1..11));
        assert!(
            !rest.iter().any(Message::follows_gap),
            "{}",
            reader.client_id
        );
    }
}

#[test]
fn history_ages_out_on_a_quiet_broker() {
    let mut broker = Broker::with_config("history.max_age = \"1s\"");
    subscribe_and_leave(&broker, "owed", "t", 1);
    broker
        .client("publisher")
        .publish_all("t", numbers(0..3), 1);
    eventually("the messages have left history", || {
        (history(&broker, "earliest") > 3).then_some(())
    });
    broker.stop();
    broker.set_config("");
    broker.restart();

    let mut reader = subscriber(&broker, "reader", "$replay/1/t", 1);
    reader.publish("t", "3", 1);
    assert!(reader.expect(["3"])[0].follows_gap());
    resume(&broker, "owed").expect(numbers(0..4));
}

#[test]
fn a_message_owed_to_many_is_stored_once_and_freed_when_all_have_it() {
    const SESSIONS: usize = 4;
    let broker = Broker::with_config("[history]\ntopics = []\nmax_size = \"8MiB\"");
    for id in numbers(0..SESSIONS) {
        subscribe_and_leave(&broker, &id, "t", 1);
    }
    let payloads: Vec<_> = (0..384).map(|number| bulky(number, 64 << 10)).collect();
    broker.client("publisher").publish_all("t", &payloads, 1);
    assert!((24 * MIB..36 * MIB).contains(&broker.disk_usage()));
    for id in numbers(0..SESSIONS) {
        let mut client = resume(&broker, &id);
        client.expect(&payloads);
        client.disconnect();
    }
    eventually("the space is free", || {
        (broker.disk_usage() < 12 * MIB).then_some(())
    });
}
