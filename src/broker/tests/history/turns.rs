//! Reads take bounded turns, fairly by client, and end with their clients.

use serde_json::json;

use super::super::client::{clean, durable, message};
use super::super::rig::{Link, Rig};
use super::{column, noise};

const MESSAGES: usize = 2000;
const PAYLOAD: usize = 500;

/// History takes dozens of turns to go through, and no read runs unless the test lets it.
fn rig_with_history(max_size: u64) -> Rig {
    let mut rig = Rig::with(|it| it.history.max_size = max_size);
    let absent = rig.subscriber(&durable("device"), "command", 1);
    rig.disconnect(absent);
    rig.publish(message("command", "open", 1));
    rig.add_history(MESSAGES);
    rig.crash_for(0);
    (rig.turn_effort, rig.holds_reads) = (1, true);
    rig
}

impl Rig {
    fn add_history(&mut self, messages: usize) {
        let mut rng = fastrand::Rng::with_seed(1);
        let payload = |_| json!({"n": 1, "pad": noise(&mut rng, PAYLOAD)}).to_string();
        self.fill((0..messages).map(payload).map(|it| ("t".into(), it)));
    }

    fn turns_until_reply(&mut self, link: Link) -> usize {
        let mut turns = 0;
        while self.reply_to(link).is_none() {
            assert!(self.give_turn());
            turns += 1;
        }
        turns
    }

    /// Starts every kind of long read, each from a client of its own.
    fn start_searches(&mut self) -> Vec<Link> {
        let reader = self.subscriber(&durable("reader"), "$replay/earliest/#", 1);
        self.disconnect(reader);
        let from_last = "$replay/last-999999999/#";
        let series = json!({"filter": "#", "from": "1h", "field": "n"});
        let links = vec![
            self.subscriber(&clean("own"), from_last, 0),
            self.subscriber(&clean("member"), &format!("$share/g/{from_last}"), 0),
            self.ask(
                "a",
                "history/read",
                json!({"filter": "#", "from": "last-999999999"}),
            ),
            self.ask("b", "history/series", series),
            self.ask(
                "c",
                "history/state",
                json!({"filter": "#", "at": "last-999999999"}),
            ),
            self.ask("d", "session/get", json!({"clientId": "reader"})),
        ];
        self.flush();
        links
    }
}

#[test]
fn a_backlog_goes_before_every_search() {
    let mut rig = rig_with_history(64 << 20);
    rig.start_searches();
    (0..8).for_each(|_| assert!(rig.give_turn()));
    let device = rig.resume(&durable("device"));
    assert!(rig.payloads(device).is_empty());
    rig.give_turn();
    assert_eq!(rig.payloads(device), ["open"]);
}

#[test]
fn a_read_takes_bounded_turns_and_ends_with_its_client() {
    let mut rig = rig_with_history(64 << 20);
    let links = rig.start_searches();
    for _ in 0..2 * links.len() {
        let before = rig.disk.bytes_read();
        assert!(rig.give_turn());
        assert!(rig.disk.bytes_read() - before < (MESSAGES * PAYLOAD / 2) as u64);
    }
    for link in links {
        assert!(rig.payloads(link).is_empty(), "none has finished");
        rig.lose(link);
    }
    assert!(!rig.give_turn());
}

#[test]
fn a_client_with_many_reads_gets_no_more_turns_than_one_with_one() {
    let fields = json!({"filter": "t", "from": "1h", "field": "n", "replyTo": "greedy"});
    let mut rig = rig_with_history(64 << 20);
    let link = rig.ask("modest", "history/series", fields.clone());
    let alone = rig.turns_until_reply(link);
    assert!(alone > 20, "{alone}");

    let greedy = rig.ask("greedy", "history/series", fields.clone());
    for _ in 0..30 {
        rig.put_publish(
            greedy,
            message("$request/history/series", &fields.to_string(), 0),
        );
    }
    let link = rig.ask("modest", "history/series", fields);
    assert!(rig.turns_until_reply(link) <= 2 * alone);
}

#[test]
fn retention_that_overtakes_a_read_is_a_gap() {
    for (op, fields) in [
        (
            "history/series",
            json!({"filter": "t", "from": "earliest", "field": "n"}),
        ),
        ("history/state", json!({"filter": "#"})),
    ] {
        let mut rig = rig_with_history(2 << 20);
        let link = rig.ask("asker", op, fields);
        (0..3).for_each(|_| assert!(rig.give_turn()));
        rig.add_history(3 * MESSAGES);
        rig.checkpoint();
        rig.holds_reads = false;
        assert_eq!(rig.reply_to(link).unwrap()["gap"], true, "{op}");
    }
}

#[test]
fn a_read_forgets_what_it_had_gathered_before_an_erasure() {
    let mut rig = rig_with_history(64 << 20);
    let fields = json!({"filter": "t", "from": "1h", "field": "n"});
    let link = rig.ask("asker", "history/series", fields);
    (0..5).for_each(|_| assert!(rig.give_turn()));
    let eraser = rig.ask("eraser", "history/erase", json!({"filter": "t", "to": 102}));
    rig.holds_reads = false;
    assert_eq!(rig.reply_to(eraser).unwrap()["messages"], 100);
    let reply = rig.reply_to(link).unwrap();
    assert_eq!(reply["series"][0]["points"][0]["count"], MESSAGES - 100);
    assert_eq!(reply["gap"], false);
}

#[test]
fn a_count_of_pending_messages_is_exact_over_many_turns() {
    let mut rig = Rig::new();
    let link = rig.subscriber(&durable("absent"), "$replay/earliest/t", 1);
    rig.subscribe(link, "u/+", 1);
    rig.disconnect(link);
    rig.add_history(MESSAGES);
    rig.publish_all((0..2500).map(|_| message("u/1", "x", 1)));
    let reply = rig.request("session/get", json!({"clientId": "absent"}));
    assert_eq!(
        column(&reply["session"]["subscriptions"], "pending"),
        [MESSAGES, 2500]
    );
}
