//! The scripts that have been loaded, and the wills that are yet to run one.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::log::Journal;
use crate::log::codec::Malformed;
use crate::store::Store;
use crate::store::rows::SCRIPTS;

/// A script's name: the SHA-1 of its source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Sha(pub(super) [u8; 20]);

impl fmt::Display for Sha {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(out, "{byte:02x}"))
    }
}

/// Parses hexadecimal in either case, as Redis does.
impl FromStr for Sha {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let digits: &[u8; 40] = text.as_bytes().try_into().map_err(drop)?;
        let mut sha = [0; 20];
        for (index, &digit) in digits.iter().enumerate() {
            let digit = char::from(digit).to_digit(16).ok_or(())?;
            sha[index / 2] = sha[index / 2] << 4 | digit as u8;
        }
        Ok(Self(sha))
    }
}

#[derive(Default)]
pub(in crate::store) struct Library {
    pub(super) sources: SizedRows<Sha, str>,
    pub(super) wills: SizedRows<u64, [u8]>,
}

/// Rows, and the bytes that they take.
pub(super) struct SizedRows<K, V: ?Sized> {
    pub rows: BTreeMap<K, Arc<V>>,
    pub bytes: usize,
}

impl<K, V: ?Sized> Default for SizedRows<K, V> {
    fn default() -> Self {
        let rows = BTreeMap::new();
        Self { rows, bytes: 0 }
    }
}

impl<K: Ord, V: ?Sized> SizedRows<K, V> {
    /// Puts or removes a row, and returns whether there was one before.
    pub fn replace(&mut self, key: K, value: Option<Arc<V>>) -> bool {
        let old = self.rows.remove(&key);
        self.bytes -= old.as_deref().map_or(0, size_of_val);
        if let Some(value) = value {
            self.bytes += size_of_val(&*value);
            self.rows.insert(key, value);
        }
        old.is_some()
    }
}

impl Library {
    pub fn restore_script(&mut self, key: &[u8], row: Option<&[u8]>) -> Result<(), Malformed> {
        let sha = Sha(key.try_into().map_err(|_| Malformed)?);
        let source = row.map(str::from_utf8).transpose().map_err(|_| Malformed)?;
        self.sources.replace(sha, source.map(Arc::from));
        Ok(())
    }

    pub fn restore_will(&mut self, key: &[u8], row: Option<&[u8]>) -> Result<(), Malformed> {
        let number = u64::from_be_bytes(key.try_into().map_err(|_| Malformed)?);
        self.wills.replace(number, row.map(Arc::from));
        Ok(())
    }
}

impl Store {
    /// The names of the loaded scripts, in order.
    pub fn script_shas(&self) -> impl Iterator<Item = Sha> {
        self.scripts.sources.rows.keys().copied()
    }

    /// Deletes a script, and returns whether it existed.
    pub fn delete_script(&mut self, sha: Sha, journal: &mut Journal) -> bool {
        let existed = self.scripts.sources.replace(sha, None);
        if existed {
            journal.delete(SCRIPTS, &sha.0);
        }
        existed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Limits;
    use crate::store::Key;

    /// This also runs without the `scripts` feature, which must not change which folders open.
    #[test]
    fn stored_scripts_sets_and_wills_are_read_whole() {
        let mut store = Store::new(&Limits::default());
        let rows: [(u8, &[u8], &[u8]); 5] = [
            (33, b"$kv/s", b"\x01\x01\x08{\"setSize\":1}"),
            (35, b"$kv/s", b"\x01\x00"),
            (36, b"\x01\x00member", b""),
            (60, &[7; 20], b"return 1"),
            (61, &[0, 0, 0, 0, 0, 0, 0, 9], b"will"),
        ];
        for (table, key, value) in rows {
            store.restore(table, key, Some(value)).unwrap();
        }
        let set = Key::plain("s").unwrap();
        assert!(store.entry(&set).is_set);
        assert!(store.members.of(&set).unwrap().contains(&b"member"[..]));
        assert_eq!(&*store.scripts.sources.rows[&Sha([7; 20])], "return 1");
        assert_eq!(&*store.scripts.wills.rows[&9], b"will");
    }
}
