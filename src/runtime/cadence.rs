//! When a node cuts its next entry.
//!
//! NATS pays for an entry with a sync on every server, so a command gains by company. If each entry
//! waited for the one before it, though, a command would take two trips through the stream. Entries
//! therefore overlap, half a trip apart, and one with nothing ahead of it leaves at once.
//!
//! Clients with a window answer a crowd of acknowledgements with a crowd of commands. The entry that
//! follows waits for those, for up to half a trip, and leaves as soon as they have come.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The most entries that may be unconfirmed at once.
pub const MAX_UNCONFIRMED: usize = 8;
/// An entry with this many commands makes the next wait for as many.
const CROWD: usize = 32;
/// A longer trip counts as this, since it is an election or an outage.
const LONGEST_TRIP: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Cadence {
    /// When each unconfirmed entry left, and how many commands it has. The oldest is first.
    sent: VecDeque<(Instant, usize)>,
    /// A moving average of the time from sending an entry to having applied it.
    trip: Duration,
    hold: Option<Hold>,
}

#[derive(Clone, Copy)]
struct Hold {
    until: Instant,
    /// The count of waiting commands that ends it early.
    awaited: Option<usize>,
}

impl Cadence {
    /// Whether an entry that is not full, and has this many commands, should wait.
    #[inline]
    pub fn holds_back(&self, waiting: usize) -> bool {
        (self.hold).is_some_and(|hold| hold.awaited.is_none_or(|it| waiting < it))
    }

    /// When `tick` is next due.
    pub fn deadline(&self) -> Option<Instant> {
        self.hold.map(|hold| hold.until)
    }

    pub fn tick(&mut self, now: Instant) {
        self.hold.take_if(|hold| hold.until <= now);
    }

    pub fn note_sent(&mut self, commands: usize, now: Instant) {
        self.sent.push_back((now, commands));
        self.hold = Some(Hold {
            until: now + self.trip / 2,
            awaited: None,
        });
    }

    /// Notes that only `unconfirmed` entries are still on their way, with `waiting` commands behind
    /// them. Returns whether any has arrived, and so the deadline may have changed.
    pub fn note_arrivals(&mut self, unconfirmed: usize, waiting: usize, now: Instant) -> bool {
        let arrived = self.sent.len().saturating_sub(unconfirmed);
        let mut commands = 0;
        for (sent_at, count) in self.sent.drain(..arrived) {
            self.trip = (self.trip * 7 + (now - sent_at).min(LONGEST_TRIP)) / 8;
            commands += count;
        }
        let awaited = self.hold.and_then(|hold| hold.awaited);
        if commands >= CROWD {
            // Commands that are waiting already are held no longer than they were to be.
            let until = self.deadline().filter(|_| waiting > 0);
            self.hold = Some(Hold {
                until: until.unwrap_or(now + self.trip / 2),
                awaited: Some(awaited.unwrap_or(waiting) + commands),
            });
        } else if self.sent.is_empty() && awaited.is_none() {
            self.hold = None;
        }
        arrived > 0
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// In steps of the model's clock.
    const TRIP: u64 = 100;
    const TRIPS: u64 = 200;

    /// Runs clients that first send at the given times, and again `rest` after each acknowledgement.
    /// Returns a command's mean latency in trips, and the entries for each trip.
    fn run(starts: impl IntoIterator<Item = u64>, rest: impl Fn(usize) -> u64) -> (f64, f64) {
        let (mut cadence, epoch) = (Cadence::default(), Instant::now());
        let mut due = BTreeMap::<u64, usize>::new();
        (starts.into_iter()).for_each(|at| *due.entry(at).or_default() += 1);
        let (mut waiting, mut on_the_way) = (Vec::new(), VecDeque::<(u64, Vec<u64>)>::new());
        let (mut latencies, mut entries) = (Vec::new(), 0);
        for step in 0..TRIP * TRIPS {
            let now = epoch + Duration::from_micros(100 * step);
            if let Some((_, commands)) = on_the_way.pop_front_if(|(at, _)| *at == step) {
                for (index, since) in commands.into_iter().enumerate() {
                    latencies.push(step - since);
                    *due.entry(step + rest(index)).or_default() += 1;
                }
                cadence.note_arrivals(on_the_way.len(), waiting.len(), now);
            }
            cadence.tick(now);
            waiting.extend(std::iter::repeat_n(step, due.remove(&step).unwrap_or(0)));
            let has_room = on_the_way.len() < MAX_UNCONFIRMED;
            if has_room && !waiting.is_empty() && !cadence.holds_back(waiting.len()) {
                cadence.note_sent(waiting.len(), now);
                on_the_way.push_back((step + TRIP, std::mem::take(&mut waiting)));
                entries += 1;
            }
        }
        let mean = latencies.iter().sum::<u64>() as f64 / latencies.len() as f64;
        (mean / TRIP as f64, f64::from(entries) / TRIPS as f64)
    }

    #[test]
    fn a_lone_command_takes_one_trip() {
        assert_eq!(run([0], |_| 1).0, 1.0);
    }

    #[test]
    fn clients_with_a_window_share_few_entries_and_take_little_over_one_trip() {
        let (latency, entries) = run((0..320).map(|it| it / 20), |it| 1 + it as u64 / 20);
        assert!(latency < 1.15 && entries < 2.1, "{latency} {entries}");
    }

    #[test]
    fn a_steady_flow_waits_for_a_fraction_of_a_trip() {
        for gap in [1, 7, 30] {
            let (latency, entries) = run((0..TRIP * TRIPS).step_by(gap), |_| TRIP * TRIPS);
            assert!(latency < 1.4 && entries < 3.0, "{gap}: {latency} {entries}");
        }
    }
}
