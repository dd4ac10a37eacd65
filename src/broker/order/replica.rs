//! One node of a cluster: cutting its proposals into entries, and applying everyone's entries.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;

use super::agreement::Agreement;
use super::entry::{self, Header};
use super::membership::Incarnation;
use super::moves::Inquiries;
use super::pieces::MAX_COMMAND_BYTES;
use super::proposals::Proposals;
use super::sharing::Intent;
use super::upgrades::Build;
use super::wire::{self, Control};
use super::{Binding, ClusterState, Fingerprint, Lineage, REPLICATED, Settings};
use crate::broker::notice::{Notice, Signal};
use crate::broker::state::{Command, Context, Fullness, State};
use crate::log::Journal;
use crate::store::Now;

/// After any of these the node must stop.
#[derive(Debug, thiserror::Error)]
pub enum ReplicaError {
    #[error("the stream went from entry {applied} to entry {next}, so entries are missing")]
    Gap { applied: u64, next: u64 },
    #[error(
        "entry {0} of the stream fails its checksum, or was not written by Caddis: start this node on \
         a backup of one that got past it, or if none did, run `caddis data detach` on this node's \
         folder and found a new cluster from it"
    )]
    Corrupt(u64),
    #[error("entry {0} of the stream was written by a newer version of Caddis: upgrade this node")]
    Newer(u64),
    #[error(
        "at entry {0} of the stream every other node had a newer version of Caddis, whose features \
         are now in use: upgrade this node"
    )]
    Outdated(u64),
    #[error(
        "the cluster uses {0}, and this node was built without that feature: run a build that has it"
    )]
    LacksFeature(&'static str),
    #[error(
        "after entry {0} of the stream this node's state differs from the other nodes', so it stops \
         serving: move its data folder aside, and start it again to fill a new one from the cluster"
    )]
    Diverged(u64),
    #[error("another broker has joined as node {0:?}: give each its own cluster.node")]
    NameTaken(Arc<str>),
    #[error("the settings and the ACL take {0} bytes, and a cluster shares at most 1 GiB")]
    SettingsTooLarge(usize),
    #[error(
        "the cluster has [auth] and this node has none, so it would let everyone in: give it the \
         [auth] table of the other nodes"
    )]
    NodeLacksAuth,
    #[error(
        "this node has [auth] and the cluster has none, so its ACL would not hold: start it with \
         --apply-settings, which stops every node that has no [auth]"
    )]
    ClusterLacksAuth,
}

pub struct Replica {
    pub(super) cluster: ClusterState,
    pub(super) name: Arc<str>,
    pub build: Build,
    /// It tells this process's entries from those of an earlier one.
    pub(super) process: u64,
    /// Whether this process has ever been a member.
    pub(super) has_joined: bool,
    pub(super) incarnation: Incarnation,
    /// The settings in this node's files.
    pub(super) settings: Settings,
    /// What this node wants done with them, until that has been read back from the stream.
    pub(super) intent: Intent,
    /// How they differ from the cluster's, in at most a line for each key.
    pub(super) differences: Vec<String>,
    pub(super) proposals: Proposals,
    pub(super) inquiries: Inquiries,
    pub(super) agreement: Agreement,
    /// The pending requests that wait for all nodes to apply an entry, each after that one's sequence.
    pub(super) awaiting_nodes: VecDeque<(u64, u64)>,
    /// The core empties this after every call.
    pub(super) signals: VecDeque<Signal>,
}

impl Replica {
    /// It changes nothing that is stored, since only entries may.
    pub fn new(
        state: &mut State,
        cluster: ClusterState,
        name: &str,
        process: u64,
        settings: Settings,
    ) -> Self {
        state.set_mode(REPLICATED);
        cluster.count_members(state);
        Self {
            cluster,
            name: name.into(),
            build: Build::own(),
            process,
            has_joined: false,
            incarnation: Incarnation::default(),
            intent: Intent::at_start(&settings),
            settings,
            differences: Vec::new(),
            proposals: Proposals::default(),
            inquiries: Inquiries::new(),
            agreement: Agreement::default(),
            awaiting_nodes: VecDeque::new(),
            signals: VecDeque::new(),
        }
    }

    /// Goes on as the same process that `earlier` was.
    pub fn take_over_from(&mut self, earlier: &Self) {
        (self.process, self.has_joined) = (earlier.process, earlier.has_joined);
        self.intent = earlier.intent.clone();
        self.settings.rules.history = earlier.settings.rules.history.clone();
        self.settings.rules.bridges = earlier.settings.rules.bridges.clone();
    }

    pub fn binding(&self) -> Option<Binding> {
        self.cluster.binding
    }

