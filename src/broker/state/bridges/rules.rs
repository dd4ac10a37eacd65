//! The part of a `[[bridge]]` that decides what commands do.

use aws_lc_rs::digest::{Context, SHA256};

use crate::config::{BridgeConfig, TargetConfig};
use crate::mqtt::position::Position;

/// What the state needs of a `[[bridge]]`. It is shared in a cluster, and so has no secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BridgeRules {
    pub name: String,
    /// They are sorted, and each is here once.
    pub filters: Vec<String>,
    pub from: Position,
    /// A hash of where it sends to, and as whom.
    pub peer: u64,
    /// A hash of how it maps topics.
    pub mapping: u64,
}

impl BridgeRules {
    pub fn of(config: &BridgeConfig) -> Self {
        let mut filters = Vec::from_iter(config.out.iter().map(|it| it.source_filter.clone()));
        filters.sort_unstable();
        filters.dedup();
        let mut peer = vec![config.user.clone().unwrap_or_default()];
        // A URL shows only its host and port. A webhook's path may be a secret, but a database's is its name.
        peer.extend(config.urls.iter().map(ToString::to_string));
        if let TargetConfig::Postgres { table } = &config.target {
            peer.extend(config.urls.iter().map(|it| it.expose().path().to_owned()));
            peer.push(table.clone());
        }
        let rules = config.out.iter().chain(config.inward());
        let mapping = Vec::from_iter(rules.flat_map(|it| it.parts().map(str::as_bytes)));
        Self {
            name: config.name.clone(),
            filters,
            from: config.from,
            peer: hash_of(&Vec::from_iter(peer.iter().map(String::as_bytes))),
            mapping: hash_of(&mapping),
        }
    }
}

/// The first 64 bits of a SHA-256, over parts that cannot run into each other.
pub fn hash_of(parts: &[&[u8]]) -> u64 {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&(part.len() as u64).to_be_bytes());
        context.update(part);
    }
    let digest = context.finish();
    u64::from_be_bytes(*digest.as_ref().first_chunk().expect("it has 32 bytes"))
}
