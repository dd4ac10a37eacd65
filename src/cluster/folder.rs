//! A node's data folder: inspecting it, binding it to a cluster, and opening it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Fault;
use super::joining::random;
use super::upload::KnownDigests;
use crate::auth::Policy;
use crate::broker::{Binding, Chain, Core, Fingerprint, Recovery};
use crate::config::Config;
use crate::log::{self, Compactor, Disk, Folder, Reader, Recovered, Snapshot, Writer};

/// A node's data folder, which stays locked while this lives. All of its methods block.
pub struct DataFolder {
    pub(super) disk: Arc<dyn Disk>,
    config: Config,
    node: String,
    policy: Arc<Policy>,
    pub(super) wall_ms: fn() -> u64,
    pub(super) digests: Mutex<KnownDigests>,
}

#[derive(Clone)]
pub(super) enum Contents {
    Empty,
    /// A restore was interrupted.
    Unfinished,
    /// A lone broker's data, with the folder's id.
    Lone(u64),
    /// The folder is damaged, and nothing shows that it belongs to a node.
    DamagedLone,
    Node(Binding, Fingerprint),
    /// A `detach` was interrupted.
    HalfDetached,
    /// The folder belongs to a node, but may have lost rows.
    Damaged(Binding),
}

impl Contents {
    pub fn of(snapshot: &Snapshot) -> Result<Self, log::Error> {
        Self::visiting(snapshot, |_| {})
    }

    /// Also shows `visit` all that it reads.
    pub fn visiting(
        snapshot: &Snapshot,
        mut visit: impl FnMut(&Recovered<'_>),
    ) -> Result<Self, log::Error> {
        let (mut binding, mut is_empty) = (None, !snapshot.has_checkpoint());
        let (mut chain, mut is_readable, mut is_undone) = (Chain::default(), true, false);
        let is_sound = snapshot.replay(|entry| {
            // A deletion with no binding before it is what a finished `detach` left in a checkpoint.
            is_undone |= binding.is_some() && Binding::is_deleted_by(&entry);
            binding = Binding::of(&entry).or(binding);
            is_readable &= chain.visit(&entry).is_ok();
            is_empty = false;
            visit(&entry);
        })?;
        Ok(match binding {
            Some(_) if is_undone => Self::HalfDetached,
            Some(binding) if is_sound && is_readable => {
                Self::Node(binding, chain.fingerprint(binding.sequence))
            }
            Some(binding) => Self::Damaged(binding),
            None if !is_sound => Self::DamagedLone,
            None if is_empty => Self::Empty,
            None => Self::Lone(snapshot.folder_id()),
        })
    }
}

impl DataFolder {
    pub fn lock(
        config: &Config,
        node: &str,
        policy: Arc<Policy>,
        wall_ms: fn() -> u64,
    ) -> Result<Self, log::Error> {
        Ok(Self {
            disk: Arc::new(Folder::open(&config.data_dir)?),
            config: config.clone(),
            node: node.to_owned(),
            policy,
            wall_ms,
            digests: Mutex::default(),
        })
    }

    /// Runs `work` where it may block.
    pub async fn with<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let folder = Arc::clone(self);
        let done = tokio::task::spawn_blocking(move || work(&folder));
        done.await.map_err(Fault::fatal)?
    }

    /// Finds out what the folder holds, and changes nothing.
    pub(super) fn inspect(&self) -> Result<Contents, Fault> {
        match Snapshot::take(self.disk.clone()) {
            Ok(snapshot) => Ok(Contents::of(&snapshot)?),
            Err(log::Error::NotADataFolder(_)) => Ok(Contents::Empty),
            Err(log::Error::UnfinishedBackup(_)) => Ok(Contents::Unfinished),
            Err(error) => Err(error.into()),
        }
    }

    /// Stores a lone broker's backlogs. Otherwise each node would work them out from the log, and
    /// by its own passwords and ACL.
    pub(super) fn checkpoint(&self) -> Result<(), Fault> {
        let (mut core, mut writer, _, mut compactor) = self.recover(false)?;
        let pending = core.checkpoint();
        commit(&mut core, &mut writer)?;
        compactor.checkpoint(pending.finish())?;
        Ok(writer.close()?)
    }

    /// Makes what the folder holds the state that the stream starts from.
    pub(super) fn bind(&self, stream: u128) -> Result<(), Fault> {
        // A lone broker that crashed may have shown offsets that no stream will bring again.
        let (mut core, mut writer, ..) = self.recover(false)?;
        core.bind(Binding {
            stream,
            sequence: 0,
        });
        core.found_settings();
        commit(&mut core, &mut writer)?;
        Ok(writer.close()?)
    }

    /// Opens a folder that `join` has accepted.
    pub fn open(&self) -> Result<(Core, Writer, Reader, Compactor), Fault> {
        Ok(self.recover(true)?)
    }

    fn recover(&self, is_refilled: bool) -> Result<(Core, Writer, Reader, Compactor), log::Error> {
        let options = log::Options {
            is_refilled,
            ..log::Options::new(&self.config)
        };
        let mut recovery = self.recovery();
        let log = log::open(self.disk.clone(), options, (self.wall_ms)(), |entry| {
            recovery.visit(entry)
        })?;
        let core = recovery.finish_as_replica(log.journal, (self.wall_ms)(), &self.node);
        Ok((core, log.writer, log.reader, log.compactor))
    }

    /// An empty core that refuses every client, for use while the folder is closed.
    pub fn placeholder_core(&self) -> Core {
        (self.recovery()).finish_as_replica(log::Journal::default(), (self.wall_ms)(), &self.node)
    }

    fn recovery(&self) -> Recovery {
        Recovery::new(&self.config, self.policy.clone(), random())
    }
}

pub(super) fn commit(core: &mut Core, writer: &mut Writer) -> Result<(), log::Error> {
    if let Some(mut batch) = core.seal().batch {
        writer.write(&mut batch)?;
    }
    writer.sync()
}
