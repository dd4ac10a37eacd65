//! Who sent a request, and the way back to them.

use std::sync::Arc;

use crate::api::{Action, OpSpec, SessionOp};
use crate::auth::Rights;
use crate::broker::state::options::qos_of;
use crate::broker::state::publish::Unacknowledged;
use crate::broker::state::{SessionKey, is_shared};
use crate::log::Message;
use crate::mqtt::{QoS, properties};
use crate::store::{self, Code, Json, Result};

/// Names a request from outside MQTT. The driver chooses it, and never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId(pub u64);

/// How a request arrived. A client and a will are given with their client id.
pub enum Origin {
    Client(Arc<str>, SessionKey),
    Will(Arc<str>),
    Call(CallId),
}

#[derive(Clone)]
pub struct ReplyTopic {
    pub name: String,
    /// The Correlation Data, encoded.
    pub properties: Vec<u8>,
    pub qos: QoS,
}

impl ReplyTopic {
    pub(super) fn new(name: String, request: &Message<'_>) -> Self {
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

pub struct Caller {
    pub origin: Origin,
    pub rights: Rights,
    /// It is `None` for an unknown op.
    pub spec: Option<&'static OpSpec>,
    pub request_id: Option<Json>,
    /// This is `Request::summary`.
    pub summary: Option<Box<str>>,
    pub reply_to: Option<ReplyTopic>,
    /// The PUBLISH that the request came in, until it has been acknowledged.
    pub publish: Option<Unacknowledged>,
    /// Whether that acknowledgement can carry an error.
    pub hears_reason_code: bool,
}

impl Caller {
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
            summary: None,
            reply_to: None,
            publish: None,
            hears_reason_code: false,
        }
    }

    pub fn client_id(&self) -> Option<&str> {
        match &self.origin {
            Origin::Client(id, _) | Origin::Will(id) => Some(id),
            Origin::Call(_) => None,
        }
    }

    pub(super) fn in_store(&self) -> store::Principal<'_> {
        store::Principal {
            rights: &self.rights,
            client_id: self.client_id(),
            is_connected: matches!(self.origin, Origin::Client(..)),
        }
    }

    /// Whether a reply has anywhere to go.
    pub fn is_listening(&self) -> bool {
        self.reply_to.is_some() || matches!(self.origin, Origin::Call(_))
    }

    /// Refuses an op that is for admins to everyone else.
    pub(super) fn check_op(&self) -> Result<()> {
        match self.spec {
            Some(spec) if spec.is_for_admins => check_admin(&self.rights, spec.name),
            _ => Ok(()),
        }
    }

    /// Whether the caller may do this only because it is an admin.
    pub fn acts_as_admin(&self, action: &Action) -> bool {
        let is_other = |id: &Option<String>| id.is_some() && id.as_deref() != self.client_id();
        let takes_admin = match action {
            Action::Session(SessionOp::Get { client_id }) => is_other(client_id),
            Action::Session(SessionOp::Seek {
                client_id, filter, ..
            }) => is_other(client_id) || is_shared(filter),
            _ => self.spec.is_some_and(|it| it.is_for_admins),
        };
        takes_admin && self.rights.is_admin()
    }

    /// How many of its bytes the client chose.
    pub fn size(&self) -> usize {
        self.request_id.as_ref().map_or(0, |id| id.as_bytes().len())
            + self.reply_to.as_ref().map_or(0, ReplyTopic::size)
    }
}

/// `what` is the subject of the error's sentence.
pub(super) fn check_admin(rights: &Rights, what: &str) -> Result<()> {
    match rights.is_admin() {
        true => Ok(()),
        false => Err(Code::Forbidden.because(format!("{what} is for admins"))),
    }
}
