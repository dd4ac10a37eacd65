//! The messages that have been sent and await their verdict, which the bridge takes in order only.

use std::collections::VecDeque;

use crate::bridge::Verdict;
use crate::client::mqtt::explain;
use crate::mqtt::Reason;

/// Packet ids run from 1 to this.
const IDS: usize = u16::MAX as usize;

/// Its messages have consecutive packet ids, those that were not sent included.
pub(super) struct SendWindow {
    capacity: usize,
    /// The packet id of the oldest message, less one.
    start: usize,
    verdicts: VecDeque<Option<Verdict>>,
}

impl SendWindow {
    pub(super) fn new(capacity: u16) -> Self {
        Self {
            capacity: capacity.into(),
            start: 0,
            verdicts: VecDeque::new(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.verdicts.len()
    }

    pub(super) fn room(&self) -> usize {
        self.capacity - self.len()
    }

    /// Adds a message, with its verdict if it is not to be sent, and returns its packet id.
    #[inline]
    pub(super) fn push(&mut self, verdict: Option<Verdict>) -> u16 {
        let id = (self.start + self.len()) % IDS + 1;
        self.verdicts.push_back(verdict);
        id as u16
    }

    /// Takes a PUBACK. One for no message that is waiting is passed over.
    #[inline]
    pub(super) fn acknowledge(&mut self, packet_id: u16, reason: Reason, why: Option<&str>) {
        let index = (usize::from(packet_id) + IDS - 1 - self.start) % IDS;
        if let Some(waiting @ None) = self.verdicts.get_mut(index) {
            *waiting = Some(verdict(reason, why));
        }
    }

    /// Accepts every message that is waiting, as at QoS 0 once they are written.
    pub(super) fn accept_all(&mut self) {
        for verdict in &mut self.verdicts {
            verdict.get_or_insert(Verdict::Accepted);
        }
    }

    /// Removes a run of accepted messages from the front, or one that has another verdict.
    pub(super) fn take_settled(&mut self) -> Option<(usize, Verdict)> {
        let is_accepted = |it: &&Option<_>| matches!(it, Some(Verdict::Accepted));
        let count = self.verdicts.iter().take_while(is_accepted).count().max(1);
        let verdict = self.verdicts.front_mut()?.take()?;
        self.verdicts.drain(..count);
        self.start = (self.start + count) % IDS;
        Some((count, verdict))
    }
}

/// Whether a peer that gives this reason would never take the message, whatever its state.
pub(super) fn blames_the_message(reason: Reason) -> bool {
    matches!(
        reason,
        Reason::TOPIC_NAME_INVALID | Reason::PACKET_TOO_LARGE | Reason::PAYLOAD_FORMAT_INVALID
    )
}

#[inline]
fn verdict(reason: Reason, why: Option<&str>) -> Verdict {
    match reason {
        _ if !reason.is_failure() => Verdict::Accepted,
        _ if blames_the_message(reason) => Verdict::Refused(explain(reason, why)),
        Reason::NOT_AUTHORIZED => Verdict::Forbidden(explain(reason, why)),
        _ => Verdict::Busy(explain(reason, why)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn verdicts_leave_in_order_however_they_come_and_ids_wrap() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut window = SendWindow::new(1000);
        let (mut sent, mut settled, mut waiting) = (0, 0, Vec::new());
        while settled < 2 * IDS {
            for _ in 0..window.room() {
                let id = window.push(None);
                assert_eq!(usize::from(id), sent % IDS + 1);
                waiting.push((id, sent % 97 == 0));
                sent += 1;
            }
            random.shuffle(&mut waiting);
            for (id, is_refused) in waiting.split_off(waiting.len() / 4) {
                let reason = Reason(if is_refused { 0x99 } else { 0x10 });
                window.acknowledge(id, reason, None);
                window.acknowledge(id, Reason::QUOTA_EXCEEDED, None);
            }
            while let Some((count, verdict)) = window.take_settled() {
                for number in settled..settled + count {
                    match verdict {
                        Verdict::Refused(_) => assert_eq!((count, number % 97), (1, 0)),
                        _ => assert!(matches!(verdict, Verdict::Accepted) && number % 97 != 0),
                    }
                }
                settled += count;
            }
            assert!(waiting.len() <= window.len());
        }
    }
}
