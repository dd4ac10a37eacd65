//! Who may connect and what they may do. Mosquitto can say so for each listener, and Caddis once.

use std::path::{Path, PathBuf};

use super::directives::{Directive, Directives, Scope};
use super::listeners::ImportedListener;
use super::plugins::Authorities;
use super::shown;
use super::toml::{self, Document};
use crate::config::FileError;

/// The directives that `per_listener_settings` applies to each listener separately.
pub const DIRECTIVES: [&str; 3] = ["allow_anonymous", "password_file", "acl_file"];

#[derive(Clone, Default)]
pub struct ListenerAccess<'a> {
    rules: LoginRules,
    /// A directive for an outside authority on access, which Caddis cannot consult.
    external_auth: Option<&'a Directive>,
    /// The directives that these settings come from.
    sources: Vec<(AccessSetting, &'a Directive)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum AccessSetting {
    AllowAnonymous,
    PasswordFile,
    AclFile,
}

/// Who may log in, and under which ACL. By default nobody can.
#[derive(Clone, Default, PartialEq, Eq)]
struct LoginRules {
    allow_anonymous: bool,
    password_file: Option<PathBuf>,
    acl_file: Option<PathBuf>,
}

impl<'a> ListenerAccess<'a> {
    pub fn read(
        directives: &'a Directives,
        listener: &Scope<'a>,
        is_local_only: bool,
    ) -> Result<Self, FileError> {
        let all = directives.all();
        let is_per_listener = is_per_listener(&all)?;
        let mut anonymous = match is_per_listener {
            true => listener.last_of(&["listener_allow_anonymous", "allow_anonymous"]),
            false => (listener.get("listener_allow_anonymous")).or(all.get("allow_anonymous")),
        };
        let mut allow_anonymous = anonymous.map_or(Ok(is_local_only), Directive::flag)?;
        if allow_anonymous && needs_user_name(listener)? {
            allow_anonymous = false;
            let why = "use_username_as_clientid refuses a client that gives no name, \
                       and Caddis believes no name without a password";
            if let Some(directive) = anonymous.take() {
                directive.drop_because(why);
            }
        }
        let Authorities {
            password_file,
            acl_file,
            external,
        } = Authorities::of(directives, listener, is_per_listener);
        let path = |lines: &[&Directive]| lines.last().map(|line| line.path()).transpose();
        let rules = LoginRules {
            allow_anonymous,
            password_file: path(&password_file)?,
            acl_file: path(&acl_file)?,
        };
        let sources = (anonymous
            .into_iter()
            .map(|it| (AccessSetting::AllowAnonymous, it)))
        .chain(
            password_file
                .into_iter()
                .map(|it| (AccessSetting::PasswordFile, it)),
        )
        .chain(acl_file.into_iter().map(|it| (AccessSetting::AclFile, it)));
        Ok(Self {
            rules,
            external_auth: external,
            sources: sources.collect(),
        })
    }

    /// Picks the rules under which the most listeners can stay, and removes the other listeners.
    pub fn choose(listeners: &mut Vec<ImportedListener<'a>>) -> Self {
        let candidates = listeners.iter().map(|listener| &listener.access);
        let best = candidates
            .filter(|access| access.external_auth.is_none())
            .rev() // Reversing makes the first win a tie.
            .max_by_key(|access| {
                let kept = listeners.iter().filter(|l| access.is_within(l));
                let usable = kept.filter(|l| access.admits_anyone() || l.wants_certificate());
                usable.count()
            });
        let chosen = best.cloned().unwrap_or_default();
        listeners.retain(|listener| {
            let is_safe = chosen.is_within(listener);
            match listener.access.external_auth {
                Some(external_auth) => {
                    let name = &external_auth.name;
                    external_auth.drop_because(
                        "Caddis cannot ask it, so nobody gets in by the listeners that it guards; \
                         to go without it, remove this line and import again",
                    );
                    listener
                        .access
                        .drop_because(&format!("{name} had a say too"));
                    if !is_safe {
                        listener.leave_out(&format!("it would be open without {name}"));
                    }
                }
                None if !is_safe => {
                    listener.leave_out("its access rules differ, and Caddis has one set for all");
                }
                None => {}
            }
            is_safe
        });
        chosen
    }

    pub fn has_acl(&self) -> bool {
        self.rules.acl_file.is_some()
    }

    /// Whether a client can have any user's rights without that user's password.
    pub fn trusts_any_name(&self) -> bool {
        self.rules.allow_anonymous && (self.rules.password_file.is_none() || !self.has_acl())
    }

    pub fn drop_because(&self, reason: &str) {
        self.sources
            .iter()
            .for_each(|(_, source)| source.drop_because(reason));
    }

