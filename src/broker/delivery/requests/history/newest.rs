//! `history/state`: each topic's newest message before a position.
//!
//! Segments are taken from the newest to the oldest. Each one's table of topics says which of those
//! that have no message yet it holds, and where, so only those blocks are read. If a topic's last
//! message there is too late or may not be shown, the blocks before it are read until one is found.

use std::ops::{ControlFlow, Range};

use super::Gather;
use super::first_topics::FirstTopics;
use super::selection::Selection;
use crate::api::{MessageWriter, PayloadStart, Reply, StatePage};
use crate::log::{self, BackwardVisitor, Effort, Message, Offset, Reader, Visited};
use crate::mqtt::position::Position;
use crate::mqtt::topic;
use crate::store::{ListPage, Paging};

/// A segment's first pass seeks at least this many topics. It needs another only if too few of them
/// have a message to show, and that seeks twice as many.
const LEAST_SOUGHT: usize = 1024;
/// No more topics and payloads are held than a reply has room for.
const MAX_HELD_BYTES: usize = 4 << 20;

pub struct Newest {
    found: NewestPage,
    pass: Option<SegmentPass>,
    /// Whether the filter names one topic, and that has been found.
    is_certain: bool,
}

struct NewestPage {
    /// No topic is empty, so without `after` this is.
    after: String,
    limit: usize,
    max_payload: Option<usize>,
    messages: FirstTopics<NewestMessage>,
    bytes: usize,
}

struct NewestMessage {
    offset: Offset,
    wall: u64,
    qos: u8,
    /// It may be only the start of `size` bytes.
    payload: Vec<u8>,
    size: usize,
}

/// A way back through one segment, for the topics after `after` and up to `until`.
struct SegmentPass {
    /// The offsets that this pass has yet to go through.
    unseen: Range<Offset>,
    after: String,
    /// It is `None` if no other pass through this segment has to follow.
    until: Option<String>,
    /// The topics that are still sought, in the order of their last offsets. It is `None` if the
    /// segment has no table, so that all of it is read.
    sought: Option<Vec<(Offset, Box<str>)>>,
    most_sought: usize,
}

impl Newest {
    pub fn new(paging: &Paging, max_payload: Option<usize>) -> Self {
        Self {
            found: NewestPage {
                after: paging.after.clone().unwrap_or_default(),
                limit: paging.limit,
                max_payload,
                messages: FirstTopics::default(),
                bytes: 0,
            },
            pass: None,
            is_certain: false,
        }
    }

    /// Plans the first pass through the newest segment that is unseen, or one that follows another.
    fn plan(
        &self,
        reader: &Reader,
        selection: &mut Selection,
        effort: &mut Effort,
        earlier: Option<SegmentPass>,
    ) -> Result<SegmentPass, log::Error> {
        let (after, most_sought, first) = match earlier {
            Some(it) => (
                it.until.unwrap_or_default(),
                2 * it.most_sought,
                Some(it.unseen.start),
            ),
            None => (
                self.found.after.clone(),
                LEAST_SOUGHT.max(self.found.limit + 1),
                None,
            ),
        };
        let (filter, messages) = (&*selection.query.filter, &self.found.messages);
        let (prefix, Range { start, end }) =
            (topic::literal_prefix(filter), selection.unseen.clone());
        let (mut sought, mut until) = (Vec::new(), None);
        let from = prefix.max(&after);
        let mut found = messages.topics_from(from).peekable();
        let listing = reader.list_topics(filter, end, from, effort, |name, last| {
            // Both are in order, and older segments mostly repeat the topics that have been found.
            while let Some(order) = found.peek().map(|it| it.as_bytes().cmp(name))
                && order.is_le()
            {
                found.next();
                if order.is_eq() {
                    return ControlFlow::Continue(());
                }
            }
            let Ok(name) = str::from_utf8(name) else {
                return ControlFlow::Continue(());
            };
            if !name.starts_with(prefix) || !messages.admits(name) {
                return ControlFlow::Break(());
            }
            if topic::matches(filter, name)
                && last >= start
                && name > after.as_str()
                && selection.history.may_show(name, &selection.rights)
            {
                sought.push((last, Box::from(name)));
                if sought.len() == most_sought {
                    until = Some(name.to_owned());
                    return ControlFlow::Break(());
                }
            }
            ControlFlow::Continue(())
        })?;
        sought.sort_unstable_by_key(|&(last, _)| last);
        selection.gap |= listing.has_hole;
        let first = first.unwrap_or(listing.first);
        Ok(SegmentPass {
            unseen: if (start..end).contains(&first) {
                first
            } else {
                start
            }..end,
            after,
            until: until.filter(|_| listing.is_complete),
            sought: listing.is_complete.then_some(sought),
            most_sought,
        })
    }
}

