//! The subscribers' rights, and the wrong files that a broker is now and then started with.
//!
//! A third have theirs from the ACL file, a third from stored users, and a third from tokens.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;

use serde_json::{Value, json};

use super::actor::{Actor, Role};
use crate::auth::{Identity, Policy};
use crate::broker::tests::rig::Rig;
use crate::mqtt::topic;

pub const ADMIN: &str = "admin";

// These are what is left of an actor's index when it is divided by 3.
const FROM_FILE: usize = 0;
const FROM_RECORD: usize = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Acl {
    Right,
    /// It names no subscriber. They cannot connect, and are owed their messages all the same.
    MissingUsers,
    /// It lets no subscriber read anything that is published.
    Narrowed,
}

pub fn policy(actors: &[Actor], acl: Acl) -> Arc<Policy> {
    let mut text = String::from("user nobody\ntopic read nothing\n");
    for actor in actors.iter().filter(|_| acl != Acl::MissingUsers) {
        let grants = match actor.role {
            _ if actor.index % 3 != FROM_FILE => continue,
            Role::Subscriber { .. } if acl == Acl::Narrowed => &["nothing"][..],
            Role::Subscriber { reads_all, .. } => grants(reads_all),
            _ => continue,
        };
        writeln!(text, "user {}", actor.user()).unwrap();
        grants
            .iter()
            .for_each(|it| writeln!(text, "topic read {it}").unwrap());
    }
    Arc::new(Policy::with_acl(&text, &[ADMIN]))
}

fn grants(reads_all: bool) -> &'static [&'static str] {
    if reads_all {
        &["#", "$kv/#"]
    } else {
        &["t/+/0", "t/+/1"]
    }
}

pub fn all_may_read(name: &str) -> bool {
    grants(false).iter().any(|it| topic::matches(it, name))
}

fn rules<'a>(filters: impl IntoIterator<Item = &'a &'a str>) -> Value {
    let rule = |topic| json!({"permission": "allow", "action": "subscribe", "topic": topic});
    filters.into_iter().map(rule).collect()
}

pub fn identity(actor: &Actor) -> Identity {
    match actor.role {
        Role::Subscriber { reads_all, .. } if actor.index % 3 > FROM_RECORD => {
            let rules = rules(grants(reads_all)).to_string();
            Identity::with_token(&actor.user(), rules.as_bytes(), None).unwrap()
        }
        _ => Identity::Certificate(actor.user().into()),
    }
}

/// The registrar's changes. Each leaves what its user may read as it was, but says so in another
/// way, and has its number in a rule.
#[derive(Default)]
pub struct Registry {
    /// Each stored subscriber's name, and whether it reads everything.
    users: Vec<(String, bool)>,
    sent: usize,
    /// The last change that was acknowledged, by op and name.
    acknowledged: BTreeMap<(&'static str, String), usize>,
}

impl Registry {
    pub fn new(actors: &[Actor]) -> Self {
        let stored = actors.iter().filter_map(|actor| match actor.role {
            Role::Subscriber { reads_all, .. } if actor.index % 3 == FROM_RECORD => {
                Some((actor.user(), reads_all))
            }
            _ => None,
        });
        Self {
            users: stored.collect(),
            ..Self::default()
        }
    }

    /// Whether a user's rights are yet to be stored, so that it would be owed nothing.
    pub fn lacks(&self, user: &str) -> bool {
        self.users.iter().any(|it| it.0 == user)
            && !self.acknowledged.contains_key(&("user/set", user.into()))
    }

    /// Changes go to each user's role and to the user in turn.
    fn subject(&self, number: usize) -> (&'static str, &(String, bool)) {
        let user = &self.users[number / 2 % self.users.len()];
        (["role/set", "user/set"][number % 2], user)
    }

    /// The number, the op and the fields of the next change.
    pub fn next_change(&mut self) -> Option<(usize, &'static str, Value)> {
        let number = Some(self.sent).filter(|_| !self.users.is_empty())?;
        self.sent += 1;
        let (op, (name, reads_all)) = self.subject(number);
        let has_role = self.acknowledged.contains_key(&("role/set", name.clone()));
        let uses_role = op == "user/set" && has_role && number % 3 == 0;
        let mark = format!("change/{number}");
        let own = grants(*reads_all).iter().filter(|_| !uses_role);
        let mut fields = json!({"name": name, "acl": rules([&&*mark].into_iter().chain(own))});
        if op == "user/set" {
            fields["roles"] = Value::from_iter(uses_role.then_some(name.as_str()));
        }
        Some((number, op, fields))
    }

    pub fn acknowledge(&mut self, number: usize) {
        let (op, (name, _)) = self.subject(number);
        self.acknowledged.insert((op, name.clone()), number);
    }

    /// Checks that no acknowledged change has been lost, and returns how many records there are.
    pub fn audit(&self, rig: &mut Rig) -> u64 {
        let users = rig.core().state.users();
        for ((op, name), &number) in &self.acknowledged {
            let rules = match *op {
                "user/set" => json!(*users.records()[&**name].rules),
                _ => json!(*users.roles().read()[&**name]),
            };
            let stored = rules[0]["topic"].as_str().unwrap().strip_prefix("change/");
            assert!(
                stored.unwrap().parse::<usize>().unwrap() >= number,
                "{op} {name} was lost"
            );
        }
        self.acknowledged.len() as u64
    }
}
