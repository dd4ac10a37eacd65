//! Which NATS server a node uses: when to leave one, and which to try next. There is no I/O here.
//!
//! A server that is cut off from its peers still answers pings, so the client would stay with it for
//! ever. It is judged by results instead. An election fails every server alike, so nodes also leave
//! sound ones, and may come to the leader whose loss began it. That one gives itself away, by not
//! having heard from its followers, and is left at once.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::fault::Streak;
use super::health::Service;

/// A server is left once it has failed for this long.
const LEAVE_AFTER: Duration = Duration::from_secs(3);
/// One that has just been reached gets longer, since the fault may be an election.
const STAY_AT_LEAST: Duration = Duration::from_secs(6);
/// A second server is asked about lost entries at most this often, so that its answer can stand.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(60);
/// Followers answer their leader at least every 2 s, and elect another after 4 s at the earliest.
const SILENT_AFTER: Duration = Duration::from_secs(3);

/// Whether a leader is in touch with most of its group, given how long ago it heard each follower.
pub(super) fn has_quorum(silences: impl ExactSizeIterator<Item = Duration>) -> bool {
    let members = 1 + silences.len();
    1 + silences.filter(|&it| it < SILENT_AFTER).count() > members / 2
}

#[derive(Clone, Copy)]
pub(super) enum Failure {
    Of(Service),
    /// The server passed on the answer of a leader with no quorum, so it is on that leader's side.
    Minority,
}

#[derive(Default)]
pub(super) struct ServerChoice {
    /// Where in the list this node starts, so that nodes spread over the servers.
    first: usize,
    attempts: u64,
    addresses: HashMap<String, Address>,
    current: String,
    stays_until: Option<Instant>,
    /// The failures of each `Service` on this server alone.
    failures: [Streak; 2],
    doubted_at: Option<Instant>,
}

/// A server may have several addresses, such as a configured name and one that it advertises.
#[derive(Default)]
struct Address {
    /// The server's own name, once it has failed at this address.
    server: Option<String>,
    /// The number of the last attempt that went to its server, or 0.
    attempt: u64,
    left_at: Option<Instant>,
}

impl ServerChoice {
    pub fn starting_at(first: usize) -> Self {
        Self {
            first,
            ..Self::default()
        }
    }

    /// The index of the address to try next: that of the server which was tried longest ago.
    pub fn pick(&mut self, addresses: &[String], now: Instant) -> Option<usize> {
        self.addresses.retain(|it, _| addresses.contains(it));
        let last_attempt = |address: &String| {
            let Some(own) = self.addresses.get(address) else {
                return 0;
            };
            let aliases = own.server.iter().flat_map(|it| self.addresses_of(it));
            aliases.fold(own.attempt, |last, it| last.max(it.attempt))
        };
        let in_turn = (0..addresses.len()).map(|step| (self.first + step) % addresses.len());
        let index = in_turn.min_by_key(|&index| {
            let address = &addresses[index];
            let own = self.addresses.get(address).map(|it| it.attempt);
            (last_attempt(address), own)
        })?;
        self.attempts += 1;
        self.current = addresses[index].clone();
        self.current_address().attempt = self.attempts;
        (self.stays_until, self.failures) = (Some(now + STAY_AT_LEAST), Default::default());
        Some(index)
    }

    pub fn note_success(&mut self, service: Service) {
        self.failures[service as usize] = Streak::default();
    }

    /// Notes a failure on the server that the node is connected to. Returns whether to leave it.
    pub fn note_failure(&mut self, server: &str, failure: Failure, now: Instant) -> bool {
        let was_just_left = self.was_just_left(server, now);
        let is_new_address = self.identify(server);
        let (service, is_hopeless) = match failure {
            Failure::Of(service) => (service, false),
            // If every server says so, the node must not go round and round.
            Failure::Minority => (Service::Calls, !was_just_left),
        };
        let lasted = self.failures[service as usize].extend(now);
        let has_had_its_time = lasted >= LEAVE_AFTER && self.stays_until.is_none_or(|it| now >= it);
        let leaves = is_hopeless || has_had_its_time || (was_just_left && is_new_address);
        if leaves {
            self.leave(now);
        }
        leaves
    }

    /// Notes that the server has said that entries are lost. Returns whether to ask another.
    pub fn note_doubt(&mut self, server: &str, now: Instant) -> bool {
        let is_first = self.doubted_at.is_none_or(|at| now >= at + ASK_AGAIN_AFTER);
        let was_just_left = self.was_just_left(server, now);
        let is_new_address = self.identify(server);
        let leaves = is_first || (was_just_left && is_new_address);
        if leaves {
            self.doubted_at = Some(now);
            self.leave(now);
        }
        leaves
    }

    fn was_just_left(&self, server: &str, now: Instant) -> bool {
        (self.addresses_of(server)).any(|it| it.left_at.is_some_and(|at| now < at + STAY_AT_LEAST))
    }

    /// Notes whose the current address is. Returns whether that was unknown.
    fn identify(&mut self, server: &str) -> bool {
        let known = self.current_address().server.replace(server.to_owned());
        known.is_none()
    }

    fn leave(&mut self, now: Instant) {
        self.current_address().left_at = Some(now);
        self.stays_until = Some(now + STAY_AT_LEAST);
    }

    fn current_address(&mut self) -> &mut Address {
        self.addresses.entry(self.current.clone()).or_default()
    }

    fn addresses_of(&self, server: &str) -> impl Iterator<Item = &Address> {
        (self.addresses.values()).filter(move |it| it.server.as_deref() == Some(server))
    }
}

#[cfg(test)]
mod tests;
