//! Creating the object store, and removing only Caddis's own objects from it.
//!
//! A cluster is founded only in a bucket that Caddis made and that is still empty. Someone may put
//! objects there later, so removals look for those first.

use async_nats::jetstream::context::{CreateStreamError, CreateStreamErrorKind};
use async_nats::jetstream::object_store::{self, ObjectInfo};
use async_nats::jetstream::stream::Info;
use base64::prelude::{BASE64_URL_SAFE, Engine as _};
use serde_json::{Value, json};

use super::joining::random;
use super::metadata::{Metadata, StoredSnapshot};
use super::{Fault, Nats};

const DESCRIPTION: &str = "Snapshots of a Caddis cluster";

pub(super) fn snapshot_name(sequence: u64) -> String {
    format!("snapshot-{sequence}-{:016x}", random())
}

/// Whether the subject is that of a snapshot's description. It ends in the object's name.
fn describes_snapshot(subject: &str) -> bool {
    let encoded = subject.rsplit('.').next().unwrap_or_default();
    let name = BASE64_URL_SAFE.decode(encoded).unwrap_or_default();
    match str::from_utf8(&name)
        .map(|name| Vec::from_iter(name.split('-')))
        .as_deref()
    {
        Ok(["snapshot", sequence, tag]) => {
            sequence.parse::<u64>().is_ok()
                && tag.len() == 16
                && u64::from_str_radix(tag, 16).is_ok()
        }
        _ => false,
    }
}

impl Nats {
    /// The stream behind the object store.
    pub(super) fn store_stream(&self) -> String {
        format!("OBJ_{}", self.settings.stream)
    }

    pub(super) async fn create_store(&self) -> Result<(), Fault> {
        let config = object_store::Config {
            bucket: self.settings.stream.clone(),
            description: Some(DESCRIPTION.to_owned()),
            num_replicas: self.settings.replicas,
            ..object_store::Config::default()
        };
        let Err(error) = self.jetstream.create_object_store(config).await else {
            return Ok(());
        };
        let cause = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref());
        Err(match cause.map(CreateStreamError::kind) {
            Some(CreateStreamErrorKind::JetStream(answer)) => answer.into(),
            _ => Fault::transient(error),
        })
    }

    /// Fails unless a cluster may be founded in this store, which has no cluster metadata.
    pub(super) fn check_store_is_vacant(&self, store: &Info) -> Result<(), Fault> {
        if store.config.description.as_deref() == Some(DESCRIPTION) && store.state.messages == 0 {
            return Ok(());
        }
        Err(Fault::Mismatch(format!(
            "the object store {} (the stream {}) is someone else's, or holds objects. Nothing was \
             changed: choose another cluster.stream",
            self.settings.stream,
            self.store_stream(),
        )))
    }

    /// Removes the snapshots and the cluster metadata that came before `current`.
    pub(super) async fn remove_old_snapshots(&self, current: &StoredSnapshot) -> Result<(), Fault> {
        let (store, descriptions) = (self.store_stream(), self.subjects("M").await?);
        if descriptions.iter().all(|it| describes_snapshot(it)) {
            return self.purge(&store, None, current.starts_at).await;
        }
        tracing::warn!(
            ?store,
            "the store of snapshots holds other objects, which are left alone"
        );
        for subject in descriptions.iter().filter(|it| describes_snapshot(it)) {
            let found = self.read_last(&store, subject).await?;
            let info = found.and_then(|(_, json)| serde_json::from_slice::<ObjectInfo>(&json).ok());
            if let Some(info) = info.filter(|info| info.name != current.object) {
                // The description goes last, since only it says which chunks are ours.
                for subject in [&self.chunks_subject(&info.nuid), subject] {
                    self.purge(&store, Some(subject), current.starts_at).await?;
                }
            }
        }
        for subject in [self.padding_subject(), self.metadata_subject()] {
            self.purge(&store, Some(&subject), current.starts_at)
                .await?;
        }
        Ok(())
    }

    /// Removes the chunks of uploads that broke off, which may leave no room for the next.
    pub(super) async fn remove_stray_chunks(&self, mut metadata: Metadata) -> Result<(), Fault> {
        // Chunks with no description cannot be told from those of someone else's objects.
        if !(self.subjects("M").await?.iter()).all(|it| describes_snapshot(it)) {
            return Ok(());
        }
        // After this, no upload that is under way can become current, so its chunks may go too.
        self.write_metadata(&mut metadata).await?;
        let current = (metadata.snapshot.as_ref()).map(|it| self.chunks_subject(&it.chunks));
        let store = self.store_stream();
        for subject in self.subjects("C").await? {
            if Some(&subject) != current.as_ref() && subject != self.metadata_subject() {
                self.purge(&store, Some(&subject), metadata.revision)
                    .await?;
            }
        }
        Ok(())
    }

    pub(super) fn padding_subject(&self) -> String {
        self.chunks_subject("padding")
    }

    fn chunks_subject(&self, id: &str) -> String {
        format!("$O.{}.C.{id}", self.settings.stream)
    }

    /// The store's subjects of one kind: `M` for descriptions and `C` for chunks. JetStream lists at
    /// most 100,000.
    async fn subjects(&self, kind: &str) -> Result<Vec<String>, Fault> {
        let request = json!({ "subjects_filter": format!("$O.{}.{kind}.>", self.settings.stream) });
        let subject = format!("STREAM.INFO.{}", self.store_stream());
        let info = self.try_call::<Value>(subject, &request, None).await?;
        let info = info.unwrap_or_default();
        let subjects = info["state"]["subjects"].as_object().into_iter().flatten();
        Ok(subjects.map(|(subject, _)| subject.clone()).collect())
    }
}
