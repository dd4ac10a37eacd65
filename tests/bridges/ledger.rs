//! Numbered messages, and the check of what has become of them on the other side.

use crate::support::*;

/// Its payloads are 0, 1, 2 and so on, as text.
pub struct Ledger {
    topic: &'static str,
    pub written: usize,
}

impl Ledger {
    pub fn on(topic: &'static str) -> Self {
        Self { topic, written: 0 }
    }

    /// Publishes the next numbers, and returns once the broker has promised to keep them. The first
    /// half goes at QoS 0, which the acknowledgements of the second half cover.
    #[track_caller]
    pub fn write(&mut self, client: &mut Client, count: usize) {
        self.write_at(client, count / 2, 0);
        self.write_at(client, count - count / 2, 1);
    }

    #[track_caller]
    pub fn write_at(&mut self, client: &mut Client, count: usize, qos: u8) {
        let numbers = self.written..self.written + count;
        client.publish_all(self.topic, numbers.map(|it| it.to_string()), qos);
        self.written += count;
    }

    /// What a subscriber gets, up to the first copy of the last number.
    #[track_caller]
    pub fn read(&self, subscriber: &mut Client) -> Vec<usize> {
        let mut numbers = Vec::new();
        while numbers.last() != Some(&(self.written - 1)) {
            numbers.push(subscriber.receive().text().parse().unwrap());
        }
        numbers
    }

    /// Likewise from the start of a broker's history, where the topic may have another name.
    #[track_caller]
    pub fn replay(&self, broker: &Broker, topic: &str) -> Vec<usize> {
        let mut reader = broker.client("auditor");
        reader.subscribe(&format!("$replay/earliest/{topic}"), 1);
        self.read(&mut reader)
    }

    #[track_caller]
    pub fn assert_exactly_once(&self, found: &[usize]) {
        let wrong = found.iter().enumerate().find(|&(due, &it)| it != due);
        assert_eq!(wrong, None, "(due, found) on {}", self.topic);
        assert_eq!(found.len(), self.written, "on {}", self.topic);
    }

    /// The first copies must still be in order.
    #[track_caller]
    pub fn assert_at_least_once(&self, found: &[usize]) {
        let mut due = 0;
        for &number in found {
            assert!(number <= due, "{number} before {due} on {}", self.topic);
            due = due.max(number + 1);
        }
        assert_eq!(due, self.written, "on {}", self.topic);
    }
}
