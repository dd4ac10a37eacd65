//! What a bridge has fetched, on its way to this broker's disk. It does no I/O.
//!
//! The queue counts against `limits.max_buffered`. While it is full, the rest waits at the peer. But
//! the peer's answers are behind that rest, and only they can drain a full disk. So while the queue
//! cannot move and an answer is awaited, the bridge reads on and *skips* the messages. It acknowledges
//! none of them, so the peer sends them again on the next connection.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::broker::{
    BridgeRun, BridgeStep, Charge, Core, Fetched, FetchedMessage, Memory, OwnedMessage, Purpose,
};
use crate::config::{BridgeConfig, BridgeRule};
use crate::log::{Message, Ticket};
use crate::mqtt::bridge::{Bookmark, BrokerId, Open, Sequence, VERSION};
use crate::mqtt::{Publish, QoS};
use crate::runtime::Attempt;

/// What a message takes in the queue beside its own bytes.
const ENTRY_BYTES: usize = 96;
/// An empty queue keeps room for no more entries than this.
const IDLE_ENTRIES: usize = 1024;
/// One command holds at most this much, or one message.
const STEP_BYTES: usize = 256 << 10;
const BACKED_UP_RETRY_MS: u64 = 2;
const NO_ROOM_RETRY_MS: u64 = 250;

/// What has reached the disk since the last time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct InboxProgress {
    /// How many more of the pushed messages may be acknowledged, oldest first.
    pub count: usize,
    /// The bookmark of the last that had one.
    pub bookmark: Option<Bookmark>,
}

pub struct Receiver {
    run: BridgeRun,
    /// The peer, once it is known to be Caddis.
    pub peer: Option<BrokerId>,
    /// Each message, with how many pushes it stands for: its own, and those dropped after it.
    queue: VecDeque<(FetchedMessage, usize)>,
    charge: Charge,
    /// Whether a message has been skipped. So are all after it, which must not overtake it.
    has_skipped: bool,
    /// The serial of the step that is on its way, and how many of the queue's first it holds.
    proposed: Option<(u64, usize)>,
    /// While there is no room, when to try again.
    retry_at: Option<u64>,
    unsynced: VecDeque<(Ticket, InboxProgress)>,
    pub stored: InboxProgress,
}

fn size_of_fetched(fetched: &FetchedMessage) -> usize {
    ENTRY_BYTES + fetched.message.as_ref().map_or(0, OwnedMessage::size)
}

impl InboxProgress {
    fn add(&mut self, count: usize, bookmark: Option<Bookmark>) {
        (self.count, self.bookmark) = (self.count + count, bookmark.or(self.bookmark));
    }
}

impl Receiver {
    pub fn new(run: BridgeRun, memory: &Arc<Memory>) -> Self {
        Self {
            run,
            peer: None,
            queue: VecDeque::new(),
            charge: memory.charge(Purpose::Fetched, 0),
            has_skipped: false,
            proposed: None,
            retry_at: None,
            unsynced: VecDeque::new(),
            stored: InboxProgress::default(),
        }
    }

    /// What opens a link to a Caddis peer.
    pub fn open(&self, config: &BridgeConfig) -> Open {
        Open {
            version: VERSION,
            broker: self.run.broker,
            bridge: config.name.clone(),
            token: format!("{:016x}", self.run.token),
            filters: (config.inward().iter().map(|it| it.source_filter.clone())).collect(),
            max_packet_size: self.run.max_packet_size.try_into().ok(),
        }
    }

    /// A queue may be no larger than what is still free. So one that cannot move leaves room for the
    /// other bridges, and an empty one takes a message of any size.
    fn is_full(&self) -> bool {
        self.charge.bytes() > self.charge.memory().room_for_fetched()
    }

    /// Whether the next packet may be taken from the peer.
    pub fn may_read(&self, awaits_answer: bool) -> bool {
        self.has_skipped || !self.is_full() || awaits_answer && self.is_waiting_for_room()
    }

    /// Whether messages have been skipped, and all before them are stored and may be acknowledged.
    pub fn must_reconnect(&self) -> bool {
        self.has_skipped
            && self.queue.is_empty()
            && self.unsynced.is_empty()
            && self.stored.count == 0
    }

    pub fn is_waiting_for_room(&self) -> bool {
        self.retry_at.is_some()
    }

