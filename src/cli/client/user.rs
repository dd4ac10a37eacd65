//! `caddis user` and `caddis role`: the users that the broker stores, and the rules that they share.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::connector::ConnectOptions;
use super::output::TableRow;
use super::request::{ListItem, RequestClient, put_some, with_requester};
use super::{Error, Result, parse_json, text_argument};
use crate::cli::passwd::read_password;
use crate::store::Object;

#[derive(clap::Args)]
#[command(after_help = "These commands are for admins, and need [auth].

Examples:
  caddis user set sensor-1 --generate --role device
  caddis user set sensor-1 --disabled
  caddis user list --search sensor")]
pub(in crate::cli) struct UserArgs {
    #[command(subcommand)]
    command: UserCommand,
    #[command(flatten)]
    options: ConnectOptions,
}

#[derive(clap::Subcommand)]
enum UserCommand {
    /// Create or change a user. What is not given stays as it is
    #[command(after_help = "Examples:
  caddis user set sensor-1 --generate --role device
  caddis user set ann --new-password --rule 'allow subscribe devices/#'
  caddis user set ann --disabled=false")]
    Set(SetUserArgs),
    /// Show a user with its rules
    #[command(after_help = "Example:\n  caddis user get sensor-1")]
    Get { name: String },
    /// List stored users
    #[command(
        after_help = "Examples:\n  caddis user list --search sensor\n  caddis user list --deleted"
    )]
    List {
        /// Any part of the name, in any case
        #[arg(long, value_name = "TEXT")]
        search: Option<String>,
        /// List tombstones instead: the names of deleted users that are still shut out
        #[arg(long)]
        deleted: bool,
    },
    /// Delete a user, close its connections and end its sessions
    #[command(after_help = "Example:\n  caddis user delete sensor-1")]
    Delete { name: String },
}

#[derive(clap::Args)]
struct SetUserArgs {
    name: String,
    /// Give it a long random password, and print only that. It is never shown again
    #[arg(
        long,
        visible_alias = "generate-password",
        conflicts_with = "new_password"
    )]
    generate: bool,
    /// Give it a password, from a prompt or standard input
    #[arg(long)]
    new_password: bool,
    #[command(flatten)]
    rules: RuleOptions,
    /// Replace its roles. Repeat it for more, in their order
    #[arg(long = "role", value_name = "NAME")]
    roles: Option<Vec<String>>,
    /// Take all its roles away
    #[arg(long, conflicts_with = "roles")]
    no_roles: bool,
    /// Make it an admin
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    admin: Option<bool>,
    /// Shut it out, and keep its sessions
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    disabled: Option<bool>,
}

#[derive(clap::Args)]
#[group(multiple = false)]
struct RuleOptions {
    /// Replace its rules: allow or deny, then publish, subscribe or all, then a filter. Repeat it
    /// for more. The first that matches decides
    #[arg(long = "rule", value_name = "RULE", value_parser = parse_rule)]
    rules: Option<Vec<RuleRow>>,
    /// Replace its rules by a JSON list, or by - for one on standard input
    #[arg(long, value_name = "JSON")]
    acl: Option<String>,
}

#[derive(clap::Args)]
#[command(after_help = "These commands are for admins, and need [auth].

Examples:
  caddis role set device --rule 'allow all devices/${username}/#'
  caddis role list")]
pub(in crate::cli) struct RoleArgs {
    #[command(subcommand)]
    command: RoleCommand,
    #[command(flatten)]
    options: ConnectOptions,
}

#[derive(clap::Subcommand)]
enum RoleCommand {
    /// Create a role, or replace its rules
    #[command(after_help = "Examples:
  caddis role set device --rule 'deny publish devices/+/config' --rule 'allow all devices/${username}/#'
  caddis role set device --acl - < rules.json")]
    Set {
        name: String,
        #[command(flatten)]
        rules: RuleOptions,
    },
    /// List roles with their rules
    #[command(after_help = "Example:\n  caddis role list")]
    List,
    /// Delete a role. One with deny rules must first be taken from its users
    #[command(after_help = "Example:\n  caddis role delete device")]
    Delete { name: String },
}

impl RuleOptions {
    fn into_json(self) -> Result<Option<Box<RawValue>>> {
        let json = match (self.rules, self.acl) {
            (Some(rules), _) => to_raw_value(&rules),
            (None, Some(acl)) => parse_json(&text_argument(acl)?),
            (None, None) => return Ok(None),
        };
        (json.map(Some)).map_err(|error| Error::Usage(format!("--acl is not JSON: {error}")))
    }
}

fn parse_rule(text: &str) -> std::result::Result<RuleRow, &'static str> {
    fn word(text: &str) -> Option<(&str, &str)> {
        text.trim_start().split_once(char::is_whitespace)
    }
    let words = word(text).and_then(|(permission, rest)| Some((permission, word(rest)?)));
    match words {
        Some((
            permission @ ("allow" | "deny"),
            (action @ ("publish" | "subscribe" | "all"), topic),
        )) => Ok(RuleRow {
            permission: permission.into(),
            action: action.into(),
            topic: topic.trim().into(),
        }),
        _ => Err("expected allow or deny, then publish, subscribe or all, then a filter"),
    }
}

