//! Outgoing HTTP/1.1. It follows no redirect and uses no proxy, so a secret goes only where it
//! was configured to go.

use std::error::Error;
use std::iter::successors;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::{CONTENT_TYPE, HeaderValue, USER_AGENT};
use hyper::{HeaderMap, Method, Request, Response, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::time::timeout;
use tokio_rustls::rustls::ClientConfig;

/// The largest body of a response. A set of keys or a user's rules takes a few kilobytes.
const MAX_BODY_BYTES: usize = 1 << 20;

/// Why a request got no whole response. It never holds the URL, a header or a body.
#[derive(Debug, thiserror::Error)]
pub(crate) enum HttpError {
    #[error("no answer within {0:?}")]
    Timeout(Duration),
    #[error("{0}")]
    Failed(String),
}

impl HttpError {
    /// Joins an error's causes, since hyper's own text is only a category.
    fn failed(error: &(dyn Error + 'static)) -> Self {
        let causes = successors(Some(error), |&error| error.source());
        Self::Failed(Vec::from_iter(causes.map(ToString::to_string)).join(": "))
    }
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
        let mut request = Request::new(Full::new(body.into()));
        *request.method_mut() = Method::POST;
        *request.headers_mut() = headers.clone();
        let json = HeaderValue::from_static("application/json");
        request.headers_mut().entry(CONTENT_TYPE).or_insert(json);
        self.send(url, request).await
    }

    async fn send(
        &self,
        url: &Uri,
        mut request: Request<Full<Bytes>>,
    ) -> Result<Response<Bytes>, HttpError> {
        *request.uri_mut() = url.clone();
        let agent = HeaderValue::from_static(concat!("caddis/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().entry(USER_AGENT).or_insert(agent);
        let exchange = async {
            let response = self.pool.request(request).await;
            let (head, body) = response.map_err(|it| HttpError::failed(&it))?.into_parts();
            let body = Limited::new(body, MAX_BODY_BYTES).collect().await;
            let body = body.map_err(|it| HttpError::failed(&*it))?;
            Ok(Response::from_parts(head, body.to_bytes()))
        };
        let answer = timeout(self.timeout, exchange).await;
        answer.unwrap_or(Err(HttpError::Timeout(self.timeout)))
    }
}
