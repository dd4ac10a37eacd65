//! From a broker's URL to an open socket: TCP, then TLS and WebSocket as its scheme says.

use std::sync::Arc;
use std::{fmt, io};

use rustls_pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::ClientConfig;

use super::upgrade;
use crate::config::SecretUrl;

pub(super) trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send> Socket for S {}

/// The way to one broker. It prints as its scheme, host and port.
#[derive(Clone)]
pub(crate) struct Dialer {
    url: SecretUrl,
    tls: Option<TlsConnector>,
}

impl Dialer {
    /// The URL must have passed [`SecretUrl::check_as_broker`]. `tls` is called only if it needs TLS.
    pub(crate) fn new<E>(
        url: SecretUrl,
        tls: impl FnOnce() -> Result<ClientConfig, E>,
    ) -> Result<Self, E> {
        let tls = matches!(url.expose().scheme(), "mqtts" | "wss").then(tls);
        let tls = tls.transpose()?.map(|config| Arc::new(config).into());
        Ok(Self { url, tls })
    }

    pub(crate) fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub(super) async fn dial(&self) -> io::Result<Box<dyn Socket>> {
        let host = self.host().trim_matches(['[', ']']);
        let tcp = TcpStream::connect((host, self.port())).await?;
        tcp.set_nodelay(true)?;
        let socket: Box<dyn Socket> = match &self.tls {
            Some(tls) => {
                // The name is both verified and sent, as SNI.
                let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
                Box::new(tls.connect(name, tcp).await?)
            }
            None => Box::new(tcp),
        };
        match self.url.expose().scheme() {
            "ws" | "wss" => upgrade::to_websocket(socket, self.url.expose()).await,
            _ => Ok(socket),
        }
    }

    fn host(&self) -> &str {
        self.url.expose().host_str().unwrap_or_default()
    }

    fn port(&self) -> u16 {
        let of_mqtt = if self.has_tls() { 8883 } else { 1883 };
        self.url.expose().port_or_known_default().unwrap_or(of_mqtt)
    }
}

impl fmt::Display for Dialer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = self.url.expose().scheme();
        write!(out, "{scheme}://{}:{}", self.host(), self.port())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::tls::TlsPaths;

    fn dialer(text: &str) -> Result<Dialer, String> {
        let url = SecretUrl::parse(text)?;
        url.check_as_broker()?;
        Ok(Dialer::new(url, || TlsPaths::default().load()).unwrap())
    }

    #[test]
    fn a_url_gets_its_scheme_s_port() {
        for (url, full) in [
            ("mqtt://localhost", "mqtt://localhost:1883"),
            ("mqtts://localhost/", "mqtts://localhost:8883"),
            ("mqtt://127.0.0.1:7", "mqtt://127.0.0.1:7"),
            ("mqtt://[::1]", "mqtt://[::1]:1883"),
            ("ws://a/mqtt?token=x", "ws://a:80"),
            ("wss://a", "wss://a:443"),
        ] {
            assert_eq!(dialer(url).unwrap().to_string(), full);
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
        ] {
            assert!(dialer(url).is_err(), "{url}");
        }
    }
}
