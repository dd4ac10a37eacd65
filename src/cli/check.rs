//! `caddis check`: reads a configuration and its files as a start would, and starts nothing.

use std::io::{self, Write};

use super::{CliResult, serve};
use crate::server::ConfigFiles;

pub(super) fn run(args: serve::Args) -> CliResult {
    let config = args.into_config()?;
    super::logging::start(&config.log);
    let loaded = ConfigFiles::check_and_load(&config);
    // Warnings come before the verdict.
    super::logging::flush();
    loaded?;
    let mut out = io::stdout().lock();
    for listener in &config.listeners {
        let who = match &config.auth {
            _ if listener.wants_client_certificate() => "holders of a client certificate",
            None => "everyone, as an admin",
            Some(auth) if auth.jwt.is_some() && auth.allow_anonymous => {
                "users with a password or a token, and anonymous clients"
            }
            Some(auth) if auth.jwt.is_some() => "users with a password or a token",
            Some(auth) if !auth.allow_anonymous => "users with a password",
            Some(auth) if !auth.checks_passwords() => "everyone, as an anonymous client",
            Some(_) => "users with a password, and anonymous clients",
        };
        writeln!(
            out,
            "{}://{} admits {who}",
            listener.scheme(),
            listener.bind
        )?;
    }
    for bridge in &config.bridges {
        let urls = Vec::from_iter(bridge.urls.iter().map(ToString::to_string));
        writeln!(out, "bridge {} goes to {}", bridge.name, urls.join(" or "))?;
    }
    Ok(writeln!(out, "the configuration is valid")?)
}
