//! Storing what other brokers send, each message together with the sender's position.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::{BRIDGED, stored};
use crate::api::REQUEST_PREFIX;
use crate::auth::Rights;
use crate::broker::state::publish::Unacknowledged;
use crate::broker::state::{
    ConsumerKey, Context, DeadLetter, OwnedMessage, Publication, Refusal, SessionKey, State,
    check_publish_right, rows,
};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Journal, Message};
use crate::mqtt::bridge::{Bookmark, BridgePosition, BrokerId, Fingerprint, Sequence, has_passed};
use crate::mqtt::{QoS, Reason};

/// How many positions a user may have whose sessions have ended, and how many all users may.
const MAX_LEFT_BY_USER: usize = 256;
const MAX_LEFT: usize = 65_536;
/// How many peers a bridge remembers its position at, should its URLs lead to several.
const MAX_PEERS: usize = 16;

const TOO_LARGE: &str =
    "it is larger than limits.max_packet_size, so its payload is only at the peer";

/// Messages that a bridge has fetched from its peer.
pub struct Fetched {
    /// The peer, if it is Caddis.
    pub peer: Option<BrokerId>,
    pub messages: Vec<FetchedMessage>,
}

#[derive(Clone)]
pub struct FetchedMessage {
    /// It has its local topic, and its `expires_at` counts from the command's time. There is none if no
    /// rule carries the topic.
    pub message: Option<OwnedMessage>,
    pub bookmark: Option<Bookmark>,
    /// Whether it only stands for a message that is larger than this broker takes.
    pub is_too_large: bool,
}

/// Another broker's bridge that sends here.
#[derive(Clone, Copy)]
struct BridgeSource {
    /// A hash of the user's name.
    user: u64,
    /// The number of the session that last opened it.
    session: u64,
    /// Whether that session has ended, or opened another.
    is_left: bool,
    bookmark: Option<Bookmark>,
}

/// The senders' positions. Each session holds one at most, and those that none holds are bounded.
#[derive(Default)]
pub(super) struct Sources {
    /// The key is a hash of the user, the sending broker, its bridge's name and its token.
    by_key: HashMap<u64, BridgeSource>,
    held: HashMap<u64, u64>,
    /// The user, the session and the key of each that has been left, so a user's oldest comes first.
    left: BTreeSet<(u64, u64, u64)>,
    /// It is kept to encode rows in.
    row: Vec<u8>,
}

impl Sources {
    pub fn len(&self) -> usize {
        self.by_key.len()
    }

    pub fn bookmark(&self, key: u64) -> Option<Bookmark> {
        self.by_key.get(&key)?.bookmark
    }

    /// Has a session hold the position with this key.
    pub fn open(&mut self, journal: &mut Journal, key: u64, user: u64, session: u64) {
        if self.held.get(&session) != Some(&key) {
            let source = BridgeSource {
                user,
                session,
                is_left: false,
                bookmark: self.bookmark(key),
            };
            self.set(key, None);
            self.leave(journal, session);
            self.set(key, Some(source));
            self.store(journal, key);
        }
    }

    /// Only the same user's positions make way, so nobody can have another's forgotten.
    pub fn leave(&mut self, journal: &mut Journal, session: u64) {
        let Some(&key) = self.held.get(&session) else {
            return;
        };
        let source = BridgeSource {
            is_left: true,
            ..self.by_key[&key]
        };
        self.set(key, Some(source));
        self.store(journal, key);
        let mut users = (self.left).range((source.user, 0, 0)..=(source.user, u64::MAX, u64::MAX));
        let &(.., oldest) = users.next().expect("one was just left");
        if users.nth(MAX_LEFT_BY_USER - 1).is_some() || self.left.len() > MAX_LEFT {
            self.set(oldest, None);
            journal.delete(rows::BRIDGE_SOURCES, &oldest.to_be_bytes());
        }
    }

    fn set(&mut self, key: u64, source: Option<BridgeSource>) {
        match self.by_key.remove(&key) {
            Some(old) if old.is_left => _ = self.left.remove(&(old.user, old.session, key)),
            Some(old) => _ = self.held.remove(&old.session),
            None => {}
        }
        let Some(new) = source else { return };
        self.by_key.insert(key, new);
        match new.is_left {
            true => _ = self.left.insert((new.user, new.session, key)),
            false => _ = self.held.insert(new.session, key),
        }
    }

    #[inline]
    fn store(&mut self, journal: &mut Journal, key: u64) {
        let (source, row) = (&self.by_key[&key], &mut self.row);
        row.clear();
        row.put_varints([source.user, source.session << 1 | u64::from(source.is_left)]);
        stored::put_position(row, source.bookmark.map(|it| it.position));
        let fingerprint = source.bookmark.map_or(0, |it| it.fingerprint.0);
        if fingerprint != 0 {
            row.put_varint(fingerprint);
        }
        journal.put(rows::BRIDGE_SOURCES, &key.to_be_bytes(), row);
    }

    pub fn restore(&mut self, key: u64, row: Option<&[u8]>) -> Result<(), Malformed> {
        let decode = |row| {
            let input = &mut Decoder::new(row);
            let (user, holder) = (input.varint()?, input.varint()?);
            let position = stored::decode_position(input)?;
            let fingerprint = Fingerprint(if input.is_empty() { 0 } else { input.varint()? });
            Ok(BridgeSource {
                user,
                session: holder >> 1,
                is_left: holder & 1 == 1,
                bookmark: position.map(|position| Bookmark {
                    position,
                    fingerprint,
                }),
            })
        };
        self.set(key, row.map(decode).transpose()?);
        Ok(())
    }
}