impl Gather for Newest {
    fn advance(
        &mut self,
        reader: &Reader,
        selection: &mut Selection,
        effort: &mut Effort,
    ) -> Result<bool, log::Error> {
        let filter = selection.query.filter.clone();
        while !selection.unseen.is_empty() && !effort.is_spent() {
            let mut pass = match self.pass.take() {
                Some(pass) if !pass.unseen.is_empty() => pass,
                earlier => self.plan(reader, selection, effort, earlier)?,
            };
            let mut unseen = pass.unseen.clone();
            let mut visitor = PassVisitor {
                pass: &mut pass,
                found: &mut self.found,
                selection,
            };
            reader.visit_back(&filter, &mut unseen, effort, &mut visitor)?;
            pass.unseen = unseen;
            self.is_certain = self.found.messages.get(&filter).is_some();
            let has_rest = (pass.until.as_ref()).is_some_and(|it| self.found.messages.admits(it));
            if self.is_certain {
                selection.unseen.end = 0;
            } else if pass.unseen.is_empty() && !has_rest {
                selection.unseen.end = pass.unseen.start;
            } else {
                self.pass = Some(pass);
            }
        }
        Ok(selection.unseen.is_empty())
    }

    fn reply(&self, selection: &Selection) -> Reply {
        let (mut page, mut writer) = (ListPage::new(self.found.limit), MessageWriter::default());
        for (topic, newest) in self.found.messages.iter() {
            let message = Message {
                offset: newest.offset,
                topic,
                qos: newest.qos,
                ..Message::default()
            };
            let start = PayloadStart {
                bytes: &newest.payload,
                size: newest.size,
            };
            if !page.push(writer.write_start(&message, newest.wall, start)) {
                break;
            }
        }
        // Any message that was removed may have been the only one of its topic.
        let is_of_all = selection.query.from == Position::Earliest;
        let gap = selection.gap || is_of_all && selection.is_trimmed() && !self.is_certain;
        Reply::success(&StatePage {
            messages: page.items(),
            more: page.has_more() || self.found.messages.has_more(),
            gap,
            end: selection.moving_end(),
        })
    }
}

impl NewestPage {
    fn keep(&mut self, message: &Message<'_>, wall: u64) {
        let start = PayloadStart::of(message.payload, self.max_payload);
        let newest = NewestMessage {
            offset: message.offset,
            wall,
            qos: message.qos,
            payload: start.bytes.to_vec(),
            size: start.size,
        };
        self.bytes += start.bytes.len();
        match self.messages.get_mut(message.topic) {
            Some(older) => self.bytes -= std::mem::replace(older, newest).payload.len(),
            None => {
                self.bytes += message.topic.len();
                self.messages.insert(message.topic, newest);
            }
        }
        while (self.messages.len() > self.limit
            || self.bytes > MAX_HELD_BYTES && self.messages.len() > 1)
            && let Some((topic, last)) = self.messages.evict_last()
        {
            self.bytes -= topic.len() + last.payload.len();
        }
    }
}

struct PassVisitor<'a> {
    pass: &'a mut SegmentPass,
    found: &'a mut NewestPage,
    selection: &'a mut Selection,
}

impl BackwardVisitor for PassVisitor<'_> {
    #[inline]
    fn visit(&mut self, visited: Visited<'_>) {
        let Visited::Message(message) = visited else {
            return self.selection.gap = true;
        };
        let (topic, messages) = (message.topic, &self.found.messages);
        // A topic outside this pass may have a newer message in a block that was passed over.
        if topic > self.pass.after.as_str()
            && (self.pass.until.as_deref()).is_none_or(|until| topic <= until)
            && messages.admits(topic)
            && (messages.get(topic)).is_none_or(|it| it.offset < message.offset)
            && self.selection.shows(message)
        {
            self.found
                .keep(message, self.selection.history.timeline.wall_of(message));
        }
    }

    fn go_on_below(&mut self, reached: Offset) -> Offset {
        let messages = &self.found.messages;
        let Some(sought) = &mut self.pass.sought else {
            let is_found = messages.get(&self.selection.query.filter).is_some();
            return if is_found { 0 } else { reached };
        };
        while (sought.pop_if(|(_, it)| !messages.admits(it) || messages.get(it).is_some()))
            .is_some()
        {}
        sought.last().map_or(0, |(last, _)| last + 1)
    }
}
