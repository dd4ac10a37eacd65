//! Whose settings are in force.
//!
//! The founder's hold until a node starts with `--apply-settings`, or a node whose settings were the
//! cluster's reloads its files. A node offers its settings with an `Intent`, and every node judges
//! that alike at its place in the stream. So a node that is behind cannot undo a change.

use super::chain::digest;
use super::entry::Header;
use super::settings::{FORMAT_2, Settings, SharedPart, has_auth};
use super::wire::Control;
use super::{Replica, ReplicaError};

use crate::broker::state::{Context, Rules, State};
use crate::log::codec::{Decoder, Encode, Malformed};

/// How many reloads a node remembers while none of them has been read back.
const MAX_REPLACED: usize = 16;

/// What a node wants done with the settings that it offers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Intent {
    /// The cluster's stay, if it has any.
    #[default]
    Keep,
    /// They replace whatever the cluster has.
    Impose,
    /// They replace the node's own from before a reload, which have one of these digests.
    Replace(Vec<u64>),
}

impl Intent {
    pub fn at_start(settings: &Settings) -> Self {
        match settings.is_imposed {
            true => Self::Impose,
            false => Self::Keep,
        }
    }

    fn after_reload(&self, before: &[u8]) -> Self {
        let mut replaced = match self {
            Self::Impose => return Self::Impose,
            Self::Keep => Vec::new(),
            Self::Replace(replaced) => replaced.clone(),
        };
        // The first stays, since it is the cluster's if none of the later ones got there.
        if replaced.len() == MAX_REPLACED {
            replaced.remove(1);
        }
        replaced.push(digest(&[before]));
        Self::Replace(replaced)
    }

    /// Makes the bytes of a Join or a Configure.
    pub fn offer(&self, settings: &[u8]) -> Vec<u8> {
        let mut out = FORMAT_2.to_vec();
        match self {
            Self::Keep => out.put_u8(0),
            Self::Impose => out.put_u8(1),
            Self::Replace(replaced) => {
                out.put_u8(2);
                out.put_varint(replaced.len() as u64);
                replaced.iter().for_each(|&digest| out.put_varint(digest));
            }
        }
        out.extend_from_slice(settings);
        out
    }

    /// Also returns the settings. Format 1 had no intent, and its settings always took effect.
    pub fn of_offer(offer: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let Some(rest) = offer.strip_prefix(&FORMAT_2) else {
            return Ok((Self::Impose, offer));
        };
        let input = &mut Decoder::new(rest);
        let intent = match input.u8()? {
            0 => Self::Keep,
            1 => Self::Impose,
            2 => {
                let replaced = (0..input.varint()?).map(|_| input.varint());
                Self::Replace(replaced.collect::<Result<_, _>>()?)
            }
            _ => return Err(Malformed),
        };
        let settings = Some(input.rest()).filter(|it| it.starts_with(&FORMAT_2));
        Ok((intent, settings.ok_or(Malformed)?))
    }
}

impl Replica {
    pub fn found_settings(&mut self, state: &mut State, cx: &mut Context<'_>) {
        let adopted = self
            .cluster
            .adopt_settings(state, cx, &self.settings.encode());
        adopted.expect("they were just encoded");
    }

    /// Applies the offer in a join or a `Configure`.
    pub(super) fn apply_settings(
        &mut self,
        state: &mut State,
        cx: &mut Context<'_>,
        header: &Header<'_>,
        offer: &[u8],
    ) -> Result<(), Malformed> {
        let (intent, encoded) = Intent::of_offer(offer)?;
        let chosen = self.choose_settings(state, &intent, encoded)?;
        let has_changed = chosen != self.cluster.settings;
        self.cluster.adopt_settings(state, cx, &chosen)?;
        (self.cluster).update_member(cx.journal, header.node, |it| {
            it.settings = digest(&[encoded])
        });
        self.incarnation.is_offering &= !self.is_own_entry(header);
        let is_own = self.is_own_entry(header) && self.settings.encode() == encoded;
        if is_own {
            self.intent = Intent::Keep;
            // Every start and reload says anew how the files differ.
            self.differences.clear();
        }
        if self.is_admitted() && has_changed {
            tracing::info!(node = ?header.node, "a node has changed the cluster's settings");
        }
        if self.is_admitted() && (is_own || has_changed) {
            self.log_differences(state);
        }
        Ok(())
    }

