//! The three kinds of password hash that Mosquitto writes.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use argon2::{Algorithm, Argon2, Params, Version};
use aws_lc_rs::digest::{self, SHA512_OUTPUT_LEN};
use aws_lc_rs::pbkdf2::{self, PBKDF2_HMAC_SHA512};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use subtle::ConstantTimeEq;

use crate::random;

/// The only length of salt that Mosquitto 2.0 accepts.
const SALT_LEN: usize = 12;

/// An entry that asks for more is taken for a mistake, since each login allocates this much.
const MAX_ARGON2_KIB: u32 = 1 << 20;

/// A generated password has this many random bytes, which no number of guesses can find.
const GENERATED_LEN: usize = 24;

/// A password that is yet to be hashed.
pub(crate) enum NewPassword {
    Given(String),
    Generated,
}

#[derive(Clone)]
pub(crate) struct HashedPassword {
    /// The hash's text.
    pub hash: String,
    /// The password itself, if it was generated.
    pub generated: Option<String>,
}

impl NewPassword {
    pub(crate) fn is_slow(&self) -> bool {
        matches!(self, Self::Given(_))
    }

    pub(crate) fn hash(self) -> HashedPassword {
        let (password, iterations, is_generated) = match self {
            Self::Given(password) => (password, PasswordHash::ITERATIONS, false),
            Self::Generated => {
                // Hexadecimal needs no quoting in a shell, a URL or a device's settings.
                let digits = random::bytes::<GENERATED_LEN>().map(|byte| format!("{byte:02x}"));
                (digits.concat(), NonZeroU32::MIN, true)
            }
        };
        HashedPassword {
            hash: PasswordHash::create(password.as_bytes(), iterations),
            generated: is_generated.then_some(password),
        }
    }
}

pub(crate) struct PasswordHash {
    scheme: Scheme,
    salt: Box<[u8]>,
    digest: Box<[u8]>,
}

enum Scheme {
    /// `$6$`: one SHA-512 of the password and then the salt. It is not crypt(3).
    Sha512,
    /// `$7$`: PBKDF2-HMAC-SHA512.
    Pbkdf2 {
        iterations: NonZeroU32,
    },
    Argon2id(Box<Argon2<'static>>),
}

impl PasswordHash {
    /// The rounds of PBKDF2 for a password that a person has chosen.
    pub(crate) const ITERATIONS: NonZeroU32 = NonZeroU32::new(220_000).unwrap();

    /// Reads a count of rounds. AWS-LC takes no more than fit in a C `int`.
    pub(crate) fn parse_iterations(text: &str) -> Result<NonZeroU32, &'static str> {
        let count = text.parse::<NonZeroU32>().ok();
        (count.filter(|it| i32::try_from(it.get()).is_ok())).ok_or("bad iteration count")
    }

    /// A hash of the default strength that no known password has.
    pub(super) fn unmatchable() -> Self {
        Self {
            scheme: Scheme::Pbkdf2 {
                iterations: Self::ITERATIONS,
            },
            salt: [0; SALT_LEN].into(),
            digest: [0; SHA512_OUTPUT_LEN].into(),
        }
    }

    /// Whether it has the one round of a generated password, so that checking it needs no thread.
    pub(super) fn is_quick(&self) -> bool {
        matches!(
            self.scheme,
            Scheme::Pbkdf2 {
                iterations: NonZeroU32::MIN
            }
        )
    }

    /// The text of a new `$7$` hash.
    pub(crate) fn create(password: &[u8], iterations: NonZeroU32) -> String {
        let salt = random::bytes::<SALT_LEN>();
        let mut digest = [0; SHA512_OUTPUT_LEN];
        pbkdf2::derive(PBKDF2_HMAC_SHA512, iterations, &salt, password, &mut digest);
        let (salt, digest) = (STANDARD.encode(salt), STANDARD.encode(digest));
        format!("$7${iterations}${salt}${digest}")
    }

    /// Checks a password. Unless the hash `is_quick`, never call this on a thread that does I/O.
    pub(crate) fn verify(&self, password: &[u8]) -> bool {
        let mut found = vec![0; self.digest.len()];
        match &self.scheme {
            Scheme::Sha512 => {
                let salted = [password, &self.salt].concat();
                found.copy_from_slice(digest::digest(&digest::SHA512, &salted).as_ref());
            }
            &Scheme::Pbkdf2 { iterations } => {
                let salt = &self.salt;
                pbkdf2::derive(PBKDF2_HMAC_SHA512, iterations, salt, password, &mut found);
            }
            Scheme::Argon2id(argon2) => {
                let hashed = argon2.hash_password_into(password, &self.salt, &mut found);
                if hashed.is_err() {
                    return false;
                }
            }
        }
        found.ct_eq(&self.digest).into()
    }

    /// Bytes that differ whenever the password entry does.
    pub(super) fn digest(&self) -> &[u8] {
        &self.digest
    }
}

/// Errors never quote the text, which may be a password that was not hashed.
impl FromStr for PasswordHash {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (scheme, salt, digest) = match text.split('$').collect::<Vec<_>>()[..] {
            ["", "6", salt, digest] => (Scheme::Sha512, salt, digest),
            ["", "7", iterations, salt, digest] => {
                let iterations = Self::parse_iterations(iterations)?;
                (Scheme::Pbkdf2 { iterations }, salt, digest)
            }
            ["", "argon2id", version, costs, salt, digest] => {
                let argon2 = parse_argon2(version, costs).ok_or("bad argon2id parameters")?;
                (Scheme::Argon2id(Box::new(argon2)), salt, digest)
            }
            _ => {
                return Err("the password is not a $6$, $7$ or $argon2id$ hash; \
                     set it with `caddis passwd`");
            }
        };
        let decode = |field: &str| {
            let decoded = STANDARD_NO_PAD.decode(field.trim_end_matches('='));
            decoded.or(Err("the hash is not base64 as mosquitto_passwd writes it"))
        };
        let (salt, digest) = (decode(salt)?, decode(digest)?);
        let is_whole = match scheme {
            Scheme::Argon2id(_) => digest.len() >= 16 && salt.len() >= argon2::MIN_SALT_LEN,
            _ => digest.len() == SHA512_OUTPUT_LEN,
        };
        if !is_whole {
            return Err("the hash has the wrong length");
        }
        Ok(Self {
            scheme,
            salt: salt.into(),
            digest: digest.into(),
        })
    }
}

/// Reads `v=19` and `m=19456,t=2,p=1`.
fn parse_argon2(version: &str, costs: &str) -> Option<Argon2<'static>> {
    let version = Version::try_from(version.strip_prefix("v=")?.parse::<u32>().ok()?).ok()?;
    let cost = |name: &str| {
        let value = costs.split(',').find_map(|cost| cost.strip_prefix(name));
        value?.parse::<u32>().ok()
    };
    let memory = cost("m=").filter(|&kib| kib <= MAX_ARGON2_KIB)?;
    let lanes = cost("p=").filter(|&lanes| lanes <= memory)?;
    let params = Params::new(memory, cost("t=")?, lanes, None).ok()?;
    Some(Argon2::new(Algorithm::Argon2id, version, params))
}

impl fmt::Debug for PasswordHash {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("PasswordHash").finish_non_exhaustive()
    }
}
