//! Bridges as bytes: their rows, their rules in a cluster's settings, and their commands.

use super::{
    Bridge, BridgeCounts, BridgeProgress, BridgeRules, BridgeStatus, BridgeStep, Fetched,
    FetchedMessage, Refill, RefillStep,
};
use crate::broker::state::rows::{
    self, decode_number, decode_optional, decode_ranges, put_optional, put_ranges, split_key,
};
use crate::broker::state::{ConsumerKey, Context, DeadLetter, Lookup, OwnedMessage, Start, State};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::mqtt::bridge::{Bookmark, BridgePosition, BrokerId, Fingerprint};
use crate::mqtt::position::Position;

type Decoded<T> = Result<T, Malformed>;

fn put_option<T>(out: &mut Vec<u8>, value: Option<T>, put: impl FnOnce(&mut Vec<u8>, T)) {
    out.put_u8(value.is_some().into());
    if let Some(value) = value {
        put(out, value);
    }
}

fn decode_option<'a, T>(
    input: &mut Decoder<'a>,
    decode: impl FnOnce(&mut Decoder<'a>) -> Decoded<T>,
) -> Decoded<Option<T>> {
    (input.u8()? != 0).then(|| decode(input)).transpose()
}

#[inline]
pub(super) fn put_position(out: &mut Vec<u8>, position: Option<BridgePosition>) {
    put_option(out, position, |out, it| {
        out.put_varints([it.epoch, it.index])
    });
}

pub(super) fn decode_position(input: &mut Decoder<'_>) -> Decoded<Option<BridgePosition>> {
    decode_option(input, |input| {
        let (epoch, index) = (input.varint()?, input.varint()?);
        Ok(BridgePosition { epoch, index })
    })
}

fn put_bookmark(out: &mut Vec<u8>, bookmark: Bookmark) {
    let BridgePosition { epoch, index } = bookmark.position;
    out.put_varints([epoch, index, bookmark.fingerprint.0]);
}

fn decode_bookmark(input: &mut Decoder<'_>) -> Decoded<Bookmark> {
    let (epoch, index) = (input.varint()?, input.varint()?);
    Ok(Bookmark {
        position: BridgePosition { epoch, index },
        fingerprint: Fingerprint(input.varint()?),
    })
}

fn put_filters(out: &mut Vec<u8>, filters: &[String]) {
    out.put_list(filters, |out, filter| out.put_str(filter));
}

fn decode_filters(input: &mut Decoder<'_>) -> Decoded<Vec<String>> {
    input.list(|it| it.str().map(str::to_owned))
}

impl BridgeRules {
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_str(&self.name);
        put_filters(out, &self.filters);
        out.put_varints(match self.from {
            Position::Earliest => [0, 0],
            Position::Latest => [1, 0],
            Position::Offset(offset) => [2, offset],
            Position::Time(unix_ms) => [3, unix_ms],
            Position::Ago(ms) => [4, ms],
            Position::Last(count) => [5, count],
        });
        out.put_varints([self.peer, self.mapping]);
    }

    pub fn decode(input: &mut Decoder<'_>) -> Decoded<Self> {
        Ok(Self {
            name: input.str()?.into(),
            filters: decode_filters(input)?,
            from: match (input.varint()?, input.varint()?) {
                (0, _) => Position::Earliest,
                (1, _) => Position::Latest,
                (2, offset) => Position::Offset(offset),
                (3, unix_ms) => Position::Time(unix_ms),
                (4, ms) => Position::Ago(ms),
                (5, count) => Position::Last(count),
                _ => return Err(Malformed),
            },
            peer: input.varint()?,
            mapping: input.varint()?,
        })
    }
}

impl BridgeStatus {
    fn encode(&self, out: &mut Vec<u8>) {
        out.put_u8(self.is_connected.into());
        put_option(out, self.error.as_deref(), Vec::put_str);
    }

    fn decode(input: &mut Decoder<'_>) -> Decoded<Self> {
        Ok(Self {
            is_connected: input.u8()? != 0,
            error: decode_option(input, |it| it.str().map(Into::into))?,
        })
    }
}

