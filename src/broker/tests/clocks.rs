//! Wrong wall clocks, long downtimes and restores.

use serde_json::json;

use super::client::{durable, message, retained};
use super::rig::Rig;
use super::stream::{advance_all, cluster};
use crate::log::Snapshot;
use crate::log::sim::SimDisk;
use crate::mqtt::{Connect, Publish};

const HOUR: u64 = 60 * 60 * 1000;
const DAY: u64 = 24 * HOUR;
const YEAR: u64 = 365 * DAY;

fn lone_and_node() -> [Rig; 2] {
    [Rig::stopped(0), cluster(1, 0).remove(0)].map(|mut rig| {
        rig.start().unwrap();
        rig.settle();
        rig
    })
}

impl Rig {
    /// Leaves a session, a key, a retained message and history, each of which lasts for a week.
    fn leave_a_weeks_things(&mut self) {
        const WEEK: u32 = 7 * 24 * 60 * 60;
        let link = self.subscriber(
            &Connect {
                session_expiry: WEEK,
                ..durable("a")
            },
            "t",
            1,
        );
        self.disconnect(link);
        self.request("kv/set", json!({"key": "k", "value": 1, "expire": WEEK}));
        self.publish(Publish {
            expiry: Some(WEEK),
            ..retained("t", "x", 1)
        });
        self.crash_for(0);
        self.wait(20_000);
    }

    /// Which of those are still there, once retention has run.
    fn things(&mut self) -> [bool; 4] {
        self.checkpoint();
        let core = self.core();
        let (session, retained) = (
            core.state.clients().contains_key("a"),
            core.state.retained().count > 0,
        );
        [
            session,
            core.state.store().usage().keys > 0,
            retained,
            core.journal.history_start() == 1,
        ]
    }

    /// A node writes a heartbeat every two seconds, so this takes longer steps than `advance`.
    fn wait(&mut self, ms: u64) {
        for _ in 0..ms / 10_000 {
            self.skip(10_000);
            self.settle();
        }
    }

    fn read(&mut self, from: &str) -> Vec<String> {
        let reply = self.request("history/read", json!({"filter": "t", "from": from}));
        let messages = reply["messages"].as_array().unwrap().iter();
        let read = Vec::from_iter(messages.map(|it| it["payload"].as_str().unwrap().to_owned()));
        let replayed = self.look(&format!("$replay/{from}/t")).into_iter();
        assert!(replayed.map(|it| it.payload).eq(read.iter().cloned()));
        read
    }
}

#[test]
fn no_step_of_the_wall_clock_removes_anything() {
    for mut rig in lone_and_node() {
        rig.leave_a_weeks_things();
        rig.jump_wall((8 * DAY).cast_signed());
        rig.wait(2 * HOUR);
        assert_eq!(rig.things(), [true; 4]);
        rig.crash_for(0);
        assert_eq!(rig.things(), [true; 4]);
    }
}

#[test]
fn a_start_with_a_clock_that_is_years_ahead_or_not_set_removes_nothing() {
    for error in [10 * YEAR.cast_signed(), -50 * YEAR.cast_signed()] {
        for mut rig in lone_and_node() {
            rig.leave_a_weeks_things();
            rig.kill();
            rig.jump_wall(error);
            rig.crash_for(0);
            rig.wait(HOUR / 2);
            assert_eq!(rig.things(), [true; 4]);
            assert_eq!(
                rig.look("t").is_empty(),
                error > 0,
                "what would be expired is withheld"
            );
            rig.kill();
            rig.jump_wall(-error);
            rig.crash_for(0);
            rig.wait(2 * HOUR);
            assert_eq!(rig.things(), [true; 4]);
            let link = rig.resume(&durable("a"));
            assert_eq!(rig.payloads(link), ["x"]);
        }
    }
}

#[test]
fn a_long_downtime_counts_after_an_hour_and_only_against_what_came_before_it() {
    for mut rig in lone_and_node() {
        rig.leave_a_weeks_things();
        rig.crash_for(8 * DAY);
        rig.request("kv/set", json!({"key": "new", "value": 1, "expire": 7200}));
        rig.publish(Publish {
            expiry: Some(7200),
            ..retained("new", "x", 1)
        });
        assert_eq!(rig.read("1d"), [""; 0]);
        rig.wait(HOUR / 2);
        rig.crash_for(1000);
        assert_eq!(rig.things(), [true; 4]);
        rig.wait(HOUR / 2 + 20_000);
        assert_eq!(rig.things(), [false, true, true, false]);
        rig.crash_for(0);
        assert_eq!(
            (rig.core().gauges().keys, rig.core().state.retained().count),
            (1, 1)
        );
        assert_eq!(rig.look("$replay/earliest/new").len(), 1);
    }
}

