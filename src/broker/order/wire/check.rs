//! Reading an entry to its end before any of it is applied.
//!
//! An unreadable entry stops every node, and their folders are then the only source of what they
//! acknowledged last. A folder can be flushed only if its node has not applied half of an entry.

use super::super::entry::{FIRST_VERSION, Header};
use super::super::fields::FieldReader;
use super::super::pieces::MAX_COMMAND_BYTES;
use super::super::sharing::Intent;
use super::super::{Replica, ReplicaError, Settings};
use super::{Control, Item, decode};
use crate::broker::state::State;
use crate::log::codec::Decoder;

impl Replica {
    /// Fails if the commands of an entry that counts cannot all be read. It changes nothing.
    pub(in super::super) fn check_readable(
        &self,
        state: &State,
        header: &Header<'_>,
        commands: &[u8],
        sequence: u64,
    ) -> Result<(), ReplicaError> {
        let member = (self.cluster.members.get(header.node)).filter(|_| !header.is_join());
        let unfinished = member.map_or(&[][..], |it| self.cluster.pieces.so_far(it.id));
        let has_tags = header.version != FIRST_VERSION;
        check(state, commands, has_tags, Some(unfinished), sequence)
    }
}

/// `unfinished` is what earlier entries brought of a command in pieces. It is `None` within such a
/// command, which may not hold a piece.
fn check(
    state: &State,
    commands: &[u8],
    has_tags: bool,
    mut unfinished: Option<&[u8]>,
    sequence: u64,
) -> Result<(), ReplicaError> {
    let corrupt = || ReplicaError::Corrupt(sequence);
    let input = Decoder::new(commands);
    let (mut fields, mut added) = (FieldReader { input, has_tags }, Vec::new());
    while !fields.input.is_empty() {
        let mut parts = decode::Parts::default();
        match decode(&mut fields, state, &mut parts).map_err(|_| corrupt())? {
            Item::Unknown => return Err(ReplicaError::Newer(sequence)),
            Item::Control(Control::Join(offer @ [_, ..], _) | Control::Configure(offer)) => {
                let (_, encoded) = Intent::of_offer(offer).map_err(|_| corrupt())?;
                (Settings::in_force(state).overlay(encoded)).map_err(|_| corrupt())?;
            }
            Item::Control(Control::Piece { bytes, is_last }) => {
                added.extend_from_slice(bytes);
                let start = unfinished.filter(|it| it.len() + added.len() <= MAX_COMMAND_BYTES);
                let start = start.ok_or_else(corrupt)?;
                if is_last {
                    check(state, &[start, &added].concat(), has_tags, None, sequence)?;
                    (unfinished, added) = (Some(&[][..]), Vec::new());
                }
            }
            _ => {}
        }
    }
    Ok(())
}
