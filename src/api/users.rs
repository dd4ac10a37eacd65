//! The `user/*` and `role/*` ops.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::fields::invalid;
use super::scrub::ProposerNote;
use super::values::{AnyJson, Items, LooseText, PageLimit, ShortText, paging};
use super::{Action, Deleted, OpRequest};
use crate::auth::{NewPassword, RuleList, StoredUser, WrittenRule, validate_name};
use crate::store::{Code, Encoded, Paging, Result};

const MAX_ROLES_OF_USER: usize = 32;
pub(super) const MAX_PASSWORD_LEN: usize = 4096;

#[derive(Debug)]
pub enum UserOp {
    Set(String, Box<UserChange>, ProposerNote),
    Delete(String, ProposerNote),
    Get(String),
    /// With `deleted` it lists tombstones in place of users.
    List {
        search: NameSearch,
        deleted: bool,
    },
    SetRole(String, Arc<RuleList>),
    DeleteRole(String),
    ListRoles(NameSearch),
}

/// What `user/set` changes. A field that is `None` keeps its value.
#[derive(Debug)]
pub struct UserChange {
    pub sets_password: bool,
    pub generates_password: bool,
    pub rules: Option<Arc<RuleList>>,
    pub roles: Option<Box<[Arc<str>]>>,
    pub is_admin: Option<bool>,
    pub is_disabled: Option<bool>,
}

impl UserChange {
    pub fn only_disables(&self) -> bool {
        let grants = self.rules.is_some() || self.roles.is_some() || self.is_admin.is_some();
        self.is_disabled.is_some() && !self.sets_password && !grants
    }
}

#[derive(Debug)]
pub struct NameSearch {
    /// Any part of a name, in lower case.
    part: String,
    pub paging: Paging,
}

impl NameSearch {
    fn new(part: Option<LooseText>, paging: Paging) -> Self {
        let part = part.map(|it| it.0.to_lowercase()).unwrap_or_default();
        Self { part, paging }
    }

    pub fn finds(&self, name: &str) -> bool {
        match name
            .bytes()
            .any(|it| it.is_ascii_uppercase() || !it.is_ascii())
        {
            true => name.to_lowercase().contains(&self.part),
            false => name.contains(&self.part),
        }
    }
}

impl UserOp {
    pub fn only_reads(&self) -> bool {
        matches!(self, Self::Get(_) | Self::List { .. } | Self::ListRoles(_))
    }

    /// The name of the user or the role that it is about.
    pub fn target(&self) -> Option<&str> {
        match self {
            Self::Set(name, ..)
            | Self::Delete(name, _)
            | Self::Get(name)
            | Self::SetRole(name, _)
            | Self::DeleteRole(name) => Some(name),
            Self::List { .. } | Self::ListRoles(_) => None,
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "LooseText")]
#[schemars(inline, with = "LooseText", extend("minLength" = 1))]
struct UserName(String);

impl TryFrom<LooseText> for UserName {
    type Error = String;

    fn try_from(LooseText(name): LooseText) -> std::result::Result<Self, String> {
        validate_name(&name).map_err(|why| why.to_string())?;
        Ok(Self(name))
    }
}

/// Rules, of which the first that matches decides.
#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
struct AclJson(#[schemars(with = "Vec<WrittenRule>")] AnyJson);

impl AclJson {
    fn parse(self) -> Result<Arc<RuleList>> {
        let parsed = RuleList::parse(self.0.get().as_bytes()).map(Arc::new);
        parsed.map_err(|why| Code::BadRequest.because(format!("acl{why}")))
    }
}

/// All of a user but its password's hash.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "User")]
#[serde(rename_all = "camelCase")]
pub struct UserJson<'a> {
    name: &'a str,
    has_password: bool,
    #[schemars(with = "Vec<WrittenRule>")]
    acl: &'a RuleList,
    roles: Vec<&'a str>,
    admin: bool,
    disabled: bool,
    /// Only a tombstone has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    deleted: Option<bool>,
}

impl<'a> UserJson<'a> {
    pub fn new(name: &'a str, user: &'a StoredUser) -> Self {
        Self {
            name,
            has_password: user.password.is_some(),
            acl: &user.rules,
            roles: user.roles.iter().map(|it| &**it).collect(),
            admin: user.is_admin,
            disabled: user.is_disabled,
            deleted: user.is_deleted.then_some(true),
        }
    }
}

/// Makes or changes a user, with effect at once. A field that is left out keeps its value.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct SetUser {
    name: UserName,
    #[schemars(length(min = 1, max = MAX_PASSWORD_LEN))]
    password: Option<String>,
    /// Makes a long, random password, which only this reply shows.
    generate_password: Option<bool>,
    acl: Option<AclJson>,
    /// Their rules come after the user's own.
    roles: Option<Items<String, MAX_ROLES_OF_USER>>,
    admin: Option<bool>,
    /// A disabled user's connections are closed, and it cannot log in.
    disabled: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub struct UserReply<'a> {
    pub user: UserJson<'a>,
}

/// What the caller's own node adds to a [`UserReply`], since no other has it.
#[derive(Serialize, JsonSchema)]
pub(super) struct GeneratedPassword {
    pub password: String,
}

#[derive(JsonSchema)]
#[expect(dead_code, reason = "it describes a reply that is made in two steps")]
pub(super) struct SetUserReply {
    #[serde(flatten)]
    user: UserReply<'static>,
    #[serde(flatten)]
    generated: Option<GeneratedPassword>,
}