impl State {
    /// Takes a PUBLISH on a link, unless it has been taken before.
    pub(in crate::broker::state) fn relay_for(
        &mut self,
        cx: &mut Context<'_>,
        session: SessionKey,
        publication: &Publication<'_>,
        sequence: Sequence,
    ) {
        let publish = Unacknowledged {
            session,
            qos: QoS::AtLeastOnce,
            packet_id: publication.packet_id,
        };
        match self.relay(cx, self.sessions[session].number, publication, sequence) {
            Ok(()) => self.acknowledge(cx, publish, Reason::SUCCESS, None),
            Err(refusal) if refusal.reason == Reason::IMPLEMENTATION_SPECIFIC_ERROR => {
                self.acknowledge(cx, publish, refusal.reason, Some(refusal.why))
            }
            Err(refusal) => self.refuse_publish(cx, publish, &publication.message, refusal),
        }
    }

    fn relay<'p>(
        &mut self,
        cx: &mut Context<'_>,
        session: u64,
        publication: &Publication<'p>,
        sequence: Sequence,
    ) -> Result<(), Refusal<&'p str>> {
        let out_of_turn = |why| Refusal {
            reason: Reason::IMPLEMENTATION_SPECIFIC_ERROR,
            why,
        };
        let Sequence::At { bookmark, after } = sequence else {
            return publication.refusal.map_or(Ok(()), Err);
        };
        let key = self.bridges.sources.held.get(&session);
        let key = *key.ok_or(out_of_turn("the link is not open"))?;
        let position = bookmark.position;
        let stored = self.bridges.sources.bookmark(key).map(|it| it.position);
        if Some(position) <= stored {
            return Ok(());
        } else if after.map(|index| BridgePosition { index, ..position }) > stored {
            return Err(out_of_turn("the message before this one was refused"));
        }
        let message = Message {
            origin: BRIDGED | session,
            ..publication.message
        };
        if !self.has_been_here(&message) {
            publication.refusal.map_or(Ok(()), Err)?;
            self.admit(cx, &message)?;
            self.publish(cx, &message);
        }
        let sources = &mut self.bridges.sources;
        (sources.by_key.entry(key)).and_modify(|it| it.bookmark = Some(bookmark));
        sources.store(cx.journal, key);
        Ok(())
    }

    fn has_been_here(&self, message: &Message<'_>) -> bool {
        (self.bridges.id).is_some_and(|id| has_passed(message.properties, id))
    }

    /// Stores what a bridge has fetched, up to the first message that has to wait. Returns how many.
    pub(super) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        key: ConsumerKey,
        fetched: &Fetched,
    ) -> usize {
        let bridge = self.consumers[key].as_bridge();
        let mut stored = fetched.peer.and_then(|peer| bridge.received_from(peer));
        let mut taken = 0;
        for FetchedMessage {
            message,
            bookmark,
            is_too_large,
        } in &fetched.messages
        {
            let is_new =
                (bookmark.zip(stored)).is_none_or(|(new, old)| new.position > old.position);
            if let Some(message) = message.as_ref().map(OwnedMessage::get)
                && is_new
                && !(bookmark.is_some() && self.has_been_here(&message))
                && !self.take_fetched(cx, key, message, *is_too_large)
            {
                break;
            }
            (stored, taken) = (bookmark.filter(|_| is_new).or(stored), taken + 1);
        }
        if let Some((peer, stored)) = fetched.peer.zip(stored) {
            let inbound = &mut self.consumers[key].bridge_mut().inbound;
            inbound.retain(|it| it.0 != peer);
            inbound.push((peer, stored));
            inbound.drain(..inbound.len().saturating_sub(MAX_PEERS));
        }
        if taken > 0 {
            self.store_bridge(cx, key);
        }
        taken
    }

    /// Returns false if the message has to wait for room.
    fn take_fetched(
        &mut self,
        cx: &mut Context<'_>,
        key: ConsumerKey,
        arrived: Message<'_>,
        is_too_large: bool,
    ) -> bool {
        let message = Message {
            origin: self.consumers[key].echo_origin(),
            expires_at: (arrived.expires_at).map(|ms| cx.now.clock.saturating_add(ms)),
            ..arrived
        };
        let checked = self.check_relayed(&Rights::unrestricted(), &message);
        let refusal = is_too_large
            .then_some(TOO_LARGE)
            .or(checked.err().map(|it| it.why));
        match (refusal, self.admit(cx, &message)) {
            (None, Ok(())) => {
                self.publish(cx, &message);
                self.consumers[key].bridge_mut().counts.received += 1;
                true
            }
            // QoS 0 promises nothing, and must not hold up what does.
            (_, Err(_)) => message.qos == 0,
            (Some(why), Ok(())) => {
                let letter = DeadLetter::new(&message, why, cx.journal.erasures().count());
                cx.fullness.check().is_ok() && self.give_up(cx, key, &letter) || message.qos == 0
            }
        }
    }

    /// Checks a message from another broker, with reasons that tell its sender what to do about it.
    pub fn check_relayed(&self, rights: &Rights, message: &Message<'_>) -> Result<(), Refusal> {
        if message.topic.starts_with(REQUEST_PREFIX) {
            return Err(Refusal {
                reason: Reason::TOPIC_NAME_INVALID,
                why: "a bridge does not carry requests",
            });
        }
        self.check_levels(message.topic, Reason::TOPIC_NAME_INVALID)?;
        check_publish_right(message.topic, |it| rights.may_write(it))?;
        self.check_payload_size(message).map_err(|refusal| Refusal {
            reason: Reason::PAYLOAD_FORMAT_INVALID,
            ..refusal
        })
    }
}
