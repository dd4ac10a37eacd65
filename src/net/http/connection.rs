//! One HTTP connection, from its first request to its end or its upgrade.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;

use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, Request};
use axum::response::Response;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::sleep;

use super::browser::{self, Initiator};
use super::failure;
use super::stream::HttpStream;
use super::upgrade::{self, Upgrade};
use crate::auth::UserDirectory;
use crate::net::acceptor::Accepted;
use crate::net::limiter::Permit;
use crate::net::proxy::forwarded_client;
use crate::net::stream::{ClientStream, disconnect};
use crate::store::Code;

/// The most bytes of request line and headers. Cookies of other services on the host count too.
const MAX_HEAD_SIZE: usize = 64 * 1024;

const FORWARDED_FOR: &str = "x-forwarded-for";

/// What a connection's requests share.
struct HttpConnection {
    accepted: Arc<Accepted>,
    /// A proxy's connection counts against the client of its latest request, which may be refused.
    permit: Mutex<Option<Permit>>,
    upgrade: Mutex<Option<Upgrade>>,
}

pub(in crate::net) async fn serve(accepted: Accepted, stream: ClientStream, permit: Permit) {
    let connection = HttpConnection {
        accepted: Arc::new(accepted),
        permit: Mutex::new(Some(permit)),
        upgrade: Mutex::default(),
    };
    let (stream, unread) = connection.serve_requests(stream).await;
    let (accepted, upgrade) = (connection.accepted, connection.upgrade.into_inner());
    if stream.has_given_up() {
        let cause = "the client stopped reading its response (limits.connect_timeout)";
        accepted.log_refusal(None, None, cause);
    } else if let Some(error) = stream.violation {
        accepted.log_refusal(None, None, &error.to_string());
    } else if let Some(permit) = connection.permit.into_inner() {
        match upgrade {
            Some(upgrade) => upgrade.carry_mqtt(stream.stream, unread, permit).await,
            // The client may still be sending a request that has been refused.
            None => disconnect(stream.stream, &[]).await,
        }
    }
}

impl HttpConnection {
    /// Answers requests until the connection ends or is upgraded. Gives the stream back, with what
    /// has been read past the last request.
    async fn serve_requests(&self, stream: ClientStream) -> (HttpStream, Vec<u8>) {
        let accepted = &self.accepted;
        let stream = HttpStream::new(stream, accepted.max_wait());
        let input_ended = &stream.has_input_ended.subscribe();
        let service = service_fn(|request: Request<Incoming>| async move {
            let caller = self.caller_of(&request);
            // A client that has closed its side may be waiting for its answer, or may have gone.
            let abandoned = async {
                becomes_true(input_ended.clone()).await;
                sleep(caller.max_wait()).await;
            };
            tokio::select! {
                biased;
                response = respond(&caller, request, &self.upgrade) => Ok(response),
                () = abandoned => Err(io::Error::from(ErrorKind::UnexpectedEof)),
            }
        });
        let mut connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(accepted.max_wait())
            .max_header_size(MAX_HEAD_SIZE)
            .max_buf_size(2 * MAX_HEAD_SIZE)
            .serve_connection(TokioIo::new(stream), service);
        let stopping = accepted.context().stopping.subscribe();
        let no_more_requests = async {
            tokio::select! {
                () = becomes_true(stopping.clone()) => {}
                () = becomes_true(input_ended.clone()) => {}
            }
        };
        let mut serving = Pin::new(&mut connection);
        let outcome = tokio::select! {
            outcome = serving.as_mut() => outcome,
            () = no_more_requests => {
                serving.as_mut().graceful_shutdown();
                serving.await
            }
        };
        if let Err(error) = outcome {
            log_failure(accepted, &error);
        }
        let parts = connection.into_parts();
        (parts.io.into_inner(), parts.read_buf.to_vec())
    }

    /// Who sent a request: the peer, or the client that a trusted proxy names.
    fn caller_of(&self, request: &Request<Incoming>) -> Arc<Accepted> {
        let (peer, listener) = (self.accepted.address, &self.accepted.acceptor.listener);
        let trusted = &listener.trusted_proxies;
        // A proxy that sends a PROXY header may pass on whatever its client wrote.
        if listener.proxy_protocol || !trusted.contains(peer.ip()) {
            return Arc::clone(&self.accepted);
        }
        let lines = request.headers().get_all(FORWARDED_FOR).into_iter();
        let mut caller = Accepted::clone(&self.accepted);
        caller.address = forwarded_client(peer, lines.map(HeaderValue::as_bytes), trusted);
        let mut permit = self.permit.lock();
        drop(permit.take());
        *permit = caller.take_permit(Some(caller.address.ip()));
        Arc::new(caller)
    }
}

async fn becomes_true(mut flag: watch::Receiver<bool>) {
    let _or_its_sender_has_gone = flag.wait_for(|&it| it).await;
}

fn log_failure(accepted: &Accepted, error: &hyper::Error) {
    if error.is_parse_too_large() {
        let cause = "the request's headers are too many, or larger than 64 KiB";
        accepted.log_refusal(None, None, cause);
    } else if error.is_parse() {
        let cause = format!("{error}; is the client speaking TLS, or MQTT without WebSocket?");
        accepted.log_refusal(None, None, &cause);
    } else {
        accepted.log_disconnect(error);
    }
}

async fn respond(
    accepted: &Arc<Accepted>,
    mut request: Request<Incoming>,
    upgrade: &Mutex<Option<Upgrade>>,
) -> Response {
    let refuse = |code: Code, cause: &str| {
        accepted.log_refusal(None, None, cause);
        let mut response = failure(code.because(cause));
        let close = HeaderValue::from_static("close");
        response.headers_mut().insert(CONNECTION, close);
        response
    };
    if let Some(limit) = accepted.over_limit {
        return refuse(Code::Limit, limit);
    }
    let acceptor = &accepted.acceptor;
    let policy = accepted.context().authenticator.policy();
    let trusts_the_network =
        !acceptor.listener.wants_client_certificate() && policy.anonymous_identity().is_some();
    if trusts_the_network && acceptor.listener.bind.is_loopback() && browser::is_rebound(&request) {
        return refuse(Code::Forbidden, browser::REBOUND);
    }

    let caller = Initiator::of(&request, &acceptor.listener);
    if upgrade::is_asked_for(&request) {
        let is_foreign = matches!(caller, Initiator::Foreign(_));
        let context = accepted.context();
        let can_log_in = || {
            !acceptor.listener.wants_client_certificate()
                && (context.authenticator.checks_passwords()
                    || !policy.is_open() && context.runtime.has_stored_users())
        };
        if !is_foreign || can_log_in() {
            return match Upgrade::accept(&request, accepted, is_foreign) {
                Ok((response, agreed)) => {
                    *upgrade.lock() = Some(agreed);
                    response
                }
                Err(cause) => upgrade::with_version(refuse(Code::BadRequest, cause)),
            };
        }
    }

    let mut response = match &caller {
        Initiator::Foreign(cause) => return refuse(Code::Forbidden, cause),
        Initiator::Allowed(_) if browser::is_preflight(&request) => browser::preflight(&request),
        Initiator::Allowed(_) | Initiator::Own => {
            request.extensions_mut().insert(Arc::clone(accepted));
            let router = TowerToHyperService::new(accepted.context().router.clone());
            let Ok(response) = router.call(request).await;
            response
        }
    };
    caller.share(response.headers_mut());
    response
}
