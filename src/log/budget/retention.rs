//! Working out what each budget has to give up.

use std::sync::Arc;

use super::{Budgets, Shares, TopicBudget, Trim, Trimmed, Trims};
use crate::log::catalog::SharedLog;
use crate::log::error::{Error, Result};
use crate::log::format::FileName;
use crate::log::segment::{ScanItem, SegmentContents, Summary};

/// After a change of rules, one pass reads about this much to count shares again.
const COUNTED_BYTES: u64 = 32 << 20;

/// How much history is kept.
#[derive(Clone, Debug)]
pub struct Retention {
    budgets: Arc<Budgets>,
    /// For each budget: its share of a segment is trimmed once all of it is older than this time.
    oldest_times: Vec<u64>,
}

impl Retention {
    /// `ago` gives the log's time a number of milliseconds ago.
    pub fn new(budgets: &Arc<Budgets>, ago: impl Fn(u64) -> u64) -> Self {
        Self {
            oldest_times: budgets.list.iter().map(|it| ago(it.max_age_ms)).collect(),
            budgets: budgets.clone(),
        }
    }
}

/// A segment with history, and its shares unless they have yet to be counted.
type Counted = (Summary, Option<Arc<Shares>>);

/// What must be trimmed for every budget to keep its size and age.
pub fn next_trims(shared: &SharedLog, retention: &Retention) -> Result<Option<Trims>> {
    let (budgets, trimmed) = (&retention.budgets, shared.trimmed());
    let is_usable = |it: &Arc<Shares>| it.are_by(budgets) && it.hold_under(&trimmed);
    let mut catalog = shared.catalog.lock();
    catalog.set_budgets(budgets);
    let finished = catalog
        .finished()
        .iter()
        .filter(|it| it.history_size(trimmed.start()) > 0);
    let mut finished =
        Vec::from_iter(finished.map(|it| (*it, catalog.shares(it).filter(is_usable))));
    let (active, shares) = catalog.active_shares();
    let active = (active, shares.filter(is_usable));
    drop(catalog);
    count_shares(shared, &mut finished)?;

    let mut trims = Trims::default();
    for (budget, &oldest_time) in budgets.list.iter().zip(&retention.oldest_times) {
        let trim = trim_of(budget, oldest_time, &finished, &active, &trimmed);
        trims
            .by_budget
            .extend(trim.map(|trim| (budget.topics.id, trim)));
    }
    let after = trimmed.with(budgets, &trims);
    let is_gone = |shares: &Arc<Shares>| !shares.has_history(after.as_ref().unwrap_or(&trimmed));
    let gone = finished
        .iter()
        .take_while(|(_, shares)| shares.as_ref().is_some_and(is_gone));
    trims.start_offset = gone.last().map_or(0, |(segment, _)| segment.end);
    Ok((trims != Trims::default()).then_some(trims))
}

/// Reads the newest segments that lack their shares. Until its turn, one counts for nothing, so no
/// budget is ever trimmed for another's bytes.
fn count_shares(shared: &SharedLog, segments: &mut [Counted]) -> Result<()> {
    let mut counted = 0;
    for (segment, shares) in segments.iter_mut().rev().filter(|it| it.1.is_none()) {
        if counted >= COUNTED_BYTES {
            break;
        }
        counted += segment.len;
        let contents = read(shared, segment).or_else(|error| {
            // One bad sector must not stop retention, so the whole file counts as damage does.
            shared.files.check()?;
            tracing::error!(
                "a segment counts towards history.max_size, whatever its topics: {error}"
            );
            let mut contents = SegmentContents::counted(shared, *segment);
            contents.summary.time = segment.time;
            contents.add_damage(&segment.span().bytes);
            Ok::<_, Error>(contents)
        })?;
        *shares = contents.shares(segment);
        shared
            .catalog
            .lock()
            .set_shares(segment.number, shares.clone());
    }
    Ok(())
}

fn read(shared: &SharedLog, segment: &Summary) -> Result<SegmentContents> {
    let file = shared.files.open(FileName::Segment(segment.number))?;
    SegmentContents::counted(shared, *segment).read(&file, shared.salt, *segment, |seen| {
        if let ScanItem::Damage(damage) = seen {
            shared.damage.report(&file, &damage);
        }
        Ok(())
    })
}

fn trim_of(
    budget: &TopicBudget,
    oldest_time: u64,
    finished: &[Counted],
    active: &Counted,
    trimmed: &Trimmed,
) -> Option<Trim> {
    let share_of = |(segment, shares): &Counted| {
        let shares = shares.as_ref()?;
        let share = shares
            .kept(trimmed)
            .find(|it| it.budget == budget.topics.id)?;
        let (start_offset, time) = (share.end, share.time);
        Some((Trim { start_offset, time }, shares.size_of(share, segment)))
    };
    let sizes = finished.iter().chain([active]).filter_map(share_of);
    let mut left: u64 = sizes.map(|(_, size)| size).sum();
    let gone = finished
        .iter()
        .filter_map(share_of)
        .take_while(|&(trim, size)| {
            // The newest history stays whatever its size, or a large message would never be read.
            let is_over = left > size && left > budget.max_size;
            left -= size;
            is_over || trim.time < oldest_time
        });
    gone.last().map(|(trim, _)| trim)
}
