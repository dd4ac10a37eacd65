//! `caddis import`: a Mosquitto configuration, as one for Caddis.
//!
//! Two rules hold throughout. The result lets nobody do what the original did not, so what cannot be
//! carried over faithfully is closed. And a directive is reported unless something has carried it.

mod access;
mod bridges;
mod directives;
mod dropped;
mod listeners;
mod plugins;
mod settings;
#[cfg(test)]
mod tests;
mod toml;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::CliResult;
use crate::config::FileError;
use access::ListenerAccess;
use directives::Directives;

#[derive(clap::Args)]
#[command(after_help = "Example:
  caddis import /etc/mosquitto/mosquitto.conf > caddis.toml
  caddis check --config caddis.toml")]
pub(super) struct Args {
    /// The file to convert. Those in its include_dir folders are read too
    #[arg(value_name = "MOSQUITTO_CONF")]
    file: PathBuf,
}

pub(super) fn run(args: Args) -> CliResult {
    let directives = Directives::read(&args.file)?;
    let (toml, advice) = convert(&directives)?;
    io::stdout().write_all(toml.as_bytes())?;
    for note in directives.notes().chain(advice) {
        writeln!(io::stderr(), "{note}")?;
    }
    Ok(())
}

/// The configuration, and the lines that say how to get an admin.
fn convert(directives: &Directives) -> Result<(String, Vec<String>), FileError> {
    let mut listeners = listeners::read(directives)?;
    let access = ListenerAccess::choose(&mut listeners);

    let mut out = toml::Document::default();
    out.comment("Converted from a Mosquitto configuration by `caddis import`.");
    settings::write_data_dir(directives, &mut out)?;
    listeners::write(&listeners, &mut out);
    access.write(&listeners, &mut out);
    settings::write_tables(directives, &listeners, &mut out)?;
    bridges::write(directives, &mut out)?;
    Ok((out.finish(), access.how_to_get_an_admin()))
}

/// A path for a terminal, which control characters must not reach.
fn shown(path: &Path) -> String {
    path.display().to_string().replace(char::is_control, "?")
}
