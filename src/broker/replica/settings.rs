//! The settings that decide what a command does, and so must be the same on every node.
//!
//! A node brings its own when it starts or reloads its files, and from that entry on they hold for all.

use std::sync::Arc;
use std::time::Duration;

use super::Notice;
use crate::auth::Policy;
use crate::broker::Core;

use crate::broker::rows::{self, decode_number};
use crate::config::{self, Config, Limits, Sessions, SlowConsumer};
use crate::log::codec::{Decoder, Encode, Malformed};

const POLICIES: [SlowConsumer; 3] = [
    SlowConsumer::Drop,
    SlowConsumer::Disconnect,
    SlowConsumer::Backpressure,
];

pub struct Settings {
    history: config::History,
    sessions: Sessions,
    limits: Limits,
    policy: Arc<Policy>,
}

fn shared_limits(limits: &mut Limits) -> [&mut usize; 7] {
    [
        &mut limits.max_topic_levels,
        &mut limits.max_subscriptions,
        &mut limits.max_sessions,
        &mut limits.max_retained,
        &mut limits.max_retained_bytes,
        &mut limits.max_keys,
        &mut limits.max_key_bytes,
    ]
}

impl Settings {
    pub fn new(config: &Config, policy: Arc<Policy>) -> Self {
        Self {
            history: config.history.clone(),
            sessions: config.sessions.clone(),
            limits: config.limits.clone(),
            policy,
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        for filters in [&self.history.topics, &self.history.exclude] {
            out.put_varint(filters.len() as u64);
            filters.iter().for_each(|filter| out.put_str(filter));
        }
        out.put_varint(self.sessions.backlog_limit());
        let policy = POLICIES
            .iter()
            .position(|&it| it == self.sessions.overflow());
        out.put_u8(policy.expect("all are listed") as u8);
        out.put_varint(self.sessions.restart_grace.as_millis() as u64);
        for limit in shared_limits(&mut self.limits.clone()) {
            out.put_varint(*limit as u64);
        }
        self.policy.encode_rules(&mut out);
        out
    }
}

fn decode_filters(input: &mut Decoder<'_>) -> Result<Vec<String>, Malformed> {
    (0..input.varint()?)
        .map(|_| input.str().map(str::to_owned))
        .collect()
}

impl Core {
    pub(in crate::broker) fn adopt_settings(&mut self, encoded: &[u8]) -> Result<(), Malformed> {
        let input = &mut Decoder::new(encoded);
        let history = config::History {
            topics: decode_filters(input)?,
            exclude: decode_filters(input)?,
            ..self.history
        };
        self.set_history(history);
        self.session_rules = Sessions {
            max_backlog: Some(input.varint()?),
            slow_consumer: Some(*POLICIES.get(usize::from(input.u8()?)).ok_or(Malformed)?),
            restart_grace: Duration::from_millis(input.varint()?),
            ..self.session_rules
        };
        for limit in shared_limits(&mut self.limits) {
            *limit = decode_number(input)?;
        }
        self.store.set_limits(&self.limits);
        self.policy = Arc::new(Policy::decode_rules(input.rest()).ok_or(Malformed)?);
        self.journal.put(rows::BROKER, rows::SETTINGS, encoded);
        self.membership.settings = encoded.to_vec();
        self.renew_rights();
        Ok(())
    }

    pub(super) fn apply_settings(&mut self, node: &str, encoded: &[u8]) -> Result<(), Malformed> {
        let replica = self.replica();
        if replica.settings.encode() == encoded {
            replica.has_new_settings &= !replica.is_applying_own;
        } else if self.is_member() {
            tracing::warn!(
                ?node,
                "a node has brought settings or an ACL that differ from this node's files, \
                 and they now hold for the whole cluster"
            );
        }
        self.adopt_settings(encoded)
    }

    /// This node has reloaded its files.
    pub(in crate::broker) fn share_policy(&mut self, policy: Arc<Policy>) {
        let settings = &mut self.replica().settings;
        let before = settings.encode();
        let earlier = std::mem::replace(&mut settings.policy, policy);
        let encoded = settings.encode();
        if encoded == before && encoded == self.membership.settings {
            return;
        }
        if self.replica().standing.incarnation == 0
            || self.notify(Notice::Configure { settings: &encoded })
        {
            self.replica().has_new_settings = true;
        } else {
            tracing::error!("the ACL is larger than NATS's max_payload, so the old one stays");
            self.replica().settings.policy = earlier;
        }
    }
}
