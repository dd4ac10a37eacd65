//! Replies for subscribers on other nodes of a cluster, which go to them through the stream.

use std::sync::Arc;

use super::asker::ReplyTopic;
use super::replies::Letter;
use crate::api::Reply;
use crate::broker::Core;
use crate::broker::replica::Notice;
use crate::broker::terms::Terms;
use crate::log::Ticket;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::mqtt::QoS;
use crate::store::Code;

pub struct Forwarded {
    letter: Letter,
    /// By session number.
    recipients: Vec<(u64, Terms)>,
}

impl Forwarded {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let Letter {
            reply,
            request_id,
            topic,
            ..
        } = &self.letter;
        out.put_bytes(&reply.encode(request_id.as_ref()));
        out.put_str(&topic.name);
        out.put_bytes(&topic.properties);
        out.put_varint(self.recipients.len() as u64);
        for (number, terms) in &self.recipients {
            out.put_varint(*number);
            terms.encode(out);
        }
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        let letter = Letter {
            reply: Reply::relayed(input.bytes()?),
            request_id: None,
            topic: ReplyTopic {
                name: input.str()?.to_owned(),
                properties: input.bytes()?.to_vec(),
                qos: QoS::default(),
            },
            ticket: Ticket::default(),
        };
        let recipients = (0..input.varint()?)
            .map(|_| Ok((input.varint()?, Terms::decode(input)?)))
            .collect::<Result<_, _>>()?;
        Ok(Self { letter, recipients })
    }
}

impl Core {
    pub(super) fn forward(&mut self, letter: &Letter, recipients: Vec<(u64, Terms)>) {
        let mut forwarded = Forwarded {
            letter: letter.clone(),
            recipients,
        };
        if !self.notify(Notice::Forward(&forwarded)) {
            let why = "it is for another node, and larger than NATS's max_payload";
            forwarded.letter = letter.withheld(Code::TooLarge, why);
            self.notify(Notice::Forward(&forwarded));
        }
    }

    pub(in crate::broker) fn deliver_forwarded(&mut self, forwarded: Forwarded) {
        let letter = Arc::new(forwarded.letter);
        for (number, terms) in forwarded.recipients {
            if let Some(&session) = self.session_numbers.get(&number) {
                self.hand_over(session, &letter, terms);
            }
        }
    }
}
