//! Nodes of different versions and builds in one cluster.
//!
//! A node says what it is when it joins. The features that all living nodes have are in force, and so
//! change at one place in the stream for everyone. A node that finds one in force or in use that it
//! lacks stops, before it stores anything of the entry that brought it.

use std::sync::Arc;

use super::entry::Header;
use super::{ClusterState, Replica, ReplicaError};
use crate::broker::state::{Features, State};

/// What a node says of its binary. A node of format 1 said nothing, which reads as the default.
#[derive(Clone, Default)]
pub struct Build {
    pub version: Arc<str>,
    pub features: Features,
}

impl Build {
    pub fn own() -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            features: Features::OF_THIS_BUILD,
        }
    }
}

impl ClusterState {
    /// Tells the state what follows from who is alive.
    pub(super) fn count_members(&self, state: &mut State) {
        state.set_quorum(self.living().count() / 2 + 1);
        let features = self.living().map(|(_, it)| it.build.features);
        state.set_features(features.reduce(Features::common_with).unwrap_or_default());
    }
}

impl Replica {
    /// Fails if the cluster may now do what this version has never heard of.
    pub(super) fn check_version(&self, state: &State) -> Result<(), ReplicaError> {
        match state.features().without(self.build.features).has_unknown() {
            true => Err(ReplicaError::Outdated(self.applied())),
            false => Ok(()),
        }
    }

    /// Whether `entry` is the last that this node has proposed, and every other node has a feature
    /// that this version has never heard of.
    pub fn is_last_entry_of_version(&self, entry: &[u8]) -> bool {
        let others = self
            .cluster
            .living()
            .filter(|(name, _)| **name != self.name);
        let common = (others.map(|(_, it)| it.build.features)).reduce(Features::common_with);
        common.is_some_and(|it| it.without(self.build.features).has_unknown())
            && !self.has_unsent()
            && self.unconfirmed_count() == 1
            && Header::decode(entry, 0).is_ok_and(|(header, _)| {
                self.is_own_entry(&header)
                    && self.oldest_unconfirmed() == Some((header.incarnation, header.number))
            })
    }

    /// Fails if this node could not give its clients what the others give theirs.
    pub(super) fn check_features(&self, state: &State) -> Result<(), ReplicaError> {
        let lacking = state.features_in_use().without(self.build.features);
        match lacking.names().first() {
            Some(name) => Err(ReplicaError::LacksFeature(name)),
            None => Ok(()),
        }
    }
}
