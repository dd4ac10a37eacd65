//! What a node that is short of room asks for: less history, and no more messages for some holders.
//!
//! Both cost every node something, so they happen only as far as a quorum asks. One node with a
//! small disk then refuses its own clients' writes, and takes nothing from the rest.

use std::collections::BTreeMap;

use super::{Context, State, rows};
use crate::log::Trim;
use crate::log::codec::{Decoder, Encode, Malformed};

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Shortage {
    /// Where history should start.
    pub trim: Trim,
    /// The numbers of the sessions and consumers that should get no more, in order.
    pub holders: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Shortages {
    by_proposer: BTreeMap<u64, Shortage>,
    /// How many proposers must agree with the first who asks.
    seconders: usize,
    /// The holders that a quorum names.
    throttled: Vec<u64>,
}

impl Shortages {
    fn count(&mut self) {
        let mut named = Vec::from_iter(self.by_proposer.values().flat_map(|it| &it.holders));
        named.sort_unstable();
        let agreed = (named.chunk_by(|a, b| a == b)).filter(|votes| votes.len() > self.seconders);
        self.throttled = agreed.map(|votes| *votes[0]).collect();
    }

    pub fn restore(&mut self, row: &[u8]) -> Result<(), Malformed> {
        let input = &mut Decoder::new(row);
        self.by_proposer.clear();
        while !input.is_empty() {
            let (proposer, start_offset, time) =
                (input.varint()?, input.varint()?, input.varint()?);
            let (trim, holders) = (Trim { start_offset, time }, input.list(Decoder::varint)?);
            self.by_proposer
                .insert(proposer, Shortage { trim, holders });
        }
        Ok(())
    }
}

impl State {
    /// The numbers of the sessions and consumers that are refused more messages.
    #[inline]
    pub fn throttled(&self) -> &[u64] {
        &self.shortages.throttled
    }

    /// Sets how many proposers must ask for something before it happens. It is 1 at first.
    pub fn set_quorum(&mut self, quorum: usize) {
        self.shortages.seconders = quorum - 1;
        self.shortages.count();
    }

    pub(super) fn set_shortage(&mut self, cx: &mut Context<'_>, proposer: u64, shortage: Shortage) {
        let all = &mut self.shortages.by_proposer;
        if shortage != Shortage::default() {
            all.insert(proposer, shortage);
        } else if all.remove(&proposer).is_none() {
            return;
        }
        // Otherwise the next start takes a census before it accepts a write.
        if self.mode.logs_links {
            let mut row = Vec::new();
            for (&proposer, Shortage { trim, holders }) in &*all {
                row.put_varints([proposer, trim.start_offset, trim.time]);
                row.put_list(holders.iter().copied(), Vec::put_varint);
            }
            cx.journal.put(rows::BROKER, rows::SHORTAGES, &row);
        }
        let mut trims = Vec::from_iter(all.values().map(|it| it.trim));
        trims.sort_by_key(|trim| std::cmp::Reverse(trim.start_offset));
        self.shortages.count();
        if let Some(&trim) = trims.get(self.shortages.seconders) {
            self.trim_history(cx, trim);
        }
    }
}
