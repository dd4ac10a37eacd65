//! `history/info`: where history starts, and what takes its room.

use std::ops::{ControlFlow, Range};

use crate::api::{HistoryInfo, Reply, TreeSize};
use crate::auth::Rights;
use crate::broker::state::HistoryView;
use crate::log::{self, Effort, Offset, Reader, TreeSizes, Visited};
use crate::store::WallTime;

const MAX_TREES: usize = 20;

pub struct Info {
    history: HistoryView,
    rights: Rights,
    /// Where the oldest message may still be.
    unsearched: Range<Offset>,
    earliest_at: Option<u64>,
    uncounted: Range<Offset>,
    trees: TreeSizes,
}

impl Info {
    pub fn new(history: HistoryView, rights: Rights) -> Self {
        let all = history.start..history.head;
        Self {
            unsearched: all.clone(),
            earliest_at: None,
            uncounted: if rights.is_admin() { all } else { 0..0 },
            trees: TreeSizes::default(),
            history,
            rights,
        }
    }

    /// Starts again, and returns false, if the oldest message may have been hidden meanwhile.
    pub fn review(&mut self, now: HistoryView) -> bool {
        let is_stale = now.hides_more_than(&self.history, "#");
        if is_stale {
            *self = Self::new(now.at_time_of(&self.history), self.rights.clone());
        }
        !is_stale
    }

    pub fn take_turn(
        &mut self,
        reader: &Reader,
        effort: &mut Effort,
    ) -> Result<Option<Reply>, log::Error> {
        let flow = reader.visit(
            None,
            &mut self.unsearched,
            effort,
            |visited| match visited {
                Visited::Message(message)
                    if self.history.is_replayable(message) && !self.history.is_erased(message) =>
                {
                    self.earliest_at = Some(self.history.timeline.wall_of(message));
                    ControlFlow::Break(())
                }
                _ => ControlFlow::Continue(()),
            },
        )?;
        if flow.is_break() {
            self.unsearched = 0..0;
        }
        reader.count_trees(&mut self.uncounted, effort, &mut self.trees)?;
        Ok((self.unsearched.is_empty() && self.uncounted.is_empty()).then(|| self.reply(reader)))
    }

    fn reply(&self, reader: &Reader) -> Reply {
        let is_shown = |(prefix, _): &(&str, u64)| {
            self.history
                .may_show_some_of(&format!("{prefix}/#"), &self.rights)
        };
        let largest = self.trees.iter().filter(is_shown).take(MAX_TREES);
        let largest = largest.map(|(prefix, bytes)| TreeSize { prefix, bytes });
        Reply::success(&HistoryInfo {
            earliest: self.history.start,
            earliest_at: self.earliest_at.map(WallTime),
            next: self.history.head,
            bytes: reader.usage().history_bytes,
            trees: self.rights.is_admin().then(|| largest.collect()),
        })
    }
}
