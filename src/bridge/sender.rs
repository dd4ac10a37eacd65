//! The retry loop of a bridge: what to send next, given what the peer has said. It does no I/O.
//!
//! Messages are given out as fast as the target asks, until one is not accepted. The sender then waits
//! for the verdicts on all that is in flight, and goes back to that one. From there it sends one parcel
//! at a time, and doubles their size until it has passed the trouble.

use std::collections::{BTreeSet, VecDeque};
use std::hash::BuildHasher;
use std::sync::Arc;

use super::pace::{Backoff, RateLimit};
use super::suspects::{Finding, Suspects};
use super::{LinkFault, Parcel, PeerMemory, Verdict};
use crate::broker::{
    BridgeProgress, BridgeRun, BridgeStatus, BridgeStep, Core, Excerpt, ExcerptEntry, Handshake,
};
use crate::config::BridgeRule;
use crate::log::Ticket;
use crate::mqtt::bridge::BridgePosition;
use crate::runtime::Attempt;

/// Progress is reported when nothing is in flight, and meanwhile after this many messages or milliseconds.
const REPORT_MESSAGES: u64 = 4096;
const REPORT_MS: u64 = 100;
/// A connection that has lasted this long was no failure, so the next pause is a short one.
const STEADY_MS: u64 = 10_000;
/// After this many probes have failed in a row, the pauses between them grow.
const QUICK_PROBES: u32 = 8;
const MAX_ERROR_BYTES: usize = 512;
const SEARCHED_AT_ONCE: usize = 1024;
const UNMAPPED: &str = "no `out` rule gives its topic a name at the peer";

pub struct Sender {
    run: BridgeRun,
    name: Arc<str>,
    rules: Arc<[BridgeRule]>,
    hasher: foldhash::fast::RandomState,
    /// The last position that has been given out or passed over.
    passed: Option<BridgePosition>,
    in_flight: VecDeque<Flight>,
    /// Whether a message in flight has not been accepted, so that none after it counts as done.
    is_halted: bool,
    /// The messages that were accepted behind one that was not. There are no more than were in flight.
    accepted_ahead: BTreeSet<BridgePosition>,
    /// The topics that have failed since the halt. Their later messages are sent again, to stay the newest.
    resent_topics: BTreeSet<u64>,
    /// How many probes have failed since a message was accepted.
    failed_probes: u32,
    /// The most messages to have in flight, until this position has been passed.
    limit: Option<(usize, BridgePosition)>,
    suspects: Suspects,
    /// A message to make a dead letter of, and why.
    dead_letter: Option<(BridgePosition, String)>,
    last_given_up: Option<BridgePosition>,
    /// The serials of the last step, and of one that must be applied before more is sent.
    last_step: Option<u64>,
    awaited_step: Option<u64>,
    /// The step and then the ticket that `prepare` waits for.
    preparing: (Option<u64>, Option<Ticket>),
    /// Whether the peer stores positions.
    is_exactly_once: bool,
    handshake: Handshake,
    /// What has yet to be reported, and when the last report was.
    progress: BridgeProgress,
    reported_at: u64,
    status: BridgeStatus,
    reported_status: Option<BridgeStatus>,
    connected_at: u64,
    backoff: Backoff,
    /// A pause that has yet to begin, and the end of the last one.
    pause_ms: u64,
    resume_at: u64,
    rate: Option<RateLimit>,
}

struct Flight {
    position: BridgePosition,
    /// The last position that is done when this one is, since those between were passed over.
    passed: BridgePosition,
    topic: u64,
    is_probe: bool,
}

impl Sender {
    pub fn new(
        run: BridgeRun,
        name: &str,
        rules: &[BridgeRule],
        max_rate: Option<u32>,
        seed: u64,
    ) -> Self {
        Self {
            run,
            name: name.into(),
            rules: rules.into(),
            hasher: Default::default(),
            passed: None,
            in_flight: VecDeque::new(),
            is_halted: false,
            accepted_ahead: BTreeSet::new(),
            resent_topics: BTreeSet::new(),
            failed_probes: 0,
            limit: None,
            suspects: Suspects::default(),
            dead_letter: None,
            last_given_up: None,
            last_step: None,
            awaited_step: None,
            preparing: (None, None),
            is_exactly_once: false,
            handshake: Handshake::Untold,
            progress: BridgeProgress::default(),
            reported_at: 0,
            status: BridgeStatus::default(),
            reported_status: None,
            connected_at: 0,
            backoff: Backoff::new(seed),
            pause_ms: 0,
            resume_at: 0,
            rate: max_rate.map(RateLimit::new),
        }
    }

