//! Checking that every NATS server syncs a write before it acknowledges it.
//!
//! No client can see that setting, so it is read from the servers' monitoring ports. Under
//! `sync_interval: always`, `/varz` still shows an interval: only `sync_always` differs.

use bytes::Bytes;
use futures_util::future::join_all;
use hyper::{StatusCode, Uri};
use serde_json::Value;

use super::Fault;
use super::nats::REQUEST_TIMEOUT;
use crate::client::http::HttpClient;
use crate::client::tls::TlsPaths;
use crate::config::{Cluster, Monitor};

/// Checks each server. Once the cluster is founded, one that is down does not stop a start.
pub(super) async fn check_syncs(settings: &Cluster, is_founded: bool) -> Result<(), Fault> {
    // A server shows one certificate on its client port and on its monitoring port.
    let ca = settings.tls.as_ref().and_then(|tls| tls.ca.as_deref());
    let tls = TlsPaths { ca, identity: None }.load();
    let tls = tls.map_err(|error| Fault::Final(error.to_string()))?;
    let client = HttpClient::new(tls, REQUEST_TIMEOUT);
    let ask = async |Monitor(url): &Monitor| varz(&client, url).await;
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

async fn varz(client: &HttpClient, url: &Uri) -> Result<Bytes, String> {
    let response = client.get(url).await.map_err(|error| error.to_string())?;
    match response.status() {
        StatusCode::OK => Ok(response.into_body()),
        status => Err(format!("its status is {status}")),
    }
}
