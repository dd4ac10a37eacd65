//! The options that every client command takes, and what connecting needs of them.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use tokio_rustls::rustls::ClientConfig;

use super::{Error, Result, parse_topic};
use crate::client::mqtt::Dialer;
use crate::client::tls::TlsPaths;
use crate::config::{FileError, SecretUrl};
use crate::mqtt::topic;

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub(super) struct ConnectOptions {
    /// The broker: mqtt://HOST[:PORT], mqtts:// for TLS, or ws:// or wss:// for WebSocket
    #[arg(
        long,
        global = true,
        env = "CADDIS_URL",
        hide_env_values = true,
        default_value = "mqtt://localhost:1883"
    )]
    url: String,
    /// The user name. On a terminal, a missing password is asked for
    #[arg(short, long, global = true, env = "CADDIS_USER", value_parser = parse_name)]
    user: Option<String>,
    /// The password. Prefer the variable, as other users can see a command line
    #[arg(
        short = 'P',
        long,
        global = true,
        env = "CADDIS_PASSWORD",
        hide_env_values = true
    )]
    password: Option<String>,
    /// A token to log in with, in place of any user and password. Prefer the variable
    #[arg(long, global = true, env = "CADDIS_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Trust these certificates, in place of the system's
    #[arg(long, global = true, env = "CADDIS_CA", value_name = "FILE")]
    ca: Option<PathBuf>,
    /// A client certificate
    #[arg(long, global = true, env = "CADDIS_CERT", value_name = "FILE")]
    cert: Option<PathBuf>,
    /// The client certificate's private key
    #[arg(long = "key", global = true, env = "CADDIS_KEY", value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// The client id to connect as, which takes over any session of that id [default: a random one]
    #[arg(short = 'i', long, global = true, value_name = "ID", value_parser = parse_name)]
    client_id: Option<String>,
    /// Where replies come, which the ACL must let you read and write [default: reply/<client id>]
    #[arg(long, global = true, env = "CADDIS_REPLY_TOPIC", value_name = "TOPIC", value_parser = parse_topic)]
    reply_topic: Option<String>,
    /// Seconds between pings. The broker gives up on a silent client after 1.5 times this
    #[arg(long, global = true, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..))]
    keepalive: u16,
    /// Print the broker's replies as JSON, one to a line
    #[arg(long, global = true, help_heading = None)]
    pub json: bool,
}

fn parse_name(text: &str) -> std::result::Result<String, &'static str> {
    let is_valid = (1..=topic::MAX_LEN).contains(&text.len()) && topic::is_clean_text(text);
    is_valid
        .then(|| text.to_owned())
        .ok_or("expected 1 to 65,535 bytes without control characters")
}

/// Everything needed to connect, with files read and questions asked.
pub(super) struct Connector {
    pub dialer: Dialer,
    pub client_id: String,
    pub reply_topic: String,
    pub user: Option<String>,
    pub password: Option<String>,
    pub keepalive: u16,
}

impl Connector {
    pub(super) fn new(options: &ConnectOptions) -> Result<Self> {
        // This is not a clap value parser, whose message would repeat a password in the URL.
        let url =
            parse_url(&options.url).map_err(|why| Error::Usage(format!("bad --url: {why}")))?;
        let dialer = Dialer::new(url, || tls_config(options))?;
        if !dialer.has_tls() && (options.ca.is_some() || options.cert.is_some()) {
            return Err(Error::Usage(
                "--ca and --cert need a --url that starts with mqtts:// or wss://".into(),
            ));
        }
        let client_id = options.client_id.clone().unwrap_or_else(random_client_id);
        Ok(Self {
            reply_topic: options
                .reply_topic
                .clone()
                .unwrap_or_else(|| format!("reply/{client_id}")),
            password: password(options)?,
            user: options.user.clone().filter(|_| token(options).is_none()),
            keepalive: options.keepalive,
            dialer,
            client_id,
        })
    }
}

fn parse_url(text: &str) -> std::result::Result<SecretUrl, String> {
    let mut url = SecretUrl::parse(text).map_err(|why| why + "; try mqtt://HOST[:PORT]")?;
    if url.take_login() != (None, None) {
        return Err("give the login with --user and CADDIS_PASSWORD".into());
    }
    url.check_as_broker()?;
    Ok(url)
}

fn random_client_id() -> String {
    format!("caddis-{:016x}", u64::from_le_bytes(crate::random::bytes()))
}

/// An empty variable counts as none, and a token that was read from a file may end in a newline.
fn token(options: &ConnectOptions) -> Option<&str> {
    Some(options.token.as_deref()?.trim()).filter(|it| !it.is_empty())
}

fn password(options: &ConnectOptions) -> Result<Option<String>> {
    let password = match (&options.user, &options.password) {
        _ if token(options).is_some() => token(options).map(String::from),
        (Some(user), None) if io::stdin().is_terminal() => {
            let typed = rpassword::prompt_password(format!("Password for {user}: "));
            Some(
                typed
                    .map_err(|error| Error::Failed(format!("cannot read the password: {error}")))?,
            )
        }
        (_, given) => given.clone(),
    };
    match password {
        Some(long) if long.len() > topic::MAX_LEN => Err(Error::Usage(
            "the password is longer than 65,535 bytes".into(),
        )),
        password => Ok(password),
    }
}

impl From<FileError> for Error {
    fn from(error: FileError) -> Self {
        Self::Failed(error.to_string())
    }
}

fn tls_config(options: &ConnectOptions) -> Result<ClientConfig> {
    if options.cert.is_some() != options.key_file.is_some() {
        return Err(Error::Usage("--cert and --key go together".into()));
    }
    let paths = TlsPaths {
        ca: options.ca.as_deref(),
        identity: options.cert.as_deref().zip(options.key_file.as_deref()),
    };
    Ok(paths.load()?)
}
