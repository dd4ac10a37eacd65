//! The pinned offsets: those of messages that are still owed, which compaction must keep.

use std::ops::Range;

use super::Offset;

/// Ranges are merged when they reach twice their last merged number plus this, so a thousand
/// backlogs of the same messages take little more memory than one.
const UNMERGED: usize = 4096;

#[derive(Debug, Default)]
pub struct PinnedOffsets {
    ranges: Vec<Range<Offset>>,
    merged: usize,
}

impl PinnedOffsets {
    pub fn add(&mut self, offsets: Range<Offset>) {
        if !offsets.is_empty() {
            self.ranges.push(offsets);
        }
        if self.ranges.len() > 2 * self.merged + UNMERGED {
            self.merge();
        }
    }

    /// Returns the ranges in ascending order. No two of them touch.
    pub fn into_ranges(mut self) -> Vec<Range<Offset>> {
        self.merge();
        self.ranges
    }

    fn merge(&mut self) {
        // The stable sort takes linear time over a few ascending runs, which is what backlogs are.
        self.ranges.sort_by_key(|range| range.start);
        self.ranges.dedup_by(|later, earlier| {
            let touches = later.start <= earlier.end;
            if touches {
                earlier.end = earlier.end.max(later.end);
            }
            touches
        });
        self.merged = self.ranges.len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_backlogs_merge_as_they_are_added() {
        let mut pinned = PinnedOffsets::default();
        for backlog in 0..100 {
            (0..1000).for_each(|i| pinned.add(10 * i + backlog % 3..10 * i + 5 - backlog % 2));
            pinned.add(7..7);
            assert!(pinned.ranges.len() < 2 * UNMERGED);
        }
        let expected = (0..1000).map(|i| 10 * i..10 * i + 5);
        assert_eq!(pinned.into_ranges(), Vec::from_iter(expected));
    }
}