pub(super) async fn run_user(UserArgs { command, options }: UserArgs) -> Result {
    match command {
        UserCommand::Set(change) => set_user(&options, change).await,
        UserCommand::Get { name } => {
            with_requester(&options, async |it| get(it, &name).await).await
        }
        UserCommand::List { search, deleted } => {
            with_requester(&options, async |requester| {
                let fill = |fields: &mut Object| {
                    put_some(fields, "search", search.as_ref());
                    put_some(fields, "deleted", deleted.then_some(true));
                };
                requester.list::<UserRow>("user/list", "users", fill).await
            })
            .await
        }
        UserCommand::Delete { name } => delete(&options, "user", &name).await,
    }
}

pub(super) async fn run_role(RoleArgs { command, options }: RoleArgs) -> Result {
    match command {
        RoleCommand::Set { name, rules } => {
            let missing = || Error::Usage("a role needs --rule or --acl".into());
            let acl = rules.into_json()?.ok_or_else(missing)?;
            with_requester(&options, async |requester| {
                let fill = |fields: &mut Object| _ = fields.put("name", &name).put("acl", &acl);
                requester.ask::<IgnoredAny>("role/set", fill).await?;
                requester.say(&format!("set the role {name}"))
            })
            .await
        }
        RoleCommand::List => {
            with_requester(&options, async |requester| {
                requester
                    .list::<RoleRow>("role/list", "roles", |_| {})
                    .await
            })
            .await
        }
        RoleCommand::Delete { name } => delete(&options, "role", &name).await,
    }
}

#[derive(Deserialize)]
struct ShownUser {
    user: UserRow,
    password: Option<String>,
}

async fn set_user(options: &ConnectOptions, change: SetUserArgs) -> Result {
    // Input is read before connecting, since a person may take longer than the keepalive.
    let read = || {
        let bytes = read_password("New password: ").map_err(|error| Error::Failed(error.0))?;
        String::from_utf8(bytes).map_err(|_| Error::Usage("the password is not UTF-8".into()))
    };
    let password = change.new_password.then(read).transpose()?;
    let acl = change.rules.into_json()?;
    let roles = change.roles.or(change.no_roles.then(Vec::new));
    with_requester(options, async |requester| {
        let asking = requester.ask("user/set", |fields| {
            fields.put("name", &change.name);
            put_some(fields, "password", password);
            put_some(fields, "generatePassword", change.generate.then_some(true));
            put_some(fields, "acl", acl);
            put_some(fields, "roles", roles);
            put_some(fields, "admin", change.admin);
            put_some(fields, "disabled", change.disabled);
        });
        match asking.await? {
            ShownUser {
                password: Some(password),
                ..
            } => requester.say(&password),
            ShownUser { user, .. } => requester.show(&[user]),
        }
    })
    .await
}

async fn get(requester: &mut RequestClient, name: &str) -> Result {
    let asking = requester.ask("user/get", |fields| _ = fields.put("name", name));
    let ShownUser { user, .. } = asking.await?;
    requester.show(std::slice::from_ref(&user))?;
    if !user.acl.is_empty() {
        requester.say("")?;
        requester.show(&user.acl)?;
    }
    Ok(())
}

/// `kind` is `user` or `role`.
async fn delete(options: &ConnectOptions, kind: &str, name: &str) -> Result {
    #[derive(Deserialize)]
    struct Deletion {
        deleted: bool,
    }
    with_requester(options, async |requester| {
        let op = format!("{kind}/delete");
        let Deletion { deleted } = requester.ask(&op, |it| _ = it.put("name", name)).await?;
        match deleted {
            true => requester.say(&format!("deleted the {kind} {name}")),
            false => Err(Error::Failed(format!("there is no stored {kind} {name:?}"))),
        }
    })
    .await
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct UserRow {
    name: String,
    has_password: bool,
    acl: Vec<RuleRow>,
    roles: Vec<String>,
    admin: bool,
    disabled: bool,
    #[serde(default)]
    deleted: bool,
}

impl TableRow for UserRow {
    const TITLES: &[&str] = &["USER", "STATE", "PASSWORD", "ADMIN", "RULES", "ROLES"];

    fn cells(&self) -> Vec<String> {
        let yes_or_no = |flag| if flag { "yes" } else { "no" }.into();
        let state = match (self.deleted, self.disabled) {
            (true, _) => "deleted",
            (false, true) => "disabled",
            (false, false) => "enabled",
        };
        vec![
            self.name.clone(),
            state.into(),
            yes_or_no(self.has_password),
            yes_or_no(self.admin),
            self.acl.len().to_string(),
            self.roles.join(", "),
        ]
    }
}

impl ListItem for UserRow {
    fn position(&self) -> String {
        self.name.clone()
    }
}

#[derive(Deserialize)]
struct RoleRow {
    name: String,
    acl: Vec<RuleRow>,
}

impl TableRow for RoleRow {
    const TITLES: &[&str] = &["ROLE", "RULES"];

    fn cells(&self) -> Vec<String> {
        let rules = self.acl.iter().map(|rule| rule.cells().join(" "));
        vec![self.name.clone(), Vec::from_iter(rules).join("; ")]
    }
}

impl ListItem for RoleRow {
    fn position(&self) -> String {
        self.name.clone()
    }
}

#[derive(Clone, Deserialize, Serialize)]
struct RuleRow {
    permission: String,
    action: String,
    topic: String,
}

impl TableRow for RuleRow {
    const TITLES: &[&str] = &["PERMISSION", "ACTION", "TOPIC"];

    fn cells(&self) -> Vec<String> {
        [&self.permission, &self.action, &self.topic]
            .map(String::clone)
            .into()
    }
}
