//! The options that every client command takes, and the way from them to an open socket.

use std::fmt;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use rustls_pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::{Error, Result, parse_topic};
use crate::client::tls::TlsPaths;
use crate::config::FileError;
use crate::mqtt::topic;

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub(super) struct ConnectOptions {
    /// The broker: mqtt://HOST[:PORT], or mqtts://HOST[:PORT] for TLS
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

pub(super) trait Socket: AsyncRead + AsyncWrite + Unpin {}
impl<S: AsyncRead + AsyncWrite + Unpin> Socket for S {}

/// Everything needed to connect, with files read and questions asked.
pub(super) struct Connector {
    pub address: Address,
    pub client_id: String,
    pub reply_topic: String,
    pub user: Option<String>,
    pub password: Option<String>,
    pub keepalive: u16,
    tls: Option<(TlsConnector, ServerName<'static>)>,
}

impl Connector {
    pub(super) fn new(options: &ConnectOptions) -> Result<Self> {
        // This is not a clap value parser, whose message would repeat a password in the URL.
        let address: Address = options
            .url
            .parse()
            .map_err(|why| Error::Usage(format!("bad --url: {why}")))?;
        let tls = if address.is_tls {
            let name = ServerName::try_from(address.host.clone())
                .map_err(|error| Error::Usage(format!("bad --url: {error}")))?;
            Some((tls_connector(options)?, name))
        } else if options.ca.is_some() || options.cert.is_some() {
            return Err(Error::Usage(
                "--ca and --cert need a --url that starts with mqtts://".into(),
            ));
        } else {
            None
        };
        let client_id = options
            .client_id
            .clone()
            .map_or_else(random_client_id, Ok)?;
        Ok(Self {
            reply_topic: options
                .reply_topic
                .clone()
                .unwrap_or_else(|| format!("reply/{client_id}")),
            password: password(options)?,
            user: options.user.clone(),
            keepalive: options.keepalive,
            address,
            client_id,
            tls,
        })
    }

    pub(super) async fn connect(&self) -> io::Result<Box<dyn Socket>> {
        let socket = TcpStream::connect((self.address.host.as_str(), self.address.port)).await?;
        socket.set_nodelay(true)?;
        Ok(match &self.tls {
            Some((connector, name)) => Box::new(connector.connect(name.clone(), socket).await?),
            None => Box::new(socket),
        })
    }
}

fn random_client_id() -> Result<String> {
    let random = aws_lc_rs::rand::generate(&aws_lc_rs::rand::SystemRandom::new());
    let bytes = random
        .map_err(|_| Error::Failed("the system gave no random bytes for a client id".into()))?;
    Ok(format!(
        "caddis-{:016x}",
        u64::from_le_bytes(bytes.expose())
    ))
}

fn password(options: &ConnectOptions) -> Result<Option<String>> {
    let password = match (&options.user, &options.password) {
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

fn tls_connector(options: &ConnectOptions) -> Result<TlsConnector> {
    if options.cert.is_some() != options.key_file.is_some() {
        return Err(Error::Usage("--cert and --key go together".into()));
    }
    let paths = TlsPaths {
        ca: options.ca.as_deref(),
        identity: options.cert.as_deref().zip(options.key_file.as_deref()),
    };
    Ok(Arc::new(paths.load()?).into())
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Address {
    is_tls: bool,
    host: String,
    port: u16,
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(url: &str) -> std::result::Result<Self, Self::Err> {
        const FORM: &str = "expected mqtt://HOST[:PORT] or mqtts://HOST[:PORT]";
        let (is_tls, default_port, rest) = match url.split_once("://") {
            Some(("mqtt", rest)) => (false, 1883, rest),
            Some(("mqtts", rest)) => (true, 8883, rest),
            _ => return Err(FORM),
        };
        if rest.contains('@') {
            return Err("give the login with --user and CADDIS_PASSWORD");
        }
        let authority: hyper::http::uri::Authority =
            rest.trim_end_matches('/').parse().map_err(|_| FORM)?;
        let port = match authority.port_u16() {
            Some(port) => port,
            None if authority.as_str() == authority.host() => default_port,
            None => return Err("the port is not a number up to 65535"),
        };
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        if host.is_empty() {
            return Err(FORM);
        }
        Ok(Self { is_tls, host, port })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { is_tls, host, port } = self;
        let scheme = if *is_tls { "mqtts" } else { "mqtt" };
        if host.contains(':') {
            write!(out, "{scheme}://[{host}]:{port}")
        } else {
            write!(out, "{scheme}://{host}:{port}")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gets_its_scheme_s_port() {
        for (url, full) in [
            ("mqtt://localhost", "mqtt://localhost:1883"),
            ("mqtts://localhost/", "mqtts://localhost:8883"),
            ("mqtt://127.0.0.1:7", "mqtt://127.0.0.1:7"),
            ("mqtt://[::1]", "mqtt://[::1]:1883"),
            ("mqtts://[::1]:7", "mqtts://[::1]:7"),
        ] {
            assert_eq!(url.parse::<Address>().unwrap().to_string(), full);
        }
    }

    #[test]
    fn other_urls_are_refused() {
        for url in [
            "localhost",
            "http://localhost",
            "mqtt://",
            "mqtt://:7",
            "mqtt://a:70000",
            "mqtt://a:x",
            "mqtt://a/b",
            "mqtt://u:p@a",
        ] {
            assert!(url.parse::<Address>().is_err(), "{url}");
        }
    }
}
