//! The table that lists every op.

use std::sync::LazyLock;

use foldhash::HashMap;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;

use super::fields::Fields;
use super::{
    Action, bridges, cluster, erasure, export, groups, history, keys, messages, retained, rooms,
    scripts, services, sessions, status, txn, users,
};
use crate::store::Result;

pub static OPS: &[OpSpec] = &[
    op::<keys::GetKey>("kv/get"),
    op::<keys::SetKey>("kv/set"),
    op::<keys::MergeKey>("kv/merge"),
    op::<keys::AddToKey>("kv/add"),
    op::<keys::DeleteKey>("kv/delete"),
    op::<keys::ListKeys>("kv/list"),
    op::<txn::RunTxn>("txn"),
    op::<messages::PublishMessage>("publish"),
    op::<history::ReadHistory>("history/read"),
    op::<history::ReadState>("history/state"),
    op::<history::ReadSeries>("history/series"),
    op::<export::ExportPage>("history/export"),
    op::<history::DescribeHistory>("history/info"),
    op::<erasure::EraseHistory>("history/erase").for_admins(),
    op::<retained::ListRetained>("retained/list"),
    op::<retained::DeleteRetained>("retained/delete").for_admins(),
    op::<groups::SetGroup>("group/set").for_admins(),
    op::<groups::ListGroups>("group/list").for_admins(),
    op::<groups::DeleteGroup>("group/delete").for_admins(),
    op::<services::RegisterInstance>("service/register"),
    op::<services::DeregisterInstance>("service/deregister"),
    op::<services::ListInstances>("service/list"),
    op::<rooms::CreateRoom>("room/create"),
    op::<rooms::ActivateRoom>("room/activate"),
    op::<rooms::GetRoom>("room/get"),
    op::<rooms::DeleteRoom>("room/delete"),
    op::<rooms::ListRooms>("room/list"),
    op::<scripts::LoadScript>("script/load").for_admins(),
    op::<scripts::RunScript>("script/run"),
    op::<scripts::ListScripts>("script/list").for_admins(),
    op::<scripts::DeleteScript>("script/delete").for_admins(),
    op::<sessions::GetSession>("session/get"),
    op::<sessions::ListSessions>("session/list").for_admins(),
    op::<sessions::SeekSession>("session/seek"),
    op::<sessions::DisconnectSession>("session/disconnect").for_admins(),
    op::<sessions::DeleteSession>("session/delete").for_admins(),
    op::<sessions::ListClientEvents>("client/events").for_admins(),
    op::<bridges::ListBridges>("bridge/list").for_admins(),
    op::<bridges::SeekBridge>("bridge/seek").for_admins(),
    op::<bridges::DeleteBridge>("bridge/delete").for_admins(),
    op::<users::SetUser>("user/set").for_admins(),
    op::<users::GetUser>("user/get").for_admins(),
    op::<users::DeleteUser>("user/delete").for_admins(),
    op::<users::ListUsers>("user/list").for_admins(),
    op::<users::SetRole>("role/set").for_admins(),
    op::<users::DeleteRole>("role/delete").for_admins(),
    op::<users::ListRoles>("role/list").for_admins(),
    op::<status::GetStatus>("broker/status"),
    op::<cluster::GetClusterStatus>("cluster/status").for_admins(),
];

/// The fields of an op. The comments on the type and on its fields describe it to the API's users.
pub(super) trait OpRequest: DeserializeOwned + JsonSchema {
    /// The fields of a reply that reports success.
    type Reply: JsonSchema;

    /// Checks what no single field can show.
    fn action(self) -> Result<Action>;
}

#[derive(Debug)]
pub struct OpSpec {
    /// The name that follows `$request/` or `/v1/`.
    pub name: &'static str,
    pub is_for_admins: bool,
    pub(super) request_schema: fn(&mut SchemaGenerator) -> Schema,
    pub(super) reply_schema: fn(&mut SchemaGenerator) -> Schema,
    read: fn(&mut Fields<'_>, &'static str) -> Result<Action>,
}

const fn op<R: OpRequest>(name: &'static str) -> OpSpec {
    OpSpec {
        name,
        is_for_admins: false,
        request_schema: R::json_schema,
        reply_schema: SchemaGenerator::subschema_for::<R::Reply>,
        read: |fields, name| fields.read::<R>(name)?.action(),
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

    pub(super) fn parse(&self, fields: &mut Fields<'_>) -> Result<Action> {
        (self.read)(fields, self.name)
    }

    /// The fields that the op takes, beside `requestId` and `replyTo`.
    pub fn fields(&self) -> &'static [&'static str] {
        static BY_OP: LazyLock<HashMap<&str, &[&str]>> =
            LazyLock::new(|| OPS.iter().map(|it| (it.name, it.find_fields())).collect());
        BY_OP[self.name]
    }

    /// Serde names a type's fields only to whoever reads one.
    fn find_fields(&self) -> &'static [&'static str] {
        let mut empty = Fields::default();
        let _usually_a_refusal = self.parse(&mut empty);
        empty.expected()
    }
}
