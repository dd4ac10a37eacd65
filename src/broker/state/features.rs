//! What a build can do that another may not.
//!
//! A command does the same in every build. One that needs a feature asks the state whether that is in
//! force, and `Order` decides so from what the nodes have said of themselves.

use super::State;
use crate::store::script::{HAS_INTERPRETER, missing_interpreter};
use crate::store::{Code, Result};

/// A set of features. A bit that has been released keeps its meaning for ever.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(pub u64);

impl Features {
    pub const SCRIPTS: Self = Self(1);
    /// All that this version has heard of, with their names.
    const KNOWN: [(Self, &str); 1] = [(Self::SCRIPTS, "scripts")];
    pub const OF_THIS_BUILD: Self = Self(if HAS_INTERPRETER { Self::SCRIPTS.0 } else { 0 });

    pub fn contains(self, other: Self) -> bool {
        other.without(self) == Self::default()
    }

    pub fn common_with(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Whether any of them is from a later version.
    pub fn has_unknown(self) -> bool {
        let known = Self::KNOWN.iter();
        known.fold(self, |rest, &(it, _)| rest.without(it)) != Self::default()
    }

    /// The names of those that this version has heard of.
    pub fn names(self) -> Vec<&'static str> {
        let known = Self::KNOWN.iter().filter(|(it, _)| self.contains(*it));
        known.map(|&(_, name)| name).collect()
    }
}

/// The ops of the release that wrote format 1.
const FORMAT_1_OPS: [&str; 26] = [
    "kv/get",
    "kv/set",
    "kv/merge",
    "kv/add",
    "kv/delete",
    "kv/list",
    "txn",
    "publish",
    "history/read",
    "history/info",
    "service/register",
    "service/deregister",
    "service/list",
    "room/create",
    "room/activate",
    "room/get",
    "room/delete",
    "room/list",
    "script/load",
    "script/run",
    "script/list",
    "script/delete",
    "session/get",
    "session/list",
    "session/seek",
    "session/delete",
];

impl State {
    /// In a cluster, what every living node has.
    pub fn features(&self) -> Features {
        self.features
    }

    pub fn set_features(&mut self, features: Features) {
        self.features = features;
    }

    /// The features that clients rely on already. They stay in force whoever joins.
    pub fn features_in_use(&self) -> Features {
        match self.store().script_shas().next() {
            Some(_) => Features::SCRIPTS,
            None => Features::default(),
        }
    }

    /// Refuses what needs the interpreter, unless that is in force.
    pub(super) fn require_scripts(&self) -> Result<()> {
        // Nodes of format 1 did not say what they had, and had to be built alike.
        if !self.mode.logs_links || self.rules.is_format_1 {
            return HAS_INTERPRETER
                .then_some(())
                .ok_or_else(missing_interpreter);
        }
        let sets = [self.features, self.features_in_use()];
        match sets.iter().any(|it| it.contains(Features::SCRIPTS)) {
            true => Ok(()),
            false => Err(Code::ScriptError.because(
                "a node of this cluster was built without the scripts feature: see cluster/status",
            )),
        }
    }

    /// Refuses an op that other nodes may have refused at this place, before they were upgraded.
    pub(super) fn require_op(&self, name: &str) -> Result<()> {
        match self.rules.is_format_1 && !FORMAT_1_OPS.contains(&name) {
            true => Err(Code::NotFound.because(format!("there is no op {name:?}"))),
            false => Ok(()),
        }
    }
}
