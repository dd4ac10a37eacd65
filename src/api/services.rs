//! The `service/*` ops.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::fields::invalid;
use super::values::{
    AnyJson, Lifetime, NameText, PageLimit, Seconds, ShortText, WaitTimeout, Whole, after_wait,
    paging,
};
use super::{Action, Deleted, OpRequest};
use crate::store::{Encoded, InstanceJson, Json, Liveness, MAX_KEY_LEN, Op, Result, Watch};

/// Lists an instance of a service for as long as it lives.
#[derive(Deserialize, JsonSchema)]
pub(super) struct RegisterInstance {
    service: NameText,
    /// By default it is the client id.
    instance: Option<NameText>,
    meta: Option<AnyJson>,
    /// The seconds within which it must register again. Without it, it lasts as its connection does.
    expire: Option<Lifetime>,
    /// The seconds for which it outlives its connection.
    grace: Option<Seconds>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct RegisteredAs<'a> {
    pub service: &'a str,
    pub instance: &'a str,
}

impl OpRequest for RegisterInstance {
    type Reply = RegisteredAs<'static>;

    fn action(self) -> Result<Action> {
        Ok(Action::Store(Op::Register {
            service: self.service.0,
            instance: self.instance.map(|it| it.0),
            meta: self.meta.map_or(Ok(Json::NULL), |it| it.checked("meta"))?,
            liveness: match (self.expire, self.grace) {
                (None, grace) => Liveness::Connection {
                    grace: grace.map_or(0, |it| it.ms),
                },
                (Some(expire), None) => Liveness::Heartbeat { expire: expire.ms },
                (Some(_), Some(_)) => {
                    return Err(invalid("grace", "is for a registration without expire"));
                }
            },
        }))
    }
}

/// Removes an instance, and its rooms.
#[derive(Deserialize, JsonSchema)]
pub(super) struct DeregisterInstance {
    service: NameText,
    /// By default it is the client id.
    instance: Option<NameText>,
}

impl OpRequest for DeregisterInstance {
    type Reply = Deleted;

    fn action(self) -> Result<Action> {
        Ok(Action::Store(Op::Deregister {
            service: self.service.0,
            instance: self.instance.map(|it| it.0),
        }))
    }
}

/// Lists live instances in the order of their names.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ListInstances {
    service: Option<NameText>,
    /// The last `<service>/<instance>` of the page before.
    after: Option<ShortText<{ 2 * MAX_KEY_LEN + 1 }>>,
    limit: Option<PageLimit>,
    /// Waits for a change since the list that had this `revision`.
    wait_revision: Option<Whole>,
    wait_timeout: Option<WaitTimeout>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct InstanceList<'a> {
    pub instances: Encoded<'a, Vec<InstanceJson<'a>>>,
    pub more: bool,
    pub revision: u64,
}

impl OpRequest for ListInstances {
    type Reply = InstanceList<'static>;

    fn action(self) -> Result<Action> {
        if self.after.as_ref().is_some_and(|it| !it.0.contains('/')) {
            return Err(invalid("after", "must be <service>/<instance>"));
        }
        let (service, paging) = (self.service.map(|it| it.0), paging(self.after, self.limit));
        let watch = (self.wait_revision).map(|it| Watch::instances(service.as_ref(), it.0));
        let op = Op::ListInstances { service, paging };
        Ok(after_wait(watch, self.wait_timeout, op))
    }
}
