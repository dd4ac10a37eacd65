//! Outgoing HTTP/1.1. It follows no redirect and uses no proxy, so a secret goes only where it
//! was configured to go.

use std::error::Error;
use std::iter::successors;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue, USER_AGENT};
use hyper::{HeaderMap, Method, Request, Response, StatusCode, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::time::timeout;
use tokio_rustls::rustls::ClientConfig;

/// The largest body of a response. A set of keys or a user's rules takes a few kilobytes.
const MAX_BODY_BYTES: usize = 1 << 20;
/// A body that nobody wants is read for this long, so that its connection can be used again.
const DRAIN_TIME: Duration = Duration::from_millis(100);

/// Why a request got no whole response. It never holds the URL, a header or a body.
#[derive(Debug, thiserror::Error)]
pub(crate) enum HttpError {
    #[error("no answer within {0:?}")]
    Timeout(Duration),
    /// Nothing was sent, since the name, the connection or its TLS failed.
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Failed(String),
}

/// Joins an error's causes, since hyper's own text is only a category.
fn describe(error: &(dyn Error + 'static)) -> String {
    let causes = successors(Some(error), |&error| error.source());
    Vec::from_iter(causes.map(ToString::to_string)).join(": ")
}

fn json_post(headers: &HeaderMap, body: Bytes) -> Request<Full<Bytes>> {
    let mut request = Request::new(Full::new(body));
    *request.method_mut() = Method::POST;
    *request.headers_mut() = headers.clone();
    let json = HeaderValue::from_static("application/json");
    request.headers_mut().entry(CONTENT_TYPE).or_insert(json);
    request
}

/// Keeps connections open between requests. Its clones share them.
#[derive(Clone, Debug)]
pub(crate) struct HttpClient {
    pool: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    timeout: Duration,
}

impl HttpClient {
    /// The `timeout` covers a whole request, from connecting to the response's last byte.
    pub(crate) fn new(mut tls: ClientConfig, timeout: Duration) -> Self {
        // The connector chooses the protocol, and panics if one is set.
        tls.alpn_protocols.clear();
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_or_http()
            .enable_http1()
            .wrap_connector(tcp);
        let pool = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .build(connector);
        Self { pool, timeout }
    }

    pub(crate) async fn get(&self, url: &Uri) -> Result<Response<Bytes>, HttpError> {
        self.send(url, Request::default()).await
    }

    pub(crate) async fn post_json(
        &self,
        url: &Uri,
        headers: &HeaderMap,
        body: impl Into<Bytes>,
    ) -> Result<Response<Bytes>, HttpError> {
        self.send(url, json_post(headers, body.into())).await
    }

    /// Posts for the status alone, which stands whatever becomes of the response's body.
    pub(crate) async fn post_json_for_status(
        &self,
        url: &Uri,
        headers: &HeaderMap,
        body: impl Into<Bytes>,
        deadline: Duration,
    ) -> Result<StatusCode, HttpError> {
        let answer = timeout(deadline, self.begin(url, json_post(headers, body.into()))).await;
        let (head, body) = answer.or(Err(HttpError::Timeout(deadline)))??.into_parts();
        let _drained = timeout(DRAIN_TIME, Limited::new(body, MAX_BODY_BYTES).collect()).await;
        Ok(head.status)
    }

    /// Returns once the response's head has come.
    async fn begin(
        &self,
        url: &Uri,
        mut request: Request<Full<Bytes>>,
    ) -> Result<Response<Incoming>, HttpError> {
        *request.uri_mut() = url.clone();
        let agent = HeaderValue::from_static(concat!("caddis/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().entry(USER_AGENT).or_insert(agent);
        let response = self.pool.request(request).await;
        response.map_err(|error| match error.is_connect() {
            true => HttpError::Unreachable(describe(&error)),
            false => HttpError::Failed(describe(&error)),
        })
    }

    async fn send(
        &self,
        url: &Uri,
        request: Request<Full<Bytes>>,
    ) -> Result<Response<Bytes>, HttpError> {
        let exchange = async {
            let (head, body) = self.begin(url, request).await?.into_parts();
            let body = Limited::new(body, MAX_BODY_BYTES).collect().await;
            let body = body.map_err(|it| HttpError::Failed(describe(&*it)))?;
            Ok(Response::from_parts(head, body.to_bytes()))
        };
        let answer = timeout(self.timeout, exchange).await;
        answer.unwrap_or(Err(HttpError::Timeout(self.timeout)))
    }
}
