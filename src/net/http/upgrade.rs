//! The WebSocket opening handshake (RFC 6455, section 4.2).

use std::sync::Arc;

use axum::http::header::{self, HeaderName};
use axum::http::{HeaderValue, Method, Request, StatusCode};
use axum::response::{IntoResponse, Response};

use hyper::body::Incoming;

use crate::net::acceptor::Accepted;
use crate::net::handshake::{self, Handshake};
use crate::net::limiter::Permit;
use crate::net::stream::ClientStream;
use crate::websocket::{self, VERSION, WebSocket};

const SUBPROTOCOLS: [&str; 2] = ["mqtt", "mqttv3.1"];

/// An upgrade that has been agreed, and happens once the response is out.
pub(super) struct Upgrade {
    caller: Arc<Accepted>,
    is_from_foreign_page: bool,
}

/// Any path will do, as in Mosquitto. `/mqtt` is for nothing else.
pub(super) fn is_asked_for(request: &Request<Incoming>) -> bool {
    has_token(request, header::UPGRADE, "websocket")
        || matches!(request.uri().path(), "/mqtt" | "/mqtt/")
}

/// Adds the supported WebSocket version, which a refusal must state.
pub(super) fn with_version(mut refusal: Response) -> Response {
    let version = HeaderValue::from_static(VERSION);
    let headers = refusal.headers_mut();
    headers.insert(header::SEC_WEBSOCKET_VERSION, version);
    refusal
}

impl Upgrade {
    pub(super) fn accept(
        request: &Request<Incoming>,
        caller: &Arc<Accepted>,
        is_from_foreign_page: bool,
    ) -> Result<(Response, Self), &'static str> {
        let key = request.headers().get(header::SEC_WEBSOCKET_KEY);
        let key = key.filter(|_| request.method() == Method::GET);
        let key = key.ok_or("this route is for MQTT over WebSocket")?;
        if !has_token(request, header::UPGRADE, "websocket")
            || !has_token(request, header::CONNECTION, "upgrade")
        {
            return Err(
                "a WebSocket needs Upgrade: websocket and Connection: upgrade, which a proxy must pass on",
            );
        }
        if !has_token(request, header::SEC_WEBSOCKET_VERSION, VERSION) {
            return Err("the WebSocket version must be 13");
        }
        let offered = || tokens(request, header::SEC_WEBSOCKET_PROTOCOL);
        let subprotocol = offered().find(|name| SUBPROTOCOLS.contains(name));
        if subprotocol.is_none() && offered().next().is_some() {
            return Err("the WebSocket subprotocol must be mqtt or mqttv3.1");
        }

        let proof = websocket::proof_of(key.as_bytes());
        let response = (
            StatusCode::SWITCHING_PROTOCOLS,
            [
                (header::CONNECTION, "Upgrade"),
                (header::UPGRADE, "websocket"),
            ],
            [(header::SEC_WEBSOCKET_ACCEPT, proof)],
            subprotocol.map(|name| [(header::SEC_WEBSOCKET_PROTOCOL, name)]),
            (),
        );
        let mut response = response.into_response();
        // Otherwise hyper would offer to keep an HTTP/1.0 connection alive.
        *response.version_mut() = request.version();
        let upgrade = Self {
            caller: Arc::clone(caller),
            is_from_foreign_page,
        };
        Ok((response, upgrade))
    }

    /// `input` is what arrived behind the request.
    pub(super) async fn carry_mqtt(self, stream: ClientStream, mut input: Vec<u8>, permit: Permit) {
        let accepted = &self.caller;
        let position = accepted.context().order.join();
        let socket = WebSocket::new(stream, &mut input);
        let handshake = Handshake {
            input,
            is_from_foreign_page: self.is_from_foreign_page,
            time: accepted.time_limit(),
            position,
        };
        handshake::resume(accepted, socket, permit, handshake).await;
    }
}

/// The items of a header that is a list, over all its lines.
fn tokens(request: &Request<Incoming>, name: HeaderName) -> impl Iterator<Item = &str> {
    let lines = request.headers().get_all(name).into_iter();
    let items = lines.flat_map(|line| line.to_str().unwrap_or_default().split(','));
    items.map(str::trim).filter(|item| !item.is_empty())
}

fn has_token(request: &Request<Incoming>, name: HeaderName, wanted: &str) -> bool {
    tokens(request, name).any(|token| token.eq_ignore_ascii_case(wanted))
}
