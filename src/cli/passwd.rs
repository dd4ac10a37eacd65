//! `caddis passwd`: sets or removes one user's entry in a password file.

use std::fs;
use std::io::{self, BufRead, ErrorKind, IsTerminal, Write};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use super::replace::LockedFile;
use super::{CliError, CliResult};
use crate::auth::{HashedPassword, NewPassword, PasswordHash};
use crate::config::{FileError, significant_lines};
use crate::mqtt::topic::is_clean_text;

const BYTE_ORDER_MARK: &[u8] = "\u{FEFF}".as_bytes();

#[derive(clap::Args)]
#[group(id = "passwd")]
pub(super) struct Args {
    /// The password file, which is created if need be
    file: PathBuf,
    #[arg(value_parser = user_name)]
    user: String,
    /// Remove the user
    #[arg(short = 'D', long, conflicts_with = "iterations")]
    delete: bool,
    /// Make a long random password and print it. It gets a fast hash, which suits a fleet
    #[arg(long, conflicts_with_all = ["delete", "iterations"])]
    generate: bool,
    /// Rounds of PBKDF2
    #[arg(long, value_name = "N", default_value_t = PasswordHash::ITERATIONS, value_parser = PasswordHash::parse_iterations)]
    iterations: NonZeroU32,
}

fn user_name(name: &str) -> Result<String, &'static str> {
    if name.is_empty() || name.starts_with(['#', '\u{FEFF}']) || name.trim() != name {
        Err("a name cannot be empty, start with #, or start or end with a space")
    } else if name.contains(':') || !is_clean_text(name) {
        Err("a name cannot hold a colon or a control character")
    } else {
        Ok(name.to_owned())
    }
}

pub(super) fn run(args: Args) -> CliResult {
    let (hash, generated) = if args.delete {
        (None, None)
    } else if args.generate {
        let HashedPassword { hash, generated } = NewPassword::Generated.hash();
        (Some(hash), generated)
    } else {
        let hash = PasswordHash::create(&read_password("Password: ")?, args.iterations);
        (Some(hash), None)
    };
    let entry = hash.map(|hash| format!("{}:{hash}\n", args.user));
    let updated = update(&args.file, &args.user, entry.as_deref());
    updated.map_err(|error| FileError::new(&args.file, error))?;
    Ok(generated.map_or(Ok(()), |password| writeln!(io::stdout(), "{password}"))?)
}

/// Asks on a terminal, and otherwise reads a line from standard input.
pub(super) fn read_password(prompt: &str) -> Result<Vec<u8>, CliError> {
    let mut password = Vec::new();
    if io::stdin().is_terminal() {
        password = rpassword::prompt_password(prompt)?.into_bytes();
        if rpassword::prompt_password("Again: ")?.as_bytes() != password {
            return Err(CliError::new("the two passwords differ"));
        }
    } else {
        io::stdin().lock().read_until(b'\n', &mut password)?;
        password.pop_if(|byte| *byte == b'\n');
        password.pop_if(|byte| *byte == b'\r');
        if password.starts_with(BYTE_ORDER_MARK) {
            password.drain(..BYTE_ORDER_MARK.len());
        }
    }
    if password.is_empty() {
        return Err(CliError::new("the password is empty"));
    }
    Ok(password)
}

fn update(path: &Path, user: &str, entry: Option<&str>) -> io::Result<()> {
    let file = LockedFile::lock(path)?;
    let old = match fs::read(&file.path) {
        Err(error) if error.kind() == ErrorKind::NotFound && entry.is_some() => Vec::new(),
        read => read?,
    };
    file.replace(&edited(&old, user, entry)?, 0o600)
}

/// Replaces or removes a user's line. Every other line is kept byte for byte.
fn edited(old: &[u8], user: &str, mut entry: Option<&str>) -> io::Result<Vec<u8>> {
    let (mut new, mut was_there) = (Vec::new(), false);
    let old = old.strip_prefix(BYTE_ORDER_MARK).unwrap_or(old);
    if is_another_kind_of_file(&String::from_utf8_lossy(old)) {
        return Err(io::Error::other("this is not a file of user:hash lines"));
    }
    let is_same_line = |&byte: &u8, &next: &u8| byte != b'\n' && (byte != b'\r' || next == b'\n');
    for line in old.chunk_by(is_same_line) {
        let text = String::from_utf8_lossy(line);
        let content = significant_lines(&text).next();
        match content.and_then(|(_, content)| content.split_once(':')) {
            Some((name, _)) if name.trim() == user => {
                was_there = true;
                new.extend(entry.take().unwrap_or_default().bytes());
            }
            _ => new.extend(line),
        }
    }
    match entry {
        Some(entry) => {
            new.extend(new.last().filter(|&&last| last != b'\n').map(|_| b'\n'));
            new.extend(entry.bytes());
        }
        None if !was_there => return Err(io::Error::other(format!("there is no user {user:?}"))),
        None => {}
    }
    Ok(new)
}

/// Whether some line has no colon, and none has a hash that would show it to be a stray.
fn is_another_kind_of_file(text: &str) -> bool {
    let lines = || significant_lines(text).map(|(_, line)| line.split_once(':'));
    let has_hash = |(_, hash): (_, &str)| hash.trim_start().starts_with('$');
    lines().any(|it| it.is_none()) && !lines().flatten().any(has_hash)
}
