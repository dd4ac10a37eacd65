//! Checking that every NATS server syncs a write before it acknowledges it.
//!
//! No client can see that setting, so it is read from the servers' monitoring ports. Under
//! `sync_interval: always`, `/varz` still shows an interval: only `sync_always` differs.

use std::error::Error;
use std::sync::Arc;

use axum::body::{Body, to_bytes};
use futures_util::future::join_all;
use hyper::client::conn::http1;
use hyper::header::{CONNECTION, HOST};
use hyper::{Request, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, ServerName};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use super::Fault;
use super::nats::REQUEST_TIMEOUT;
use crate::config::{Cluster, Monitor};

/// A server's `/varz` takes a few kilobytes.
const MAX_ANSWER_BYTES: usize = 1 << 20;

type VarzError = Box<dyn Error + Send + Sync>;

/// Checks each server. Once the cluster is founded, one that is down does not stop a start.
pub(super) async fn check_syncs(settings: &Cluster, is_founded: bool) -> Result<(), Fault> {
    let ask = async |Monitor(url): &Monitor| {
        let answer = timeout(REQUEST_TIMEOUT, get(url, settings)).await;
        answer.unwrap_or_else(|_| Err("it timed out".into()))
    };
    let answers = join_all(settings.monitor.iter().map(ask)).await;
    let (mut outcome, mut silent) = (Ok(()), Vec::new());
    for (Monitor(url), answer) in settings.monitor.iter().zip(answers) {
        match answer.map(|varz| syncs_always(&varz)) {
            Ok(Some(true)) => {}
            Ok(Some(false)) => {
                return Err(Fault::Final(format!(
                    "{url} lacks sync_always, so that NATS server would lose acknowledged writes in \
                     a power cut: put `sync_interval: always` in its jetstream block, and restart it"
                )));
            }
            // A server opens its monitoring port before it starts JetStream.
            Ok(None) => {
                outcome = Err(Fault::Transient(format!(
                    "{url} does not show a NATS server with JetStream: check cluster.monitor"
                )));
            }
            Err(cause) => silent.push(format!("{url} does not answer ({cause})")),
        }
    }
    outcome?;
    if !is_founded && !silent.is_empty() {
        return Err(Fault::Transient(format!(
            "a cluster is founded only once every server is known to sync, and {}",
            silent.join(", and ")
        )));
    }
    for cause in silent {
        tracing::warn!(?cause, "cannot check that a NATS server syncs every write");
    }
    Ok(())
}

/// Whether a server syncs every write, or `None` if `varz` shows no JetStream that has started.
fn syncs_always(varz: &[u8]) -> Option<bool> {
    let varz: Value = serde_json::from_slice(varz).ok()?;
    let config = varz.pointer("/jetstream/config")?.as_object()?;
    Some(config.get("sync_always") == Some(&Value::Bool(true)))
}

/// Fetches a URL. It follows no redirect, and uses no proxy.
async fn get(url: &Uri, settings: &Cluster) -> Result<Vec<u8>, VarzError> {
    let is_tls = url.scheme_str() == Some("https");
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let port = url.port_u16().unwrap_or(if is_tls { 443 } else { 80 });
    let socket = TcpStream::connect((host, port)).await?;
    if !is_tls {
        return exchange(socket, url).await;
    }
    let name = ServerName::try_from(host.to_owned())?;
    exchange(connector(settings)?.connect(name, socket).await?, url).await
}

/// Trusts what the connection to NATS trusts, since a server shows one certificate on both ports.
fn connector(settings: &Cluster) -> Result<TlsConnector, VarzError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match settings.tls.as_ref().and_then(|it| it.ca.as_ref()) {
        Some(path) => CertificateDer::pem_file_iter(path)?.collect::<Result<_, _>>()?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let provider = Arc::new(crypto::aws_lc_rs::default_provider());
    let config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    Ok(Arc::new(config.with_no_client_auth()).into())
}

async fn exchange(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    url: &Uri,
) -> Result<Vec<u8>, VarzError> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
    let request = Request::get(url.path())
        .header(HOST, url.authority().map_or("", |it| it.as_str()))
        .header(CONNECTION, "close")
        .body(Body::empty())?;
    let answer = async move {
        let response = sender.send_request(request).await?;
        if response.status() != StatusCode::OK {
            return Err(format!("its status is {}", response.status()).into());
        }
        let body = to_bytes(Body::new(response.into_body()), MAX_ANSWER_BYTES).await?;
        Ok(body.to_vec())
    };
    // If the connection fails, so does the answer, and with the same cause.
    tokio::join!(answer, connection).0
}