    /// The sequence of the last entry applied.
    pub(super) fn applied(&self) -> u64 {
        self.binding().map_or(0, |binding| binding.sequence)
    }

    pub fn fingerprint(&self, limit: u64) -> Fingerprint {
        self.cluster.chain.fingerprint(self.applied().min(limit))
    }

    pub fn bind(&mut self, state: &State, journal: &mut Journal, now: Now, binding: Binding) {
        self.cluster.binding = Some(binding);
        // An empty folder takes its time from the stream alone.
        if journal.time() > 0 {
            self.cluster.clock = now.clock;
            journal.begin(state.log_time(now));
        }
        self.cluster.store_binding(state, journal);
    }

    pub fn unbind(&mut self, state: &mut State, cx: &mut Context<'_>) {
        self.cluster.unbind(state, cx);
    }

    /// Fails if this node may not join.
    pub fn prepare_to_join(
        &mut self,
        state: &State,
        max_entry_bytes: usize,
    ) -> Result<(), ReplicaError> {
        self.check_version(state)?;
        self.check_features(state)?;
        self.check_auth(state)?;
        self.proposals.set_max_entry_bytes(max_entry_bytes);
        match self.settings.encode().len() {
            bytes if bytes > MAX_COMMAND_BYTES - (1 << 20) => {
                Err(ReplicaError::SettingsTooLarge(bytes))
            }
            _ => Ok(()),
        }
    }

    /// It is out of line, so that a lone broker's path stays short.
    #[inline(never)]
    pub(super) fn propose(&mut self, state: &State, command: &Command<'_>) -> bool {
        self.proposals.push(state.work_of(command), |out| {
            wire::put_command(out, state, command)
        })
    }

    pub(super) fn notify(&mut self, notice: &Notice) -> bool {
        self.proposals.push(0, |out| wire::put_notice(out, notice))
    }

    pub(super) fn control(&mut self, control: &Control<'_>) -> bool {
        self.proposals
            .push(0, |out| wire::put_control(out, control))
    }

    pub fn pad(&mut self, padding: &[u8]) {
        self.control(&Control::Padding(padding));
    }

    pub(super) fn next_signal(&mut self) -> Option<Signal> {
        self.signals.pop_front()
    }

    #[inline]
    pub(super) fn is_backed_up(&self) -> bool {
        self.proposals.is_backed_up()
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.proposals.has_unsent()
    }

    #[inline]
    pub fn waiting_commands(&self) -> usize {
        self.proposals.waiting_commands
    }

    pub fn has_full_entry(&self) -> bool {
        self.proposals.has_full_entry()
    }

    #[inline]
    pub fn unconfirmed_count(&self) -> usize {
        self.proposals.unconfirmed().len()
    }

    pub fn oldest_unconfirmed(&self) -> Option<(u64, u64)> {
        Some((
            self.incarnation.number,
            self.proposals.oldest_unconfirmed_number()?,
        ))
    }

    pub fn next_entry(&mut self, now: Now, fullness: Fullness) -> Option<Bytes> {
        let applied = self.binding().filter(|_| self.has_unsent())?.sequence;
        if self.incarnation.id.is_some() {
            for (sequence, digest) in self.agreement.take_unsent() {
                self.control(&Control::Digest { sequence, digest });
            }
        }
        self.proposals.cut(|number| Header {
            version: entry::VERSION,
            node: &self.name,
            process: self.process,
            incarnation: self.incarnation.number,
            number,
            now,
            applied,
            hash: self.cluster.chain.hash_at(applied),
            fullness,
        })
    }

    pub fn entries_to_resend(&mut self, now: Now) -> Vec<Bytes> {
        let applied = self.applied();
        self.proposals
            .rebase(applied, self.cluster.chain.hash_at(applied));
        // A join starts the grace of its node's old clients, which an outage must not use up.
        if self.incarnation.id.is_none() {
            self.proposals.redate(now);
        }
        self.proposals.unconfirmed().collect()
    }

