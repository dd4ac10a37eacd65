//! Who sent a request, and the way back to them.

use std::sync::Arc;

use crate::api::OpSpec;
use crate::auth::Rights;
use crate::broker::keys::{ConnectionKey, SessionKey};
use crate::broker::terms::qos_of;
use crate::log::Message;
use crate::mqtt::{QoS, properties};
use crate::store::{Caller, Code, Json, Result};

/// Names a request from outside MQTT. The driver chooses it, and never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId(pub u64);

pub enum Origin {
    Client {
        id: Arc<str>,
        connection: ConnectionKey,
    },
    Will {
        id: Arc<str>,
    },
    Call(CallId),
    /// Another node answers it, or nobody does. It has a client id if it came in a PUBLISH.
    Remote {
        id: Option<Arc<str>>,
    },
}

/// The PUBLISH that a request came in.
pub struct Ack {
    pub session: SessionKey,
    pub qos: QoS,
    pub packet_id: u16,
}

#[derive(Clone)]
pub struct ReplyTopic {
    pub name: String,
    /// The Correlation Data, encoded.
    pub properties: Vec<u8>,
    pub qos: QoS,
}

impl ReplyTopic {
    pub fn new(name: String, request: &Message<'_>) -> Self {
        let mut encoded = Vec::new();
        if let Some(data) = properties::correlation_data(request.properties) {
            properties::put_correlation_data(&mut encoded, data);
        }
        Self {
            name,
            properties: encoded,
            qos: qos_of(request),
        }
    }

    pub fn size(&self) -> usize {
        self.name.len() + self.properties.len()
    }
}

pub struct Asker {
    pub origin: Origin,
    pub rights: Rights,
    /// `None` for an unknown op.
    pub spec: Option<&'static OpSpec>,
    pub request_id: Option<Json>,
    pub reply_to: Option<ReplyTopic>,
    /// Until it has been acknowledged.
    pub ack: Option<Ack>,
}

impl Asker {
    pub fn new(
        origin: Origin,
        rights: Rights,
        spec: Option<&'static OpSpec>,
        request_id: Option<Json>,
    ) -> Self {
        Self {
            origin,
            rights,
            spec,
            request_id,
            reply_to: None,
            ack: None,
        }
    }

    pub fn client_id(&self) -> Option<&str> {
        match &self.origin {
            Origin::Client { id, .. } | Origin::Will { id } => Some(id),
            Origin::Remote { id } => id.as_deref(),
            Origin::Call(_) => None,
        }
    }

    pub fn connection(&self) -> Option<ConnectionKey> {
        match self.origin {
            Origin::Client { connection, .. } => Some(connection),
            _ => None,
        }
    }

    pub fn as_caller(&self) -> Caller<'_> {
        Caller {
            rights: &self.rights,
            client_id: self.client_id(),
            is_connected: matches!(
                self.origin,
                Origin::Client { .. } | Origin::Remote { id: Some(_) }
            ),
        }
    }

    /// Whether a reply has anywhere to go.
    pub fn is_listening(&self) -> bool {
        match self.origin {
            Origin::Call(_) => true,
            Origin::Remote { .. } => false,
            Origin::Client { .. } | Origin::Will { .. } => self.reply_to.is_some(),
        }
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.origin, Origin::Remote { .. })
    }

    /// Refuses an op that is for admins to everyone else.
    pub fn check_op(&self) -> Result<()> {
        match self.spec {
            Some(spec) if spec.is_for_admins => self.check_admin(spec.name),
            _ => Ok(()),
        }
    }

    /// `what` is the subject of the error's sentence.
    pub fn check_admin(&self, what: &str) -> Result<()> {
        if self.rights.is_admin() {
            Ok(())
        } else {
            Err(Code::Forbidden.because(format!("{what} is for admins")))
        }
    }

    /// The bytes of it that the client chose.
    pub fn size(&self) -> usize {
        self.request_id.as_ref().map_or(0, |id| id.as_bytes().len())
            + self.reply_to.as_ref().map_or(0, ReplyTopic::size)
    }
}
