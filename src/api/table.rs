//! The table that lists every op.

use super::fields::Fields;
use super::{
    Action, bridges, erasure, export, groups, keys, messages, retained, rooms, script, services,
    sessions, users,
};
use crate::store::Result;

#[derive(Debug)]
pub struct OpSpec {
    /// The name that follows `$request/` or `/v1/`.
    pub name: &'static str,
    /// The fields that the op takes, beside `requestId` and `replyTo`.
    pub fields: &'static [&'static str],
    pub is_for_admins: bool,
    read: fn(&mut Fields<'_>) -> Result<Action>,
}

pub static OPS: &[OpSpec] = &[
    op("kv/get", &["key", "waitVersion", "waitTimeout"], keys::get),
    op(
        "kv/set",
        &["key", "value", "ifVersion", "expire", "ephemeral", "grace"],
        keys::set,
    ),
    op("kv/merge", &["key", "value", "ifVersion"], keys::merge),
    op("kv/add", &["key", "by"], keys::add),
    op("kv/delete", &["key", "ifVersion"], keys::delete),
    op(
        "kv/list",
        &["prefix", "after", "limit", "waitRevision", "waitTimeout"],
        keys::list,
    ),
    op("txn", &["if", "then", "else"], keys::txn),
    op(
        "publish",
        &["topic", "payload", "payloadBase64", "qos", "retain"],
        messages::publish,
    ),
    op(
        "history/read",
        &["filter", "from", "to", "limit", "trims", "maxPayload"],
        messages::read,
    ),
    op(
        "history/state",
        &["filter", "from", "at", "after", "limit", "maxPayload"],
        messages::state,
    ),
    op(
        "history/series",
        &["filter", "from", "to", "field", "points"],
        messages::series,
    ),
    op(
        "history/export",
        &[
            "filter",
            "from",
            "to",
            "format",
            "fields",
            "notBefore",
            "trims",
        ],
        export::page,
    ),
    op("history/info", &[], messages::info),
    op(
        "history/erase",
        &["filter", "from", "to", "dryRun"],
        erasure::erase,
    )
    .for_admins(),
    op(
        "retained/list",
        &["filter", "after", "limit", "maxPayload"],
        retained::list,
    ),
    op("retained/delete", &["filter"], retained::delete).for_admins(),
    op(
        "group/set",
        &["group", "filter", "from", "orderBy", "maxDeliveries"],
        groups::set,
    )
    .for_admins(),
    op("group/list", &["after", "limit"], groups::list).for_admins(),
    op("group/delete", &["group", "filter"], groups::delete).for_admins(),
    op(
        "service/register",
        &["service", "instance", "meta", "expire", "grace"],
        services::register,
    ),
    op(
        "service/deregister",
        &["service", "instance"],
        services::deregister,
    ),
    op(
        "service/list",
        &["service", "after", "limit", "waitRevision", "waitTimeout"],
        services::list,
    ),
    op(
        "room/create",
        &[
            "id",
            "serial",
            "server",
            "service",
            "meta",
            "activateWithin",
        ],
        rooms::create,
    ),
    op("room/activate", &["id", "serial"], rooms::activate),
    op("room/get", &["id", "waitActive", "waitTimeout"], rooms::get),
    op("room/delete", &["id", "serial", "state"], rooms::delete),
    op("room/list", &["after", "limit"], rooms::list),
    op("script/load", &["source"], script::load).for_admins(),
    op("script/run", &["sha", "keys", "args"], script::run),
    op("script/list", &[], script::list).for_admins(),
    op("script/delete", &["sha"], script::delete).for_admins(),
    op("broker/status", &[], |_| Ok(Action::Status)),
    op("session/get", &["clientId"], sessions::get),
    op(
        "session/list",
        &["search", "online", "after", "limit"],
        sessions::list,
    )
    .for_admins(),
    op(
        "session/seek",
        &["clientId", "filter", "from", "qos"],
        sessions::seek,
    ),
    op("session/disconnect", &["clientId"], sessions::disconnect).for_admins(),
    op("session/delete", &["clientId"], sessions::delete).for_admins(),
    op("bridge/list", &[], bridges::list).for_admins(),
    op("bridge/seek", &["name", "from"], bridges::seek).for_admins(),
    op("bridge/delete", &["name"], bridges::delete).for_admins(),
    op("client/events", &["clientId"], sessions::events).for_admins(),
    op(
        "user/set",
        &[
            "name",
            "password",
            "generatePassword",
            "acl",
            "roles",
            "admin",
            "disabled",
        ],
        users::set,
    )
    .for_admins(),
    op("user/get", &["name"], users::get).for_admins(),
    op("user/delete", &["name"], users::delete).for_admins(),
    op("user/list", &["search", "after", "limit"], users::list).for_admins(),
    op("role/set", &["name", "acl"], users::set_role).for_admins(),
    op("role/delete", &["name"], users::delete_role).for_admins(),
    op(
        "role/list",
        &["search", "after", "limit"],
        users::list_roles,
    )
    .for_admins(),
];

const fn op(
    name: &'static str,
    fields: &'static [&'static str],
    read: fn(&mut Fields<'_>) -> Result<Action>,
) -> OpSpec {
    OpSpec {
        name,
        fields,
        is_for_admins: false,
        read,
    }
}

pub(super) fn find(name: &str) -> Option<&'static OpSpec> {
    OPS.iter().find(|spec| spec.name == name)
}

impl OpSpec {
    const fn for_admins(mut self) -> Self {
        self.is_for_admins = true;
        self
    }

    /// An unknown field is reported first, as it is usually the missing one misspelt.
    pub(super) fn parse(&self, fields: &mut Fields<'_>) -> Result<Action> {
        fields.allow_only(self.name, self.fields)?;
        (self.read)(fields)
    }
}