    /// Writes `[auth]`, even if it lets everyone in: without it they would all be admins.
    pub fn write(&self, listeners: &[ImportedListener], out: &mut Document) {
        let LoginRules {
            allow_anonymous,
            password_file,
            acl_file,
        } = &self.rules;
        out.table("[auth]");
        out.set("allow_anonymous", allow_anonymous);
        if let Some(password_file) = password_file {
            out.set("password_file", toml::path(password_file));
        } else if !allow_anonymous
            && (listeners.is_empty() || !listeners.iter().all(ImportedListener::wants_certificate))
        {
            out.comment("No password works until this names a file made by `caddis passwd`.");
            out.set("password_file", toml::path(Path::new("/dev/null")));
        }
        if let Some(acl_file) = acl_file {
            out.set("acl_file", toml::path(acl_file));
        }
        (self.how_to_get_an_admin().iter()).for_each(|line| out.comment(line));

        for listener in listeners {
            self.report(listener);
        }
    }

    /// Mosquitto has no admins, and making one of any user would give it more than it had.
    pub fn how_to_get_an_admin(&self) -> Vec<String> {
        let mut lines = vec![
            "Nobody is an admin, which managing sessions, users and bridges takes. To make one,"
                .to_owned(),
        ];
        match &self.rules.password_file {
            Some(file) => lines.push(format!(
                "run `caddis passwd {} ops`, and add under [auth]:",
                shown(file)
            )),
            None => lines.extend([
                "run `caddis passwd passwd ops` beside the new file. Any client that gives a name"
                    .to_owned(),
                "then needs its password, once you set under [auth]:".to_owned(),
                "password_file = \"passwd\"".to_owned(),
            ]),
        }
        lines.push("admins = [\"ops\"]".to_owned());
        lines
    }

    fn report(&self, listener: &ImportedListener) {
        let (ours, theirs) = (&self.rules, &listener.access.rules);
        let is_guarded = listener.access.external_auth.is_some();
        for &(setting, source) in listener.access.sources.iter().filter(|_| !is_guarded) {
            let is_same = match setting {
                AccessSetting::PasswordFile => ours.password_file == theirs.password_file,
                AccessSetting::AclFile => ours.acl_file == theirs.acl_file,
                AccessSetting::AllowAnonymous => ours.allow_anonymous == theirs.allow_anonymous,
            };
            if is_same {
                source.carry();
            }
            let ignores_names = ours.allow_anonymous && ours.password_file.is_none();
            if source.name.ends_with("acl_file") && ignores_names && !listener.wants_certificate() {
                source.remark(
                    "with no password_file every client is anonymous, \
                     so `user` sections and %u grant nothing",
                );
            }
            source.drop_because("Caddis has one set of access rules for all listeners");
        }
        if let Some(head) = listener
            .scope
            .first_of(&["listener", "port", "bind_address"])
        {
            if !self.admits_anyone() && !listener.wants_certificate() {
                head.remark("nobody can log in until [auth] has a password_file");
            } else if ours != theirs {
                head.remark("it now has another listener's stricter access rules");
            }
        }
    }

    fn admits_anyone(&self) -> bool {
        self.rules.allow_anonymous || self.rules.password_file.is_some()
    }

    /// Whether these rules give nobody more on `listener` than its own did.
    fn is_within(&self, listener: &ImportedListener) -> bool {
        let (ours, theirs) = (&self.rules, &listener.access.rules);
        if !self.admits_anyone() && !listener.wants_certificate() {
            return true;
        }
        let same_acl = theirs.acl_file.is_none() || theirs.acl_file == ours.acl_file;
        let same_anonymous = theirs.allow_anonymous || !ours.allow_anonymous;
        let same_users = ours.password_file.is_none()
            || ours.password_file == theirs.password_file
            || listener.access.trusts_any_name();
        listener.access.external_auth.is_none()
            && same_acl
            && (listener.wants_certificate() || (same_anonymous && same_users))
    }
}

fn is_per_listener(all: &Scope) -> Result<bool, FileError> {
    let mut is_on = false;
    for directive in all.every("per_listener_settings") {
        let was_on = std::mem::replace(&mut is_on, directive.flag()?);
        if was_on && !is_on {
            return Err(directive.error(
                "is false after an earlier true, which Mosquitto 2.0 obeys and 2.1 ignores; \
                 remove one of them",
            ));
        }
        directive.carry();
    }
    Ok(is_on)
}

/// Whether Mosquitto refuses a CONNECT with no user name here, whatever `allow_anonymous` says.
fn needs_user_name(listener: &Scope) -> Result<bool, FileError> {
    Ok(listener.is_on("use_username_as_clientid")?
        && !(listener.is_on("require_certificate")? && names_users_by_certificate(listener)?))
}

pub fn names_users_by_certificate(listener: &Scope) -> Result<bool, FileError> {
    Ok(listener.is_on("use_identity_as_username")? || listener.is_on("use_subject_as_username")?)
}
