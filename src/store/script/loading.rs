//! Loading scripts and keeping their wills, which only a build with the interpreter does.

use std::sync::Arc;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

use super::{Sha, redis, source};
use crate::log::Journal;
use crate::store::rows::{OWED_WILLS, SCRIPTS};
use crate::store::{Code, Key, Result, Store};

/// The longest source, in bytes.
const MAX_SOURCE_LEN: usize = 1 << 20;
const MAX_SCRIPTS: usize = 10_000;
const MAX_UNSUPPORTED: usize = 256;
/// The most bytes of all sources together. Owed wills may take as much again.
const MAX_BYTES: usize = 64 << 20;

impl Sha {
    pub fn of(bytes: &[u8]) -> Self {
        let mut sha = [0; 20];
        sha.copy_from_slice(digest(&SHA1_FOR_LEGACY_USE_ONLY, bytes).as_ref());
        Self(sha)
    }
}

/// Lua source, under its name. Cloning it copies no text.
#[derive(Clone, Debug)]
pub struct Script {
    sha: Sha,
    source: Arc<str>,
}

/// The script, keys and arguments of one run.
#[derive(Clone, Debug)]
pub struct ScriptCall {
    pub sha: Sha,
    /// An empty key is `None`. Libraries pass it for one that a call does not need.
    pub keys: Vec<Option<Key>>,
    pub args: Vec<String>,
}

impl ScriptCall {
    pub fn declared_keys(&self) -> impl Iterator<Item = &Key> {
        self.keys.iter().flatten()
    }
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

    /// The first of the commands that the source names and that no run could carry out.
    pub fn unsupported_commands(&self) -> Vec<String> {
        let named = source::named_commands(&self.source).into_iter();
        named
            .filter(|name| !redis::has_command(name))
            .take(MAX_UNSUPPORTED)
            .collect()
    }
}

impl Store {
    pub fn script(&self, sha: Sha) -> Option<Script> {
        let source = Arc::clone(self.scripts.sources.rows.get(&sha)?);
        Some(Script { sha, source })
    }

    /// Stores a script that compiles.
    pub fn load_script(&mut self, script: &Script, journal: &mut Journal) -> Result<()> {
        let sources = &mut self.scripts.sources;
        if sources.rows.len() >= MAX_SCRIPTS || sources.bytes + script.source.len() > MAX_BYTES {
            let why = "at most 10,000 scripts or 64 MiB of them can be loaded: delete some";
            return Err(Code::Limit.because(why));
        }
        sources.replace(script.sha, Some(Arc::clone(&script.source)));
        journal.put(SCRIPTS, &script.sha.0, script.source.as_bytes());
        Ok(())
    }

    /// Keeps a will whose script is yet to take effect, under a number that only grows. Returns
    /// false if there is no room.
    pub fn owe_will(&mut self, number: u64, will: &[u8], journal: &mut Journal) -> bool {
        let has_room = self.scripts.wills.bytes + will.len() <= MAX_BYTES;
        if has_room {
            self.scripts.wills.replace(number, Some(will.into()));
            journal.put(OWED_WILLS, &number.to_be_bytes(), will);
        }
        has_room
    }

    pub fn owes_will(&self, number: u64) -> bool {
        self.scripts.wills.rows.contains_key(&number)
    }

    pub fn next_owed_will(&self, after: u64) -> Option<(u64, Arc<[u8]>)> {
        let (&number, will) = self.scripts.wills.rows.range(after + 1..).next()?;
        Some((number, Arc::clone(will)))
    }

    pub fn settle_will(&mut self, number: u64, journal: &mut Journal) {
        self.scripts.wills.replace(number, None);
        journal.delete(OWED_WILLS, &number.to_be_bytes());
    }
}
