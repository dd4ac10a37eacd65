//! The subscribers' rights, and the wrong files that a broker is now and then started with.

use std::fmt::Write;
use std::sync::Arc;

use super::actor::{Actor, Role};
use crate::auth::Policy;

pub const ADMIN: &str = "admin";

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
            Role::Subscriber { .. } if acl == Acl::Narrowed => &["nothing"][..],
            Role::Subscriber {
                reads_all: true, ..
            } => &["#", "$kv/#"],
            Role::Subscriber { .. } => &["t/+/0", "t/+/1"],
            _ => continue,
        };
        writeln!(text, "user {}", actor.user()).unwrap();
        grants
            .iter()
            .for_each(|it| writeln!(text, "topic read {it}").unwrap());
    }
    Arc::new(Policy::with_acl(&text, &[ADMIN]))
}
