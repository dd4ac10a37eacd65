//! What a client leaves behind: its will goes out once, and its ephemeral key is deleted once.

use crate::broker::tests::rig::Rig;

/// One for each connection of a testator. The index is its client id and its will's payload.
#[derive(Default)]
pub struct Estates(Vec<Estate>);

#[derive(Default)]
struct Estate {
    is_accepted: bool,
    /// The client sent DISCONNECT, which may not have arrived.
    is_withdrawn: bool,
}

impl Estates {
    pub fn open(&mut self) -> usize {
        self.0.push(Estate::default());
        self.0.len() - 1
    }

    pub fn accept(&mut self, index: usize) {
        self.0[index].is_accepted = true;
    }

    pub fn withdraw_will(&mut self, index: usize) {
        self.0[index].is_withdrawn = true;
    }

    /// Once every keepalive and grace has run out. Returns how many wills were published.
    pub fn judge(&self, rig: &mut Rig) -> u64 {
        assert_eq!(rig.look("$kv/e/#"), [], "an ephemeral key is still there");
        let on = |topic: String| rig.history.values().filter(move |it| it.topic == topic);
        for (index, estate) in self.0.iter().enumerate() {
            let name = index.to_string();
            let wills = on("estates".into()).filter(|it| it.payload == name.as_bytes());
            let least = usize::from(estate.is_accepted && !estate.is_withdrawn);
            let count = wills.count();
            assert!((least..=1).contains(&count), "{count} wills of {name}");

            let deletions = on(format!("$kv/e/{name}")).map(|it| it.payload.is_empty());
            let deletions = Vec::from_iter(deletions);
            assert!(
                matches!(deletions[..], [] | [false, true]),
                "key {name}: {deletions:?}"
            );
        }
        on("estates".into()).count() as u64
    }
}