    /// It is done once all earlier steps of the bridge are durable, and a connection may be made. A peer
    /// must be told only of a position that no crash can take back.
    pub fn prepare(&mut self, core: &mut Core) -> Attempt<()> {
        let (serial, ticket) = &mut self.preparing;
        let nothing = || BridgeStep::Advance(BridgeProgress::default());
        *serial = serial.or_else(|| core.step_bridge(self.run, nothing()));
        let is_applied = serial.is_some_and(|it| core.bridge_step_outcome(self.run, it).is_some());
        *ticket = ticket.or(is_applied.then(|| core.ticket()));
        if !ticket.is_some_and(|it| core.is_durable_for(self.run, it)) {
            return Attempt::Wait;
        }
        self.preparing = (None, None);
        Attempt::Done(())
    }

    /// A connection has been made, and nothing is in flight.
    pub fn connected(&mut self, core: &mut Core, memory: PeerMemory) {
        self.is_exactly_once = memory != PeerMemory::Nothing;
        if let PeerMemory::Bookmark(stored) = memory {
            self.accepted_ahead.clear();
            stored.inspect(|it| self.suspects.forget_through(it.position));
            self.handshake = Handshake::Told(stored);
            self.shake_hands(core);
        }
        tracing::info!(bridge = ?self.name, "a bridge has connected");
        self.status.is_connected = true;
        // A peer that hangs up on a message is not mended by taking the next connection.
        self.status.error.take_if(|_| !self.suspects.has_first());
        self.connected_at = core.now().clock;
        self.report(core);
    }

    /// Returns false while the peer's bookmark has yet to be checked.
    fn shake_hands(&mut self, core: &mut Core) -> bool {
        if let Handshake::Told(stored) = self.handshake {
            let Some(serial) = core.shake_hands(self.run, stored) else {
                return false;
            };
            (self.handshake, self.awaited_step) = (Handshake::Proposed(serial), Some(serial));
        }
        true
    }

    /// The connection has ended or was never made. Returns how many milliseconds to wait.
    pub fn disconnected(&mut self, core: &mut Core, fault: &LinkFault) -> u64 {
        if self.status.is_connected && core.now().clock >= self.connected_at + STEADY_MS {
            self.backoff.reset();
        }
        if fault.is_hang_up && !self.in_flight.is_empty() {
            let why = format!("the peer hangs up on it: {}", fault.why);
            self.settle(self.in_flight.len(), Verdict::Forbidden(why));
            self.pause_ms = self.pause_ms.max(self.backoff.short());
        } else {
            self.pause_ms = self.backoff.longer();
        }
        (self.status.is_connected, self.handshake) = (false, Handshake::Untold);
        self.note_error(&fault.why);
        self.in_flight.clear();
        self.is_halted = true;
        self.report(core);
        std::mem::take(&mut self.pause_ms)
    }

    fn note_error(&mut self, why: &str) {
        self.status.error = Some(why[..why.floor_char_boundary(MAX_ERROR_BYTES)].into());
    }

    /// Whether `report` should be called without waiting for the next `poll`.
    pub fn is_report_due(&self) -> bool {
        self.in_flight.is_empty() || self.progress.sent >= REPORT_MESSAGES
    }

    pub fn report(&mut self, core: &mut Core) {
        self.reported_at = core.now().clock;
        let mut serial = None;
        if self.progress != BridgeProgress::default() {
            let step = BridgeStep::Advance(std::mem::take(&mut self.progress));
            serial = core.step_bridge(self.run, step);
        }
        if self.reported_status.as_ref() != Some(&self.status) {
            if let Some(why) = &self.status.error {
                let what = match self.status.is_connected {
                    true => "a bridge's peer does not take a message",
                    false => "a bridge is not connected, and tries again",
                };
                tracing::warn!(bridge = ?self.name, ?why, "{what}");
            }
            self.reported_status = Some(self.status.clone());
            serial = core.step_bridge(self.run, BridgeStep::Status(self.status.clone()));
        }
        self.last_step = serial.or(self.last_step);
    }

