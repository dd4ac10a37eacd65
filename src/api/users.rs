//! The fields of `user/*` and `role/*`, and the JSON of what they store.

use std::sync::Arc;

use super::Action;
use super::fields::{Fields, invalid, unquote};
use super::scrub::ProposerNote;
use crate::auth::{RuleList, StoredUser, validate_name};
use crate::store::json::Object;
use crate::store::{Code, Paging, Result};

const MAX_ROLES_OF_USER: usize = 32;
pub(super) const MAX_PASSWORD_LEN: usize = 4096;

#[derive(Debug)]
pub enum UserOp {
    Set(String, Box<UserChange>, ProposerNote),
    Delete(String, ProposerNote),
    Get(String),
    List(NameSearch),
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

#[derive(Debug)]
pub struct NameSearch {
    /// Any part of a name, in lower case.
    part: String,
    pub paging: Paging,
}

impl NameSearch {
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
        matches!(self, Self::Get(_) | Self::List(_) | Self::ListRoles(_))
    }

    /// The name of the user or the role that it is about.
    pub fn target(&self) -> Option<&str> {
        match self {
            Self::Set(name, ..)
            | Self::Delete(name, _)
            | Self::Get(name)
            | Self::SetRole(name, _)
            | Self::DeleteRole(name) => Some(name),
            Self::List(_) | Self::ListRoles(_) => None,
        }
    }
}

/// Writes all of a user but its password's hash.
pub fn put_user(out: &mut Object<'_>, name: &str, user: &StoredUser) {
    out.put("name", name)
        .put("hasPassword", user.password.is_some())
        .put("acl", &*user.rules)
        .put("roles", Vec::from_iter(user.roles.iter().map(|it| &**it)))
        .put("admin", user.is_admin)
        .put("disabled", user.is_disabled);
}

pub fn put_role(out: &mut Object<'_>, name: &str, rules: &RuleList) {
    out.put("name", name).put("acl", rules);
}

pub(super) fn set(fields: &mut Fields<'_>) -> Result<Action> {
    let (name, password) = (name(fields)?, fields.text("password")?);
    let generates_password = fields.flag("generatePassword")?.unwrap_or(false);
    if (password.as_ref()).is_some_and(|it| !(1..=MAX_PASSWORD_LEN).contains(&it.len())) {
        return Err(invalid("password", "must have 1 to 4,096 bytes"));
    } else if password.is_some() && generates_password {
        return Err(invalid("password", "cannot go with generatePassword"));
    }
    let change = UserChange {
        sets_password: password.is_some() || generates_password,
        generates_password,
        rules: rules(fields, "acl")?,
        roles: roles(fields)?,
        is_admin: fields.flag("admin")?,
        is_disabled: fields.flag("disabled")?,
    };
    let note = ProposerNote::default();
    Ok(Action::User(UserOp::Set(name, change.into(), note)))
}

pub(super) fn get(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::User(UserOp::Get(name(fields)?)))
}

pub(super) fn delete(fields: &mut Fields<'_>) -> Result<Action> {
    let note = ProposerNote::default();
    Ok(Action::User(UserOp::Delete(name(fields)?, note)))
}

pub(super) fn list(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::User(UserOp::List(search(fields)?)))
}

pub(super) fn set_role(fields: &mut Fields<'_>) -> Result<Action> {
    let (name, rules) = (name(fields)?, fields.need("acl", rules)?);
    Ok(Action::User(UserOp::SetRole(name, rules)))
}

pub(super) fn delete_role(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::User(UserOp::DeleteRole(name(fields)?)))
}

pub(super) fn list_roles(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::User(UserOp::ListRoles(search(fields)?)))
}

fn name(fields: &mut Fields<'_>) -> Result<String> {
    let name = fields.need("name", Fields::word)?;
    validate_name(&name).map_err(|why| invalid("name", why))?;
    Ok(name.into_owned())
}

fn search(fields: &mut Fields<'_>) -> Result<NameSearch> {
    Ok(NameSearch {
        part: fields.word("search")?.unwrap_or_default().to_lowercase(),
        paging: fields.paging(u16::MAX.into())?,
    })
}

fn rules(fields: &mut Fields<'_>, name: &str) -> Result<Option<Arc<RuleList>>> {
    let parse = |json: &str| RuleList::parse(json.as_bytes()).map(Arc::new);
    (fields.raw(name).map(parse).transpose())
        .map_err(|why| Code::BadRequest.because(format!("{name}{why}")))
}

fn roles(fields: &mut Fields<'_>) -> Result<Option<Box<[Arc<str>]>>> {
    if fields.peek("roles").is_none_or(|json| json == "null") {
        return Ok(None);
    }
    let items = fields.list("roles", MAX_ROLES_OF_USER)?;
    if items.len() > MAX_ROLES_OF_USER {
        return Err(invalid(
            "roles",
            format_args!("has more than {MAX_ROLES_OF_USER} names"),
        ));
    }
    let mut roles = Vec::<Arc<str>>::new();
    for item in items {
        let role = unquote(item.get()).ok_or_else(|| invalid("roles", "must hold strings"))?;
        if !roles.iter().any(|it| **it == *role) {
            roles.push(role.into());
        }
    }
    Ok(Some(roles.into()))
}
