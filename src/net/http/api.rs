//! Requests over HTTP: everything under `/v1/`.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Query, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use axum::{Extension, Router};
use percent_encoding::percent_decode_str;

use crate::api::{self, Reply};
use crate::auth::Identity;
use crate::broker::{Charge, SMALL_BYTES, UploadMeter};
use crate::net::acceptor::Accepted;
use crate::net::timeout::TimeLimit;
use crate::runtime::Runtime;
use crate::store::{Code, Json, Result, to_json};

const OPS_PATH: &str = "/v1/";
const KEYS_PATH: &str = "/v1/kv/keys/";

pub(super) fn routes() -> Router<Runtime> {
    Router::new()
        .route("/v1/openapi.json", get(description))
        .route("/v1/{*op}", any(serve))
}

async fn description() -> impl IntoResponse {
    static JSON: LazyLock<Vec<u8>> = LazyLock::new(|| to_json(&api::openapi::document()));
    ([(CONTENT_TYPE, "application/json")], JSON.as_slice())
}

async fn serve(
    State(runtime): State<Runtime>,
    Extension(accepted): Extension<Arc<Accepted>>,
    Extension(identity): Extension<Identity>,
    method: Method,
    uri: Uri,
    body: Body,
) -> Response {
    let mut room = None;
    let body = read_body(
        &runtime,
        &mut room,
        body,
        accepted.context().limits.max_packet_size,
        accepted.max_wait(),
    )
    .await;
    let request = body.and_then(|body| match uri.path().strip_prefix(KEYS_PATH) {
        Some(key) => key_request(&method, key, &uri, &body),
        None => op_request(&method, &uri, body),
    });
    let (reply, request_id) = match request {
        Ok((op, payload)) => {
            let payload = Payload {
                bytes: payload,
                _room: room,
            };
            runtime.request(&identity, op, payload).await
        }
        Err(error) => {
            accepted.log_refusal(None, identity.user(), &error.message);
            (error.into(), None)
        }
    };

    let is_absent_key = reply.is_absent_key();
    let mut response = counted_response(&runtime, reply, request_id.as_ref());
    if is_absent_key && method != Method::POST {
        *response.status_mut() = StatusCode::NOT_FOUND;
    }
    response
}

/// A request's JSON, with the room that its body has taken.
struct Payload {
    bytes: Vec<u8>,
    _room: Option<Charge>,
}

impl AsRef<[u8]> for Payload {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// The op and the JSON of `POST /v1/<op>`.
fn op_request<'u>(method: &Method, uri: &'u Uri, body: Vec<u8>) -> Result<(&'u str, Vec<u8>)> {
    let op = uri.path().strip_prefix(OPS_PATH).unwrap_or_default();
    // An unknown op is `not-found`, however it is asked for.
    let is_known = api::OPS.iter().any(|spec| spec.name == op);
    if is_known && method != Method::POST {
        Err(Code::BadRequest.because("an op is sent with POST"))
    } else if is_known && uri.query().is_some_and(|query| !query.is_empty()) {
        Err(Code::BadRequest.because("an op's fields go in the body, not in the query"))
    } else {
        Ok((op, body))
    }
}

/// The op and the JSON that a request for `/v1/kv/keys/<key>` stands for.
fn key_request(
    method: &Method,
    key: &str,
    uri: &Uri,
    body: &[u8],
) -> Result<(&'static str, Vec<u8>)> {
    let (op, value) = match *method {
        Method::GET | Method::HEAD => ("kv/get", None),
        Method::PUT => ("kv/set", Some(body)),
        Method::DELETE => ("kv/delete", None),
        _ => return Err(Code::BadRequest.because("a key takes GET, PUT and DELETE")),
    };
    // Ignoring it could turn a conditional deletion into a plain one.
    if value.is_none() && !body.is_empty() {
        return Err(Code::BadRequest.because(format!(
            "{method} takes its fields in the query, not in a body"
        )));
    }
    let key = percent_decode_str(key)
        .decode_utf8()
        .map_err(|_| Code::BadRequest.because("key is not UTF-8"))?;
    let Query::<Vec<(String, String)>>(mut fields) =
        Query::try_from_uri(uri).map_err(|error| Code::BadRequest.because(error.body_text()))?;
    fields.push(("key".to_owned(), key.into_owned()));
    Ok((op, api::compose(&fields, value)?))
}

/// Reads a request's body, once it has `room` if it is large. A slow upload is fine as long as it
/// never pauses for `max_wait`, and keeps nobody else waiting.
async fn read_body(
    runtime: &Runtime,
    room: &mut Option<Charge>,
    mut body: Body,
    max_len: usize,
    max_wait: Duration,
) -> Result<Vec<u8>> {
    let too_large = || {
        Code::TooLarge.because(format!(
            "the body is larger than limits.max_packet_size ({max_len} bytes)"
        ))
    };
    if body.size_hint().lower() > max_len as u64 {
        return Err(too_large());
    }
    let size = (body.size_hint().exact()).map_or(max_len, |size| size as usize);
    let (mut bytes, mut meter, start) = (Vec::new(), None, Instant::now());
    while !body.is_end_stream() {
        let frame = pin!(poll_fn(|cx| Pin::new(&mut body).poll_frame(cx)));
        let frame = match TimeLimit::new(max_wait).run(frame).await {
            Some(None) => break,
            Some(Some(Ok(frame))) => frame,
            Some(Some(Err(_))) => {
                return Err(Code::BadRequest.because("the body did not arrive whole"));
            }
            None => {
                let cause = "the body stopped arriving (limits.connect_timeout)";
                return Err(Code::BadRequest.because(cause));
            }
        };
        let data = frame.into_data().unwrap_or_default();
        if bytes.len() + data.len() > max_len {
            return Err(too_large());
        }
        if bytes.len() + data.len() > SMALL_BYTES && room.is_none() {
            *room = Some(runtime.reserve(|it| it.reserve(size)).await);
            bytes.reserve_exact(size - bytes.len());
        }
        bytes.extend_from_slice(&data);
        if let Some(memory) = room.as_ref().map(Charge::memory) {
            let clock = start.elapsed().as_millis() as u64;
            let meter = meter.get_or_insert_with(|| UploadMeter::new(memory, clock, bytes.len()));
            if meter.is_too_slow(memory, clock, bytes.len(), size) {
                return Err(Code::Limit.because(UploadMeter::TOO_SLOW));
            }
        }
    }
    Ok(bytes)
}

/// Counts a large reply against `limits.max_buffered` until it is sent, unless its body is held anyway.
fn counted_response(runtime: &Runtime, reply: Reply, request_id: Option<&Json>) -> Response {
    if reply.size() <= SMALL_BYTES || (request_id.is_none() && !reply.is_unique()) {
        return response(&reply, request_id);
    }
    let memory = runtime.memory();
    if !memory.has_room_for_output(reply.size()) {
        let withheld = reply.withheld(Code::Limit, "limits.max_buffered is reached");
        return response(&withheld, request_id);
    }
    let body = memory.charged(reply.encode(request_id), reply.size());
    response_with(&reply, Bytes::from_owner(body))
}

pub(super) fn response(reply: &Reply, request_id: Option<&Json>) -> Response {
    response_with(reply, reply.encode(request_id))
}

fn response_with(reply: &Reply, body: Bytes) -> Response {
    let status =
        StatusCode::from_u16(reply.http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let headers = [
        (CONTENT_TYPE, "application/json"),
        (CACHE_CONTROL, "no-store"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
    (status, headers, Body::from(body)).into_response()
}
