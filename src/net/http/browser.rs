//! Keeping web pages from using a browser's place on the network.

use std::net::IpAddr;

use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::uri::Authority;
use axum::http::{Method, Request, StatusCode};
use axum::response::{IntoResponse, Response};

use crate::config::Listener;

pub(super) const REBOUND: &str = "this listener admits anonymous clients, so it answers only to a \
    loopback Host, such as localhost";

/// Whether a request names a host that is not this machine, as one does after DNS rebinding.
pub(super) fn is_rebound<B>(request: &Request<B>) -> bool {
    let Some(host) = request.headers().get(header::HOST) else {
        return false;
    };
    let is_loopback = Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
        let name = authority.host().trim_end_matches('.').to_ascii_lowercase();
        match name.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => address.to_canonical().is_loopback(),
            Err(_) => name == "localhost" || name.ends_with(".localhost"),
        }
    });
    !is_loopback
}

/// On whose behalf a request is made.
pub(super) enum Initiator {
    /// A program, or one of the broker's own pages.
    Own,
    /// A page whose origin, given here, the listener allows.
    Allowed(HeaderValue),
    /// Any other page, with the cause to give it.
    Foreign(String),
}

impl Initiator {
    pub(super) fn of<B>(request: &Request<B>, listener: &Listener) -> Self {
        let headers = request.headers();
        let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        let Some(origin) = headers.get(header::ORIGIN) else {
            // Images and scripts are fetched with no Origin. Following a link is harmless.
            let is_embedded = matches!(text("sec-fetch-site"), Some("cross-site" | "same-site"))
                && text("sec-fetch-dest") != Some("document");
            return match is_embedded {
                true => Self::Foreign("a page from another origin cannot embed this".to_owned()),
                false => Self::Own,
            };
        };
        let name = origin.to_str().unwrap_or_default();
        let mut allowed = listener.allowed_origins.iter();
        if allowed.any(|listed| listed == "*" || listed.eq_ignore_ascii_case(name)) {
            Self::Allowed(origin.clone())
        } else if text("host").is_some_and(|host| is_own(name, host, listener.tls.is_some())) {
            Self::Own
        } else {
            Self::Foreign(format!(
                "the origin {name:.200} is not in the listener's allowed_origins"
            ))
        }
    }

    /// Adds the CORS headers that let an allowed page read the response.
    pub(super) fn share(self, headers: &mut HeaderMap) {
        headers.append(header::VARY, HeaderValue::from_static("origin"));
        if let Self::Allowed(origin) = self {
            headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        }
    }
}

/// Whether an origin is the broker's own. Behind a proxy that ends TLS, it may have either scheme.
fn is_own(origin: &str, host: &str, is_tls: bool) -> bool {
    let (authority, default_port) = match origin.split_once("://") {
        Some(("https" | "wss", authority)) => (authority, ":443"),
        Some(("http" | "ws", authority)) if !is_tls => (authority, ":80"),
        _ => return false,
    };
    let [origin, host] = [authority, host].map(|it| it.strip_suffix(default_port).unwrap_or(it));
    origin.eq_ignore_ascii_case(host)
}

pub(super) fn is_preflight<B>(request: &Request<B>) -> bool {
    request.method() == Method::OPTIONS
}

pub(super) fn preflight<B>(request: &Request<B>) -> Response {
    let grants = [
        (
            header::ACCESS_CONTROL_ALLOW_METHODS,
            "GET, POST, PUT, DELETE",
        ),
        (header::ACCESS_CONTROL_MAX_AGE, "600"),
    ];
    let asked = request
        .headers()
        .get(header::ACCESS_CONTROL_REQUEST_HEADERS);
    let headers = asked.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone())]);
    (StatusCode::NO_CONTENT, grants, headers, ()).into_response()
}
