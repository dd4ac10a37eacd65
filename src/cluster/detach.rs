//! Turning a node's data folder into that of a lone broker.
//!
//! The first commit deletes the folder's binding, and a checkpoint then folds the deletion away. In
//! between, neither a node nor a lone broker opens the folder, and detaching it again finishes the
//! work. So a crash at any point leaves a node's folder, a lone broker's, or one that says what to do.

use std::sync::Arc;

use super::folder::{Contents, commit};
use super::joining::random;
use crate::auth::Policy;
use crate::broker::{Binding, Recovery};
use crate::config::Config;
use crate::log::{self, Disk, Snapshot};

/// What a node's folder held when it was detached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Detached {
    /// The sequence of the last entry that the node had applied.
    pub sequence: u64,
    /// Whether the folder had damage, which has been set aside.
    pub is_damaged: bool,
}

/// Which stream a node's folder follows, and how far it got. It is `None` for any other folder.
pub fn node_progress(snapshot: &Snapshot) -> Result<Option<Binding>, log::Error> {
    Ok(match Contents::of(snapshot)? {
        Contents::Node(binding, _) | Contents::Damaged(binding) => Some(binding),
        _ => None,
    })
}

/// Returns `None`, and changes nothing, if the folder is not a node's. `disk` must be locked.
pub fn detach(disk: Arc<dyn Disk>, wall_ms: u64) -> Result<Option<Detached>, log::Error> {
    let is_damaged = match Contents::of(&Snapshot::take(disk.clone())?)? {
        Contents::Node(..) | Contents::HalfDetached => false,
        Contents::Damaged(_) => true,
        _ => return Ok(None),
    };
    // The folder holds the cluster's settings, and recovery goes by those.
    let config = Config::default();
    let options = log::Options {
        is_refilled: true,
        ..log::Options::new(&config)
    };
    let mut recovery = Recovery::new(&config, Arc::new(Policy::open()), random());
    let mut log = log::open(disk, options, wall_ms, |entry| {
        // Skipping what an earlier attempt deleted lets this one start from the same state.
        match Binding::is_undone_by(&entry) {
            true => Ok(()),
            false => recovery.visit(entry),
        }
    })?;
    let mut core = recovery.finish_as_replica(log.journal, wall_ms, "");
    let sequence = core.binding().map_or(0, |binding| binding.sequence);
    // Other nodes may have gone on since this one stopped.
    log.writer.mark_as_copy(core.last_wall())?;
    core.unbind();
    // This also stores the backlogs, so that the lone broker's ACL does not decide them again.
    let pending = core.checkpoint();
    commit(&mut core, &mut log.writer)?;
    log.compactor.checkpoint(pending.finish())?;
    log.writer.close()?;
    Ok(Some(Detached {
        sequence,
        is_damaged,
    }))
}
