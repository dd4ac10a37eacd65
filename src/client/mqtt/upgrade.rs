//! The client's side of the WebSocket opening handshake (RFC 6455, section 4.1).

use std::io;
use std::pin::pin;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::Empty;
use hyper::client::conn::http1;
use hyper::{Request, StatusCode, header};
use hyper_util::rt::TokioIo;
use url::{Position, Url};

use super::dialer::Socket;
use crate::websocket::{self, WebSocket};

pub(super) async fn to_websocket(
    socket: Box<dyn Socket>,
    url: &Url,
) -> io::Result<Box<dyn Socket>> {
    let key = BASE64_STANDARD.encode(fastrand::u128(..).to_le_bytes());
    // Most brokers serve MQTT on this path only, and the others on any.
    let path = Some(url.path()).filter(|&it| it != "/").unwrap_or("/mqtt");
    let query = &url[Position::AfterPath..Position::AfterQuery];
    let request = Request::get([path, query].concat())
        .header(
            header::HOST,
            &url[Position::BeforeHost..Position::AfterPort],
        )
        .header(header::CONNECTION, "Upgrade")
        .header(header::UPGRADE, "websocket")
        .header(header::SEC_WEBSOCKET_VERSION, websocket::VERSION)
        .header(header::SEC_WEBSOCKET_PROTOCOL, "mqtt")
        .header(header::SEC_WEBSOCKET_KEY, &key)
        .body(Empty::<Bytes>::new())
        .map_err(io::Error::other)?;

    // Some small servers match the names of headers in their usual case only.
    let mut http = http1::Builder::new();
    let handshake = http
        .title_case_headers(true)
        .handshake(TokioIo::new(socket));
    let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
    let mut upgrading = pin!(async {
        let response = sender.send_request(request).await;
        let response = response.map_err(io::Error::other)?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            let cause = format!("WebSocket was refused with {}", response.status());
            return Err(io::Error::other(cause));
        }
        let proof = response.headers().get(header::SEC_WEBSOCKET_ACCEPT);
        if proof.is_none_or(|proof| *proof != websocket::proof_of(key.as_bytes())) {
            return Err(io::Error::other("the WebSocket's proof is wrong"));
        }
        hyper::upgrade::on(response).await.map_err(io::Error::other)
    });
    let upgraded = tokio::select! {
        upgraded = &mut upgrading => upgraded,
        // Whatever ended the HTTP connection also settles the request.
        _ = connection.with_upgrades() => upgrading.await,
    };
    Ok(Box::new(WebSocket::client(TokioIo::new(upgraded?))))
}
