//! What a kind of peer has to provide, and the words in which it says what became of a message.

use std::convert::Infallible;
use std::fmt::Display;

use super::BridgeLink;
use crate::mqtt::bridge::Bookmark;

/// A kind of peer. It only carries messages: what to send, and when to try again, is the link's to say.
pub trait Target: Send + 'static {
    /// Connects, and carries messages until that fails. It is called again after a pause, for ever,
    /// and may be dropped at any await.
    fn run(
        &mut self,
        link: &mut BridgeLink,
    ) -> impl Future<Output = Result<Infallible, LinkFault>> + Send;
}

/// Why a connection could not be made, or has ended.
#[derive(Debug)]
pub struct LinkFault {
    /// It is logged and shown in `bridge/list`, so it must hold no secret.
    pub why: String,
    pub is_hang_up: bool,
}

impl LinkFault {
    /// A fault of the link, the login or the peer, which no message is to blame for.
    pub fn new(why: impl Display) -> Self {
        Self {
            why: why.to_string(),
            is_hang_up: false,
        }
    }

    /// The peer has ended a working connection, perhaps because of a message.
    pub fn hung_up(why: impl Display) -> Self {
        Self {
            is_hang_up: true,
            ..Self::new(why)
        }
    }
}

/// What a peer has said of one or more messages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accepted,
    /// The peer will never take it. A batch is split, and a single message is a dead letter.
    Refused(String),
    /// The peer does not allow it, which may be about its topic or about the whole login.
    Forbidden(String),
    /// It is to be sent again after a pause.
    Busy(String),
}

/// What a peer remembers of a bridge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerMemory {
    /// It gets each message at least once.
    Nothing,
    /// It commits each message's bookmark with the message, and this is the last.
    Bookmark(Option<Bookmark>),
}
