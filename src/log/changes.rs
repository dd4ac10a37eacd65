//! The rows that a checkpoint has gathered from the log, and that no state file has yet.

use super::entry::Row;
use super::state::StateFile;

/// Superseded rows are looked for when the changes reach twice their last distinct size plus this.
const UNSORTED_BYTES: usize = 4 * 1024 * 1024;

/// They take at most about twice the space of the distinct rows. Only their places are sorted, since
/// a sorted copy would double what a checkpoint holds at its peak.
#[derive(Default)]
pub struct Changes {
    bytes: Vec<u8>,
    /// Where each row starts in `bytes`. Of two for one key, the newer is later.
    starts: Vec<usize>,
    distinct_len: usize,
}

impl Changes {
    pub fn add(&mut self, row: Row) {
        self.starts.push(self.bytes.len());
        row.encode(&mut self.bytes);
        if self.bytes.len() > 2 * self.distinct_len + UNSORTED_BYTES {
            self.sort();
        }
    }

    /// Leaves the last change to each key, in order, and returns their size as a state file.
    pub fn sort(&mut self) -> StateFile {
        let key_at = |start: usize| {
            let (row, _) = row_at(&self.bytes, start);
            (row.table, row.key)
        };
        self.starts.sort_by_key(|&start| key_at(start));
        self.starts.dedup_by(|newer, older| {
            let supersedes = key_at(*newer) == key_at(*older);
            if supersedes {
                *older = *newer;
            }
            supersedes
        });
        let mut size = StateFile::default();
        for &start in &self.starts {
            let (row, len) = row_at(&self.bytes, start);
            size.count(&row);
            size.len += len as u64;
        }
        self.distinct_len = size.len as usize;
        if self.distinct_len < self.bytes.len() / 4 * 3 {
            self.free_superseded();
        }
        size
    }

    fn free_superseded(&mut self) {
        let old = std::mem::replace(&mut self.bytes, Vec::with_capacity(self.distinct_len));
        for start in &mut self.starts {
            let (row, _) = row_at(&old, std::mem::replace(start, self.bytes.len()));
            row.encode(&mut self.bytes);
        }
    }

    /// They are in order only after `sort`.
    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        (self.starts.iter()).map(|&start| row_at(&self.bytes, start).0)
    }
}

#[inline]
fn row_at(bytes: &[u8], start: usize) -> (Row<'_>, usize) {
    let row = Row::first_of(&bytes[start..]).ok().flatten();
    row.expect("a row was added there")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn the_last_change_to_each_key_is_kept_in_order_and_in_bounded_room() {
        let (mut rng, filler) = (fastrand::Rng::with_seed(1), [7; 4000]);
        for keys in [10u16, 5000] {
            let (mut changes, mut model) = (Changes::default(), BTreeMap::new());
            for _ in 0..10_000 {
                let (table, key) = (rng.u8(..2), rng.u16(..keys).to_be_bytes());
                let value = (rng.u8(..8) > 0).then(|| &filler[..rng.usize(..filler.len())]);
                changes.add(Row {
                    table,
                    key: &key,
                    value,
                });
                model.insert((table, key), value);
            }
            let held = changes.bytes.len();
            let size = changes.sort();
            let expected = model.iter().map(|((table, key), &value)| Row {
                table: *table,
                key,
                value,
            });
            assert!(changes.rows().eq(expected));
            assert_eq!(size.rows, model.len() as u64);
            assert!(held < 3 * size.len as usize + UNSORTED_BYTES, "{held}");
        }
    }
}
