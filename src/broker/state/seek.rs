//! Putting a cursor somewhere: finding its position, and letting go of what it was owed before.
//!
//! Both may take the disk, which a command cannot wait for. So the command that asks for a position
//! only notes it, and one node then reads and proposes [`SeekStep`]s until the cursor is placed.
//! Nothing is delivered from it meanwhile.

use std::ops::Range;

use super::rows::{self, put_ranges};
use super::{
    ConsumerKey, Context, Cursor, Event, Filter, Lookup, Refusal, SessionKey, Start, State,
    SubscriptionOptions, Sweep,
};
use crate::log::{Journal, Offset};
use crate::mqtt::position::{BadPosition, Position, is_in_format_1};

pub struct SeekStep {
    pub consumer: u64,
    /// A step that was planned for an earlier `Consumer::version` is ignored.
    pub version: u64,
    pub kind: SeekStepKind,
}

pub enum SeekStepKind {
    /// The position has been looked up.
    Start(Start),
    /// The backlog has been gone through up to `swept`, and these offsets leave it.
    Sweep {
        swept: Offset,
        released: Vec<Range<Offset>>,
    },
}

impl State {
    /// Puts a subscription's cursor at `filter.from`, and makes the subscription if need be. Also
    /// returns whether the consumer is a session's own and new.
    pub(super) fn seek(
        &mut self,
        cx: &mut Context<'_>,
        key: SessionKey,
        filter: &Filter<'_>,
        options: SubscriptionOptions,
    ) -> Result<(ConsumerKey, bool), Refusal> {
        let found = self.authorize_subscription(cx, key, filter)?;
        let from = filter.from.unwrap_or("earliest");
        let mut cursor = self.new_cursor(cx, filter.inner, from, found.consumer, found.is_plain)?;
        // The client's next SUBSCRIBE, with the `<from>` that it always sends, must not undo this.
        if let Some(old) = found
            .consumer
            .and_then(|it| self.consumers[it].cursor.as_ref())
        {
            cursor.from = old.from.clone();
        }
        let options = found.existing.map_or(options, |it| it.options);
        let is_new = found.consumer.is_none() && filter.group.is_none();
        let consumer =
            self.join_consumer(cx, key, found.name, options, found.consumer, Some(cursor));
        Ok((consumer, is_new))
    }

    /// Makes a cursor at `from`. `old` is the consumer of the subscription that it moves, and
    /// `was_plain` says whether that subscription was a plain one.
    pub(super) fn new_cursor(
        &self,
        cx: &Context<'_>,
        filter: &str,
        from: &str,
        old: Option<ConsumerKey>,
        was_plain: bool,
    ) -> Result<Cursor, Refusal> {
        let position = (from.parse().ok())
            .filter(|_| !self.rules.is_format_1 || is_in_format_1(from))
            .ok_or(Refusal::invalid_filter(BadPosition::TEXT))?;
        let history = cx.view(self).history();
        // In format 1 a new cursor took nothing over from what its subscription had been.
        let (old, was_plain) = if self.rules.is_format_1 {
            (None, false)
        } else {
            (old, was_plain)
        };
        let old = old.and_then(|key| self.consumers[key].cursor.as_ref());
        let is_plain = old.map_or(was_plain, |old| old.is_plain);
        if !is_plain && !self.router.history.may_match(filter) {
            return Err(Refusal::invalid_filter(
                "the filter matches no topic that history keeps",
            ));
        } else if matches!(position, Position::Offset(offset) if offset > history.head) {
            return Err(Refusal::invalid_filter("the offset is beyond the next one"));
        }
        // What the old cursor was owed is still there, though history may have moved past it.
        let owed = (old.filter(|old| old.is_owed)).map(|old| old.position.offset(history.head));
        let mut cursor = Cursor {
            from: from.into(),
            is_owed: owed.is_some(),
            is_plain,
            sweep: (was_plain || old.is_some()).then_some(Sweep {
                below: history.head,
                position: 0,
                swept: 0,
            }),
            ..Cursor::default()
        };
        cursor.position.trims = history.trimmed.count();
        if let Some((old, owed)) = old.zip(owed) {
            let hidden = history
                .trimmed
                .hidden_from(filter, owed, old.hidden.as_deref());
            (cursor.hidden, cursor.position.trims) = (Some(hidden.into()), old.position.trims);
        }
        let history = history.hiding(cursor.hidden_if_owed());
        cursor.position.next = history.start_of(filter);
        match history.resolve(filter, position) {
            Ok(start) => cursor.start_at(start),
            Err(lookup) => cursor.lookup = Some(lookup),
        }
        if let Some(Lookup::Wall(unix_ms)) = cursor.lookup {
            cursor.not_before = unix_ms;
        }
        cursor.go_live_at(history.head);
        Ok(cursor)
    }

