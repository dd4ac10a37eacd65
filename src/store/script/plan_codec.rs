//! A plan as bytes, for the other nodes of a cluster.

use bytes::Bytes;

use super::plan::{Content, Plan, SetChange, Write};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::mqtt::QoS;
use crate::store::{Key, PublishOp};

const ABSENT: u8 = 0;
const JSON: u8 = 1;
const SET: u8 = 2;
const NEW_SET: u8 = 3;

impl Plan {
    pub fn encode(&self, out: &mut Vec<u8>) {
        put_list(out, self.declared.iter(), |out, (key, version)| {
            out.put_str(key.text());
            put_optional(out, *version);
        });
        put_list(out, self.writes.iter(), |out, write| write.encode(out));
        put_list(out, self.messages.iter(), |out, message| {
            out.put_str(&message.topic);
            out.put_bytes(&message.payload);
        });
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            declared: list(input, |input| Ok((key(input)?, optional(input)?)))?,
            writes: list(input, Write::decode)?,
            messages: list(input, |input| {
                Ok(PublishOp {
                    topic: input.str()?.into(),
                    payload: Bytes::copy_from_slice(input.bytes()?),
                    qos: QoS::AtLeastOnce,
                    retain: false,
                })
            })?,
        })
    }
}

impl Write {
    fn encode(&self, out: &mut Vec<u8>) {
        out.put_str(self.key.text());
        put_optional(out, self.deadline);
        out.put_u8(self.keeps_owner.into());
        match &self.content {
            Content::Absent => out.put_u8(ABSENT),
            Content::Json(json) => {
                out.put_u8(JSON);
                out.put_bytes(json);
            }
            Content::Set(change) => {
                out.put_u8(if change.starts_empty { NEW_SET } else { SET });
                for members in [&change.added, &change.removed] {
                    put_list(out, members.iter(), |out, member| out.put_bytes(member));
                }
            }
        }
    }

    fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        let member = |input: &mut Decoder<'_>| input.bytes().map(Box::<[u8]>::from);
        Ok(Self {
            key: key(input)?,
            deadline: optional(input)?,
            keeps_owner: input.u8()? != 0,
            content: match input.u8()? {
                ABSENT => Content::Absent,
                JSON => Content::Json(input.bytes()?.to_vec()),
                kind @ (SET | NEW_SET) => Content::Set(SetChange {
                    starts_empty: kind == NEW_SET,
                    added: list(input, member)?,
                    removed: list(input, member)?,
                }),
                _ => return Err(Malformed),
            },
        })
    }
}

fn put_list<T>(
    out: &mut Vec<u8>,
    items: impl ExactSizeIterator<Item = T>,
    put: impl Fn(&mut Vec<u8>, T),
) {
    out.put_varint(items.len() as u64);
    items.for_each(|item| put(out, item));
}

fn list<T, List: FromIterator<T>>(
    input: &mut Decoder<'_>,
    item: impl Fn(&mut Decoder<'_>) -> Result<T, Malformed>,
) -> Result<List, Malformed> {
    (0..input.varint()?).map(|_| item(input)).collect()
}

/// Appends 0 for `None`, or else one more than the number, since a version can be 0.
fn put_optional(out: &mut Vec<u8>, number: Option<u64>) {
    out.put_varint(number.map_or(0, |number| number + 1));
}

fn optional(input: &mut Decoder<'_>) -> Result<Option<u64>, Malformed> {
    Ok(input.varint()?.checked_sub(1))
}

fn key(input: &mut Decoder<'_>) -> Result<Key, Malformed> {
    Key::plain(input.str()?).map_err(|_| Malformed)
}
