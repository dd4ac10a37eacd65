//! The cluster metadata: one record of which cluster this is, and which snapshot is current.
//!
//! It changes only by compare-and-set. Objects lack that, so it is a plain message in the object
//! store's own stream.

use async_nats::header::{HeaderMap, NATS_EXPECTED_LAST_SUBJECT_SEQUENCE};
use serde::{Deserialize, Serialize};

use super::joining::random;
use super::parts::Part;
use super::{Fault, Nats};
use crate::broker::Fingerprint;

/// Format 1 has no parts, and is still read.
const FORMAT: u32 = 2;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Metadata {
    pub(super) format: u32,
    /// The cluster's random id, which the stream of entries and every node's folder also keep.
    pub id: [u64; 2],
    /// The node whose folder the cluster starts from.
    pub founder: String,
    /// The id of the founder's folder, unless that folder is empty.
    pub seed: Option<u64>,
    /// The current snapshot, or `None` until the founder has finished.
    pub snapshot: Option<StoredSnapshot>,
    /// How many erasures, from the first on, have left nothing in the stream or the store.
    #[serde(default)]
    pub erased: u64,
    /// The last entry that a node has found missing from the middle of the stream, or 0.
    #[serde(default)]
    pub missing: u64,
    /// The id of a part of the snapshot that a node could not read.
    pub damaged_part: Option<String>,
    /// The sequence of this record in the object store's stream.
    #[serde(skip)]
    pub revision: u64,
}

/// A snapshot in the object store.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StoredSnapshot {
    /// The part that lists its files' parts.
    pub list: Option<Part>,
    /// In format 1, the one object that holds it.
    pub object: Option<String>,
    /// The node whose folder it is.
    #[serde(default)]
    pub node: String,
    /// The sequence of the last entry that it includes.
    pub sequence: u64,
    /// The fingerprint of its entries, or `None` if a node of format 1 stored the snapshot.
    pub fingerprint: Option<Fingerprint>,
    pub bytes: u64,
    /// How many of them the next snapshot is likely to send again.
    #[serde(default)]
    pub unfinished_bytes: u64,
    /// Whatever the store's stream has before this sequence is obsolete.
    pub starts_at: u64,
}

#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

impl StoredSnapshot {
    pub fn prefix(&self) -> Fingerprint {
        (self.fingerprint.clone()).unwrap_or_else(|| Fingerprint::of_length(self.sequence))
    }
}

impl Metadata {
    pub fn new(founder: &str, seed: Option<u64>) -> Self {
        Self {
            format: FORMAT,
            id: [random(), random()],
            founder: founder.to_owned(),
            seed,
            snapshot: None,
            erased: 0,
            missing: 0,
            damaged_part: None,
            revision: 0,
        }
    }

    pub fn id(&self) -> u128 {
        u128::from(self.id[0]) << 64 | u128::from(self.id[1])
    }

    /// Whether a node waits for another snapshot.
    pub fn needs_repair(&self) -> bool {
        self.damaged_part.is_some()
            || (self.snapshot.as_ref()).is_some_and(|it| it.sequence < self.missing)
    }

    fn decode(revision: u64, json: &[u8]) -> Option<Self> {
        let Versioned { format: 1..=FORMAT } = serde_json::from_slice(json).ok()? else {
            return None;
        };
        Some(Self {
            format: FORMAT,
            revision,
            ..serde_json::from_slice(json).ok()?
        })
    }
}

impl Nats {
    pub(super) fn metadata_subject(&self) -> String {
        format!("$O.{}.C.charter", self.settings.stream)
    }

    pub(super) async fn read_metadata(&self) -> Result<Option<Metadata>, Fault> {
        let store = self.store_stream();
        if self.describe(&store).await?.is_none() {
            return Ok(None);
        }
        let Some((revision, json)) = self.read_last(&store, &self.metadata_subject()).await? else {
            return Ok(None);
        };
        Metadata::decode(revision, &json).map(Some).ok_or_else(|| {
            Fault::Final(format!(
                "the stream {store} was not written by Caddis, or by a newer version: upgrade this \
                 node, or choose another cluster.stream"
            ))
        })
    }

    /// Writes the metadata, unless it has changed since it was read. A failure may hide a success.
    pub(super) async fn write_metadata(&self, metadata: &mut Metadata) -> Result<(), Fault> {
        let mut headers = HeaderMap::new();
        let revision = metadata.revision.to_string();
        headers.insert(NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, revision);
        let json = serde_json::to_vec(metadata).expect("it is plain data");
        let sent =
            (self.jetstream).publish_with_headers(self.metadata_subject(), headers, json.into());
        let stored = async { sent.await?.await };
        let not_written =
            |error| Fault::Transient(format!("the charter was not written ({error})"));
        metadata.revision = stored.await.map_err(not_written)?.sequence;
        Ok(())
    }
}
