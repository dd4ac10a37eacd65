//! Basic authentication (RFC 7617) and Bearer tokens (RFC 6750), against the same users as MQTT.

use std::sync::Arc;

use axum::Extension;
use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::failure;
use crate::auth::{Credentials, LoginError};
use crate::net::acceptor::{Accepted, AuthFailure};
use crate::store::Code;

const BASIC: &str = r#"Basic realm="caddis", charset="UTF-8""#;
const BEARER: &str = r#"Bearer realm="caddis", error="invalid_token", Basic realm="caddis""#;

/// Passes the request on with its caller's `Identity` attached, or refuses it.
pub(super) async fn require(
    Extension(accepted): Extension<Arc<Accepted>>,
    mut request: Request,
    next: Next,
) -> Response {
    let (challenge, (user, password)) = match authorization(request.headers(), "bearer") {
        Some(token) => (BEARER, (String::new(), token.into())),
        None => (
            BASIC,
            basic_credentials(request.headers()).unwrap_or_default(),
        ),
    };
    let presented = Credentials {
        user: &user,
        password: &password,
        client_id: "",
    };
    let (code, cause) = match accepted.identify(presented).await {
        // Not every page goes through the core, which would turn a disabled user away.
        Ok(identity) => match identity
            .user()
            .map(|_| accepted.context().runtime.admit(&identity))
        {
            Some(Err(why)) => (Code::Unauthenticated, why),
            None | Some(Ok(())) => {
                request.extensions_mut().insert(identity);
                return next.run(request).await;
            }
        },
        Err(it @ (AuthFailure::Busy | AuthFailure::Login(LoginError::Unavailable(_)))) => {
            (Code::Unavailable, it.as_str())
        }
        Err(refusal) => (Code::Unauthenticated, refusal.as_str()),
    };
    accepted.log_refusal(None, Some(&*user).filter(|name| !name.is_empty()), cause);
    let mut response = failure(code.because(cause));
    if code == Code::Unauthenticated {
        (response.headers_mut()).insert(WWW_AUTHENTICATE, HeaderValue::from_static(challenge));
    }
    response
}

/// What follows this scheme in the `Authorization` header.
fn authorization<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a str> {
    let (given, rest) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    given.eq_ignore_ascii_case(scheme).then(|| rest.trim())
}

fn basic_credentials(headers: &HeaderMap) -> Option<(String, Vec<u8>)> {
    let decoded = (BASE64_STANDARD.decode(authorization(headers, "basic")?)).ok()?;
    let colon = decoded.iter().position(|&byte| byte == b':')?;
    let user = String::from_utf8_lossy(&decoded[..colon]).into_owned();
    Some((user, decoded[colon + 1..].to_vec()))
}
