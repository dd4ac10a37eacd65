//! The one record that says which cluster this is, and which snapshot is current.
//!
//! It changes only by compare-and-set. Objects have none, so it is a plain message in the object
//! store's own stream.

use async_nats::header::{HeaderMap, NATS_EXPECTED_LAST_SUBJECT_SEQUENCE};
use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::context::{CreateStreamError, CreateStreamErrorKind};
use async_nats::jetstream::object_store;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::{Deserialize, Serialize};

use super::joining::random;
use super::{Engine, Fault};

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
    /// Of the last entry that it includes.
    pub sequence: u64,
    pub bytes: u64,
    /// Whatever the store's stream has before this sequence is obsolete.
    pub starts_at: u64,
}

#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

#[derive(Deserialize)]
struct Fetched {
    message: RawMessage,
}

#[derive(Deserialize)]
struct RawMessage {
    seq: u64,
    data: String,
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

    fn decode(message: &RawMessage) -> Option<Self> {
        let json = BASE64_STANDARD.decode(&message.data).ok()?;
        let Versioned { format: FORMAT } = serde_json::from_slice(&json).ok()? else {
            return None;
        };
        Some(Self {
            revision: message.seq,
            ..serde_json::from_slice(&json).ok()?
        })
    }
}

impl Engine {
    /// The stream behind the object store.
    pub(super) fn store_stream(&self) -> String {
        format!("OBJ_{}", self.settings.stream)
    }

    pub(super) fn charter_subject(&self) -> String {
        format!("$O.{}.C.charter", self.settings.stream)
    }

    pub(super) async fn create_store(&self) -> Result<(), Fault> {
        let config = object_store::Config {
            bucket: self.settings.stream.clone(),
            description: Some("Snapshots of a Caddis cluster".to_owned()),
            num_replicas: self.settings.replicas,
            ..object_store::Config::default()
        };
        let Err(error) = self.jetstream.create_object_store(config).await else {
            return Ok(());
        };
        let cause = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref());
        Err(match cause.map(CreateStreamError::kind) {
            Some(CreateStreamErrorKind::JetStream(answer)) => answer.into(),
            _ => Fault::passing(error),
        })
    }

    pub(super) async fn read_charter(&self) -> Result<Option<Charter>, Fault> {
        let store = self.store_stream();
        if self.describe(&store).await?.is_none() {
            return Ok(None);
        }
        let request = serde_json::json!({ "last_by_subj": self.charter_subject() });
        let absent = Some(ErrorCode::NO_MESSAGE_FOUND);
        let fetched = self.try_call(format!("STREAM.MSG.GET.{store}"), &request, absent);
        let Some(Fetched { message }) = fetched.await? else {
            return Ok(None);
        };
        Charter::decode(&message).map(Some).ok_or_else(|| {
            Fault::Final(format!(
                "the stream {store} was written by a newer version of Caddis: upgrade this node"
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
