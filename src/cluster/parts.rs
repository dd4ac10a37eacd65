//! The parts of a snapshot: runs of chunks in the object store, each on a subject of its own.
//!
//! Every file of a folder is a part, and so is the list of them. A part never changes, so one
//! snapshot takes over from the last all whose files are still the same.

use std::collections::BTreeMap;

use aws_lc_rs::digest::{Context, SHA256};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::joining::random;
use super::{Fault, Nats};
use crate::log::{self, SnapshotFile};

pub(super) const CHUNK_BYTES: usize = 512 << 10;
/// Starts the last token of a part's subject.
pub(super) const ID_PREFIX: &str = "caddis-part-";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Part {
    /// The last token of its subject.
    pub id: String,
    pub len: u64,
    /// Its SHA-256, in base64.
    pub digest: String,
    /// The sequence of its first chunk in the store's stream, unless it is empty.
    pub starts_at: Option<u64>,
}

/// A snapshot's files, by name.
pub(super) type PartList = BTreeMap<String, Part>;

pub(super) enum PartError {
    /// The part with this id has lost chunks, or has other bytes than it was given.
    Damaged(String),
    Fault(Fault),
}

impl<E: Into<Fault>> From<E> for PartError {
    fn from(error: E) -> Self {
        Self::Fault(error.into())
    }
}

fn encode(hash: Context) -> String {
    BASE64_STANDARD.encode(hash.finish())
}

/// The digest that a file would have as a part. It blocks.
pub(super) fn digest_of(file: &SnapshotFile) -> Result<String, log::Error> {
    let mut hash = Context::new(&SHA256);
    for position in (0..file.len).step_by(CHUNK_BYTES) {
        hash.update(&file.read(position, CHUNK_BYTES)?);
    }
    Ok(encode(hash))
}

pub(super) struct PartWriter<'a> {
    nats: &'a Nats,
    pub id: String,
    len: u64,
    hash: Context,
    starts_at: Option<u64>,
}

impl<'a> PartWriter<'a> {
    pub fn new(nats: &'a Nats) -> Self {
        Self {
            nats,
            id: format!("{ID_PREFIX}{:016x}", random()),
            len: 0,
            hash: Context::new(&SHA256),
            starts_at: None,
        }
    }

    pub async fn write(&mut self, bytes: Vec<u8>) -> Result<(), Fault> {
        self.hash.update(&bytes);
        self.len += bytes.len() as u64;
        let bytes = Bytes::from(bytes);
        // A chunk is read back in base64, which must fit too.
        for chunk in bytes.chunks(CHUNK_BYTES.min(self.nats.max_entry_bytes() / 2)) {
            let stored = self.nats.store_chunk(&self.id, bytes.slice_ref(chunk));
            let sequence = stored.await?;
            self.starts_at.get_or_insert(sequence);
        }
        Ok(())
    }

    pub fn finish(self) -> Part {
        Part {
            id: self.id,
            len: self.len,
            digest: encode(self.hash),
            starts_at: self.starts_at,
        }
    }
}

pub(super) struct PartReader<'a> {
    nats: &'a Nats,
    part: &'a Part,
    len: u64,
    hash: Context,
    next_sequence: u64,
}

impl<'a> PartReader<'a> {
    pub fn new(nats: &'a Nats, part: &'a Part) -> Self {
        Self {
            nats,
            part,
            len: 0,
            hash: Context::new(&SHA256),
            next_sequence: part.starts_at.unwrap_or_default(),
        }
    }

    /// The next chunk. It is `None` only once all of them have been found sound.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, PartError> {
        let damaged = || PartError::Damaged(self.part.id.clone());
        if self.len >= self.part.len {
            let is_sound = encode(self.hash.clone()) == self.part.digest;
            return is_sound.then_some(None).ok_or_else(damaged);
        }
        let (store, subject) = (
            self.nats.store_stream(),
            self.nats.chunks_subject(&self.part.id),
        );
        let found = self.nats.read_next(&store, &subject, self.next_sequence);
        let (sequence, chunk) = found.await?.ok_or_else(damaged)?;
        self.next_sequence = sequence + 1;
        self.len += chunk.len() as u64;
        self.hash.update(&chunk);
        Ok(Some(chunk))
    }
}

impl Nats {
    /// Returns the chunk's sequence in the store's stream.
    pub(super) async fn store_chunk(&self, id: &str, chunk: Bytes) -> Result<u64, Fault> {
        let sent = self.jetstream.publish(self.chunks_subject(id), chunk);
        let stored = async { sent.await?.await }.await;
        let not_stored =
            |error| Fault::Transient(format!("NATS did not take a chunk of a snapshot ({error})"));
        Ok(stored.map_err(not_stored)?.sequence)
    }

    pub(super) async fn read_part_list(&self, list: &Part) -> Result<PartList, PartError> {
        let (mut reader, mut json) = (PartReader::new(self, list), Vec::new());
        while let Some(chunk) = reader.next().await? {
            json.extend(chunk);
        }
        serde_json::from_slice(&json).map_err(|_| PartError::Damaged(list.id.clone()))
    }
}