impl Refill {
    fn encode(&self, out: &mut Vec<u8>) {
        out.put_varints(match self.lookup {
            None => [0, 0],
            Some(Lookup::Wall(unix_ms)) => [1, unix_ms],
            Some(Lookup::Last { count, .. }) => [2, count],
            Some(Lookup::Since(time)) => [3, time],
        });
        let (start, end) = (self.offsets.start, self.offsets.end);
        out.put_varints([start, end, self.not_before, self.filter as u64, self.next]);
    }

    fn decode(input: &mut Decoder<'_>) -> Decoded<Self> {
        let lookup = (input.varint()?, input.varint()?);
        let offsets = input.varint()?..input.varint()?;
        Ok(Self {
            lookup: match lookup {
                (0, _) => None,
                (1, unix_ms) => Some(Lookup::Wall(unix_ms)),
                (2, count) => Some(Lookup::Last {
                    count,
                    below: offsets.end,
                }),
                (3, time) => Some(Lookup::Since(time)),
                _ => return Err(Malformed),
            },
            offsets,
            not_before: input.varint()?,
            filter: decode_number(input)?,
            next: input.varint()?,
        })
    }
}

impl Bridge {
    /// Unless `has_runner`, it leaves out what ends with this process.
    pub fn encode(&self, has_runner: bool, out: &mut Vec<u8>) {
        put_optional(out, self.session);
        put_filters(out, &self.filters);
        let has_new_filters = !self.new_filters.is_empty() || self.added_below.is_some();
        out.put_u8(u8::from(has_new_filters) << 1 | u8::from(self.is_active));
        if has_new_filters {
            out.put_list(&self.new_filters, |out, &index| {
                out.put_varint(index as u64)
            });
            put_optional(out, self.added_below);
        }
        out.put_varints([self.peer, self.last_peer, self.epoch, self.floor]);
        out.put_varints([self.retained.start, self.retained.end]);
        put_position(out, self.delivered);
        put_option(out, self.refill.as_ref(), |out, it| it.encode(out));
        out.put_varint(self.token);
        out.put_list(&self.inbound, |out, &(peer, bookmark)| {
            out.put_varint(peer.0);
            put_bookmark(out, bookmark);
        });
        out.put_varints([self.counts.sent, self.counts.received, self.counts.dead]);
        if let Some(runner) = self.runner.filter(|_| has_runner) {
            out.put_varint(runner);
            self.status.encode(out);
        }
    }

    fn decode(input: &mut Decoder<'_>) -> Decoded<Self> {
        let (session, filters, flags) =
            (decode_optional(input)?, decode_filters(input)?, input.u8()?);
        let (new_filters, added_below) = match flags & 2 {
            0 => (Vec::new(), None),
            _ => (input.list(decode_number)?, decode_optional(input)?),
        };
        let mut bridge = Self {
            session,
            filters,
            is_active: flags & 1 != 0,
            new_filters,
            added_below,
            peer: input.varint()?,
            last_peer: input.varint()?,
            epoch: input.varint()?,
            floor: input.varint()?,
            retained: input.varint()?..input.varint()?,
            delivered: decode_position(input)?,
            refill: decode_option(input, Refill::decode)?,
            token: input.varint()?,
            inbound: input.list(|it| Ok((BrokerId(it.varint()?), decode_bookmark(it)?)))?,
            counts: BridgeCounts {
                sent: input.varint()?,
                received: input.varint()?,
                dead: input.varint()?,
            },
            runner: None,
            status: BridgeStatus::default(),
        };
        if !input.is_empty() {
            (bridge.runner, bridge.status) = (Some(input.varint()?), BridgeStatus::decode(input)?);
        }
        Ok(bridge)
    }
}

