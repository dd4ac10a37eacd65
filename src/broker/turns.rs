//! What waits, so that work which is done in turns can end and others are served meanwhile.

use super::state::{turn_work, work_of_filters};
use super::{ConnectionKey, Core};
use crate::api::REQUEST_PREFIX;
use crate::mqtt::{Packet, Publish, QoS};

impl Core {
    /// Whether `tick` has more than a turn's work, so that the driver should serve others after it.
    pub fn has_turns_waiting(&self) -> bool {
        self.state.is_sweeping() || self.delivery.has_departures()
    }

    /// Whether a connection's input must stop at this packet, as it does while the disk is behind.
    #[inline]
    pub(super) fn holds_back(&self, key: ConnectionKey, packet: &Packet<'_>) -> bool {
        let may_hold = self.is_drafting || self.order.is_busy() || self.state.store().is_sweeping();
        let are_many = |filters| self.order.is_busy() && work_of_filters(filters) > 0;
        may_hold
            && match packet {
                Packet::Publish(publish) => self.must_wait(key, publish),
                Packet::Subscribe(it) => are_many(it.filters.len()),
                Packet::Unsubscribe(it) => are_many(it.filters.len()),
                _ => false,
            }
    }

    #[cold]
    fn must_wait(&self, key: ConnectionKey, publish: &Publish<'_>) -> bool {
        let Some(topic) = self.delivery.topic_of(key, publish) else {
            return false;
        };
        if let Some(op) = topic.strip_prefix(REQUEST_PREFIX) {
            return self.view().awaits_sweep(op, publish.payload);
        }
        let work = self.state.work_of_publish(topic);
        // A message for that many backlogs would leave them all for the checkpoint's mark to store.
        let undoes_draft = self.is_drafting && publish.qos > QoS::AtMostOnce && work >= turn_work();
        undoes_draft || work > 0 && self.order.is_busy()
    }
}