    /// Queues a PUBLISH from the peer. One that no rule carries is only acknowledged. Returns false
    /// if it is skipped, and so must never be acknowledged.
    pub fn push(&mut self, rules: &[BridgeRule], publish: &Publish<'_>) -> bool {
        let is_of_link = self.peer.is_some() && publish.qos == QoS::AtMostOnce;
        let sequence = is_of_link.then(|| Sequence::split(&publish.properties));
        let (properties, bookmark, is_too_large) = match sequence.flatten() {
            Some((rest, Sequence::At { bookmark, .. })) => (rest, Some(bookmark), false),
            Some((rest, Sequence::TooLarge(bookmark))) => (rest, Some(bookmark), true),
            Some((_, Sequence::Probe)) | None => (&*publish.properties, None, false),
        };
        // Only a Caddis peer knows our limit, and leaves the content out by itself.
        let size = publish.topic.len() + properties.len() + publish.payload.len();
        let (properties, payload, is_too_large) = match size > self.run.max_packet_size {
            true => (&[][..], &[][..], true),
            false => (properties, publish.payload, is_too_large),
        };
        let is_promised = bookmark.is_some() || publish.qos > QoS::AtMostOnce;
        self.has_skipped |= is_promised && self.is_waiting_for_room() && self.is_full();
        if self.has_skipped {
            return false;
        }
        // While the queue cannot move, QoS 0 leaves the last of its room to what is promised.
        if let Some((_, count)) = self.queue.back_mut()
            && !is_promised
            && self.retry_at.is_some()
            && self.charge.bytes() > self.charge.memory().room_for_fetched() / 2
        {
            *count += 1;
            return true;
        }
        let message = BridgeRule::map_by_first(rules, publish.topic).map(|topic| {
            let message = Message {
                topic: &*topic,
                qos: is_promised.into(),
                retain: publish.retain,
                expires_at: publish.expiry.map(|it| (u64::from(it) * 1000).max(1)),
                properties,
                payload,
                ..Message::default()
            };
            OwnedMessage::new(&message, 0)
        });
        let fetched = FetchedMessage {
            message,
            bookmark,
            is_too_large,
        };
        self.charge
            .set(self.charge.bytes() + size_of_fetched(&fetched));
        self.queue.push_back((fetched, 1));
        true
    }

    /// Takes a turn, and says when the next is due. It is done whenever `stored` has grown.
    pub fn poll(&mut self, core: &mut Core) -> Attempt<()> {
        let next = self.order(core);
        let (run, before) = (self.run, self.stored);
        while let Some((_, done)) =
            (self.unsynced).pop_front_if(|it| core.is_durable_for(run, it.0))
        {
            self.stored.add(done.count, done.bookmark);
        }
        if self.stored == before {
            next
        } else {
            Attempt::Done(())
        }
    }

    /// One step is under way at a time, so that nothing overtakes a message that has to wait.
    fn order(&mut self, core: &mut Core) -> Attempt<()> {
        let clock = core.now().clock;
        if let Some((serial, count)) = self.proposed {
            let Some(taken) = core.bridge_step_outcome(self.run, serial) else {
                return Attempt::Wait;
            };
            self.proposed = None;
            self.retry_at = (taken < count).then_some(clock + NO_ROOM_RETRY_MS);
            let (mut done, mut bytes) = (InboxProgress::default(), self.charge.bytes());
            for (fetched, pushes) in self.queue.drain(..taken) {
                bytes -= size_of_fetched(&fetched);
                done.add(pushes, fetched.bookmark);
            }
            self.charge.set(bytes);
            if self.queue.is_empty() {
                self.queue.shrink_to(IDLE_ENTRIES);
            }
            self.unsynced
                .extend((taken > 0).then(|| (core.ticket(), done)));
        }
        match self.retry_at.filter(|&at| at > clock) {
            _ if self.queue.is_empty() => Attempt::Wait,
            Some(at) => Attempt::Retry(at - clock),
            None if core.is_backed_up() => Attempt::Retry(BACKED_UP_RETRY_MS),
            None => self.propose(core),
        }
    }

    fn propose(&mut self, core: &mut Core) -> Attempt<()> {
        let mut bytes = 0;
        let fitting = self.queue.iter().take_while(|(it, _)| {
            bytes += size_of_fetched(it);
            bytes <= STEP_BYTES
        });
        let count = fitting.count().max(1);
        let messages = self.queue.iter().take(count).map(|it| it.0.clone());
        let fetched = Fetched {
            peer: self.peer,
            messages: messages.collect(),
        };
        let serial = core.step_bridge(self.run, BridgeStep::Receive(fetched));
        self.proposed = serial.map(|serial| (serial, count));
        serial.map_or(Attempt::Wait, |_| Attempt::Retry(0))
    }
}
