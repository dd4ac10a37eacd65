//! Takes turns on keys: of the jobs that share one, only the earliest may run.
//!
//! A job joins the lines of all its keys at once, so any two are in the same order everywhere, and
//! none can wait for another in a circle.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

use slab::Slab;

use crate::store::Key;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobId(usize);

pub struct Turns<Job> {
    entrants: Slab<Entrant<Job>>,
    /// No line is empty.
    lines: HashMap<Key, VecDeque<JobId>>,
    /// These are at the front of all their lines, and have not been started.
    ready: VecDeque<JobId>,
}

struct Entrant<Job> {
    job: Job,
    keys: Vec<Key>,
    /// In how many lines another job is ahead.
    waits: usize,
}

impl<Job> Default for Turns<Job> {
    fn default() -> Self {
        Self {
            entrants: Slab::new(),
            lines: HashMap::new(),
            ready: VecDeque::new(),
        }
    }
}

impl<Job> Turns<Job> {
    pub fn is_empty(&self) -> bool {
        self.entrants.is_empty()
    }

    pub fn join(&mut self, job: Job, mut keys: Vec<Key>) {
        keys.sort_unstable();
        keys.dedup();
        let id = JobId(self.entrants.vacant_key());
        let mut waits = 0;
        for key in &keys {
            let line = self.lines.entry(key.clone()).or_default();
            waits += usize::from(!line.is_empty());
            line.push_back(id);
        }
        self.entrants.insert(Entrant { job, keys, waits });
        if waits == 0 {
            self.ready.push_back(id);
        }
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// A job whose turn it is. It keeps its keys until it leaves.
    pub fn start(&mut self) -> Option<JobId> {
        self.ready.pop_front()
    }

    /// Makes a job that was started the next to start, with its keys still held.
    pub fn start_again(&mut self, id: JobId) {
        self.ready.push_front(id);
    }

    pub fn job(&mut self, id: JobId) -> &mut Job {
        &mut self.entrants[id.0].job
    }

    pub fn keys(&self, id: JobId) -> &[Key] {
        &self.entrants[id.0].keys
    }

    pub fn jobs_mut(&mut self) -> impl Iterator<Item = &mut Job> {
        self.entrants.iter_mut().map(|(_, it)| &mut it.job)
    }

    pub fn into_jobs(self) -> impl Iterator<Item = Job> {
        self.entrants.into_iter().map(|(_, it)| it.job)
    }

    /// Ends the turn of a job that was started.
    pub fn leave(&mut self, id: JobId) -> Job {
        let Entrant { job, keys, .. } = self.entrants.remove(id.0);
        for key in keys {
            let Entry::Occupied(mut line) = self.lines.entry(key) else {
                unreachable!("the job is in it");
            };
            line.get_mut().pop_front();
            let Some(&next) = line.get().front() else {
                line.remove();
                continue;
            };
            self.entrants[next.0].waits -= 1;
            if self.entrants[next.0].waits == 0 {
                self.ready.push_back(next);
            }
        }
        job
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_that_share_a_key_run_alone_and_in_order_and_all_finish() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut turns = Turns::default();
            let (mut unfinished, mut running) = (Vec::<(u32, Vec<Key>)>::new(), Vec::new());
            for step in 0..200 {
                if step < 60 && rng.bool() {
                    let keys = (0..rng.u8(..4)).map(|_| rng.u8(..5).to_string());
                    let keys: Vec<_> = keys.map(|key| Key::plain(&key).unwrap()).collect();
                    unfinished.push((step, keys.clone()));
                    turns.join(step, keys);
                } else if !running.is_empty() {
                    let done = turns.leave(running.swap_remove(rng.usize(..running.len())));
                    unfinished.retain(|(job, _)| *job != done);
                }
                running.extend(std::iter::from_fn(|| turns.start()));

                let is_free = |&(index, (_, keys)): &(usize, &(u32, Vec<Key>))| {
                    let mut earlier = unfinished[..index].iter().flat_map(|(_, keys)| keys);
                    !earlier.any(|key| keys.contains(key))
                };
                let free = unfinished.iter().enumerate().filter(is_free);
                let expected: Vec<_> = free.map(|(_, (job, _))| *job).collect();
                let mut found: Vec<_> = running.iter().map(|&id| *turns.job(id)).collect();
                found.sort_unstable();
                assert_eq!(found, expected, "seed {seed}");
            }
            assert!(turns.is_empty() && turns.lines.is_empty(), "seed {seed}");
        }
    }
}
