//! Telling a message that the peer will not have from a peer that will have none.
//!
//! A peer that forbids a message, or hangs up on it, may have lost all our rights or be broken. So a
//! message is given up only once it has failed alone five times, and another topic has passed since
//! its own first failed. If none has, a later message is sent ahead as a *probe*.

use foldhash::HashMap;

use crate::mqtt::bridge::BridgePosition;

const MAX_STRIKES: u32 = 5;
/// How many topics are remembered as failing.
const MAX_TOPICS: usize = 4096;

#[derive(Default)]
pub struct Suspects {
    /// The hashes of the topics that have failed, and for each whether another has passed since.
    topics: HashMap<u64, bool>,
    has_unproven: bool,
    /// The topic whose passing is the proof. If that fails too, nothing is proven any more.
    witness: Option<u64>,
    first: Option<Suspect>,
}

/// The first message that is owed, if it has failed alone.
struct Suspect {
    position: BridgePosition,
    topic: u64,
    strikes: u32,
    /// How far the search for a probe has come.
    searched: BridgePosition,
    is_probing: bool,
}

/// What follows from a message's failure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Finding {
    /// Other topics pass, so it need not wait for its next try.
    Likely,
    Unproven,
    GiveUp,
}

impl Suspects {
    #[inline]
    pub fn note_passed(&mut self, topic: u64) {
        if self.topics.is_empty() {
            return;
        }
        self.topics.remove(&topic);
        self.witness = Some(topic);
        // Failures from while nothing passed do not count.
        if let Some(suspect) = &mut self.first
            && self.topics.get(&suspect.topic) == Some(&false)
        {
            suspect.strikes = 0;
        }
        if std::mem::take(&mut self.has_unproven) {
            self.topics.values_mut().for_each(|proven| *proven = true);
        }
        self.first.take_if(|it| it.topic == topic);
        self.first.iter_mut().for_each(|it| it.is_probing = false);
    }

    /// Notes the failure of a probe, or of a message behind the first.
    pub fn note_failed(&mut self, topic: u64) {
        if self.witness.take_if(|it| *it == topic).is_some() {
            self.topics.values_mut().for_each(|proven| *proven = false);
            self.has_unproven = true;
        }
        if self.topics.len() < MAX_TOPICS {
            self.has_unproven |= !*self.topics.entry(topic).or_default();
        }
    }

    /// Counts a failure of the first message that is owed.
    pub fn strike(&mut self, position: BridgePosition, topic: u64) -> Finding {
        if self.topics.len() >= MAX_TOPICS && !self.topics.contains_key(&topic) {
            self.topics.clear();
        }
        self.note_failed(topic);
        self.first.take_if(|it| it.position != position);
        let suspect = self.first.get_or_insert(Suspect {
            position,
            topic,
            strikes: 0,
            searched: position,
            is_probing: false,
        });
        suspect.strikes = suspect.strikes.saturating_add(1);
        let is_proven = self.topics[&topic];
        suspect.is_probing = !is_proven && suspect.strikes >= MAX_STRIKES - 1;
        match is_proven {
            true if suspect.strikes >= MAX_STRIKES => Finding::GiveUp,
            true => Finding::Likely,
            false => Finding::Unproven,
        }
    }

    /// If a probe is due, the position after which to look for one.
    pub fn probe_after(&self) -> Option<BridgePosition> {
        let suspect = self.first.as_ref().filter(|it| it.is_probing)?;
        Some(suspect.searched)
    }

    pub fn has_first(&self) -> bool {
        self.first.is_some()
    }

    pub fn has_failed(&self, topic: u64) -> bool {
        self.topics.contains_key(&topic)
    }

    pub fn note_searched(&mut self, position: BridgePosition) {
        self.first.iter_mut().for_each(|it| it.searched = position);
    }

    /// Has the suspect tried again. Topics that failed as probes are tried again after it.
    pub fn stop_probing(&mut self) {
        if let Some(suspect) = &mut self.first {
            let before = self.topics.len();
            (self.topics).retain(|&topic, proven| *proven || topic == suspect.topic);
            if self.topics.len() < before {
                suspect.searched = suspect.position;
            }
            suspect.is_probing = false;
        }
    }

    /// Whether probes have failed on so many topics that the suspect should be tried again first.
    pub fn is_full(&self) -> bool {
        self.topics.len() >= MAX_TOPICS
    }

    /// Forgets the suspect if the bridge has passed it.
    #[inline]
    pub fn forget_through(&mut self, position: BridgePosition) {
        self.first.take_if(|it| it.position <= position);
    }
}
