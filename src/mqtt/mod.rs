//! The mqtt module.
