//! Bringing a folder and the stream together: founding a cluster, restoring a snapshot, or refusing.
//!
//! Every cluster starts from one folder, its founder's, which may be empty. All other nodes start
//! from a snapshot of it. Each step can be repeated, so a node may be killed at any point.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_nats::jetstream::stream;

use super::continuity::{Continuity, ContinuityChecks};
use super::download::DamageRetry;
use super::fault::Retry;
use super::folder::Contents;
use super::metadata::Metadata;
use super::monitor::check_syncs;
use super::{DataFolder, Fault, Nats};

/// How long an empty node waits, so that a node with data can found the cluster first.
const SEED_WAIT: Duration = Duration::from_secs(4);
const MAX_CLOCK_LEAD_MS: u64 = 5_000;
/// The key of the cluster's id in the stream's metadata.
const ID_KEY: &str = "caddis.id";

const DETACH: &str = "run `caddis data detach` on a node's folder and found a new cluster from it";
const DAMAGED: &str = "is damaged, as `caddis data verify` will show";

pub(super) fn random() -> u64 {
    RandomState::new().hash_one(())
}

/// The stream of entries of one cluster.
#[derive(Clone)]
pub struct EntryStream {
    pub(super) nats: Nats,
    pub(super) id: u128,
    pub(super) checks: Arc<ContinuityChecks>,
}

/// What the stream holds at one moment.
pub(super) struct Extent {
    pub sequences: Range<u64>,
    pub bytes: u64,
}

impl EntryStream {
    pub(super) fn name(&self) -> &str {
        &self.nats.settings.stream
    }

    fn label(&self) -> String {
        format!("{:032x}", self.id)
    }

    async fn create(&self) -> Result<(), Fault> {
        if self.nats.describe(self.name()).await?.is_none() {
            let config = stream::Config {
                name: self.name().to_owned(),
                description: Some("The commands of a Caddis cluster".to_owned()),
                subjects: vec![self.nats.entries_subject()],
                num_replicas: self.nats.settings.replicas,
                // If a limit is ever reached, no entry that a node needs may be discarded.
                discard: stream::DiscardPolicy::New,
                deny_delete: true,
                metadata: [(ID_KEY.to_owned(), self.label())].into(),
                ..stream::Config::default()
            };
            let subject = format!("STREAM.CREATE.{}", self.name());
            self.nats.call(subject, &config).await?;
        }
        self.extent().await.map(drop)
    }

    pub(super) async fn extent(&self) -> Result<Extent, Fault> {
        let info = self.nats.describe(self.name()).await?;
        let info = info.filter(|it| it.config.metadata.get(ID_KEY) == Some(&self.label()));
        let Some(stream::Info { state, .. }) = info else {
            return Err(Fault::Mismatch(format!(
                "the cluster's stream {} has been deleted or replaced: restore NATS's store, or \
                 {DETACH}",
                self.name()
            )));
        };
        Ok(Extent {
            sequences: state.first_sequence.max(1)..state.last_sequence + 1,
            bytes: state.bytes,
        })
    }
}

/// Waits until the stream continues from the folder's state. Also returns the sequence of the
/// stream's last entry.
pub async fn join(nats: &Nats, folder: &Arc<DataFolder>) -> Result<(EntryStream, u64), Fault> {
    let mut joining = Joining {
        nats,
        folder,
        contents: None,
        vacant_since: None,
        has_checked_syncs: false,
        damage_retry: DamageRetry::default(),
    };
    let mut retry = Retry::default();
    loop {
        match joining.step().await {
            Ok(Some(joined)) => return Ok(joined),
            Ok(None) => {}
            Err(fault) => retry.back_off(fault).await?,
        }
    }
}

struct Joining<'a> {
    nats: &'a Nats,
    folder: &'a Arc<DataFolder>,
    /// What the folder holds, or `None` if it may have changed.
    contents: Option<Contents>,
    /// When JetStream was first found ready, and without a cluster.
    vacant_since: Option<Instant>,
    has_checked_syncs: bool,
    damage_retry: DamageRetry,
}

