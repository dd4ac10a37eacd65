//! Ranges, states and series agree with a naive scan of all that was ever published.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use serde_json::{Value, json};

use super::super::client::{durable, message};
use super::super::for_each_seed;
use super::super::rig::Rig;
use super::super::stream::cluster;
use super::{column, noise};
use crate::auth::{Identity, Policy};
use crate::log::{Effort, Offset};
use crate::mqtt::position::{Position, format_time};
use crate::mqtt::{Publish, topic};

const ACL: &str = "user admin\ntopic readwrite #\nuser guest\ntopic readwrite reply\ntopic read +/1/#\ntopic read a/#\ntopic deny a/2/#\n";
const FILTERS: [&str; 7] = ["#", "a/#", "+/1/+", "b/+/x", "a/0/x", "b/2/y", "a/+/z"];
const MINUTE: u64 = 60_000;

struct Published {
    offset: Offset,
    topic: String,
    payload: String,
    number: Option<f64>,
    /// The Unix time that it shows, and the broker's own.
    wall: u64,
    clock: u64,
    expires_at: u64,
    is_erased: bool,
}

struct World {
    rig: Rig,
    rng: Rng,
    all: Vec<Published>,
    /// How many replies had to report a gap.
    gaps: usize,
}

/// Who asks about what.
struct Asked {
    filter: &'static str,
    is_guest: bool,
    from: Position,
    to: Position,
}

fn text_of(position: Position) -> String {
    match position {
        Position::Earliest => "earliest".into(),
        Position::Latest => "latest".into(),
        Position::Offset(offset) => offset.to_string(),
        Position::Time(unix_ms) => format_time(unix_ms).to_string(),
        Position::Ago(ms) => format!("{}m{}s", ms / MINUTE, ms % MINUTE / 1000),
        Position::Last(count) => format!("last-{count}"),
    }
}

