//! HTTP: the routes, and the checks that every request passes on its way to them.

mod api;
mod browser;
mod connection;
mod dashboard;
mod export;
mod login;
mod stream;
mod upgrade;

use axum::Router;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::middleware;
use axum::response::{IntoResponse, Response};
use axum::routing::get;

pub(super) use connection::serve;

use crate::monitor::prometheus;
use crate::runtime::Runtime;
use crate::store::{Code, Error};

pub(super) fn router(runtime: &Runtime) -> Router {
    // Handlers here find the caller in `Extension<Identity>`.
    let for_users = api::routes()
        .merge(export::routes())
        .route("/metrics", get(metrics))
        .fallback(async || failure(Code::NotFound.because("there is no such route")))
        .layer(middleware::from_fn(login::require));
    let for_anyone = dashboard::routes().route("/healthz", get(health));
    for_anyone.merge(for_users).with_state(runtime.clone())
}

async fn health(State(runtime): State<Runtime>) -> Response {
    if runtime.is_healthy() {
        "ok\n".into_response()
    } else {
        failure(Code::Unavailable.because("the broker is not ready"))
    }
}

async fn metrics(State(runtime): State<Runtime>) -> Response {
    match runtime.reading().await {
        Some(reading) => (
            [(CONTENT_TYPE, prometheus::CONTENT_TYPE)],
            prometheus::encode(&reading),
        )
            .into_response(),
        None => failure(Code::Unavailable.because("the broker has stopped")),
    }
}

/// The response for an error, in the API's JSON form.
fn failure(error: Error) -> Response {
    api::response(&error.into(), None)
}