    /// Gives out the next messages, if any may go now.
    pub fn poll(&mut self, core: &mut Core, most: usize) -> Attempt<Parcel> {
        let clock = core.now().clock;
        if self.in_flight.is_empty() || clock >= self.reported_at + REPORT_MS {
            self.report(core);
        }
        if !self.shake_hands(core) {
            return Attempt::Wait;
        } else if !self.in_flight.is_empty() && (self.is_halted || self.limit.is_some()) {
            return self.wait();
        } else if std::mem::take(&mut self.is_halted) {
            self.resent_topics.clear();
            // The state then starts at the first message that is not done.
            (self.passed, self.awaited_step) = (None, self.last_step.max(self.awaited_step));
            self.resume_at = clock + std::mem::take(&mut self.pause_ms);
        }
        if let Some(serial) = self.awaited_step {
            if core.bridge_step_outcome(self.run, serial).is_none() {
                return Attempt::Wait;
            }
            self.awaited_step = None;
        }
        if clock < self.resume_at {
            return Attempt::Retry(self.resume_at - clock);
        }
        let allowance = match self.rate.as_ref().map(|it| it.allowance(clock)) {
            Some(Err(wait_ms)) => return Attempt::Retry(wait_ms),
            Some(Ok(allowance)) => allowance,
            None => usize::MAX,
        };
        let attempt = match self.suspects.probe_after() {
            Some(after) => self.take_probe(core, after),
            None => {
                let limit = self.limit.map_or(usize::MAX, |it| it.0);
                self.take_next(core, most.min(limit).min(allowance).max(1))
            }
        };
        if let (Attempt::Done(parcel), Some(rate)) = (&attempt, &mut self.rate) {
            rate.spend(clock, parcel.len());
        }
        attempt
    }

    /// Progress is not left unreported for as long as the peer keeps silent.
    fn wait(&self) -> Attempt<Parcel> {
        match self.progress == BridgeProgress::default() {
            true => Attempt::Wait,
            false => Attempt::Retry(REPORT_MS),
        }
    }

    fn take_next(&mut self, core: &mut Core, most: usize) -> Attempt<Parcel> {
        let Some(mut messages) = core.take_excerpt(self.run, self.passed, most) else {
            return self.wait();
        };
        let last_in_flight = self.in_flight.back().map(|it| it.position);
        if last_in_flight.is_some_and(|it| it.epoch != messages.passed.epoch) {
            // A peer can tell only within an epoch that a message has overtaken another.
            return self.wait();
        }
        if !self.accepted_ahead.is_empty() {
            (messages.entries).retain(|it| !self.accepted_ahead.contains(&it.position));
        }
        let fault_of = |entry: &ExcerptEntry| match &self.dead_letter {
            Some((position, why)) if *position == entry.position => Some(why.as_str()),
            _ => (BridgeRule::map_owed(&self.rules, messages.message(entry).topic).is_none())
                .then_some(UNMAPPED),
        };
        match (messages.entries.iter().enumerate()).find_map(|(at, it)| Some((at, fault_of(it)?))) {
            Some((0, _)) if last_in_flight.is_some() => return self.wait(),
            Some((0, why)) => {
                let why = why.to_owned();
                return self.give_up(core, &messages, &why);
            }
            Some((at, _)) => {
                messages.entries.truncate(at);
                messages.passed = messages.entries[at - 1].position;
            }
            None => {}
        }

        self.passed = Some(messages.passed);
        self.put_in_flight(&messages, false);
        match self.in_flight.back_mut() {
            Some(last) => last.passed = messages.passed,
            None => self.note_done(messages.passed),
        }
        match messages.entries.is_empty() {
            true => Attempt::Retry(0),
            false => Attempt::Done(self.parcel(messages, last_in_flight.map(|it| it.index), false)),
        }
    }

    /// The cursor moves in the command that publishes the dead letter. Nothing more is sent until
    /// that is on disk, or the peer's position could pass a message that a crash would bring back.
    fn give_up(&mut self, core: &mut Core, messages: &Excerpt, why: &str) -> Attempt<Parcel> {
        let entry = &messages.entries[0];
        let letter = messages.dead_letter(entry, why);
        self.last_step = core.step_bridge(self.run, BridgeStep::DeadLetter(entry.position, letter));
        // If the same message comes again, an erasure was in the way.
        if self.last_given_up.replace(entry.position) == Some(entry.position) {
            self.pause_ms = self.backoff.short();
        }
        self.suspects.forget_through(entry.position);
        (self.is_halted, self.status.error) = (true, None);
        Attempt::Retry(0)
    }

    fn take_probe(&mut self, core: &mut Core, after: BridgePosition) -> Attempt<Parcel> {
        let messages = core.take_excerpt(self.run, Some(after), SEARCHED_AT_ONCE);
        let is_usable = |it: &Excerpt| !self.suspects.is_full() && it.passed >= after;
        let Some(mut messages) = messages.filter(is_usable) else {
            if core.bridge_awaits_disk(self.run) {
                return Attempt::Wait;
            }
            self.suspects.stop_probing();
            self.resume_at = core.now().clock + self.backoff.longer();
            return Attempt::Retry(0);
        };
        let found = messages.entries.iter().position(|it| {
            let topic = messages.message(it).topic;
            !self.suspects.has_failed(self.hasher.hash_one(topic))
                && !self.accepted_ahead.contains(&it.position)
                && BridgeRule::map_owed(&self.rules, topic).is_some()
        });
        let Some(at) = found else {
            self.suspects.note_searched(messages.passed);
            return Attempt::Retry(0);
        };
        let probe = messages.entries.swap_remove(at);
        self.suspects.note_searched(probe.position);
        messages.entries = vec![probe];
        self.put_in_flight(&messages, true);
        self.is_halted = true;
        Attempt::Done(self.parcel(messages, None, true))
    }

