//! A peer in memory that takes batches whole, as a database or a webhook does, behind the real sender.

use std::collections::BTreeMap;

use super::driver::{Driver, Running};
use crate::bridge::{LinkFault, PeerMemory, Verdict};
use crate::broker::tests::rig::Rig;
use crate::config::BridgeConfig;
use crate::mqtt::bridge::Bookmark;
use crate::runtime::Attempt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    pub bookmark: Bookmark,
    pub offset: Option<u64>,
    pub topic: String,
    pub payload: String,
    pub retain: bool,
    pub expiry: Option<u32>,
}

/// What the peer does with a batch. With `Err` it hangs up.
pub type Judge = Box<dyn FnMut(&[Row]) -> Result<Verdict, ()>>;

pub struct Sink {
    pub driver: Driver<Option<SinkConnection>>,
    pub keeps_position: bool,
    pub bookmark: Option<Bookmark>,
    pub rows: Vec<Row>,
    pub judge: Judge,
    pub batch_size: usize,
    /// How many batches it has been sent.
    pub batches: usize,
}

pub struct SinkConnection {
    /// The bookmark as this connection last read or wrote it.
    known: Option<Bookmark>,
    batch: Vec<Row>,
    verdict: Option<Verdict>,
}

impl Sink {
    pub fn new(config: &BridgeConfig, keeps_position: bool) -> Self {
        Self {
            driver: Driver::new(config),
            keeps_position,
            bookmark: None,
            rows: Vec::new(),
            judge: Box::new(|_| Ok(Verdict::Accepted)),
            batch_size: 100,
            batches: 0,
        }
    }

    pub fn payloads(&self) -> Vec<&str> {
        self.rows.iter().map(|it| &*it.payload).collect()
    }

    /// How often it has each payload.
    pub fn counts(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        (self.payloads().into_iter()).for_each(|it| *counts.entry(it).or_default() += 1);
        counts
    }

    /// Ends a node's connection, whatever it has in flight.
    pub fn cut(&mut self, node: usize, rig: &mut Rig) {
        if let Some(running) = self.driver.on(node, rig) {
            running.fail(rig, &LinkFault::new("cut"));
        }
    }

    /// Connects, sends, commits or settles, whichever is next. Returns false if it has to wait.
    pub fn step(&mut self, node: usize, rig: &mut Rig) -> bool {
        let Some(running) = self.driver.on(node, rig) else {
            return false;
        };
        let Running { sender, link, .. } = running;
        let Some(connection) = link else {
            if !running.may_connect(rig) {
                return false;
            }
            let memory = match self.keeps_position {
                true => PeerMemory::Bookmark(self.bookmark),
                false => PeerMemory::Nothing,
            };
            running.sender.connected(rig.core(), memory);
            running.link = Some(SinkConnection {
                known: self.bookmark,
                batch: Vec::new(),
                verdict: None,
            });
            return true;
        };
        if let Some(verdict) = connection.verdict.take() {
            sender.settle(std::mem::take(&mut connection.batch).len(), verdict);
        } else if let Some(last) = connection.batch.last() {
            self.batches += 1;
            match (self.judge)(&connection.batch) {
                _ if connection.known != self.bookmark => {
                    running.fail(rig, &LinkFault::new("another connection has written"));
                }
                Err(()) => running.fail(rig, &LinkFault::hung_up("hung up")),
                Ok(verdict) => {
                    if verdict == Verdict::Accepted {
                        self.bookmark = Some(last.bookmark).filter(|_| self.keeps_position);
                        self.rows.extend_from_slice(&connection.batch);
                    }
                    (connection.known, connection.verdict) = (self.bookmark, Some(verdict));
                }
            }
        } else {
            let parcel = match sender.poll(rig.core(), self.batch_size) {
                Attempt::Done(parcel) => parcel,
                attempt => return matches!(attempt, Attempt::Retry(0)),
            };
            connection.batch.extend(parcel.iter().map(|it| Row {
                bookmark: it.bookmark,
                offset: it.offset,
                topic: it.topic.into(),
                payload: String::from_utf8_lossy(it.payload).into(),
                retain: it.retain,
                expiry: it.expiry,
            }));
        }
        true
    }

    /// Runs a lone broker and its bridge until neither can go on without time passing.
    pub fn settle(&mut self, rig: &mut Rig) {
        while self.step(0, rig) || rig.settle() {}
    }

    pub fn advance(&mut self, rig: &mut Rig, ms: u64) {
        for _ in 0..ms / 50 {
            self.settle(rig);
            rig.skip(50);
        }
        self.settle(rig);
    }
}
