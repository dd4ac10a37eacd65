//! What a node that is short of room asks for: less history, and no more messages for some holders.
//!
//! Both cost every node something, so they happen only as far as a majority asks. One node with a
//! small disk then refuses its own clients' writes, and takes nothing from the rest.

use std::collections::BTreeMap;

use super::Core;
use super::command::Command;
use super::rows;
use crate::log::Trim;
use crate::log::codec::{Decoder, Encode, Malformed};

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Shortage {
    /// Where history should start.
    pub trim: Trim,
    /// The numbers of the sessions and feeds that should get no more, in order.
    pub holders: Vec<u64>,
}

#[derive(Default)]
pub struct Shortages {
    /// By node id, which is 0 for a lone broker.
    by_node: BTreeMap<u64, Shortage>,
    /// What this node last asked for, and under which id.
    asked: (u64, Shortage),
    /// The holders that a majority names.
    pub throttled: Vec<u64>,
}

impl Shortage {
    pub fn encode(&self, node: u64, out: &mut Vec<u8>) {
        let head = [
            node,
            self.trim.start_offset,
            self.trim.time,
            self.holders.len() as u64,
        ];
        head.iter()
            .chain(&self.holders)
            .for_each(|&it| out.put_varint(it));
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<(u64, Self), Malformed> {
        let (node, floor, time) = (input.varint()?, input.varint()?, input.varint()?);
        let holders = (0..input.varint()?)
            .map(|_| input.varint())
            .collect::<Result<_, _>>()?;
        Ok((
            node,
            Self {
                trim: Trim {
                    start_offset: floor,
                    time,
                },
                holders,
            },
        ))
    }
}

impl Core {
    /// What this node is asking for.
    pub(super) fn own_shortage(&self) -> Shortage {
        let (node, shortage) = &self.shortages.asked;
        match *node == self.own_node().unwrap_or_default() {
            true => shortage.clone(),
            false => Shortage::default(),
        }
    }

    /// Trims history for want of room.
    pub fn yield_history(&mut self, trim: Trim) {
        self.report_shortage(Shortage {
            trim,
            ..self.own_shortage()
        });
    }

    pub(super) fn report_shortage(&mut self, shortage: Shortage) {
        if shortage != self.own_shortage() && self.is_member() && !self.is_stopping {
            let node = self.own_node().unwrap_or_default();
            self.shortages.asked = (node, shortage.clone());
            self.propose(Command::Shortage { node, shortage });
        }
    }

    /// A lone broker stores nothing, since its next start takes a census before it accepts a write.
    pub(super) fn set_shortage(&mut self, node: u64, shortage: Shortage) {
        let by_node = &mut self.shortages.by_node;
        if by_node.remove(&node).is_none() && shortage == Shortage::default() {
            return;
        } else if shortage != Shortage::default() {
            by_node.insert(node, shortage);
        }
        if self.is_replica() {
            let mut row = Vec::new();
            (self.shortages.by_node.iter()).for_each(|(&node, it)| it.encode(node, &mut row));
            self.journal.put(rows::BROKER, rows::SHORTAGES, &row);
        }
        self.count_shortages();
        let mut trims = Vec::from_iter(self.shortages.by_node.values().map(|it| it.trim));
        trims.sort_by_key(|trim| std::cmp::Reverse(trim.start_offset));
        if let Some(&trim) = trims.get(self.majority() - 1) {
            self.apply_trim(trim);
        }
    }

    /// To be called whenever the shortages or the living nodes have changed.
    pub(super) fn count_shortages(&mut self) {
        let mut named = Vec::from_iter(self.shortages.by_node.values().flat_map(|it| &it.holders));
        named.sort_unstable();
        let majority = self.majority();
        let agreed = named
            .chunk_by(|a, b| a == b)
            .filter(|votes| votes.len() >= majority);
        self.shortages.throttled = agreed.map(|votes| *votes[0]).collect();
    }

    pub(super) fn restore_shortages(&mut self, row: &[u8]) -> Result<(), Malformed> {
        let input = &mut Decoder::new(row);
        let all = std::iter::from_fn(|| (!input.is_empty()).then(|| Shortage::decode(input)));
        self.shortages.by_node = all.collect::<Result<_, _>>()?;
        Ok(())
    }
}
