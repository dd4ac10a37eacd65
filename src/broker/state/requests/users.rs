//! The `user/*` and `role/*` requests.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use super::Caller;
use crate::api::{
    Deleted, NameSearch, ProposerNote, Reply, RoleJson, RoleList, RoleReply, UserChange, UserJson,
    UserList, UserOp, UserReply, excerpt,
};
use crate::auth::{RuleList, StoredUser};
use crate::broker::state::users::{role_size, user_size};
use crate::broker::state::{Context, Event, Reveals, SessionKey, State, is_ended, turn_work};
use crate::mqtt::Reason;
use crate::store::{Code, ListPage, Result, to_json};

/// The most memory that users and roles may count for.
const MAX_USER_BYTES: usize = 1 << 30;

/// Why the connections of a deleted user are closed.
pub const USER_DELETED: (Reason, &str) = (Reason::NOT_AUTHORIZED, "an admin deleted the user");

impl State {
    /// The reply comes before any connection is closed, since the caller's may be among them.
    pub(super) fn handle_user_op(&mut self, cx: &mut Context<'_>, caller: Caller, op: &UserOp) {
        let written = |reply: Reply| reply.after_writing(true);
        let deleted =
            |was_there| Reply::success(&Deleted { deleted: was_there }).after_writing(was_there);
        let reply = match op {
            _ if op.only_reads() || self.rules.policy.is_open() => self.read_users(op),
            UserOp::Set(name, change, note) => {
                match self.changed(cx, &caller, name, change, note) {
                    Err(error) => error.into(),
                    Ok(user) => {
                        let reply = written(user_reply(name, &user));
                        let sessions = self.put_user(cx.journal, name, Some(user));
                        self.renew_rights(cx, &sessions);
                        self.reply(cx, caller, reply, Reveals::Everything);
                        return cx.emit(self, Event::UserChanged(name));
                    }
                }
            }
            UserOp::Delete(name, _) if self.users.get(name).is_none() => deleted(false),
            UserOp::Delete(name, note) => {
                let left = self.left_by_deletion(name, note);
                match self.check_admin_is_left(&caller, name, left.as_ref(), note) {
                    Err(error) => error.into(),
                    Ok(()) => {
                        let sessions = self.put_user(cx.journal, name, left);
                        self.reply(cx, caller, deleted(true), Reveals::Everything);
                        self.end_sessions_of_deleted(cx, &sessions);
                        return cx.emit(self, Event::UserDeleted(name));
                    }
                }
            }
            UserOp::SetRole(name, rules) => match self.check_room_for_role(cx, name, rules) {
                Err(error) => error.into(),
                Ok(()) => {
                    self.change_role(cx, name, Some(rules));
                    written(Reply::success(&RoleReply {
                        role: RoleJson { name, acl: rules },
                    }))
                }
            },
            UserOp::DeleteRole(name) => match self.check_no_denial_is_lost(name) {
                Err(error) => error.into(),
                Ok(()) => deleted(self.change_role(cx, name, None)),
            },
            UserOp::Get(_) | UserOp::List { .. } | UserOp::ListRoles(_) => {
                unreachable!("they read")
            }
        };
        self.reply(cx, caller, reply, Reveals::Everything);
    }