    fn put_in_flight(&mut self, messages: &Excerpt, is_probe: bool) {
        self.in_flight
            .extend(messages.entries.iter().map(|it| Flight {
                position: it.position,
                passed: it.position,
                topic: self.hasher.hash_one(messages.message(it).topic),
                is_probe,
            }));
    }

    fn parcel(&self, messages: Excerpt, after: Option<u64>, is_probe: bool) -> Parcel {
        Parcel {
            messages,
            rules: self.rules.clone(),
            after,
            is_probe,
        }
    }

    fn note_done(&mut self, through: BridgePosition) {
        self.progress.through = Some(through);
        while self.accepted_ahead.first().is_some_and(|&it| it <= through) {
            self.accepted_ahead.pop_first();
        }
        self.limit.take_if(|it| it.1 <= through);
        self.suspects.forget_through(through);
    }

    /// Takes the peer's verdict on the oldest `count` messages in flight.
    pub fn settle(&mut self, count: usize, verdict: Verdict) {
        let count = count.min(self.in_flight.len());
        match verdict {
            _ if count == 0 => {}
            Verdict::Accepted => self.accept(count),
            _ if self.is_halted => self.fail_out_of_turn(count, &verdict),
            verdict => self.fail(count, verdict),
        }
    }

    fn accept(&mut self, count: usize) {
        for _ in 0..count {
            let flight = self.in_flight.pop_front().expect("the caller has checked");
            self.suspects.note_passed(flight.topic);
            self.failed_probes = 0;
            if self.resent_topics.contains(&flight.topic) {
                continue;
            }
            if flight.is_probe && self.is_exactly_once {
                // Such a peer has only judged it.
                continue;
            }
            self.progress.sent += 1;
            if self.is_halted {
                self.accepted_ahead.insert(flight.position);
            } else {
                self.progress.delivered = Some(flight.position);
                self.note_done(flight.passed);
            }
        }
        if !self.is_halted {
            self.backoff.reset();
            self.status.error = None;
            if let Some((most, _)) = self.limit.as_mut().filter(|_| self.in_flight.is_empty()) {
                *most = most.saturating_mul(2);
            }
        }
    }

    /// These were a probe, or behind another that has failed. They are judged when their turn comes.
    fn fail_out_of_turn(&mut self, count: usize, verdict: &Verdict) {
        let first = &self.in_flight[0];
        if first.is_probe || count == 1 && matches!(verdict, Verdict::Forbidden(_)) {
            self.suspects.note_failed(first.topic);
        }
        if first.is_probe {
            self.failed_probes = self.failed_probes.saturating_add(1);
            self.pause_ms = match self.failed_probes > QUICK_PROBES {
                true => self.backoff.longer(),
                false => self.backoff.short(),
            };
        }
        self.resent_topics
            .extend(self.in_flight.drain(..count).map(|it| it.topic));
    }

    fn fail(&mut self, count: usize, verdict: Verdict) {
        let (first, last) = (
            &self.in_flight[0],
            &self.in_flight[self.in_flight.len() - 1],
        );
        let (position, topic) = (first.position, first.topic);
        let until = self
            .limit
            .map_or(last.position, |it| it.1.max(last.position));
        (self.is_halted, self.limit) = (true, Some((count.div_ceil(2), until)));
        self.resent_topics
            .extend(self.in_flight.drain(..count).map(|it| it.topic));
        match verdict {
            Verdict::Accepted => unreachable!("it is no failure"),
            Verdict::Busy(why) => {
                self.pause_ms = self.backoff.longer();
                self.note_error(&why);
            }
            Verdict::Refused(_) | Verdict::Forbidden(_) if count > 1 => {}
            Verdict::Refused(why) => self.dead_letter = Some((position, why)),
            Verdict::Forbidden(why) => match self.suspects.strike(position, topic) {
                Finding::GiveUp => self.dead_letter = Some((position, why)),
                Finding::Likely => {}
                Finding::Unproven => {
                    self.pause_ms = self.backoff.short();
                    self.note_error(&why);
                }
            },
        }
    }
}
