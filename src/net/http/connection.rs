//! One HTTP connection, from its first request to its end or its upgrade.

use std::convert::Infallible;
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

use super::browser::{self, Initiator};
use super::failure;
use super::upgrade::{self, Upgrade};
use super::write_timeout::WriteTimeout;
use crate::net::acceptor::Accepted;
use crate::net::limiter::Permit;
use crate::net::stream::{ClientStream, disconnect};
use crate::store::Code;

/// The most bytes of request line and headers. Cookies of other services on the host count too.
const MAX_HEAD_SIZE: usize = 64 * 1024;

pub(in crate::net) async fn serve(accepted: Accepted, stream: ClientStream, permit: Permit) {
    let accepted = Arc::new(accepted);
    let upgrade = Mutex::new(None);
    match serve_requests(&accepted, stream, &upgrade).await {
        Some(stream) if stream.has_given_up() => {
            let cause = "the client stopped reading its response (limits.connect_timeout)";
            accepted.log_refusal(None, None, cause);
        }
        // The client may still be sending a request that has been refused.
        Some(stream) => disconnect(stream, &[]).await,
        None => {
            if let Some(upgrade) = upgrade.into_inner() {
                upgrade.carry_mqtt(&accepted, permit).await;
            }
        }
    }
}

/// Answers requests until the connection ends. Gives the stream back, unless it went to `upgrade`.
async fn serve_requests(
    accepted: &Arc<Accepted>,
    stream: ClientStream,
    upgrade: &Mutex<Option<Upgrade>>,
) -> Option<WriteTimeout> {
    let service = service_fn(|request| async move {
        Ok::<_, Infallible>(respond(accepted, request, upgrade).await)
    });
    let stream = WriteTimeout::new(stream, accepted.max_wait());
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(accepted.max_wait())
        .max_header_size(MAX_HEAD_SIZE)
        .max_buf_size(2 * MAX_HEAD_SIZE)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades();
    let mut stopping = accepted.context().stopping.subscribe();
    let mut serving = Pin::new(&mut connection);
    let outcome = tokio::select! {
        outcome = serving.as_mut() => outcome,
        _ = async { stopping.wait_for(|&stopping| stopping).await.is_ok() } => {
            serving.as_mut().graceful_shutdown();
            serving.await
        }
    };
    match outcome {
        Err(error) if error.is_parse_too_large() => {
            let cause = "the request's headers are too many, or larger than 64 KiB";
            accepted.log_refusal(None, None, cause);
        }
        Err(error) if error.is_parse() => {
            let cause = format!("{error}; is the client speaking TLS, or MQTT without WebSocket?");
            accepted.log_refusal(None, None, &cause);
        }
        Err(error) => accepted.log_disconnect(&error),
        Ok(()) => {}
    }
    connection.into_parts().map(|parts| parts.io.into_inner())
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
        let can_log_in = policy.checks_passwords() && !acceptor.listener.wants_client_certificate();
        if !is_foreign || can_log_in {
            return match Upgrade::accept(&mut request, is_foreign) {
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