    /// Answers an op that only reads. Without `[auth]` it refuses any.
    pub fn read_users(&self, op: &UserOp) -> Reply {
        let (tombstones, roles) = (self.users.tombstones(), self.users.roles().read());
        match op {
            _ if self.rules.policy.is_open() => Code::BadRequest
                .because("users and roles need an [auth] table: without one, everyone is an admin")
                .into(),
            UserOp::List { search, deleted } => {
                let users = if *deleted {
                    tombstones
                } else {
                    self.users.records()
                };
                let page = page(users, search, |name, user| {
                    (user.is_deleted == *deleted).then(|| to_json(&UserJson::new(name, user)))
                });
                Reply::success(&UserList {
                    users: page.items(),
                    more: page.has_more(),
                })
            }
            UserOp::ListRoles(search) => {
                let page = page(&roles, search, |name, acl| {
                    Some(to_json(&RoleJson { name, acl }))
                });
                Reply::success(&RoleList {
                    roles: page.items(),
                    more: page.has_more(),
                })
            }
            _ => {
                let name = op.target().unwrap_or_default();
                let missing = || match tombstones.contains_key(name) {
                    true => format!(
                        "the user {:?} was deleted, and its tombstone shuts the name out until user/set makes it again",
                        excerpt(name)
                    ),
                    false => format!("there is no stored user {:?}", excerpt(name)),
                };
                match self.users.get(name) {
                    Some(user) => user_reply(name, user),
                    None => Code::NotFound.because(missing()).into(),
                }
            }
        }
    }

    /// The user as `user/set` would leave it.
    fn changed(
        &self,
        cx: &Context<'_>,
        caller: &Caller,
        name: &str,
        change: &UserChange,
        note: &ProposerNote,
    ) -> Result<StoredUser> {
        let old = self.users.get(name);
        let mut user = old.cloned().unwrap_or_default();
        if change.sets_password {
            user.password = Some(new_hash(caller, change, note)?.into());
        }
        if let Some(roles) = &change.roles {
            let known = self.users.roles().read();
            let is_unknown = |it: &&Arc<str>| !known.contains_key(*it) && !user.roles.contains(it);
            if let Some(role) = roles.iter().find(is_unknown) {
                let why = format!(
                    "there is no role {:?}: make it with role/set",
                    excerpt(role)
                );
                return Err(Code::NotFound.because(why));
            }
            user.roles.clone_from(roles);
        }
        user.rules = change.rules.clone().unwrap_or(user.rules);
        user.only_disables = change.only_disables() && old.is_none_or(|it| it.only_disables);
        user.is_admin = change.is_admin.unwrap_or(user.is_admin);
        user.is_disabled = change.is_disabled.unwrap_or(user.is_disabled);

        // Shutting someone out needs no room, even if it takes a new record.
        if change.is_disabled != Some(true) || change.rules.is_some() || change.roles.is_some() {
            let before = (self.users.records().get(name)).map_or(0, |it| user_size(name, it));
            self.check_room_for_users(cx, before, user_size(name, &user))?;
        }
        self.check_admin_is_left(caller, name, Some(&user), note)?;
        Ok(user)
    }

    /// Deleting a user must not widen what it may do. So it leaves a tombstone, unless its record
    /// limited nothing, or held the only proof of its name.
    fn left_by_deletion(&self, name: &str, note: &ProposerNote) -> Option<StoredUser> {
        let user = self.users.get(name)?;
        let limits =
            user.is_disabled || !(user.only_disables || self.rules.policy.is_admin(name, None));
        let is_only_proof = user.password.is_some() && note.needs_stored_password;
        (limits && !is_only_proof).then(StoredUser::tombstone)
    }

    /// Only a change to the caller can leave no admin. An admin with just a certificate does not
    /// count as another, since nothing here shows that anyone has it.
    fn check_admin_is_left(
        &self,
        caller: &Caller,
        name: &str,
        user: Option<&StoredUser>,
        note: &ProposerNote,
    ) -> Result<()> {
        let (identity, users) = (caller.rights.identity(), &self.users);
        let rights = || (self.rules.policy).rights_with(identity, None, users.account(user));
        let is_other_admin = |other: &String| {
            let record = users.records().get(&**other).map(|it| &**it);
            other != name
                && self.rules.policy.is_admin(other, record)
                && !record.is_some_and(|it| it.is_disabled)
        };
        let is_left = identity.user() != Some(name)
            || rights().is_some_and(|it| it.is_admin())
            || users.has_admin_besides(name)
            || note.admins_in_file.iter().any(is_other_admin);
        let why = "this would lock out the last admin who has a password: make another first";
        (is_left.then_some(())).ok_or_else(|| Code::Conflict.because(why))
    }

