//! Who a client is, and what it may do.
//!
//! A login ends in an [`Identity`]. The [`Policy`] in force compiles that into [`Rights`], which
//! authorize every operation.

mod acl;
mod filter_set;
mod hash;
mod identity;
mod login;
mod passwords;
mod pattern;
mod policy;
mod rights;
mod rule_set;
#[cfg(test)]
mod tests;

pub(crate) use hash::PasswordHash;
pub(crate) use identity::Identity;
pub(crate) use login::{Authenticator, Credentials, LoginError};
pub(crate) use policy::Policy;
pub(crate) use rights::{Rights, is_reserved};
pub(crate) use rule_set::RuleSet;
