//! What a node's log holds beside the state: which stream it follows and how far, and who is in it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::membership::Member;
use super::pieces::Pieces;
use super::{Chain, LOCAL, REPLICATED};
use crate::broker::state::{Context, Restorer, State, rows};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Journal, Recovered};

/// Which stream a data folder follows, and how far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding {
    pub stream: u128,
    /// The sequence of the last entry applied.
    pub sequence: u64,
}

impl Binding {
    /// The binding that a row holds, if it is that row.
    #[inline]
    pub fn of(entry: &Recovered<'_>) -> Option<Self> {
        match *entry {
            Recovered::Row {
                table: rows::BROKER,
                key: rows::BINDING,
                value: Some(row),
            } => Some(Self::decode(row).ok()?.0),
            _ => None,
        }
    }

    /// Also returns the rest of the row.
    fn decode(row: &[u8]) -> Result<(Self, Decoder<'_>), Malformed> {
        let (stream, rest) = row.split_first_chunk().ok_or(Malformed)?;
        let mut input = Decoder::new(rest);
        let (stream, sequence) = (u128::from_be_bytes(*stream), input.varint()?);
        Ok((Self { stream, sequence }, input))
    }

    /// Whether the entry deletes the binding's row.
    pub fn is_deleted_by(entry: &Recovered<'_>) -> bool {
        matches!(
            *entry,
            Recovered::Row {
                table: rows::BROKER,
                key: rows::BINDING,
                value: None
            }
        )
    }

    /// Whether the entry deletes one of the rows that only a node has, as only unbinding does.
    pub fn is_undone_by(entry: &Recovered<'_>) -> bool {
        match *entry {
            Recovered::Row {
                table,
                key,
                value: None,
            } => {
                table == rows::NODES
                    || table == rows::BROKER
                        && [rows::BINDING, rows::SETTINGS, rows::SHORTAGES].contains(&key)
            }
            _ => false,
        }
    }
}

/// What every node agrees on about the cluster itself.
#[derive(Default)]
pub struct ClusterState {
    pub binding: Option<Binding>,
    /// The time of the last entry applied.
    pub clock: u64,
    /// The settings in force, encoded.
    pub(super) settings: Vec<u8>,
    pub(super) settings_digest: u64,
    pub(super) chain: Chain,
    pub(super) pieces: Pieces,
    /// There is one for each name that has ever joined.
    pub(super) members: BTreeMap<Arc<str>, Member>,
}

impl ClusterState {
    /// Returns false if what recovery has found is the state's.
    pub fn restore(
        &mut self,
        restorer: &mut Restorer,
        entry: &Recovered<'_>,
    ) -> Result<bool, Malformed> {
        if let Recovered::Row {
            table: rows::PIECES,
            key,
            value,
        } = *entry
        {
            return self.pieces.restore(key, value).map(|()| true);
        }
        let Recovered::Row {
            table,
            key,
            value: Some(row),
        } = *entry
        else {
            return Ok(false);
        };
        match (table, key) {
            (rows::BROKER, rows::BINDING) => {
                let (binding, mut input) = Binding::decode(row)?;
                (self.binding, self.clock) = (Some(binding), input.varint()?);
                let counters = [input.varint()?, input.varint()?];
                restorer.change(|state, _| {
                    state.set_mode(REPLICATED);
                    state.restore_counters(counters);
                });
            }
            (rows::BROKER, rows::SETTINGS) => {
                restorer.change(|state, cx| self.adopt_settings(state, cx, row))?
            }
            (rows::NODES, _) => {
                let name = rows::text(key)?;
                if !self.chain.restore(name, row)? {
                    self.members.insert(name.into(), Member::decode(row)?);
                }
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    pub(super) fn store_binding(&self, state: &State, journal: &mut Journal) {
        if let Some(binding) = self.binding {
            let mut row = binding.stream.to_be_bytes().to_vec();
            row.put_varints([binding.sequence, self.clock]);
            row.put_varints(state.counters());
            journal.put(rows::BROKER, rows::BINDING, &row);
        }
    }

    /// Turns a node's state into that of a lone broker that has crashed. `cx` has the time after the
    /// node's downtime.
    pub(super) fn unbind(&mut self, state: &mut State, cx: &mut Context<'_>) {
        state.tie_log_to_clock(cx.journal, self.clock);
        cx.journal.begin(state.log_time(cx.now));
        state.follow_wall_from_start(cx, cx.now);
        // If this is done again after a crash, the clock goes on from here.
        self.clock = cx.now.clock;
        self.store_binding(state, cx.journal);
        // This comes first, so that no folder with any of the changes below passes for a node's.
        cx.journal.delete(rows::BROKER, rows::BINDING);
        cx.journal.delete(rows::BROKER, rows::SETTINGS);
        for (name, member) in &self.members {
            self.pieces.remove(cx.journal, member.id);
            cx.journal.delete(rows::NODES, name.as_bytes());
        }
        self.chain.delete_rows(cx.journal);
        state.end_all_links(cx);
        state.set_mode(LOCAL);
    }
}
