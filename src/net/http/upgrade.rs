//! The WebSocket opening handshake (RFC 6455, section 4.2).

use axum::http::header::{self, HeaderName};
use axum::http::{HeaderValue, Method, Request, StatusCode};
use axum::response::{IntoResponse, Response};

use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::write_timeout::WriteTimeout;
use crate::net::acceptor::Accepted;
use crate::net::handshake::{self, Handshake};
use crate::net::limiter::Permit;
use crate::websocket::{self, VERSION, WebSocket};

const SUBPROTOCOLS: [&str; 2] = ["mqtt", "mqttv3.1"];

/// An upgrade that has been agreed, and happens once the response is out.
pub(super) struct Upgrade {
    socket: OnUpgrade,
    is_from_foreign_page: bool,
}

pub(super) fn is_asked_for(request: &Request<Incoming>) -> bool {
    let wants_websocket =
        tokens(request, header::UPGRADE).any(|name| name.eq_ignore_ascii_case("websocket"));
    match request.uri().path() {
        "/mqtt" | "/mqtt/" => true,
        "/" => wants_websocket,
        _ => false,
    }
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
        request: &mut Request<Incoming>,
        is_from_foreign_page: bool,
    ) -> Result<(Response, Self), &'static str> {
        let key = request.headers().get(header::SEC_WEBSOCKET_KEY);
        let key = key.filter(|_| request.method() == Method::GET);
        let key = key.ok_or("this route is for MQTT over WebSocket")?;
        if !tokens(request, header::SEC_WEBSOCKET_VERSION).any(|version| version == VERSION) {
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
        let response = response.into_response();
        let upgrade = Self {
            socket: hyper::upgrade::on(request),
            is_from_foreign_page,
        };
        Ok((response, upgrade))
    }

    pub(super) async fn carry_mqtt(self, accepted: &Accepted, permit: Permit) {
        let position = accepted.context().order.join();
        // Taking the bare socket back frees HTTP's buffers.
        let upgraded = self.socket.await;
        let (stream, mut input) = match upgraded.map(|it| it.downcast::<TokioIo<WriteTimeout>>()) {
            Ok(Ok(parts)) => (parts.io.into_inner().stream, parts.read_buf.to_vec()),
            Ok(Err(_)) => unreachable!("every HTTP connection is served on a WriteTimeout"),
            Err(error) => return accepted.log_disconnect(&error),
        };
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
