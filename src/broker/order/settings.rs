//! The settings that decide what a command does, and so must be the same on every node.
//!
//! This is their encoding and their comparison. `sharing` decides whose are in force.

use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;

use super::ClusterState;
use super::chain::digest;
use crate::auth::{Identity, Policy};
use crate::broker::state::rows::{self, decode_number, decode_optional, put_optional};
use crate::broker::state::{BridgeRules, Context, Rules, State};
use crate::config::{Config, HistoryRule, Limits, Sessions, SlowConsumer};
use crate::log::codec::{Decoder, Encode, Malformed};

/// Starts the settings of format 2. Format 1 starts with a varint, and never pads one like this.
pub const FORMAT_2: [u8; 2] = [0x80, 0x00];
/// Starts the list of bridges.
const HAS_BRIDGES: u8 = 1;
/// What `sessions.max_backlog` was in format 1 unless it was set.
const FORMAT_1_MAX_BACKLOG: u64 = 1_000_000;

const POLICIES: [SlowConsumer; 3] = [
    SlowConsumer::Drop,
    SlowConsumer::Disconnect,
    SlowConsumer::Backpressure,
];

#[derive(Clone)]
pub struct Settings {
    /// Only some of the limits are shared.
    pub rules: Rules,
    /// Whether the node was started with `--apply-settings`.
    pub(super) is_imposed: bool,
}

/// The shared settings that a reload can change.
#[derive(Clone, Copy)]
pub enum SharedPart {
    Acl,
    History,
    Bridges,
}

