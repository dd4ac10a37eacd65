//! The order in which reads get their turns on the reader threads.
//!
//! Clients take turns, however many reads each has, and pages of backlogs go before all else.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::Hash;

use foldhash::HashMap;

/// After this many turns for backlogs, one goes to the rest, which would otherwise starve.
const BACKLOG_TURNS: usize = 8;
/// This bounds the memory of summaries: while so many wait for their next turn, no other begins.
const MAX_BEGUN_SUMMARIES: usize = 16;
/// The queue is crowded while this many lanes wait beside those of backlogs.
const CROWDED_LANES: usize = 16;
/// A shorter queue is not searched for reads that nobody waits for.
const LEAST_TO_SWEEP: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReadClass {
    /// It reads messages at offsets that are known.
    Backlog,
    /// It goes through history, and holds little between its turns.
    Search,
    /// It makes a reply, and can do without holding much between its turns.
    Request,
    /// It gathers a reply of some megabytes over its turns.
    Summary,
}

/// What the queue needs to know of a read.
pub trait Queued {
    type Client: Copy + Eq + Hash;

    fn client(&self) -> Self::Client;
    fn class(&self) -> ReadClass;
    /// Whether it holds part of a reply. It is then finished before its client's next of that class.
    fn has_begun(&self) -> bool;
}

type LaneKey<R> = (<R as Queued>::Client, ReadClass);

pub struct ReadQueue<R: Queued> {
    /// No lane is empty, and each is once in one of the two rounds.
    lanes: HashMap<LaneKey<R>, VecDeque<R>>,
    backlog_round: VecDeque<LaneKey<R>>,
    search_round: VecDeque<LaneKey<R>>,
    /// How many turns backlogs have had since the rest had one.
    backlog_turns: usize,
    begun_summaries: usize,
    len: usize,
    len_after_sweep: usize,
}

impl<R: Queued> Default for ReadQueue<R> {
    fn default() -> Self {
        Self {
            lanes: HashMap::default(),
            backlog_round: VecDeque::new(),
            search_round: VecDeque::new(),
            backlog_turns: 0,
            begun_summaries: 0,
            len: 0,
            len_after_sweep: 0,
        }
    }
}

impl<R: Queued> ReadQueue<R> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn is_crowded(&self) -> bool {
        self.search_round.len() >= CROWDED_LANES
    }

    pub fn push(&mut self, read: R) {
        let key = (read.client(), read.class());
        let lane = self.lanes.entry(key).or_default();
        match key.1 {
            _ if !lane.is_empty() => {}
            ReadClass::Backlog => self.backlog_round.push_back(key),
            _ => self.search_round.push_back(key),
        }
        self.len += 1;
        self.begun_summaries += usize::from(is_begun_summary(&read));
        match read.has_begun() {
            true => lane.push_front(read),
            false => lane.push_back(read),
        }
    }

    /// Takes the read whose turn it is.
    pub fn pop(&mut self) -> Option<R> {
        let is_backlog_next = !self.backlog_round.is_empty()
            && (self.backlog_turns < BACKLOG_TURNS || self.search_round.is_empty());
        let (round, place) = if is_backlog_next {
            self.backlog_turns += usize::from(!self.search_round.is_empty());
            (&mut self.backlog_round, 0)
        } else {
            self.backlog_turns = 0;
            let may_go = |key: &LaneKey<R>| {
                self.begun_summaries < MAX_BEGUN_SUMMARIES
                    || key.1 != ReadClass::Summary
                    || self.lanes[key][0].has_begun()
            };
            let place = self.search_round.iter().position(may_go)?;
            (&mut self.search_round, place)
        };
        let key = round.remove(place)?;
        let Entry::Occupied(mut lane) = self.lanes.entry(key) else {
            unreachable!("a round names only lanes that exist")
        };
        let read = lane.get_mut().pop_front()?;
        match lane.get().is_empty() {
            true => _ = lane.remove(),
            false => round.push_back(key),
        }
        self.len -= 1;
        self.len_after_sweep = self.len_after_sweep.min(self.len);
        self.begun_summaries -= usize::from(is_begun_summary(&read));
        Some(read)
    }

    /// Whether it has doubled since the last sweep. So the reads that nobody waits for stay in
    /// proportion to the others, at a constant cost for each.
    pub fn needs_sweep(&self) -> bool {
        self.len >= (2 * self.len_after_sweep).max(LEAST_TO_SWEEP)
    }

    pub fn sweep(&mut self, mut is_awaited: impl FnMut(&R) -> bool) {
        self.lanes.retain(|_, lane| {
            lane.retain(&mut is_awaited);
            !lane.is_empty()
        });
        for round in [&mut self.backlog_round, &mut self.search_round] {
            round.retain(|key| self.lanes.contains_key(key));
        }
        self.len = self.lanes.values().map(VecDeque::len).sum();
        self.begun_summaries = self
            .lanes
            .values()
            .flatten()
            .filter(|it| is_begun_summary(*it))
            .count();
        self.len_after_sweep = self.len;
    }
}

fn is_begun_summary(read: &impl Queued) -> bool {
    read.class() == ReadClass::Summary && read.has_begun()
}

#[cfg(test)]
mod tests {
    use super::ReadClass::{Backlog, Search, Summary};
    use super::*;

    #[derive(Clone, Copy)]
    struct Job(char, ReadClass, bool);

    impl Queued for Job {
        type Client = char;

        fn client(&self) -> char {
            self.0
        }

        fn class(&self) -> ReadClass {
            self.1
        }

        fn has_begun(&self) -> bool {
            self.2
        }
    }

    fn queue_of(clients: &str, class: ReadClass) -> ReadQueue<Job> {
        let mut queue = ReadQueue::default();
        clients
            .chars()
            .for_each(|it| queue.push(Job(it, class, false)));
        queue
    }

    fn drain(queue: &mut ReadQueue<Job>) -> String {
        std::iter::from_fn(|| queue.pop()).map(|it| it.0).collect()
    }

    #[test]
    fn clients_take_turns_however_many_reads_each_has() {
        assert_eq!(drain(&mut queue_of("aaaabcc", Search)), "abcacaa");
    }

    #[test]
    fn backlogs_go_first_but_do_not_starve_searches() {
        let mut queue = queue_of("ss", Search);
        (0..10).for_each(|_| queue.push(Job('b', Backlog, false)));
        assert_eq!(drain(&mut queue), "bbbbbbbbsbbs");
    }

    #[test]
    fn a_summary_that_has_begun_goes_before_its_clients_others() {
        let mut queue = queue_of("aa", Summary);
        queue.push(Job('a', Summary, true));
        assert_eq!(queue.pop().map(|it| it.2), Some(true));
    }

    #[test]
    fn no_summary_begins_while_too_many_have() {
        let mut queue = queue_of("a", Summary);
        queue.push(Job('s', Search, false));
        (0..MAX_BEGUN_SUMMARIES).for_each(|_| queue.push(Job('h', Summary, true)));
        assert!(drain(&mut queue).starts_with("sha"));
    }

    #[test]
    fn reads_that_nobody_waits_for_do_not_pile_up() {
        let mut queue = queue_of("k", Search);
        for _ in 0..10_000 {
            queue.push(Job('x', Search, false));
            if queue.needs_sweep() {
                queue.sweep(|it| it.0 == 'k');
            }
        }
        assert!(queue.len <= LEAST_TO_SWEEP);
        assert!(drain(&mut queue).starts_with('k'));
    }
}
