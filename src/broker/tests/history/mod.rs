//! `history/*`, and how reads share the disk.

mod model;
mod ops;
mod turns;

use serde_json::Value;

use super::client::{clean, message};
use super::rig::{Link, Rig};

impl Rig {
    /// Publishes at QoS 0 without waiting for each, and has it all written.
    fn fill(&mut self, messages: impl IntoIterator<Item = (String, String)>) {
        let link = self.connect(&clean("filler"));
        for (count, (topic, payload)) in messages.into_iter().enumerate() {
            self.put_publish(link, message(&topic, &payload, 0));
            if count % 64 == 0 {
                self.settle();
            }
        }
        self.disconnect(link);
        self.flush();
    }

    /// Makes a request from a new client with this id, which gets the reply on a topic of that name.
    fn ask(&mut self, client_id: &str, op: &str, mut fields: Value) -> Link {
        let link = self.subscriber(&clean(client_id), client_id, 0);
        fields["replyTo"] = client_id.into();
        let (topic, payload) = (format!("$request/{op}"), fields.to_string());
        self.put_publish(link, message(&topic, &payload, 0));
        self.settle();
        link
    }

    fn reply_to(&mut self, link: Link) -> Option<Value> {
        (self.payloads(link).pop()).map(|reply| serde_json::from_str(&reply).unwrap())
    }
}

/// One member of each item of a reply's list.
fn column<'a>(list: &'a Value, member: &str) -> Vec<&'a Value> {
    Vec::from_iter(list.as_array().unwrap().iter().map(|it| &it[member]))
}

/// Text that does not compress, so that history fills as its size says.
fn noise(rng: &mut fastrand::Rng, len: usize) -> String {
    std::iter::repeat_with(|| rng.alphanumeric())
        .take(len)
        .collect()
}
