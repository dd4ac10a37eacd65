//! `retained/delete`: clearing the retained messages that match a filter, a few to each command.
//!
//! A clearing is stored from the request on, so one that a crash interrupts goes on afterwards.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::search::{SearchStep, TopicSearch};
use crate::auth::is_reserved;
use crate::broker::state::history::reaches_store;
use crate::broker::state::work::KEY_WORK;
use crate::broker::state::{Context, Event, OwnedMessage, State, rows, turn_work};
use crate::log::Message;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::mqtt::Reason;
use crate::store::{Code, Result};

const MAX_CLEARINGS: usize = 64;

/// The clearings under way, by number. The oldest goes first.
pub(super) type Clearings = BTreeMap<u64, Clearing>;

pub(super) struct Clearing {
    filter: Arc<str>,
    /// Messages with a higher serial were retained after the request, and stay.
    serial: u64,
    after: String,
    deleted: u64,
}

impl Clearing {
    fn encode(&self) -> Vec<u8> {
        let mut row = Vec::new();
        row.put_str(&self.filter);
        row.put_varints([self.serial, self.deleted]);
        row.put_str(&self.after);
        row
    }

    fn decode(row: &[u8]) -> std::result::Result<Self, Malformed> {
        let input = &mut Decoder::new(row);
        Ok(Self {
            filter: input.str()?.into(),
            serial: input.varint()?,
            deleted: input.varint()?,
            after: input.str()?.into(),
        })
    }
}

impl State {
    /// Starts a clearing, and returns its number.
    pub(in crate::broker::state) fn start_clearing(
        &mut self,
        cx: &mut Context<'_>,
        filter: Arc<str>,
    ) -> Result<u64> {
        self.check_levels(&filter, Reason::TOPIC_FILTER_INVALID)?;
        if self.rules.is_format_1 {
            return Err(Code::NotFound.because(r#"there is no op "retained/delete""#));
        } else if reaches_store(&filter) {
            let why = "filter matches keys, services or rooms, which their own ops delete";
            return Err(Code::BadRequest.because(why));
        } else if self.retained.clearings.len() >= MAX_CLEARINGS {
            let why = format!("{MAX_CLEARINGS} deletions of retained messages are under way");
            return Err(Code::Limit.because(why));
        }
        let number = self.next_number(cx);
        let clearing = Clearing {
            filter,
            serial: self.retained.serial,
            after: String::new(),
            deleted: 0,
        };
        self.put_clearing(cx, number, clearing);
        Ok(number)
    }

    pub(in crate::broker::state) fn restore_clearing(
        &mut self,
        number: u64,
        row: Option<&[u8]>,
    ) -> std::result::Result<(), Malformed> {
        let Some(clearing) = row.map(Clearing::decode).transpose()? else {
            self.retained.clearings.remove(&number);
            return Ok(());
        };
        // No later message may pass for one that it is to delete.
        self.retained.serial = self.retained.serial.max(clearing.serial);
        self.retained.clearings.insert(number, clearing);
        Ok(())
    }

    fn put_clearing(&mut self, cx: &mut Context<'_>, number: u64, clearing: Clearing) {
        (cx.journal).put(rows::CLEARINGS, &rows::key(number, &[]), &clearing.encode());
        self.retained.clearings.insert(number, clearing);
    }

    /// Does the next part of the oldest clearing.
    pub(in crate::broker::state) fn continue_clearing(&mut self, cx: &mut Context<'_>) {
        let Some((number, mut clearing)) = self.retained.clearings.pop_first() else {
            return;
        };
        let (serial, mut effort) = (clearing.serial, turn_work());
        let is_wanted = |it: &OwnedMessage| it.serial() <= serial && !is_reserved(it.name());
        while effort > 0 {
            let search = &mut TopicSearch {
                filter: &clearing.filter,
                after: &mut clearing.after,
                effort: &mut effort,
            };
            match self.retained.search_repeatably(search, is_wanted) {
                SearchStep::Found(message) => message.name().clone_into(&mut clearing.after),
                SearchStep::Pause => break,
                SearchStep::End => {
                    cx.journal.delete(rows::CLEARINGS, &rows::key(number, &[]));
                    let deleted = clearing.deleted;
                    return cx.emit(self, Event::Cleared { number, deleted });
                }
            }
            // It is QoS 1, so that subscribers who are away hear of it too.
            let empty = Message {
                topic: clearing.after.as_str(),
                qos: 1,
                retain: true,
                ..Message::default()
            };
            self.publish(cx, &empty);
            clearing.deleted += 1;
            let cost = self.work_of_publish(empty.topic) + empty.topic.len() / 256;
            effort = effort.saturating_sub(KEY_WORK + cost);
        }
        self.put_clearing(cx, number, clearing);
    }
}
