//! Where a target puts what its peer sends, and learns when that may be acknowledged.

use std::convert::Infallible;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::receiver::{InboxProgress, Receiver};
use crate::broker::BridgeRun;
use crate::config::BridgeConfig;
use crate::mqtt::Publish;
use crate::mqtt::bridge::{Open, Opened, Stored};
use crate::runtime::Runtime;

/// It lasts for one `run` of a target. What it has not stored by then, the peer sends again.
#[derive(Clone)]
pub struct Inbox(Arc<InboxParts>);

struct InboxParts {
    runtime: Runtime,
    config: Arc<BridgeConfig>,
    run: BridgeRun,
    /// Whoever needs both takes the core's lock first.
    receiver: Mutex<Receiver>,
    pushed: Notify,
    polled: Notify,
    stored: Notify,
}

impl Inbox {
    pub(super) fn new(runtime: Runtime, config: Arc<BridgeConfig>, run: BridgeRun) -> Self {
        Self(Arc::new(InboxParts {
            receiver: Mutex::new(Receiver::new(run, &runtime.memory())),
            runtime,
            config,
            run,
            pushed: Notify::new(),
            polled: Notify::new(),
            stored: Notify::new(),
        }))
    }

    /// Has what is pushed stored, for as long as it is polled.
    pub(super) async fn store(&self) -> Infallible {
        let InboxParts {
            runtime, receiver, ..
        } = &*self.0;
        self.0.pushed.notified().await;
        let mut lacked_room = false;
        loop {
            let poll = runtime.attempt(|core| {
                let mut receiver = receiver.lock();
                let lacks_room = receiver.is_waiting_for_room();
                if !std::mem::replace(&mut lacked_room, lacks_room) && lacks_room {
                    let bridge = &self.0.config.name;
                    tracing::warn!(
                        ?bridge,
                        "there is no room for what a bridge fetches, so it waits at the peer"
                    );
                }
                let attempt = receiver.poll(core);
                self.0.polled.notify_one();
                attempt
            });
            tokio::select! {
                biased;
                () = poll => self.0.stored.notify_one(),
                () = self.0.pushed.notified() => {}
            }
        }
    }

    /// Takes a PUBLISH from the peer, with its topic as it is there. Returns false if it is skipped.
    pub fn push(&self, publish: &Publish<'_>) -> bool {
        let is_taken = (self.0.receiver.lock()).push(self.0.config.inward(), publish);
        if is_taken {
            self.0.pushed.notify_one();
        }
        is_taken
    }

    /// Whether the target may take the peer's next packet.
    pub fn may_read(&self, awaits_answer: bool) -> bool {
        self.0.receiver.lock().may_read(awaits_answer)
    }

    /// Waits until it may. It is safe to cancel.
    pub async fn readable(&self, awaits_answer: bool) {
        while !self.may_read(awaits_answer) {
            self.0.polled.notified().await;
        }
    }

    /// Whether only a new connection can bring more, since messages have been skipped.
    pub fn must_reconnect(&self) -> bool {
        self.0.receiver.lock().must_reconnect()
    }

    /// Waits until more is on disk. It is safe to cancel.
    pub async fn stored(&self) -> InboxProgress {
        loop {
            let progress = std::mem::take(&mut self.0.receiver.lock().stored);
            if progress.count > 0 {
                return progress;
            }
            self.0.stored.notified().await;
        }
    }

    /// What opens a link to a Caddis peer.
    pub fn open(&self) -> Open {
        self.0.receiver.lock().open(&self.0.config)
    }

    /// Takes a Caddis peer's answer, and returns what has it start sending.
    pub fn opened(&self, opened: &Opened) -> Stored {
        self.0.receiver.lock().peer = Some(opened.broker);
        let bookmark = (self.0.runtime).with_core(|it| it.received_from(self.0.run, opened.broker));
        Stored {
            bookmark: bookmark.flatten(),
        }
    }
}
