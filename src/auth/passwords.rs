//! Mosquitto's password file: `user:hash` lines.

use std::collections::HashMap;
use std::sync::Arc;

use aws_lc_rs::digest;

use super::PasswordHash;
use crate::config::{LineError, significant_lines};

#[derive(Debug, Default)]
pub(super) struct Passwords {
    users: HashMap<Arc<str>, Arc<PasswordHash>>,
    /// The same hashes in the file's order, for [`Self::decoy`].
    hashes: Vec<Arc<PasswordHash>>,
}

impl Passwords {
    /// Where a user has several lines, the last counts.
    pub(super) fn parse(text: &str) -> Result<Self, LineError> {
        let mut passwords = Self::default();
        for (line, content) in significant_lines(text) {
            let (user, hash) = parse_entry(content).map_err(|cause| LineError {
                line,
                cause: cause.to_owned(),
            })?;
            let hash = Arc::new(hash);
            passwords.hashes.push(Arc::clone(&hash));
            passwords.users.insert(user.into(), hash);
        }
        Ok(passwords)
    }

    pub(super) fn get(&self, user: &str) -> Option<(&Arc<str>, &Arc<PasswordHash>)> {
        self.users.get_key_value(user)
    }

    /// A real entry to hash against in place of an unknown user's, so that the refusal takes as
    /// long as a known user's does. A name always gets the same one, and nobody can predict which.
    pub(super) fn decoy(&self, unknown_user: &str) -> Option<&Arc<PasswordHash>> {
        let secret = self.hashes.first()?.digest();
        let mixed = digest::digest(&digest::SHA256, &[secret, unknown_user.as_bytes()].concat());
        let number = usize::from_le_bytes(*mixed.as_ref().first_chunk()?);
        self.hashes.get(number % self.hashes.len())
    }
}

fn parse_entry(line: &str) -> Result<(&str, PasswordHash), &'static str> {
    let (user, hash) = line.split_once(':').ok_or("expected user:hash")?;
    match user.trim() {
        "" => Err("the user's name is missing"),
        user => Ok((user, hash.trim().parse()?)),
    }
}
