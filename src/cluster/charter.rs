//! The one record that says which cluster this is, and which snapshot is current.
//!
//! It changes only by compare-and-set. Objects have none, so it is a plain message in the object
//! store's own stream.

use async_nats::header::{HeaderMap, NATS_EXPECTED_LAST_SUBJECT_SEQUENCE};
use serde::{Deserialize, Serialize};

use super::joining::random;
use super::{Engine, Fault};
use crate::broker::Fingerprint;

const FORMAT: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Charter {
    format: u32,
    /// Random, and kept by the stream of entries and by every node's folder.
    pub id: [u64; 2],
    /// The node whose folder the cluster starts from.
    pub founder: String,
    /// Which folder that is, unless it is an empty one.
    pub seed: Option<u64>,
    /// `None` until the founder has finished.
    pub snapshot: Option<Stored>,
    /// Its own sequence in the store.
    #[serde(skip)]
    pub revision: u64,
}

/// A snapshot in the object store.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Stored {
    pub object: String,
    /// What the subject of its chunks ends in.
    pub chunks: String,
    /// The sequence of the last entry that it includes.
    pub sequence: u64,
    /// `None` if a node of format 1 stored it.
    pub fingerprint: Option<Fingerprint>,
    pub bytes: u64,
    /// Whatever the store's stream has before this sequence is obsolete.
    pub starts_at: u64,
}

#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

impl Stored {
    pub fn past(&self) -> Fingerprint {
        (self.fingerprint.clone()).unwrap_or_else(|| Fingerprint::of_length(self.sequence))
    }
}

impl Charter {
    pub fn new(founder: &str, seed: Option<u64>) -> Self {
        Self {
            format: FORMAT,
            id: [random(), random()],
            founder: founder.to_owned(),
            seed,
            snapshot: None,
            revision: 0,
        }
    }

    pub fn id(&self) -> u128 {
        u128::from(self.id[0]) << 64 | u128::from(self.id[1])
    }

    fn decode(revision: u64, json: &[u8]) -> Option<Self> {
        let Versioned { format: FORMAT } = serde_json::from_slice(json).ok()? else {
            return None;
        };
        Some(Self {
            revision,
            ..serde_json::from_slice(json).ok()?
        })
    }
}

impl Engine {
    pub(super) fn charter_subject(&self) -> String {
        format!("$O.{}.C.charter", self.settings.stream)
    }

    pub(super) async fn read_charter(&self) -> Result<Option<Charter>, Fault> {
        let store = self.store_stream();
        if self.describe(&store).await?.is_none() {
            return Ok(None);
        }
        let Some((revision, json)) = self.read_last(&store, &self.charter_subject()).await? else {
            return Ok(None);
        };
        Charter::decode(revision, &json).map(Some).ok_or_else(|| {
            Fault::Final(format!(
                "the stream {store} was not written by Caddis, or by a newer version: upgrade this \
                 node, or choose another cluster.stream"
            ))
        })
    }

    /// Fails if the charter has changed since this one was read. A failure may hide a success.
    pub(super) async fn write_charter(&self, charter: &mut Charter) -> Result<(), Fault> {
        let mut headers = HeaderMap::new();
        let revision = charter.revision.to_string();
        headers.insert(NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, revision);
        let json = serde_json::to_vec(charter).expect("it is plain data");
        let sent =
            (self.jetstream).publish_with_headers(self.charter_subject(), headers, json.into());
        let stored = async { sent.await?.await };
        let not_written = |error| Fault::Passing(format!("the charter was not written ({error})"));
        charter.revision = stored.await.map_err(not_written)?.sequence;
        Ok(())
    }
}