impl Joining<'_> {
    async fn step(&mut self) -> Result<Option<(EntryStream, u64)>, Fault> {
        let contents = match &self.contents {
            Some(contents) => contents,
            None => (self.contents).insert(self.folder.with(DataFolder::inspect).await?),
        };
        let contents = &contents.clone();
        if let Contents::HalfDetached = contents {
            return Err(Fault::Final(format!(
                "the data folder {:?} is half detached: run `caddis data detach` on it again",
                self.folder.disk.path()
            )));
        }
        let metadata = self.nats.read_metadata().await?;
        if !self.has_checked_syncs {
            let is_founded = metadata.as_ref().is_some_and(|it| it.snapshot.is_some());
            check_syncs(&self.nats.settings, is_founded).await?;
            self.has_checked_syncs = true;
        }
        let Some(metadata) = metadata else {
            return self.claim(contents).await.map(|()| None);
        };
        let stream = EntryStream {
            nats: self.nats.clone(),
            id: metadata.id(),
            checks: Arc::default(),
        };
        self.check_same_cluster(contents, &metadata)?;
        self.check_clock().await?;
        let Some(snapshot) = &metadata.snapshot else {
            return self.found(contents, metadata, &stream).await.map(|()| None);
        };
        let extent = stream.extent().await?;
        if let Contents::Node(_, prefix) = contents
            // A node that has yet to pass damage in the stream does so by the snapshot.
            && prefix.sequence >= metadata.missing.min(snapshot.sequence)
            && stream.compare(&extent, prefix).await? == Continuity::Continued
        {
            return Ok(Some((stream, extent.sequences.end - 1)));
        }
        if !stream.goes_on_from(&extent, snapshot).await? {
            return Err(Fault::Transient(format!(
                "the stream does not go on from the snapshot, so a running node must make another. \
                 If no node can run, {DETACH}"
            )));
        }
        self.damage_retry.check_is_due(&metadata)?;
        if let Contents::Damaged(_) = contents {
            tracing::error!("the data folder is damaged, and a snapshot replaces it");
        }
        self.contents = None;
        stream
            .restore(snapshot, &metadata, self.folder, &mut self.damage_retry)
            .await
            .map(|()| None)
    }

    fn check_same_cluster(&self, contents: &Contents, metadata: &Metadata) -> Result<(), Fault> {
        // A backup has its folder's id, so the id alone does not say which copy is the seed.
        let is_founding =
            metadata.snapshot.is_none() && metadata.founder == self.nats.settings.node;
        match contents {
            Contents::Lone(id) if !is_founding || metadata.seed != Some(*id) => Err(self.mismatch(
                "holds a lone broker's data, which can seed only a new cluster, and this one \
                 exists already",
            )),
            Contents::Node(it, _) | Contents::Damaged(it) if it.stream != metadata.id() => {
                Err(self.mismatch("belongs to another cluster"))
            }
            Contents::DamagedLone => Err(self.mismatch(DAMAGED)),
            _ => Ok(()),
        }
    }

    /// Checks this node's clock, since a fast one would end the cluster's locks early.
    async fn check_clock(&self) -> Result<(), Fault> {
        let own = (self.folder.wall_ms)();
        let lead = own.saturating_sub(self.nats.wall_ms().await?);
        if lead > MAX_CLOCK_LEAD_MS {
            return Err(Fault::transient(
                "this machine's clock is more than 5 s ahead of NATS's: set both by NTP",
            ));
        }
        Ok(())
    }

    /// Tries to become the founder of a cluster that has none.
    async fn claim(&mut self, contents: &Contents) -> Result<(), Fault> {
        let Nats { settings, .. } = self.nats;
        let seed = match contents {
            Contents::Empty => None,
            Contents::Lone(id) => Some(*id),
            Contents::Unfinished => return Err(self.mismatch("holds an unfinished copy")),
            Contents::DamagedLone => return Err(self.mismatch(DAMAGED)),
            Contents::Node(..) | Contents::Damaged(_) | Contents::HalfDetached => {
                return Err(self.mismatch(
                    "belongs to a cluster that NATS does not have (if that is lost for good, \
                     `caddis data detach` lets the folder found a new one)",
                ));
            }
        };
        let store = self.nats.store_stream();
        if self.nats.describe(&settings.stream).await?.is_some() {
            return Err(Fault::Mismatch(format!(
                "the stream {} is not a Caddis cluster's, or has lost {store}, which goes with it. \
                 Nothing was changed: choose another cluster.stream",
                settings.stream
            )));
        }
        match self.nats.describe(&store).await? {
            Some(store) => self.nats.check_store_is_vacant(&store)?,
            None => return self.nats.create_store().await,
        }
        let vacant_since = self.vacant_since.get_or_insert_with(Instant::now);
        if seed.is_none() && vacant_since.elapsed() < SEED_WAIT {
            return Err(Fault::transient(
                "there is none yet, and a node that has data may be about to found it",
            ));
        }
        (self
            .nats
            .write_metadata(&mut Metadata::new(&settings.node, seed)))
        .await
    }

    /// Takes the next step of founding, if that falls to this node.
    async fn found(
        &mut self,
        contents: &Contents,
        metadata: Metadata,
        stream: &EntryStream,
    ) -> Result<(), Fault> {
        let is_founder = metadata.founder == self.nats.settings.node;
        match contents {
            Contents::Node(..) => {
                stream.create().await?;
                stream.store_snapshot(metadata, self.folder).await?;
                tracing::info!(stream = stream.name(), "founded the cluster");
                return Ok(());
            }
            Contents::Lone(_) => self.folder.with(DataFolder::checkpoint).await?,
            Contents::Empty if is_founder && metadata.seed.is_none() => {}
            _ => {
                return Err(Fault::Transient(format!(
                    "node {} has yet to finish founding it",
                    metadata.founder
                )));
            }
        }
        self.contents = None;
        (self.folder.with(move |folder| folder.bind(metadata.id()))).await
    }

    fn mismatch(&self, what: &str) -> Fault {
        Fault::Mismatch(format!(
            "the data folder {:?} does not go with the stream {}: it {what}. Nothing was changed: \
             check cluster.servers and cluster.stream, or start this node on an empty folder",
            self.folder.disk.path(),
            self.nats.settings.stream,
        ))
    }
}