fn unix_ms(time: &Value) -> u64 {
    match time.as_str().unwrap().parse() {
        Ok(Position::Time(unix_ms)) => unix_ms,
        _ => panic!("{time} is no time"),
    }
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut rig = match seed % 4 {
            3 => cluster(1, seed).remove(0),
            _ => Rig::stopped(seed),
        };
        rig.config.history.max_size = *rng.choice(&[24 << 10, 160 << 10]).unwrap();
        rig.config.history.exclude = vec!["b/0/#".into()];
        rig.policy = Arc::new(Policy::with_acl(ACL, &["admin"]));
        rig.identity = Identity::Certificate("admin".into());
        rig.turn_effort = *rng.choice(&[1, 40 << 10, Effort::TURN]).unwrap();
        rig.start().unwrap();
        rig.settle();
        // What it is owed stays in the files when history has moved on.
        let absent = rig.subscriber(&durable("absent"), "a/0/#", 1);
        rig.disconnect(absent);
        Self {
            rig,
            rng,
            all: Vec::new(),
            gaps: 0,
        }
    }

    fn publish(&mut self) {
        let Self { rig, rng, all, .. } = self;
        let texts = Vec::from_iter((0..rng.usize(1..30)).map(|_| {
            // Some topics are rare, so that their newest message is in an old segment.
            let leaf = ["x", "x", "x", "x", "y", "y", "y", "z"][rng.usize(..8)];
            let topic = match rng.u8(..12) {
                0 => format!("a/{}/z", rng.u8(3..40)),
                _ => format!("{}/{}/{leaf}", rng.char('a'..='b'), rng.u8(..3)),
            };
            let (number, len) = (f64::from(rng.i16(..)) / 4.0, rng.usize(..400));
            let pad = noise(rng, len);
            let (payload, number) = match rng.u8(..8) {
                0 => (pad, None),
                1 => (
                    json!({"v": {"n": number.to_string()}}).to_string(),
                    Some(number),
                ),
                _ => (
                    json!({"pad": pad, "v": {"n": number}}).to_string(),
                    Some(number),
                ),
            };
            (
                topic,
                payload,
                number,
                (rng.u8(..6) == 0).then(|| rng.u32(1..200)),
            )
        }));
        let (first, clock) = (rig.core().journal.next_offset(), rig.core().log_time());
        rig.publish_all(texts.iter().map(|(topic, payload, _, expiry)| Publish {
            expiry: *expiry,
            ..message(topic, payload, 1)
        }));
        rig.flush();
        let mut logged = rig.history.range(first..);
        for (topic, payload, number, expiry) in texts {
            if !topic.starts_with("b/0/") {
                let (&offset, logged) = logged.next().unwrap();
                assert_eq!((&logged.topic, logged.time), (&topic, clock));
                all.push(Published {
                    offset,
                    topic,
                    payload,
                    number,
                    wall: rig.wall - (rig.process.as_ref().unwrap().core.log_time() - clock),
                    clock,
                    expires_at: expiry.map_or(u64::MAX, |it| clock + 1000 * u64::from(it)),
                    is_erased: false,
                });
            }
        }
    }

    fn disturb(&mut self) {
        let Self { rig, rng, all, .. } = self;
        match rng.u8(..9) {
            8 if !all.is_empty() => {
                let filter = rng.choice(&FILTERS[1..]).unwrap();
                let from = all[rng.usize(..all.len())].offset;
                let erased = from..from + rng.u64(1..200);
                let to = erased.end.min(rig.core().journal.next_offset());
                rig.request(
                    "history/erase",
                    json!({"filter": filter, "from": from, "to": to}),
                );
                for it in all {
                    it.is_erased |=
                        erased.contains(&it.offset) && topic::matches(filter, &it.topic);
                }
            }
            0 => rig.crash_for(rng.u64(..5000)),
            1 => rig.jump_wall(rng.i64(1..20) * [-20_000, 20_000][rng.usize(..2)]),
            2..5 => rig.checkpoint(),
            _ => rig.skip(rng.u64(..20_000)),
        }
        rig.advance(2500);
    }

    fn position(&mut self) -> Position {
        let near = &self.all[self.rng.usize(..self.all.len())];
        match self.rng.u8(..10) {
            0 => Position::Earliest,
            1 => Position::Latest,
            2 | 3 => Position::Offset(near.offset),
            4 | 5 => Position::Ago((self.rig.core().log_time() - near.clock) / 1000 * 1000),
            6 => Position::Last(self.rng.u64(..60)),
            _ => Position::Time(near.wall + self.rng.u64(..3) - 1),
        }
    }

    /// The messages that are asked for: those that history has, and those that retention removed.
    fn scan(&self, asked: &Asked) -> (Vec<&Published>, Vec<&Published>) {
        let core = &self.rig.process.as_ref().unwrap().core;
        let (start, clock) = (core.journal.history_start(), core.log_time());
        let may_read = |it: &str| {
            !asked.is_guest
                || (it.starts_with("a/") || it.contains("/1/")) && !it.starts_with("a/2/")
        };
        let visible = Vec::from_iter(self.all.iter().filter(|it| {
            topic::matches(asked.filter, &it.topic)
                && may_read(&it.topic)
                && it.expires_at > clock
                && !it.is_erased
        }));
        let is_before = |index: usize, position| match position {
            Position::Earliest => visible[index].offset < start,
            Position::Latest => true,
            Position::Offset(offset) => visible[index].offset < offset,
            Position::Time(unix_ms) => visible[index].wall < unix_ms,
            Position::Ago(ms) => visible[index].clock < clock - ms,
            Position::Last(count) => (visible.len() - index) as u64 > count,
        };
        (0..visible.len())
            .filter(|&index| !is_before(index, asked.from) && is_before(index, asked.to))
            .map(|index| visible[index])
            .partition(|it| it.offset >= start)
    }

    fn request(&mut self, asked: &Asked, op: &str, mut fields: Value) -> Value {
        let user = if asked.is_guest { "guest" } else { "admin" };
        let admin = std::mem::replace(&mut self.rig.identity, Identity::Certificate(user.into()));
        fields["filter"] = asked.filter.into();
        let reply = self.rig.request(op, fields);
        self.rig.identity = admin;
        reply
    }

    /// A gap is reported if something that was asked for is gone, and not if `from` is after all that.
    fn check_gap(&mut self, asked: &Asked, reply: &Value) {
        let start = self.rig.core().journal.history_start();
        let Some(newest_gone) = self.all.iter().rfind(|it| it.offset < start) else {
            return assert!(reply["gap"] == false || start > 1);
        };
        // Of the messages that are gone, only the newest one's time is remembered.
        let lead = |it: &Published| it.wall.wrapping_sub(it.clock);
        let is_known = |it: &&Published| {
            !matches!(asked.from, Position::Time(_)) || lead(it) == lead(newest_gone)
        };
        let (kept, gone) = self.scan(asked);
        let oldest_kept = self.all.iter().find(|it| it.offset >= start).unwrap();
        let now = self.rig.process.as_ref().unwrap().core.log_time();
        let is_after_all = match asked.from {
            Position::Earliest | Position::Latest => true,
            Position::Offset(offset) => offset >= start,
            Position::Time(it) => lead(oldest_kept) == lead(newest_gone) && it > oldest_kept.wall,
            Position::Ago(ms) => now - ms > oldest_kept.clock,
            Position::Last(count) => kept.len() as u64 == count,
        };
        if is_after_all || gone.iter().any(is_known) {
            assert_eq!(reply["gap"], !is_after_all);
            self.gaps += usize::from(!is_after_all);
        }
    }

    fn check_read(&mut self, asked: &Asked) {
        let (from, to) = (text_of(asked.from), text_of(asked.to));
        let mut fields = json!({"from": from, "to": to, "limit": self.rng.usize(20..200)});
        let mut read = Vec::new();
        for page in 0.. {
            let reply = self.request(asked, "history/read", fields.clone());
            match page {
                0 => self.check_gap(asked, &reply),
                _ => assert_eq!(reply["gap"], false),
            }
            // Later pages start at an offset, which says nothing of the times that they show.
            let is_asked = |it: &&Value| match asked.from {
                Position::Time(from) => page == 0 || unix_ms(&it["time"]) >= from,
                _ => true,
            };
            read.extend(
                reply["messages"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .filter(is_asked)
                    .cloned(),
            );
            fields["from"] = reply["next"].clone();
            fields["to"] = reply.get("end").unwrap_or(&fields["to"]).clone();
            if reply["more"] == false {
                break;
            }
        }
        assert_eq!(
            read,
            Vec::from_iter(self.scan(asked).0.into_iter().map(json_of))
        );
    }

    fn check_state(&mut self, asked: &Asked) {
        let mut fields = json!({"at": text_of(asked.to), "limit": self.rng.usize(3..40)});
        let (mut state, mut gap) = (Vec::new(), false);
        loop {
            let reply = self.request(asked, "history/state", fields.clone());
            state.extend_from_slice(reply["messages"].as_array().unwrap());
            gap |= reply["gap"] == true;
            if reply["more"] == false {
                break;
            }
            fields["after"] = state.last().unwrap()["topic"].clone();
        }
        let start = self.rig.core().journal.history_start();
        let (kept, _) = self.scan(asked);
        let newest = BTreeMap::from_iter(kept.into_iter().map(|it| (&it.topic, json_of(it))));
        assert_eq!(
            gap,
            start > 1 && !newest.contains_key(&asked.filter.to_owned())
        );
        assert_eq!(state, Vec::from_iter(newest.into_values()));
    }

    fn check_series(&mut self, asked: &Asked) {
        let (from, to) = (text_of(asked.from), text_of(asked.to));
        let most = *self.rng.choice(&[1, 2, 7, 500]).unwrap();
        let fields = json!({"from": from, "to": to, "points": most, "field": "v.n"});
        let reply = self.request(asked, "history/series", fields);
        self.check_gap(asked, &reply);
        let mut by_topic = BTreeMap::<_, Vec<_>>::new();
        for it in self.scan(asked).0 {
            (it.number.iter())
                .for_each(|&n| by_topic.entry(&*it.topic).or_default().push((it.wall, n)));
        }
        assert_eq!(
            column(&reply["series"], "topic"),
            Vec::from_iter(by_topic.keys().copied())
        );
        let step = 1000 * reply["step"].as_u64().unwrap();
        for (points, numbers) in column(&reply["series"], "points")
            .into_iter()
            .zip(by_topic.values())
        {
            let times = Vec::from_iter(column(points, "time").into_iter().map(unix_ms));
            assert!(
                times
                    .array_windows()
                    .all(|[a, b]| a < b && (b - a) % step == 0)
            );
            assert!((times[times.len() - 1] - times[0]) / step < most);
            let mut steps = vec![Vec::new(); times.len()];
            for &(wall, number) in numbers {
                let index = times.partition_point(|&it| it <= wall) - 1;
                assert!(wall - times[index] <= step);
                steps[index].push(number);
            }
            for (point, numbers) in points.as_array().unwrap().iter().zip(steps) {
                let (all, count) = (numbers.iter().copied(), numbers.len() as f64);
                let expected = [
                    Some(count),
                    all.clone().reduce(f64::min),
                    all.clone().reduce(f64::max),
                    Some(all.sum::<f64>() / count),
                    numbers.last().copied(),
                ];
                assert_eq!(
                    ["count", "min", "max", "mean", "last"].map(|it| point[it].as_f64()),
                    expected
                );
            }
        }
    }
}

fn json_of(it: &Published) -> Value {
    let time = format_time(it.wall).to_string();
    json!({"offset": it.offset, "time": time, "topic": it.topic, "qos": 1, "payload": it.payload})
}

#[test]
fn ranges_states_and_series_agree_with_a_naive_scan() {
    let mut gaps = 0;
    let seeds = for_each_seed(8, |seed| {
        let mut world = World::new(seed);
        for round in 1..=36 {
            world.publish();
            world.disturb();
            for _ in (0..3).filter(|_| round % 4 == 0) {
                let asked = Asked {
                    filter: world.rng.choice(FILTERS).unwrap(),
                    is_guest: world.rng.u8(..3) == 0,
                    from: world.position(),
                    to: world.position(),
                };
                world.check_read(&asked);
                world.check_series(&asked);
                world.check_state(&Asked {
                    from: Position::Earliest,
                    ..asked
                });
            }
        }
        gaps += world.gaps;
    });
    assert!(
        seeds < 8 || gaps > 0,
        "retention removed nothing that was asked for"
    );
}
