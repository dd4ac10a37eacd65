//! The dashboard's files, built into the binary.
//!
//! They hold no data, so they need no login: the page asks for one itself, and then uses the same
//! API and WebSocket as any other client.

use axum::Router;
use axum::http::header;
use axum::response::IntoResponse;
use axum::routing::get;

/// The policy forbids inline code, other origins, parsing strings as HTML, and framing.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("dashboard/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = embed![
    "api.js",
    "app.js",
    "base.css",
    "bridges.js",
    "chart.js",
    "client.js",
    "clients.js",
    "dialog.js",
    "discovery.js",
    "dom.js",
    "explorer.js",
    "feed.js",
    "format.js",
    "freshness.js",
    "groups.js",
    "history.js",
    "icon.svg",
    "index.html",
    "json.js",
    "keys.js",
    "messages.js",
    "nodes.js",
    "overview.js",
    "owed.js",
    "pages.css",
    "parts.css",
    "payload.js",
    "plots.js",
    "position.js",
    "retained.js",
    "rules.js",
    "series.js",
    "sign-in.js",
    "table.js",
    "tasks.js",
    "topic-writes.js",
    "topics.js",
    "trace.js",
    "tree-loader.js",
    "tree-view.js",
    "tree.js",
    "users.js",
    "vendor/uPlot.LICENSE",
    "vendor/uPlot.iife.min.js",
    "vendor/uPlot.min.css",
    "view.js",
];

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.iter().fold(Router::new(), |router, &(name, text)| {
        let path = match name {
            "index.html" => "/".to_owned(),
            _ => format!("/assets/{name}"),
        };
        router.route(&path, get(async move || respond(name, text)))
    })
}

fn respond(name: &str, text: &'static str) -> impl IntoResponse + use<> {
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    };
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // Browsers must revalidate, so that an upgrade never mixes old modules with new ones.
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, text)
}
