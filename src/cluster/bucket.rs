//! Creating the object store, and removing only Caddis's own objects from it.
//!
//! A cluster is founded only in a bucket that Caddis made and that is still empty. Someone may put
//! objects there later, so removals look for those first.

use std::collections::HashSet;

use async_nats::jetstream::context::{CreateStreamError, CreateStreamErrorKind};
use async_nats::jetstream::object_store::{self, ObjectInfo};
use async_nats::jetstream::stream::Info;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine as _};
use serde_json::{Value, json};

use super::metadata::Metadata;
use super::parts::{ID_PREFIX, Part, PartList};
use super::{Fault, Nats};

/// The last token of the subject of chunks that only take up room.
pub(super) const PADDING: &str = "padding";
const DESCRIPTION: &str = "Snapshots of a Caddis cluster";

/// Whether the subject is the description of a snapshot of format 1. It ends in the object's name.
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

    /// Removes all of Caddis's that came before `metadata`, and is no part of its snapshot.
    ///
    /// An upload that may yet become current has read this metadata or later, so it loses nothing.
    pub(super) async fn remove_obsolete(
        &self,
        metadata: &Metadata,
        parts: &PartList,
    ) -> Result<(), Fault> {
        let (store, end) = (self.store_stream(), metadata.revision);
        let current = metadata.snapshot.as_ref();
        let descriptions = self.subjects("M").await?;
        if descriptions.iter().all(|it| describes_snapshot(it)) {
            self.purge(&store, None, current.map_or(0, |it| it.starts_at))
                .await?;
        } else {
            tracing::warn!(
                ?store,
                "the store of snapshots holds other objects, which are left alone"
            );
            if current.is_some_and(|it| it.object.is_none()) {
                self.remove_objects(&descriptions, end).await?;
            }
        }
        let list = current.and_then(|it| it.list.as_ref());
        let needed = HashSet::<&str>::from_iter(parts.values().chain(list).map(|it| &*it.id));
        for subject in self.subjects("C").await? {
            let id = subject.rsplit('.').next().unwrap_or_default();
            let is_ours =
                id.starts_with(ID_PREFIX) || id == PADDING || subject == self.metadata_subject();
            if is_ours && !needed.contains(id) {
                self.remove_chunks(id, end).await?;
            }
        }
        Ok(())
    }

    /// The chunks of an object, or `None` if its description is lost or unreadable.
    pub(super) async fn object_as_part(&self, name: &str) -> Result<Option<Part>, Fault> {
        let name = BASE64_URL_SAFE.encode(name);
        let subject = format!("$O.{}.M.{name}", self.settings.stream);
        Ok(self.read_description(&subject).await?.and_then(|info| {
            let digest = BASE64_URL_SAFE.decode(info.digest?.strip_prefix("SHA-256=")?);
            Some(Part {
                id: info.nuid,
                len: info.size as u64,
                digest: BASE64_STANDARD.encode(digest.ok()?),
                starts_at: Some(1),
            })
        }))
    }

    async fn read_description(&self, subject: &str) -> Result<Option<ObjectInfo>, Fault> {
        let found = self.read_last(&self.store_stream(), subject).await?;
        Ok(found.and_then(|(_, json)| serde_json::from_slice(&json).ok()))
    }

    /// Removes the snapshots of format 1 from among the objects with these descriptions.
    async fn remove_objects(&self, descriptions: &[String], end: u64) -> Result<(), Fault> {
        let store = self.store_stream();
        for subject in descriptions.iter().filter(|it| describes_snapshot(it)) {
            if let Some(info) = self.read_description(subject).await? {
                // The description goes last, since only it says which chunks are ours.
                self.remove_chunks(&info.nuid, end).await?;
                self.purge(&store, Some(subject), end).await?;
            }
        }
        Ok(())
    }

    /// Removes the chunks with this id that come before the sequence `end`.
    pub(super) async fn remove_chunks(&self, id: &str, end: u64) -> Result<(), Fault> {
        self.purge(&self.store_stream(), Some(&self.chunks_subject(id)), end)
            .await
    }

    pub(super) fn chunks_subject(&self, id: &str) -> String {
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
