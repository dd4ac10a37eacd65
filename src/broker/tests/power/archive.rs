//! A bridge to a peer that stores positions, which must end up with all of history exactly once.

use std::collections::BTreeMap;

use super::erasures::is_erasable;
use crate::broker::tests::bridges::{Sink, bridge_for};
use crate::broker::tests::rig::Rig;
use crate::broker::tests::stream::{advance_all, settle_all};

pub struct Archive(pub Sink);

impl Archive {
    /// Gives every node the bridge.
    pub fn new(rigs: &mut [Rig]) -> Self {
        let bridge = bridge_for(&["t/#", "+/1/#"]);
        (rigs.iter_mut()).for_each(|rig| rig.config.bridges = vec![bridge.clone()]);
        let mut sink = Sink::new(&bridge, true);
        sink.batch_size = 3;
        Self(sink)
    }

    /// Returns how many messages have crossed.
    pub fn judge(&mut self, rigs: &mut [Rig]) -> u64 {
        // A pause may be running, and in a cluster the bridge may have to move first.
        for _ in 0..15 {
            while (rigs.iter_mut().enumerate())
                .fold(false, |any, (at, it)| self.0.step(at, it) | any)
            {
                settle_all(rigs);
            }
            advance_all(rigs, 1000);
        }
        let rows = &self.0.rows;
        assert!(
            rows.is_sorted_by(|a, b| a.offset < b.offset),
            "the bridge has repeated a message"
        );
        let is_judged = |topic: &str| topic.starts_with("t/") && !is_erasable(topic);
        let archived = (rows.iter().filter(|it| is_judged(&it.topic)))
            .map(|it| (it.offset.unwrap(), it.payload.as_bytes()));
        let logged = (rigs[0].history.iter().filter(|it| is_judged(&it.1.topic)))
            .map(|(&offset, it)| (offset, &*it.payload));
        assert_eq!(BTreeMap::from_iter(archived), BTreeMap::from_iter(logged));
        assert!(
            rigs[0]
                .core()
                .gauges()
                .bridges
                .iter()
                .all(|it| it.pending == 0)
        );
        rows.len() as u64
    }
}