    /// The settings that are in force after an offer.
    fn choose_settings(
        &self,
        state: &State,
        intent: &Intent,
        encoded: &[u8],
    ) -> Result<Vec<u8>, Malformed> {
        let current = &self.cluster.settings;
        if current.is_empty() {
            return Ok(encoded.to_vec());
        } else if !encoded.starts_with(&FORMAT_2) {
            // A node of format 1 that writes late must not undo the upgrade.
            let is_upgraded = current.starts_with(&FORMAT_2);
            return Ok(if is_upgraded { current } else { encoded }.to_vec());
        }
        let offered = Settings::in_force(state).overlay(encoded)?;
        let current = match current.starts_with(&FORMAT_2) {
            true => current.clone(),
            false => Settings::in_force(state).upgrade(&offered).encode(),
        };
        let is_entitled = match intent {
            Intent::Keep => false,
            Intent::Impose => true,
            Intent::Replace(replaced) => replaced.contains(&digest(&[&current])),
        };
        // The node checked this before it wrote, but the cluster may have gained `[auth]` since.
        let removes_auth = has_auth(&state.rules().policy) && !has_auth(&offered.rules.policy);
        Ok(if is_entitled && !removes_auth {
            encoded.to_vec()
        } else {
            current
        })
    }

    /// Fails unless this node and the cluster both have `[auth]`, or both lack it.
    ///
    /// Without it a node lets everyone in. With it, a node may listen on the network, and its users
    /// would have no ACL in a cluster that lacks it.
    pub(super) fn check_auth(&self, state: &State) -> Result<(), ReplicaError> {
        let cluster = (!self.cluster.settings.is_empty()).then(|| has_auth(&state.rules().policy));
        match (has_auth(&self.settings.rules.policy), cluster) {
            (false, Some(true)) => Err(ReplicaError::NodeLacksAuth),
            (true, Some(false)) if self.intent == Intent::Keep => {
                Err(ReplicaError::ClusterLacksAuth)
            }
            _ => Ok(()),
        }
    }

    /// Compares this node's settings with those in force.
    pub(super) fn log_differences(&mut self, state: &State) {
        // An offer is on its way, and this is called again when it is read back.
        if self.intent != Intent::Keep {
            return;
        }
        let differences = self.settings.differences(&Settings::in_force(state));
        if self.differences != differences && !differences.is_empty() {
            tracing::warn!(
                differences = ?differences.join("; "),
                "this node's settings differ from the cluster's, and it serves by the cluster's: \
                 correct its files, or start it with --apply-settings to make them hold for all"
            );
        }
        self.differences = differences;
    }

    /// Whether a part of this node's files is in force, or `None` while it is on its way.
    pub fn is_in_force(&self, state: &State, part: SharedPart) -> Option<bool> {
        (self.intent == Intent::Keep)
            .then(|| self.settings.agrees_on(part, &Settings::in_force(state)))
    }

    /// Offers the cluster what this node has reloaded from its files.
    pub(super) fn share_reloaded(&mut self, change: impl FnOnce(&mut Rules)) {
        let before = self.settings.encode();
        change(&mut self.settings.rules);
        let encoded = self.settings.encode();
        if encoded == before {
            return;
        }
        let intent = self.intent.after_reload(&before);
        if self.incarnation.number == 0
            || self.control(&Control::Configure(&intent.offer(&encoded)))
        {
            self.intent = intent;
        } else {
            tracing::error!("the ACL and [history] take over 1 GiB, so the old ones stay");
        }
    }
}
