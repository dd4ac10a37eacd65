//! What a `postgres://` URL says.

use std::error::Error;
use std::net::IpAddr;

use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};

use crate::config::{ClientTls, SecretUrl};

/// Reads a URL as libpq does, but for TLS: that is required unless the server is on this machine or
/// `sslmode` says otherwise, and it always verifies the server.
pub(crate) fn postgres_settings(url: &SecretUrl, tls: &ClientTls) -> Result<Config, String> {
    let mut url = url.expose().clone();
    let query = url.query().unwrap_or_default().to_owned();
    let has = |name| {
        query
            .split('&')
            .any(|it| it.split('=').next() == Some(name))
    };
    if ["sslrootcert", "sslcert", "sslkey"].into_iter().any(has) {
        return Err("cannot name certificates: use tls = { ca, cert, key }".to_owned());
    }
    let pairs = query.split('&').map(|pair| match pair {
        "sslmode=verify-ca" | "sslmode=verify-full" => "sslmode=require",
        pair => pair,
    });
    url.set_query(Some(&*Vec::from_iter(pairs).join("&")).filter(|it| !it.is_empty()));
    // The cause names an option, and never its value.
    let explain = |error: tokio_postgres::Error| {
        error
            .source()
            .map_or(error.to_string(), ToString::to_string)
    };
    let mut settings: Config = url.as_str().parse().map_err(explain)?;

    let has_tls = *tls != ClientTls::default();
    if settings.get_hosts().is_empty() {
        return Err("names no host".to_owned());
    } else if !has("sslmode") {
        let needs_tls = has_tls || !is_local(&settings);
        settings.ssl_mode(if needs_tls {
            SslMode::Require
        } else {
            SslMode::Disable
        });
    } else if has_tls && settings.get_ssl_mode() == SslMode::Disable {
        return Err("has sslmode=disable, though tls is set".to_owned());
    }
    // Of several servers, a standby is passed over.
    settings.target_session_attrs(TargetSessionAttrs::ReadWrite);
    if !has("application_name") {
        settings.application_name("caddis");
    }
    Ok(settings)
}

fn is_local(settings: &Config) -> bool {
    let is_local = |host: &Host| match host {
        Host::Tcp(name) => {
            name == "localhost" || name.parse().is_ok_and(|it: IpAddr| it.is_loopback())
        }
        Host::Unix(_) => true,
    };
    settings.get_hosts().iter().all(is_local)
        && settings.get_hostaddrs().iter().all(IpAddr::is_loopback)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ssl_mode(url: &str, ca: Option<&str>) -> Result<SslMode, String> {
        let tls = ClientTls {
            ca: ca.map(Into::into),
            ..ClientTls::default()
        };
        postgres_settings(&SecretUrl::parse(url).unwrap(), &tls).map(|it| it.get_ssl_mode())
    }

    #[test]
    fn only_a_server_on_this_machine_goes_without_tls_by_default() {
        for (url, ca, expected) in [
            ("postgres://db.example.com/t", None, SslMode::Require),
            (
                "postgres://localhost/t?hostaddr=192.0.2.1",
                None,
                SslMode::Require,
            ),
            (
                "postgres://db.example.com/t?sslmode=disable",
                None,
                SslMode::Disable,
            ),
            ("postgres://localhost/t", None, SslMode::Disable),
            ("postgres://[::1]:5433/t", None, SslMode::Disable),
            (
                "postgresql:///t?host=/run/postgresql",
                None,
                SslMode::Disable,
            ),
            ("postgres://127.0.0.1/t", Some("ca.crt"), SslMode::Require),
            (
                "postgres://127.0.0.1/t?sslmode=verify-full",
                None,
                SslMode::Require,
            ),
        ] {
            assert_eq!(ssl_mode(url, ca), Ok(expected), "{url}");
        }
    }

    #[test]
    fn a_fault_is_named_without_the_values_in_the_url() {
        for (url, cause) in [
            ("postgres://db/t?pasword=secret", "pasword"),
            ("postgres://db/t?sslmode=secret", "sslmode"),
            ("postgres://db/t?sslmode=disable", "though tls is set"),
            ("postgres://db/t?sslrootcert=secret", "use tls"),
            ("postgres:///secret", "no host"),
        ] {
            let fault = ssl_mode(url, Some("ca.crt")).unwrap_err();
            assert!(
                fault.contains(cause) && !fault.contains("secret"),
                "{fault}"
            );
        }
    }
}
