//! Commands that are larger than an entry may be.
//!
//! Such a command goes out in pieces, one to an entry, and is applied with the last. A node's entries
//! count only in order, so its pieces do too. Those that have come are stored as rows, which lets a
//! restart, a snapshot or a trim of the stream fall between any two of them.

use std::collections::BTreeMap;

use crate::broker::state::rows;
use crate::log::Journal;
use crate::log::codec::Malformed;

/// No packet makes a command of nearly this size. It becomes one record of the log.
pub const MAX_COMMAND_BYTES: usize = 1 << 30;

/// By node's id, the start of its unfinished command. Each living node has at most one.
#[derive(Default)]
pub struct Pieces(BTreeMap<u64, Assembly>);

#[derive(Default)]
struct Assembly {
    bytes: Vec<u8>,
    pieces: u64,
}

fn key_of(node: u64, index: u64) -> Vec<u8> {
    rows::key(node, &index.to_be_bytes())
}

impl Pieces {
    /// Takes a node's next piece. Returns the whole command with the last.
    pub(super) fn add(
        &mut self,
        journal: &mut Journal,
        node: u64,
        piece: &[u8],
        is_last: bool,
    ) -> Result<Option<Vec<u8>>, Malformed> {
        let command = self.0.entry(node).or_default();
        if command.bytes.len() + piece.len() > MAX_COMMAND_BYTES {
            return Err(Malformed);
        }
        command.bytes.extend_from_slice(piece);
        if is_last {
            return Ok(self.remove(journal, node));
        }
        journal.put(rows::PIECES, &key_of(node, command.pieces), piece);
        command.pieces += 1;
        Ok(None)
    }

    /// What has come of a node's unfinished command.
    pub(super) fn so_far(&self, node: u64) -> &[u8] {
        self.0.get(&node).map_or(&[][..], |it| &it.bytes)
    }

    pub(super) fn remove(&mut self, journal: &mut Journal, node: u64) -> Option<Vec<u8>> {
        let command = self.0.remove(&node)?;
        (0..command.pieces).for_each(|index| journal.delete(rows::PIECES, &key_of(node, index)));
        Some(command.bytes)
    }

    /// Rows come in the order of their keys, and those of one node are deleted together.
    pub(super) fn restore(&mut self, key: &[u8], row: Option<&[u8]>) -> Result<(), Malformed> {
        let (node, _) = rows::split_key(key)?;
        match row {
            Some(piece) => {
                let command = self.0.entry(node).or_default();
                command.bytes.extend_from_slice(piece);
                command.pieces += 1;
            }
            None => _ = self.0.remove(&node),
        }
        Ok(())
    }
}
