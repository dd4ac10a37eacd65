//! `history/*`: answered from the disk, outside the lock, a turn at a time.

mod first_topics;
mod info;
mod newest;
mod page;
mod selection;
mod series;

use crate::api::{HistoryOp, QueryKind, Reply};
use crate::auth::Rights;
use crate::broker::delivery::read_queue::ReadClass;
use crate::broker::state::{HistoryView, View};
use crate::log::{self, Effort, Reader};
use info::Info;
use newest::Newest;
use page::MessagePage;
use selection::Selection;
use series::Series;

/// A request, with the state of the log at its place in the order of commands.
pub enum HistoryRead {
    Info(Info),
    Query(Box<Selection>, Box<dyn Gather>),
}

/// Makes one op's reply of the messages that are selected.
pub trait Gather: Send {
    /// Goes on until the effort is spent. Returns true once the reply can be made, and from then on.
    fn advance(
        &mut self,
        reader: &Reader,
        selection: &mut Selection,
        effort: &mut Effort,
    ) -> Result<bool, log::Error>;

    fn reply(&self, selection: &Selection) -> Reply;

    /// Whether the op's reply may be short, and it has something to reply with.
    fn may_reply_early(&self) -> bool {
        false
    }
}

fn gather_for(selection: &Selection) -> Box<dyn Gather> {
    match &selection.query.kind {
        QueryKind::Read { limit } => {
            Box::new(MessagePage::new(*limit, selection.query.max_payload))
        }
        QueryKind::Export { layout, not_before } => {
            Box::new(MessagePage::of_rows(layout, *not_before))
        }
        QueryKind::State(paging) => Box::new(Newest::new(paging, selection.query.max_payload)),
        QueryKind::Series { field, points } => {
            Box::new(Series::new(selection, field.clone(), *points))
        }
    }
}

impl HistoryRead {
    pub fn new(view: &View<'_>, op: HistoryOp, rights: Rights) -> Self {
        match op {
            HistoryOp::Info => Self::Info(Info::new(view.history(), rights)),
            HistoryOp::Query(query) => Self::of(Selection::new(query, rights, view.history())),
        }
    }

    fn of(selection: Selection) -> Self {
        let gather = gather_for(&selection);
        Self::Query(selection.into(), gather)
    }

    pub fn class(&self) -> ReadClass {
        match self {
            Self::Query(it, _)
                if !matches!(
                    it.query.kind,
                    QueryKind::Read { .. } | QueryKind::Export { .. }
                ) =>
            {
                ReadClass::Summary
            }
            _ => ReadClass::Request,
        }
    }

    /// It blocks on the disk. While the queue is crowded, no page is held over to another turn.
    pub fn take_turn(
        &mut self,
        reader: &Reader,
        is_crowded: bool,
    ) -> Result<Option<Reply>, log::Error> {
        let effort = &mut reader.turn();
        match self {
            Self::Info(info) => info.take_turn(reader, effort),
            Self::Query(selection, gather) => {
                let is_done = selection.locate(reader, effort)?
                    && (gather.advance(reader, selection, effort)?
                        || is_crowded && gather.may_reply_early());
                Ok(is_done.then(|| gather.reply(selection)))
            }
        }
    }

    /// Takes in what has happened to history during a turn. Returns false if a reply that the turn
    /// made is out of date, and must be made again.
    pub fn review(&mut self, now: HistoryView) -> bool {
        match self {
            Self::Info(info) => info.review(now),
            Self::Query(selection, _)
                if now.hides_more_than(&selection.history, &selection.query.filter) =>
            {
                *self = Self::of(selection.renewed(now));
                false
            }
            Self::Query(selection, _) => !selection.is_newly_overtaken(&now),
        }
    }
}