    pub(super) fn take_seek_step(&mut self, cx: &mut Context<'_>, step: &SeekStep) {
        let Some(&key) = self.consumer_numbers.get(&step.consumer) else {
            return;
        };
        let consumer = &mut self.consumers[key];
        if consumer.version == step.version && consumer.is_seeking() {
            consumer.version += 1;
            match &step.kind {
                SeekStepKind::Start(start) => self.place_cursor(cx, key, *start),
                SeekStepKind::Sweep { swept, released } => self.sweep(cx, key, *swept, released),
            }
            self.consumers[key]
                .cursor_mut()
                .go_live_at(cx.journal.next_offset());
            self.store_consumer_now(cx, key);
            cx.emit(self, Event::CursorMoved(key));
        }
        cx.emit(self, Event::PlanApplied(key));
    }

    fn place_cursor(&mut self, cx: &Context<'_>, key: ConsumerKey, mut start: Start) {
        let consumer = &self.consumers[key];
        if let Some(
            cursor @ &Cursor {
                lookup: Some(lookup),
                ..
            },
        ) = consumer.cursor.as_ref()
        {
            // Retention may have come between the question and the disk's answer.
            let history = cx.view(self).history_for(cursor);
            start.after_gap |= history.is_trimmed_at(&consumer.filter, lookup, start.offset);
        }
        self.consumers[key].cursor_mut().start_at(start);
    }

    fn sweep(
        &mut self,
        cx: &mut Context<'_>,
        key: ConsumerKey,
        swept: Offset,
        released: &[Range<Offset>],
    ) {
        let consumer = &mut self.consumers[key];
        let cursor = consumer.cursor_mut();
        let Some(sweep) = cursor.sweep else { return };
        let is_done = swept >= sweep.below;
        cursor.sweep = (!is_done).then_some(Sweep { swept, ..sweep });
        // All that came by the old cursor is in history, so it need not be read.
        let superseded = [0..sweep.position, cursor.position.next..sweep.below];
        let is_plain_group = consumer.is_shared() && consumer.is_plain();
        let by_consumer = match (is_plain_group, is_done) {
            (true, _) => released,
            (false, true) => &superseded,
            (false, false) => &[],
        };
        let by_backlog = if consumer.is_shared() { &[] } else { released };
        consumer.release(by_consumer);
        let number = consumer.number;
        if is_plain_group {
            consumer.backlog.remove(released);
            store_release(cx.journal, number, released);
        }
        for (member, _) in consumer.members.clone() {
            let session = &mut self.sessions[member];
            if let Some(outbox) = &mut session.outbox {
                outbox.sweep(number, by_consumer, by_backlog);
                store_release(cx.journal, session.number, by_backlog);
                self.outbox_changed(cx, member);
            }
            cx.emit(
                self,
                Event::Swept {
                    consumer: key,
                    member,
                    by_consumer,
                    by_backlog,
                },
            );
        }
    }
}

fn store_release(journal: &mut Journal, owner: u64, released: &[Range<Offset>]) {
    if !released.is_empty() {
        let (key, mut row) = (rows::key(owner, &[]), Vec::new());
        put_ranges(&mut row, released);
        journal.put(rows::RELEASES, &key, &row);
        journal.delete(rows::RELEASES, &key);
    }
}