impl BridgeStep {
    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Claim { broker, token } => out.put_varints([0, broker.0, *token]),
            Self::Release => out.put_u8(1),
            Self::Status(status) => {
                out.put_u8(2);
                status.encode(out);
            }
            Self::Handshake {
                stored,
                has_diverged,
            } => {
                out.put_u8(3);
                put_position(out, *stored);
                out.put_u8((*has_diverged).into());
            }
            Self::Advance(progress) => {
                out.put_u8(4);
                put_position(out, progress.through);
                put_position(out, progress.delivered);
                out.put_varint(progress.sent);
            }
            Self::DeadLetter(position, letter) => {
                out.put_u8(5);
                put_position(out, Some(*position));
                letter.encode(out);
            }
            Self::Refill(step) => {
                let Start { offset, after_gap } = step.reached;
                out.put_varints([6, step.version, step.history_version]);
                out.put_varints([offset, after_gap.into(), step.bytes]);
                put_ranges(out, &step.found);
            }
            Self::Receive(fetched) => {
                out.put_u8(7);
                put_option(out, fetched.peer, |out, it| out.put_varint(it.0));
                out.put_list(&fetched.messages, |out, it| {
                    put_option(out, it.bookmark, put_bookmark);
                    out.put_u8(it.is_too_large.into());
                    put_option(out, it.message.as_ref(), |out, message| {
                        out.put_bytes(message.topic());
                        out.put_bytes(message.stored());
                    });
                });
            }
        }
    }

    pub fn decode(input: &mut Decoder<'_>) -> Decoded<Self> {
        Ok(match input.u8()? {
            0 => Self::Claim {
                broker: BrokerId(input.varint()?),
                token: input.varint()?,
            },
            1 => Self::Release,
            2 => Self::Status(BridgeStatus::decode(input)?),
            3 => Self::Handshake {
                stored: decode_position(input)?,
                has_diverged: input.u8()? != 0,
            },
            4 => Self::Advance(BridgeProgress {
                through: decode_position(input)?,
                delivered: decode_position(input)?,
                sent: input.varint()?,
            }),
            5 => Self::DeadLetter(
                decode_position(input)?.ok_or(Malformed)?,
                DeadLetter::decode(input)?,
            ),
            6 => Self::Refill(RefillStep {
                version: input.varint()?,
                history_version: input.varint()?,
                reached: Start {
                    offset: input.varint()?,
                    after_gap: input.u8()? != 0,
                },
                bytes: input.varint()?,
                found: decode_ranges(input)?,
            }),
            7 => Self::Receive(Fetched {
                peer: decode_option(input, |it| it.varint().map(BrokerId))?,
                messages: input.list(|input| {
                    Ok(FetchedMessage {
                        bookmark: decode_option(input, decode_bookmark)?,
                        is_too_large: input.u8()? != 0,
                        message: decode_option(input, |it| {
                            OwnedMessage::restore(it.bytes()?, it.bytes()?)
                        })?,
                    })
                })?,
            }),
            _ => return Err(Malformed),
        })
    }
}

impl State {
    /// Writes a bridge's row after its consumer's, which says where the backlog starts.
    pub(super) fn store_bridge(&mut self, cx: &mut Context<'_>, key: ConsumerKey) {
        let (consumer, mut row) = (&mut self.consumers[key], Vec::new());
        consumer.store(cx.journal, self.mode.logs_links);
        consumer.as_bridge().encode(self.mode.logs_links, &mut row);
        (cx.journal).put(rows::BRIDGES, &rows::key(consumer.number, &[]), &row);
    }

    /// Takes a row of any of the bridges' tables. Returns false if its consumer is missing.
    pub(in crate::broker::state) fn restore_for_bridge(
        &mut self,
        table: u8,
        number: u64,
        row: Option<&[u8]>,
    ) -> Decoded<bool> {
        if table == rows::BRIDGE_SOURCES {
            return self.bridges.sources.restore(number, row).map(|()| true);
        }
        // A bridge is deleted with its consumer.
        let Some((&key, row)) = self.consumer_numbers.get(&number).zip(row) else {
            return Ok(false);
        };
        let input = &mut Decoder::new(row);
        if table == rows::ADDITIONS {
            let (found, bytes) = (decode_ranges(input)?, split_key(input.rest())?.0);
            self.consumers[key].backlog.insert(&found, bytes);
            return Ok(true);
        }
        let bridge = Bridge::decode(input)?;
        // No later retained message may pass for one that the bridge began with.
        self.retained.serial = (self.retained.serial).max(
            bridge
                .added_below
                .unwrap_or(bridge.retained.end)
                .saturating_sub(1),
        );
        self.attach_bridge(key, bridge);
        Ok(true)
    }

    pub(in crate::broker::state) fn restore_broker_id(&mut self, row: &[u8]) -> Decoded<()> {
        self.bridges.id = Some(BrokerId(split_key(row)?.0));
        Ok(())
    }
}