impl SetUser {
    /// What has to be hashed for it, if it is valid.
    pub(super) fn into_new_password(self) -> Option<NewPassword> {
        let password = match self.generate_password {
            Some(true) => NewPassword::Generated,
            _ => NewPassword::Given(self.password.clone()?),
        };
        self.action().is_ok().then_some(password)
    }
}

impl OpRequest for SetUser {
    type Reply = SetUserReply;

    fn action(self) -> Result<Action> {
        let (password, generates_password) = (self.password, self.generate_password == Some(true));
        if (password.as_ref()).is_some_and(|it| !(1..=MAX_PASSWORD_LEN).contains(&it.len())) {
            return Err(invalid("password", "must have 1 to 4,096 bytes"));
        } else if password.is_some() && generates_password {
            return Err(invalid("password", "cannot go with generatePassword"));
        }
        let change = UserChange {
            sets_password: password.is_some() || generates_password,
            generates_password,
            rules: self.acl.map(AclJson::parse).transpose()?,
            roles: self.roles.map(distinct_roles).transpose()?,
            is_admin: self.admin,
            is_disabled: self.disabled,
        };
        let note = ProposerNote::default();
        Ok(Action::User(UserOp::Set(self.name.0, change.into(), note)))
    }
}

fn distinct_roles(items: Items<String, MAX_ROLES_OF_USER>) -> Result<Box<[Arc<str>]>> {
    if items.0.len() > MAX_ROLES_OF_USER {
        return Err(invalid(
            "roles",
            format_args!("has more than {MAX_ROLES_OF_USER} names"),
        ));
    }
    let mut roles = Vec::new();
    for role in items.read("roles")?.into_iter().map(Arc::from) {
        if !roles.contains(&role) {
            roles.push(role);
        }
    }
    Ok(roles.into())
}

/// Reads a stored user.
#[derive(Deserialize, JsonSchema)]
pub(super) struct GetUser {
    name: UserName,
}

impl OpRequest for GetUser {
    type Reply = UserReply<'static>;

    fn action(self) -> Result<Action> {
        Ok(Action::User(UserOp::Get(self.name.0)))
    }
}

/// Deletes a stored user, closes its connections and ends its sessions. Its certificate, its tokens
/// and its entry in the password file stay shut out until `user/set` makes it again.
#[derive(Deserialize, JsonSchema)]
pub(super) struct DeleteUser {
    name: UserName,
}

impl OpRequest for DeleteUser {
    type Reply = Deleted;

    fn action(self) -> Result<Action> {
        Ok(Action::User(UserOp::Delete(
            self.name.0,
            ProposerNote::default(),
        )))
    }
}

/// Lists stored users in the order of their names.
#[derive(Deserialize, JsonSchema)]
pub(super) struct ListUsers {
    /// Any part of a name, in any case.
    search: Option<LooseText>,
    /// Lists tombstones instead: the names that `user/delete` has left shut out.
    deleted: Option<bool>,
    /// The last name of the page before.
    after: Option<ShortText>,
    limit: Option<PageLimit>,
}

#[derive(Serialize, JsonSchema)]
pub struct UserList<'a> {
    pub users: Encoded<'a, Vec<UserJson<'a>>>,
    pub more: bool,
}

impl OpRequest for ListUsers {
    type Reply = UserList<'static>;

    fn action(self) -> Result<Action> {
        Ok(Action::User(UserOp::List {
            search: NameSearch::new(self.search, paging(self.after, self.limit)),
            deleted: self.deleted == Some(true),
        }))
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Role")]
pub struct RoleJson<'a> {
    pub name: &'a str,
    #[schemars(with = "Vec<WrittenRule>")]
    pub acl: &'a RuleList,
}

/// Makes or changes a role, with effect at once on the users who have it.
#[derive(Deserialize, JsonSchema)]
pub(super) struct SetRole {
    name: UserName,
    acl: AclJson,
}

#[derive(Serialize, JsonSchema)]
pub struct RoleReply<'a> {
    pub role: RoleJson<'a>,
}

impl OpRequest for SetRole {
    type Reply = RoleReply<'static>;

    fn action(self) -> Result<Action> {
        Ok(Action::User(UserOp::SetRole(
            self.name.0,
            self.acl.parse()?,
        )))
    }
}

/// Deletes a role. One with `deny` rules is refused while any user has it.
#[derive(Deserialize, JsonSchema)]
pub(super) struct DeleteRole {
    name: UserName,
}

impl OpRequest for DeleteRole {
    type Reply = Deleted;

    fn action(self) -> Result<Action> {
        Ok(Action::User(UserOp::DeleteRole(self.name.0)))
    }
}

/// Lists roles in the order of their names.
#[derive(Deserialize, JsonSchema)]
pub(super) struct ListRoles {
    /// Any part of a name, in any case.
    search: Option<LooseText>,
    /// The last name of the page before.
    after: Option<ShortText>,
    limit: Option<PageLimit>,
}

#[derive(Serialize, JsonSchema)]
pub struct RoleList<'a> {
    pub roles: Encoded<'a, Vec<RoleJson<'a>>>,
    pub more: bool,
}

impl OpRequest for ListRoles {
    type Reply = RoleList<'static>;

    fn action(self) -> Result<Action> {
        let search = NameSearch::new(self.search, paging(self.after, self.limit));
        Ok(Action::User(UserOp::ListRoles(search)))
    }
}
