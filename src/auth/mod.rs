//! Who a client is, and what it may do.
//!
//! A login ends in an [`Identity`]. The [`Policy`] in force compiles that into [`Rights`], which
//! every door asks.

mod acl;
mod filter_set;
mod identity;
mod policy;
mod rights;

pub(crate) use identity::Identity;
pub(crate) use policy::Policy;
pub(crate) use rights::{Rights, is_reserved};
