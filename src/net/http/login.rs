//! HTTP Basic authentication (RFC 7617), against the same users as MQTT.

use std::sync::Arc;

use axum::Extension;
use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::failure;
use crate::auth::Credentials;
use crate::net::acceptor::{Accepted, AuthFailure};
use crate::store::Code;

/// Passes the request on with its caller's `Identity` attached, or refuses it.
pub(super) async fn require(
    Extension(accepted): Extension<Arc<Accepted>>,
    mut request: Request,
    next: Next,
) -> Response {
    let (user, password) = basic_credentials(request.headers()).unwrap_or_default();
    let presented = Credentials {
        user: &user,
        password: &password,
    };
    let error = match accepted.identify(presented).await {
        Ok(identity) => {
            request.extensions_mut().insert(identity);
            return next.run(request).await;
        }
        Err(error) => error,
    };
    let cause = error.as_str();
    accepted.log_refusal(None, Some(&*user).filter(|name| !name.is_empty()), cause);
    match error {
        AuthFailure::Busy => failure(Code::Unavailable.because(cause)),
        AuthFailure::Login(_) => {
            let mut response = failure(Code::Unauthenticated.because(cause));
            let challenge = HeaderValue::from_static(r#"Basic realm="caddis", charset="UTF-8""#);
            response.headers_mut().insert(WWW_AUTHENTICATE, challenge);
            response
        }
    }
}

fn basic_credentials(headers: &HeaderMap) -> Option<(String, Vec<u8>)> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let token = scheme.eq_ignore_ascii_case("basic").then_some(token)?;
    let decoded = BASE64_STANDARD.decode(token.trim()).ok()?;
    let colon = decoded.iter().position(|&byte| byte == b':')?;
    let user = String::from_utf8_lossy(&decoded[..colon]).into_owned();
    Some((user, decoded[colon + 1..].to_vec()))
}