/// The limits that both formats share, in their order.
fn shared_limits(limits: &mut Limits) -> [(&'static str, &mut usize); 7] {
    [
        ("limits.max_topic_levels", &mut limits.max_topic_levels),
        ("limits.max_subscriptions", &mut limits.max_subscriptions),
        ("limits.max_sessions", &mut limits.max_sessions),
        ("limits.max_retained", &mut limits.max_retained),
        ("limits.max_retained_bytes", &mut limits.max_retained_bytes),
        ("limits.max_keys", &mut limits.max_keys),
        ("limits.max_key_bytes", &mut limits.max_key_bytes),
    ]
}

/// The limits on memory, which format 1 did not have, in their order.
fn memory_limits(limits: &mut Limits) -> [(&'static str, &mut usize); 3] {
    [
        ("limits.max_backlog_memory", &mut limits.max_backlog_memory),
        ("limits.max_session_size", &mut limits.max_session_size),
        ("limits.max_session_memory", &mut limits.max_session_memory),
    ]
}

/// Whether the policy is that of a broker with an `[auth]` table.
pub fn has_auth(policy: &Policy) -> bool {
    policy.anonymous_identity() != Some(Identity::Open)
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

fn decode_filters(input: &mut Decoder<'_>) -> Result<Vec<String>, Malformed> {
    input.list(|it| it.str().map(str::to_owned))
}

fn decode_rule(input: &mut Decoder<'_>) -> Result<HistoryRule, Malformed> {
    Ok(HistoryRule {
        topics: Some(decode_filters(input)?)
            .filter(|it| !it.is_empty())
            .ok_or(Malformed)?,
        max_size: decode_optional(input)?,
        max_age: decode_optional(input)?.map(Duration::from_millis),
    })
}

impl Settings {
    pub fn new(config: &Config, policy: Arc<Policy>) -> Self {
        Self {
            rules: Rules::new(config, policy),
            is_imposed: config.apply_settings,
        }
    }

    pub(super) fn in_force(state: &State) -> Self {
        Self {
            rules: state.rules().clone(),
            is_imposed: false,
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let (history, sessions) = (&self.rules.history, &self.rules.sessions);
        let mut out = FORMAT_2.to_vec();
        for filters in [&history.topics, &history.exclude] {
            out.put_varint(filters.len() as u64);
            filters.iter().for_each(|filter| out.put_str(filter));
        }
        put_optional(&mut out, sessions.max_backlog);
        let policy = POLICIES.iter().position(|&it| it == sessions.overflow());
        out.put_u8(policy.expect("all are listed") as u8);
        out.put_varint(millis(sessions.restart_grace));
        for (_, limit) in shared_limits(&mut self.rules.limits.clone()) {
            out.put_varint(*limit as u64);
        }
        out.put_varint(history.max_size);
        out.put_varint(millis(history.max_age));
        out.put_list(&history.rules, |out, rule| {
            out.put_list(&rule.topics, |out, filter| out.put_str(filter));
            put_optional(out, rule.max_size);
            put_optional(out, rule.max_age.map(millis));
        });
        put_optional(&mut out, sessions.max_absence.map(millis));
        out.put_varint(sessions.max_inflight.into());
        put_optional(&mut out, self.rules.limits.max_payload_size);
        for (_, limit) in memory_limits(&mut self.rules.limits.clone()) {
            out.put_varint(*limit as u64);
        }
        // The JSON starts with a bracket, so the list can be left out where there are no bridges.
        if !self.rules.bridges.is_empty() {
            out.put_u8(HAS_BRIDGES);
            out.put_list(&self.rules.bridges, |out, bridge| bridge.encode(out));
        }
        self.rules.policy.encode_rules(&mut out);
        out
    }

    /// Replaces all that `encoded` holds, in either format.
    pub fn overlay(mut self, encoded: &[u8]) -> Result<Self, Malformed> {
        let format_2 = encoded.strip_prefix(&FORMAT_2);
        let input = &mut Decoder::new(format_2.unwrap_or(encoded));
        let (history, sessions, limits) = (
            &mut self.rules.history,
            &mut self.rules.sessions,
            &mut self.rules.limits,
        );
        history.topics = decode_filters(input)?;
        history.exclude = decode_filters(input)?;
        sessions.max_backlog = decode_optional(input)?;
        let policy = *POLICIES.get(usize::from(input.u8()?)).ok_or(Malformed)?;
        sessions.slow_consumer = sessions.max_backlog.and(Some(policy));
        sessions.restart_grace = Duration::from_millis(input.varint()?);
        for (_, limit) in shared_limits(limits) {
            *limit = decode_number(input)?;
        }
        if format_2.is_some() {
            history.max_size = input.varint()?;
            history.max_age = Duration::from_millis(input.varint()?);
            history.rules = input.list(decode_rule)?;
            sessions.max_absence = decode_optional(input)?.map(Duration::from_millis);
            sessions.max_inflight = decode_number(input)?;
            limits.max_payload_size = decode_optional(input)?;
            for (_, limit) in memory_limits(limits) {
                *limit = decode_number(input)?;
            }
        } else {
            // Entries of that time were applied without these limits, whatever this node's files say.
            history.rules.clear();
            sessions.max_absence = None;
            sessions.max_inflight = Sessions::default().max_inflight;
            limits.max_payload_size = None;
            for (_, limit) in memory_limits(limits) {
                *limit = usize::MAX;
            }
        }
        self.rules.bridges = match input.clone().u8()? {
            HAS_BRIDGES => input.u8().and_then(|_| input.list(BridgeRules::decode))?,
            _ => Vec::new(),
        };
        self.rules.is_format_1 = format_2.is_none();
        self.rules.policy = Arc::new(Policy::decode_rules(input.rest()).ok_or(Malformed)?);
        Ok(self)
    }

    /// Completes settings of format 1 from those of the first node to be upgraded.
    ///
    /// That node may be a stray, so nothing is taken from it that would remove more than before.
    /// History was already trimmed by the tightest node's limits.
    pub(super) fn upgrade(mut self, first: &Self) -> Self {
        self.rules.history.max_size = first.rules.history.max_size;
        self.rules.history.max_age = first.rules.history.max_age;
        let (limits, defaults) = (&mut self.rules.limits, Limits::default());
        limits.max_backlog_memory = defaults.max_backlog_memory;
        limits.max_session_size = defaults
            .max_session_size
            .max(first.rules.limits.max_session_size);
        limits.max_session_memory = defaults
            .max_session_memory
            .max(first.rules.limits.max_session_memory);
        let was_default = self.rules.sessions.max_backlog == Some(FORMAT_1_MAX_BACKLOG)
            && self.rules.sessions.overflow() == SlowConsumer::Drop;
        if was_default && first.rules.sessions.max_backlog.is_none() {
            (
                self.rules.sessions.max_backlog,
                self.rules.sessions.slow_consumer,
            ) = (None, None);
        }
        self
    }

    /// Every shared key but those of `[auth]`, with its value as a person would read it.
    fn values(&self) -> Vec<(&'static str, String)> {
        let (history, sessions, limits) = (
            &self.rules.history,
            &self.rules.sessions,
            &self.rules.limits,
        );
        let size = |bytes: u64| format!("{} ({bytes})", ByteSize(bytes));
        let time = |duration: Duration| format!("{duration:?}");
        let optional = |value: Option<String>| value.unwrap_or_else(|| "not set".to_owned());
        let max_backlog = optional(sessions.max_backlog.map(|it| it.to_string()));
        let slow_consumer = format!("{:?}", sessions.overflow()).to_lowercase();
        let max_absence = optional(sessions.max_absence.map(time));
        let max_payload_size = optional(limits.max_payload_size.map(size));

        let rules = history.rules.iter().map(|rule| {
            let (max_size, max_age) = (rule.max_size.map(size), rule.max_age.map(time));
            let (max_size, max_age) = (optional(max_size), optional(max_age));
            format!(
                "{:?} with max_size {max_size} and max_age {max_age}",
                rule.topics
            )
        });
        let mut values = vec![
            ("history.topics", format!("{:?}", history.topics)),
            ("history.exclude", format!("{:?}", history.exclude)),
            ("history.max_size", size(history.max_size)),
            ("history.max_age", time(history.max_age)),
            (
                "history.rule",
                format!("[{}]", Vec::from_iter(rules).join(", ")),
            ),
            ("sessions.max_backlog", max_backlog),
            ("sessions.slow_consumer", slow_consumer),
            ("sessions.max_absence", max_absence),
            ("sessions.max_inflight", sessions.max_inflight.to_string()),
            ("sessions.restart_grace", time(sessions.restart_grace)),
            ("limits.max_payload_size", max_payload_size),
        ];
        let mut limits = limits.clone();
        values.extend(memory_limits(&mut limits).map(|(key, limit)| (key, size(*limit as u64))));
        values.extend(shared_limits(&mut limits).map(|(key, limit)| (key, limit.to_string())));
        values
    }

    pub(super) fn agrees_on(&self, part: SharedPart, other: &Self) -> bool {
        let [own, other] = [self, other].map(|settings| {
            let mut out = Vec::new();
            match part {
                SharedPart::Acl => settings.rules.policy.encode_rules(&mut out),
                SharedPart::Bridges => {
                    out.put_list(&settings.rules.bridges, |out, it| it.encode(out))
                }
                SharedPart::History => {
                    let values = settings.values().into_iter();
                    let values = values.filter(|(key, _)| key.starts_with("history."));
                    values.for_each(|(_, value)| out.put_str(&value));
                }
            }
            out
        });
        own == other
    }

    /// Says how this node's settings differ from the cluster's.
    pub(super) fn differences(&self, cluster: &Self) -> Vec<String> {
        let pairs = self.values().into_iter().zip(cluster.values());
        let mut differences: Vec<_> = (pairs.filter(|(own, shared)| own != shared))
            .map(|((key, own), (_, shared))| {
                format!("{key} is {own} here and {shared} in the cluster")
            })
            .collect();
        if !self.agrees_on(SharedPart::Bridges, cluster) {
            differences
                .push("a [[bridge]] is not the cluster's, so this node does not run it".to_owned());
        }
        if !self.agrees_on(SharedPart::Acl, cluster) {
            differences.push("the ACL or auth.admins is not the cluster's".to_owned());
        }
        differences
    }
}

impl ClusterState {
    /// Puts settings of either format in force, and stores them.
    pub(super) fn adopt_settings(
        &mut self,
        state: &mut State,
        cx: &mut Context<'_>,
        encoded: &[u8],
    ) -> Result<(), Malformed> {
        let settings = Settings::in_force(state).overlay(encoded)?;
        cx.journal.put(rows::BROKER, rows::SETTINGS, encoded);
        (self.settings, self.settings_digest) = (encoded.to_vec(), digest(&[encoded]));
        state.set_rules(cx, settings.rules);
        Ok(())
    }
}
