//! Who a client is, and what it may do.
//!
//! Every login ends in an [`Identity`], whether a file, a stored user, a certificate, a token or a
//! service proved it. The [`Policy`] in force compiles that and the user's record into [`Rights`],
//! which authorize every operation.

mod acl;
mod filter_set;
mod hash;
mod identity;
mod login;
mod passwords;
mod pattern;
mod policy;
mod queue;
mod rights;
mod rule_list;
mod rule_set;
mod service;
mod stored;
#[cfg(test)]
mod tests;
mod token;
mod verifier;

pub(crate) use hash::{HashedPassword, NewPassword, PasswordHash};
pub(crate) use identity::Identity;
pub(crate) use login::{
    Authenticator, Credentials, ExternalSources, LoginError, LoginOrigin, UserDirectory,
};
pub(crate) use policy::{NOT_LET_IN, Policy};
pub(crate) use rights::{LastGrant, Rights, is_reserved};
pub(crate) use rule_list::{RuleList, WrittenRule};
pub(crate) use rule_set::RuleSet;
pub(crate) use stored::{Account, Roles, StoredUser, validate_name};
pub(crate) use verifier::hash_concurrency;
#[cfg(any(test, fuzzing))]
pub(crate) use {service::read_answer, token::fuzz_token};