#[test]
fn a_downtime_counts_as_soon_as_an_unset_clock_is_set() {
    let mut rig = Rig::new();
    rig.request("kv/set", json!({"key": "old", "value": 1, "expire": 3600}));
    rig.kill();
    let wall = std::mem::replace(&mut rig.wall, 5000);
    rig.crash_for(0);
    rig.request("kv/set", json!({"key": "new", "value": 1, "expire": 3600}));
    rig.wall = wall + 2 * HOUR;
    rig.advance(1000);
    assert!(rig.look("$kv/#").iter().map(|it| &it.topic).eq(["$kv/new"]));
}

#[test]
fn message_times_follow_the_wall_clock_and_a_future_one_drags_nothing_in() {
    for mut rig in lone_and_node() {
        rig.publish(message("t", "first", 1));
        rig.jump_wall((10 * YEAR).cast_signed());
        rig.publish(message("t", "future", 1));
        rig.jump_wall(-(10 * YEAR).cast_signed());
        rig.publish(message("t", "older", 1));
        rig.wait(HOUR);
        rig.crash_for(0);
        rig.publish(message("t", "newer", 1));
        let times = rig
            .look("$replay/earliest/t")
            .into_iter()
            .map(|it| it.time.unwrap());
        let hours = Vec::from_iter(times.map(|time| time[..13].to_owned()));
        assert_eq!(
            hours,
            [
                "2027-01-01T00",
                "2036-12-29T00",
                "2027-01-01T00",
                "2027-01-01T01"
            ]
        );
        assert_eq!(rig.read("2027-01-01T00:30:00Z"), ["future", "newer"]);
        assert_eq!(rig.read("30m"), ["newer"]);
    }
}

#[test]
fn a_node_with_a_wrong_clock_neither_stamps_nor_ages_the_clusters_messages() {
    let mut rigs = cluster(2, 0);
    rigs[0].start().unwrap();
    rigs[0].settle();
    rigs[0].leave_a_weeks_things();
    rigs[1].jump_wall((8 * DAY).cast_signed());
    rigs[1].start().unwrap();
    advance_all(&mut rigs, HOUR + 60_000);
    rigs[1].publish(message("u", "x", 1));
    assert_eq!(rigs[1].things(), [true; 4]);
    assert!(rigs[1].look("$replay/earliest/u")[0].time < Some("2027-01-02".into()));
}

#[test]
fn each_restore_hands_out_numbers_that_nothing_before_it_has() {
    let write = |rig: &mut Rig| {
        let version = rig.request("kv/set", json!({"key": "k", "value": 1}))["version"].as_u64();
        [
            version.unwrap(),
            revision_of(rig.core()),
            rig.core().journal.next_offset(),
        ]
    };
    let mut rig = Rig::new();
    write(&mut rig);
    let copy = |from: &SimDisk, wall| {
        let to = SimDisk::new(0);
        Snapshot::take(from.disk())
            .unwrap()
            .copy(to.disk(), wall, |_| {})
            .unwrap();
        to
    };
    let backup = copy(&rig.disk, rig.wall);
    for downtime in [0, 60_000, 100 * YEAR] {
        rig.crash_for(0);
        let used = (0..5).map(|_| write(&mut rig)).last().unwrap();
        rig.kill();
        rig.disk = copy(&backup, rig.wall);
        // A first start that commits nothing must leave the jump to the next.
        rig.wall += downtime;
        rig.start().unwrap();
        rig.crash_for(0);
        let read = rig.request(
            "history/read",
            json!({"filter": "$kv/#", "from": (used[2] - 1).to_string()}),
        );
        assert_eq!(read["gap"], true);
        let fresh = write(&mut rig);
        assert!(
            fresh
                .iter()
                .zip(used)
                .all(|(&new, old)| old < new && new < 1 << 53),
            "{used:?} {fresh:?}"
        );
        rig.stop();
        rig.start().unwrap();
        assert_eq!(write(&mut rig), fresh.map(|number| number + 1));
    }
}

fn revision_of(core: &crate::broker::Core) -> u64 {
    core.state.store().revision()
}
