//! The scripts that have been loaded.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

use crate::log::Journal;
use crate::log::codec::Malformed;
use crate::store::rows::SCRIPTS;
use crate::store::{Code, Result, Store};

/// The longest source, in bytes.
const MAX_SOURCE_LEN: usize = 1 << 20;
const MAX_SCRIPTS: usize = 10_000;
const MAX_LIBRARY_BYTES: usize = 64 << 20;

/// A script's name: the SHA-1 of its source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Sha([u8; 20]);

impl Sha {
    pub fn of(bytes: &[u8]) -> Self {
        let mut sha = [0; 20];
        sha.copy_from_slice(digest(&SHA1_FOR_LEGACY_USE_ONLY, bytes).as_ref());
        Self(sha)
    }
}

impl fmt::Display for Sha {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(out, "{byte:02x}"))
    }
}

/// Takes either case, as Redis does.
impl FromStr for Sha {
    type Err = ();

    fn from_str(text: &str) -> std::result::Result<Self, ()> {
        let digits: &[u8; 40] = text.as_bytes().try_into().map_err(drop)?;
        let mut sha = [0; 20];
        for (index, &digit) in digits.iter().enumerate() {
            let digit = char::from(digit).to_digit(16).ok_or(())?;
            sha[index / 2] = sha[index / 2] << 4 | digit as u8;
        }
        Ok(Self(sha))
    }
}

/// Lua source, under its name. Cloning it copies no text.
#[derive(Clone, Debug)]
pub struct Script {
    sha: Sha,
    source: Arc<str>,
}

impl Script {
    pub fn new(source: &str) -> Result<Self> {
        if source.len() > MAX_SOURCE_LEN {
            return Err(Code::TooLarge.because("source is longer than 1 MiB"));
        }
        Ok(Self {
            sha: Sha::of(source.as_bytes()),
            source: source.into(),
        })
    }

    pub fn sha(&self) -> Sha {
        self.sha
    }

    pub fn source(&self) -> &str {
        &self.source
    }
}

#[derive(Default)]
pub(in crate::store) struct Library {
    sources: BTreeMap<Sha, Arc<str>>,
    bytes: usize,
}

impl Library {
    /// Takes in a row, whose key is the SHA and whose value is the source.
    pub fn restore(
        &mut self,
        key: &[u8],
        row: Option<&[u8]>,
    ) -> std::result::Result<(), Malformed> {
        let sha = Sha(key.try_into().map_err(|_| Malformed)?);
        let source = row.map(str::from_utf8).transpose().map_err(|_| Malformed)?;
        self.replace(sha, source.map(Arc::from));
        Ok(())
    }

    /// Says whether the script was there before.
    fn replace(&mut self, sha: Sha, source: Option<Arc<str>>) -> bool {
        let old = self.sources.remove(&sha);
        self.bytes -= old.as_deref().map_or(0, str::len);
        if let Some(source) = source {
            self.bytes += source.len();
            self.sources.insert(sha, source);
        }
        old.is_some()
    }
}

impl Store {
    pub fn script(&self, sha: Sha) -> Option<Script> {
        let source = Arc::clone(self.scripts.sources.get(&sha)?);
        Some(Script { sha, source })
    }

    /// In order.
    pub fn script_shas(&self) -> impl Iterator<Item = Sha> {
        self.scripts.sources.keys().copied()
    }

    /// Stores a script that compiles. Loading it again changes nothing.
    pub fn load_script(&mut self, script: &Script, journal: &mut Journal) -> Result<()> {
        let library = &mut self.scripts;
        if library.sources.contains_key(&script.sha) {
            return Ok(());
        }
        if library.sources.len() >= MAX_SCRIPTS
            || library.bytes + script.source.len() > MAX_LIBRARY_BYTES
        {
            let why = "at most 10,000 scripts or 64 MiB of them can be loaded: delete some";
            return Err(Code::Limit.because(why));
        }
        library.replace(script.sha, Some(Arc::clone(&script.source)));
        journal.put(SCRIPTS, &script.sha.0, script.source.as_bytes());
        Ok(())
    }

    /// Says whether there was such a script.
    pub fn delete_script(&mut self, sha: Sha, journal: &mut Journal) -> bool {
        let existed = self.scripts.replace(sha, None);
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

    /// Also runs without the `scripts` feature, which must not change what opens.
    #[test]
    fn stored_scripts_and_sets_are_read_whole() {
        let script = Script::new("return 1").unwrap();
        let mut store = Store::new(&Limits::default());
        let rows: [(u8, &[u8], &[u8]); 3] = [
            (33, b"$kv/s", b"\x01\x01\x08{\"setSize\":1}"),
            (35, b"\x05$kv/smember", b""),
            (60, &script.sha.0, b"return 1"),
        ];
        for (table, key, value) in rows {
            store.restore(table, key, Some(value)).unwrap();
        }
        let set = Key::plain("s").unwrap();
        assert!(store.entry(&set).is_set);
        assert!(store.members.of(&set).unwrap().contains(&b"member"[..]));
        assert_eq!(store.script(script.sha).unwrap().source(), "return 1");
    }
}
