//! What must hold between any two commands. Debug builds check it at every checkpoint and recovery.

use super::expiry::Deadline;
use super::session_memory::subscription_size;
use super::{State, is_shared};
use crate::log::Offset;

impl State {
    pub(super) fn assert_invariants(&self, head: Offset) {
        assert!(
            self.follow_ups.is_empty(),
            "a command finishes its follow-ups"
        );
        assert_eq!(self.clients.len(), self.sessions.len());
        let linked = self.sessions.values().filter(|it| it.link.is_some());
        assert_eq!(linked.count(), self.links.values().sum::<usize>());
        assert_eq!(self.consumer_numbers.len(), self.consumers.len());
        assert!(
            self.groups
                .values()
                .all(|&key| self.consumers.contains_key(key))
        );
        assert_eq!(self.session_memory, self.count_session_memory());
        self.assert_sessions();
        self.assert_users();
        self.assert_consumers(head);

        let sessions = self.sessions.iter();
        let sessions = sessions
            .filter_map(|(key, it)| Some((it.deadline?, Deadline::Session(it.number, key))));
        let wills =
            (self.wills.iter()).filter_map(|(id, it)| Some((it.due?, Deadline::Will(id.clone()))));
        assert!(
            self.deadlines == sessions.chain(wills).collect(),
            "every deadline has one owner"
        );
    }

    fn assert_sessions(&self) {
        let (mut durable, mut subscriptions) = (0, 0);
        for (key, session) in &self.sessions {
            durable += usize::from(session.is_durable);
            subscriptions += session.subscriptions.len();
            assert_eq!(self.clients[&session.client_id], key);
            assert_eq!(
                self.session_numbered(session.number),
                session.is_stored.then_some(key)
            );
            assert!(
                session.number <= self.last_number,
                "no number is used again"
            );
            assert!(session.is_stored || !session.is_durable);
            assert!(
                session.link.is_none() || session.deadline.is_none(),
                "a connected session does not end"
            );
            let sizes = (session.subscriptions.iter())
                .map(|(name, it)| subscription_size(name, it.consumer.is_some()));
            assert_eq!(session.subscription_bytes, sizes.sum::<usize>());
            let of_subscriptions = session.subscriptions.values().filter_map(|it| it.consumer);
            assert_eq!(of_subscriptions.count(), session.consumers.len());
        }
        assert_eq!(
            (durable, subscriptions),
            (self.durable_sessions, self.subscriptions)
        );
    }

    fn assert_consumers(&self, head: Offset) {
        for (key, consumer) in &self.consumers {
            assert_eq!(self.consumer_numbers[&consumer.number], key);
            assert!(
                is_shared(&consumer.name) || consumer.members.len() <= 1,
                "a replay has one member"
            );
            let members = consumer.members.iter().map(|&(it, _)| &self.sessions[it]);
            assert!(members.clone().map(|it| it.number).is_sorted());
            for member in members {
                assert_eq!(member.subscriptions[&consumer.name].consumer, Some(key));
                assert!(consumer.is_stored || !member.is_stored);
            }
            for offset in consumer.assigned.keys() {
                let is_elsewhere =
                    consumer.requeued.contains_key(offset) || consumer.parked.contains(offset);
                assert!(!is_elsewhere, "a message is with one member or with none");
            }
            if let Some(standing) = &consumer.standing {
                assert!(consumer.is_stored && consumer.is_plain());
                assert!(
                    standing.failures().keys().all(|&it| consumer.holds(it)),
                    "a failure is forgotten with its message"
                );
            }
            if let Some(cursor) = &consumer.cursor {
                assert!(cursor.position.offset(head) <= head);
                assert!(
                    cursor.is_placed() || !cursor.position.is_live,
                    "a cursor is placed before it moves"
                );
            }
        }
    }
}
