//! Mosquitto's password file: `user:hash` lines.

use std::collections::HashMap;
use std::sync::Arc;

use aws_lc_rs::digest;
use tracing::warn;

use super::PasswordHash;
use crate::config::{LineError, significant_lines};

#[derive(Debug, Default)]
pub(super) struct Passwords {
    users: HashMap<Arc<str>, Arc<PasswordHash>>,
    /// The same hashes in the file's order, for [`Self::decoy`].
    hashes: Vec<Arc<PasswordHash>>,
}

impl Passwords {
    /// Where a user has several lines, the last counts. As in Mosquitto, a line that lacks a name or
    /// a hash is passed over, and so is a third field.
    pub(super) fn parse(text: &str) -> Result<Self, LineError> {
        let (mut passwords, mut strays) = (Self::default(), Vec::new());
        let fault = |line, cause: &str| LineError {
            line,
            cause: cause.to_owned(),
        };
        for (line, content) in significant_lines(text) {
            let mut fields = content
                .split(':')
                .map(|it| Some(it.trim()).filter(|it| !it.is_empty()));
            let (Some(user), Some(hash)) = (fields.next().flatten(), fields.next().flatten())
            else {
                strays.push(line);
                continue;
            };
            let hash = Arc::new(hash.parse().map_err(|cause| fault(line, cause))?);
            passwords.hashes.push(Arc::clone(&hash));
            passwords.users.insert(user.into(), hash);
        }
        match strays[..] {
            [] => {}
            // This is some other file, and taking it for an empty one would shut everyone out.
            [line, ..] if significant_lines(text).all(|(_, it)| !it.contains(':')) => {
                return Err(fault(line, "expected user:hash"));
            }
            [first, ..] => warn!(
                count = strays.len(),
                first, "some lines of the password file are not user:hash, so they let nobody in"
            ),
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