    /// Applies the stream's next entry, whoever wrote it. `cx` comes with this node's own time.
    pub fn apply_entry(
        &mut self,
        state: &mut State,
        cx: &mut Context<'_>,
        sequence: u64,
        entry: &[u8],
    ) -> Result<Lineage, ReplicaError> {
        let (applied, own_clock) = (self.applied(), cx.now.clock);
        if sequence != applied + 1 {
            return Err(ReplicaError::Gap {
                applied,
                next: sequence,
            });
        }
        let (header, commands) = Header::decode(entry, sequence)?;
        let lineage = self.cluster.chain.lineage(&header, sequence);
        let counts = lineage == Lineage::Same && self.admit_entry(&header, commands)?;
        if counts {
            self.check_readable(state, &header, commands, sequence)?;
        }
        (self.cluster.binding.as_mut().expect("it is bound first")).sequence = sequence;
        let outcome = match counts {
            true => self.apply_commands(state, cx, &header, commands),
            false => Ok(()),
        };
        self.cluster.chain.extend(sequence, entry, cx.journal);
        self.cluster.store_binding(state, cx.journal);
        let clock = own_clock.max(self.cluster.clock);
        self.start_awaiting_answers(state, clock);
        self.review_membership(&header);
        self.end_rendezvous();
        outcome?;
        self.check_version(state)?;
        // Until a node proposes it is catching up, through settings that may no longer hold.
        if self.incarnation.number != 0 {
            self.check_features(state)?;
            self.check_auth(state)?;
        }
        if counts && self.is_own_entry(&header) {
            self.serve_if_caught_up(clock);
        }
        Ok(lineage)
    }

    /// The whole entry is one command to the log, evaluated as its proposer saw the world.
    fn apply_commands(
        &mut self,
        state: &mut State,
        cx: &mut Context<'_>,
        header: &Header<'_>,
        commands: &[u8],
    ) -> Result<(), ReplicaError> {
        let (own_clock, second) = (cx.now.clock, self.cluster.clock / 1000);
        self.cluster.begin_entry(state, cx, header);
        cx.fullness = header.fullness;
        self.note_entry(state, cx, header);
        self.cluster.keep_time(state, cx, header);
        self.note_sign_of_life(state, cx.proposer, header.applied, own_clock);
        self.apply_encoded(state, cx, header, commands, false)?;
        // The settings may have changed while this node was not a member.
        if header.is_join() && self.is_own_entry(header) && !self.incarnation.is_offering {
            self.log_differences(state);
        }
        self.cluster.mark_silent_nodes_dead(state, cx);
        state.store_consumers(cx.journal);
        if header.version != entry::FIRST_VERSION && self.cluster.clock / 1000 > second {
            self.agreement
                .note_own(self.applied(), state.next_digest(cx.journal));
        }
        Ok(())
    }

    /// Acts on one node's word to the others.
    pub(super) fn apply_control(
        &mut self,
        state: &mut State,
        cx: &mut Context<'_>,
        header: &Header<'_>,
        control: Control<'_>,
    ) -> Result<(), ReplicaError> {
        let (is_own, corrupt) = (
            self.is_own_entry(header),
            ReplicaError::Corrupt(self.applied()),
        );
        match control {
            Control::Join(offer, build) => {
                self.note_build(state, cx, header, build);
                if !offer.is_empty() {
                    self.apply_settings(state, cx, header, offer)
                        .or(Err(corrupt))?;
                }
                // The first join starts those of the lone broker that the folder came from.
                let is_format_1 =
                    state.rules().is_format_1 && header.version == entry::FIRST_VERSION;
                if self.cluster.members.len() == 1 || is_format_1 {
                    state.start_graces(cx);
                }
                self.signals.push_back(Signal::Joined);
            }
            Control::Rejoin(build) => {
                self.note_build(state, cx, header, build);
                self.signals.push_back(Signal::Joined);
            }
            Control::Configure(offer) => {
                self.apply_settings(state, cx, header, offer)
                    .or(Err(corrupt))?;
            }
            Control::Piece { bytes, is_last } => {
                let whole = (self.cluster.pieces).add(cx.journal, cx.proposer, bytes, is_last);
                if let Some(command) = whole.or(Err(corrupt))? {
                    self.apply_encoded(state, cx, header, &command, true)?;
                }
            }
            Control::Leave => self.cluster.mark_dead(state, cx, header.node),
            Control::Padding(_) => {}
            Control::Ask(node) => self.apply_question(node, is_own),
            Control::Digest { sequence, digest } => {
                self.compare_digest(header.node, sequence, digest)?
            }
        }
        Ok(())
    }

    fn note_build(
        &mut self,
        state: &mut State,
        cx: &mut Context<'_>,
        header: &Header<'_>,
        build: Build,
    ) {
        (self.cluster).update_member(cx.journal, header.node, |it| it.build = build);
        self.cluster.count_members(state);
    }

    /// Passes on a notice if it is for this node.
    pub(super) fn apply_notice(&mut self, proposer: u64, notice: Notice) {
        let addressee = match &notice {
            Notice::Reported(_) => Some(proposer),
            Notice::Probe { holder, .. } => Some(*holder),
            Notice::Probed(successor) => Some(successor.node),
            Notice::Forward(_) => self.incarnation.id,
        };
        match notice {
            _ if addressee != self.incarnation.id => {}
            Notice::Probed(successor) => self.note_probed(proposer, successor.epoch),
            notice => self.signals.push_back(Signal::Notice(notice)),
        }
    }
}
