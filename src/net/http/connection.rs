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

use super::browser::{self, Caller};
use super::failure;
use super::impatient::Impatient;
use super::upgrade::{self, Upgrade};
use crate::net::door::Visitor;
use crate::net::gate::Permit;
use crate::net::stream::{Stream, part};
use crate::store::Code;

/// For the request line and headers. Cookies of other services on the same host count.
const MAX_HEAD_SIZE: usize = 64 * 1024;

pub(in crate::net) async fn serve(visitor: Visitor, stream: Stream, permit: Permit) {
    let visitor = Arc::new(visitor);
    let upgrade = Mutex::new(None);
    match converse(&visitor, stream, &upgrade).await {
        Some(stream) if stream.has_given_up() => {
            let cause = "the client stopped reading its response (limits.connect_timeout)";
            visitor.log_refusal(None, None, cause);
        }
        // The client may still be sending a request that has been refused.
        Some(stream) => part(stream, &[]).await,
        None => {
            if let Some(upgrade) = upgrade.into_inner() {
                upgrade.carry_mqtt(&visitor, permit).await;
            }
        }
    }
}

/// Answers requests until the connection ends. Gives the stream back, unless it went to `upgrade`.
async fn converse(
    visitor: &Arc<Visitor>,
    stream: Stream,
    upgrade: &Mutex<Option<Upgrade>>,
) -> Option<Impatient> {
    let service = service_fn(|request| async move {
        Ok::<_, Infallible>(respond(visitor, request, upgrade).await)
    });
    let stream = Impatient::new(stream, visitor.patience());
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(visitor.patience())
        .max_header_size(MAX_HEAD_SIZE)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades();
    let mut stopping = visitor.lobby().stopping.subscribe();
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
            visitor.log_refusal(None, None, cause);
        }
        Err(error) if error.is_parse() => {
            let cause = format!("{error}; is the client speaking TLS, or MQTT without WebSocket?");
            visitor.log_refusal(None, None, &cause);
        }
        Err(error) => visitor.log_departure(&error),
        Ok(()) => {}
    }
    connection.into_parts().map(|parts| parts.io.into_inner())
}

async fn respond(
    visitor: &Arc<Visitor>,
    mut request: Request<Incoming>,
    upgrade: &Mutex<Option<Upgrade>>,
) -> Response {
    let refuse = |code: Code, cause: &str| {
        visitor.log_refusal(None, None, cause);
        let mut response = failure(code.because(cause));
        let close = HeaderValue::from_static("close");
        response.headers_mut().insert(CONNECTION, close);
        response
    };
    if let Some(limit) = visitor.over_limit {
        return refuse(Code::Limit, limit);
    }
    let door = &visitor.door;
    let policy = visitor.lobby().authenticator.policy();
    let trusts_the_network =
        !door.listener.wants_client_certificate() && policy.nameless().is_some();
    if trusts_the_network && door.listener.bind.is_loopback() && browser::is_rebound(&request) {
        return refuse(Code::Forbidden, browser::REBOUND);
    }

    let caller = Caller::of(&request, &door.listener);
    if upgrade::is_asked_for(&request) {
        let is_foreign = matches!(caller, Caller::Foreign(_));
        let can_log_in = policy.checks_passwords() && !door.listener.wants_client_certificate();
        if !is_foreign || can_log_in {
            return match Upgrade::accept(&mut request, is_foreign) {
                Ok((response, accepted)) => {
                    *upgrade.lock() = Some(accepted);
                    response
                }
                Err(cause) => upgrade::with_version(refuse(Code::BadRequest, cause)),
            };
        }
    }

    let mut response = match &caller {
        Caller::Foreign(cause) => return refuse(Code::Forbidden, cause),
        Caller::Allowed(_) if browser::is_preflight(&request) => browser::preflight(&request),
        Caller::Allowed(_) | Caller::Own => {
            request.extensions_mut().insert(Arc::clone(visitor));
            let router = TowerToHyperService::new(visitor.lobby().router.clone());
            let Ok(response) = router.call(request).await;
            response
        }
    };
    caller.share(response.headers_mut());
    response
}