    /// Deleting a role must not widen what its users may do.
    fn check_no_denial_is_lost(&self, role: &str) -> Result<()> {
        let holders = match self.users.count_holders(role) {
            0 => return Ok(()),
            _ if !(self.users.roles().read().get(role)).is_some_and(|it| it.has_denial()) => {
                return Ok(());
            }
            1 => "1 user has".into(),
            count => format!("{count} users have"),
        };
        Err(Code::Conflict.because(format!(
            "{holders} the role {:?}, and deleting it would lift its deny rules: first take it \
             from them with user/set, or remove those rules with role/set",
            excerpt(role)
        )))
    }

    fn check_room_for_role(&self, cx: &Context<'_>, name: &str, rules: &RuleList) -> Result<()> {
        let before = (self.users.roles().read().get(name)).map_or(0, |it| role_size(name, it));
        self.check_room_for_users(cx, before, role_size(name, rules))
    }

    /// Only growth is refused.
    fn check_room_for_users(&self, cx: &Context<'_>, before: usize, after: usize) -> Result<()> {
        if after <= before {
            Ok(())
        } else if self.users.bytes() + (after - before) > MAX_USER_BYTES {
            Err(Code::Limit.because(format!(
                "users and roles have reached their limit of 1 GiB (tombstones among them: {})",
                self.users.tombstones().len()
            )))
        } else {
            Ok(cx.fullness.check()?)
        }
    }

    /// Returns whether that changed anything.
    fn change_role(
        &mut self,
        cx: &mut Context<'_>,
        name: &str,
        rules: Option<&Arc<RuleList>>,
    ) -> bool {
        if self.users.roles().read().get(name) == rules {
            return false;
        }
        let sessions = self.put_role(cx.journal, name, rules.cloned());
        self.renew_rights(cx, &sessions);
        cx.emit(self, Event::RoleChanged);
        true
    }

    /// Ends a turn's worth at once. The rest expire now, or when their nodes have disconnected them.
    fn end_sessions_of_deleted(&mut self, cx: &mut Context<'_>, sessions: &[SessionKey]) {
        let (mut work, (reason, why), mut rest) = (turn_work(), USER_DELETED, Vec::new());
        for &key in sessions {
            let client_id = self.sessions[key].client_id.clone();
            if is_ended(&client_id) {
                continue;
            }
            self.take_will(cx, &client_id);
            if work > 0 {
                work = work.saturating_sub(self.work_of_leaving(key));
                self.evict(cx, key, reason, why);
            } else {
                self.sessions[key].expiry = 0;
                let ends_at = self.sessions[key].link.is_none().then_some(cx.now.clock);
                self.set_session_end(cx, key, ends_at);
                rest.push(key);
            }
        }
        self.renew_rights(cx, &rest);
    }
}

fn new_hash<'a>(caller: &Caller, change: &UserChange, note: &'a ProposerNote) -> Result<&'a str> {
    if note.is_in_file {
        let why = "the name is in the password file, so its password is set there";
        return Err(Code::Conflict.because(why));
    } else if change.generates_password && !caller.is_listening() {
        return Err(Code::BadRequest.because("generatePassword needs a reply topic"));
    }
    (note.hash.as_deref()).ok_or_else(|| Code::BadRequest.because("a will cannot set a password"))
}

fn user_reply(name: &str, user: &StoredUser) -> Reply {
    Reply::success(&UserReply {
        user: UserJson::new(name, user),
    })
}

fn page<T>(
    all: &BTreeMap<Arc<str>, Arc<T>>,
    search: &NameSearch,
    encode: impl Fn(&str, &T) -> Option<Vec<u8>>,
) -> ListPage {
    let start = search.paging.after.as_deref().map_or(Unbounded, Excluded);
    let mut page = ListPage::new(search.paging.limit);
    for (name, item) in all.range::<str, _>((start, Unbounded)) {
        if search.finds(name) && encode(name, item).is_some_and(|it| !page.push(&it)) {
            break;
        }
    }
    page
}
