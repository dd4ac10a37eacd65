//! `[auth.http]`: asking a service whether to let a client in.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::{HeaderMap, StatusCode, Uri};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;
use tracing::warn;
use url::Host;

use super::identity::{ExternalLogin, LoginSource, unix_ms, wall_clock_ms};
use super::queue::LoginQueue;
use super::{Credentials, Identity, LoginError, LoginOrigin, RuleList, validate_name};
use crate::client::http::HttpClient;
use crate::client::tls::TlsPaths;
use crate::config::{FileError, HttpLogin, SecretUrl};

/// How many questions the service has at once.
const CONCURRENCY: usize = 64;
/// The least time between two lines about the service's faults.
const LOG_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct LoginService {
    url: SecretUrl,
    uri: Uri,
    headers: HeaderMap,
    client: HttpClient,
    queue: LoginQueue,
    logged_at: Mutex<Option<Instant>>,
}

#[derive(Deserialize)]
struct ServiceAnswer<'a> {
    result: String,
    #[serde(borrow)]
    acl: Option<&'a RawValue>,
    #[serde(borrow)]
    expire_at: Option<&'a RawValue>,
}

/// Makes a client that trusts the system's authorities, for the URL that `key` sets.
pub(super) fn client_for(
    key: &str,
    url: &SecretUrl,
    timeout: Duration,
) -> Result<(HttpClient, Uri), FileError> {
    let uri = url.expose().as_str().parse();
    let uri = uri.map_err(|error| FileError::new(Path::new(key), error))?;
    let is_local = match url.expose().host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        name => name == Some(Host::Domain("localhost")),
    };
    if url.expose().scheme() == "http" && !is_local {
        warn!(%url, "{key} has no TLS, so whoever is on that network can let clients in");
    }
    Ok((HttpClient::new(TlsPaths::default().load()?, timeout), uri))
}

impl LoginService {
    pub(super) fn new(settings: &HttpLogin) -> Result<Self, FileError> {
        const KEY: &str = "auth.http.url";
        let url =
            (settings.url.clone()).ok_or_else(|| FileError::new(Path::new(KEY), "is missing"))?;
        let (client, uri) = client_for(KEY, &url, settings.timeout)?;
        Ok(Self {
            url,
            uri,
            headers: settings.headers.clone(),
            client,
            queue: LoginQueue::new(CONCURRENCY),
            logged_at: Mutex::default(),
        })
    }

    pub(super) async fn ask(
        &self,
        presented: Credentials<'_>,
        from: LoginOrigin,
    ) -> Result<Identity, LoginError> {
        // JSON has no way to carry other bytes, and a lossy copy would be another password.
        let password = str::from_utf8(presented.password).or(Err(LoginError::WrongPassword))?;
        validate_name(presented.user).or(Err(LoginError::WrongPassword))?;
        let question = json!({
            "username": presented.user,
            "password": password,
            "clientid": presented.client_id,
            "peerhost": from.address,
        });
        let asking = self.queue.run(from.network, |permit| async move {
            let _permit = permit;
            (self
                .client
                .post_json(&self.uri, &self.headers, question.to_string()))
            .await
        });
        let verdict = asking
            .await
            .map_err(|error| error.to_string())
            .and_then(|answer| {
                read_answer(
                    answer.status(),
                    answer.body(),
                    presented.user,
                    wall_clock_ms(),
                )
            });
        match verdict {
            Ok(Some(login)) => Ok(Identity::External(Arc::new(login))),
            Ok(None) => Err(LoginError::WrongPassword),
            Err(cause) => {
                let mut logged_at = self.logged_at.lock();
                if logged_at.is_none_or(|at| at.elapsed() >= LOG_INTERVAL) {
                    *logged_at = Some(Instant::now());
                    warn!(service = %self.url, ?cause, "the login service has failed");
                }
                Err(LoginError::Unavailable("the login service has failed"))
            }
        }
    }
}

/// Returns `None` for a refusal. An error quotes only rules, since the rest may echo the password.
pub(crate) fn read_answer(
    status: StatusCode,
    body: &[u8],
    user: &str,
    now: u64,
) -> Result<Option<ExternalLogin>, String> {
    match status {
        StatusCode::OK => {}
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => return Ok(None),
        other => return Err(format!("it answered {other}")),
    }
    let body = body.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(body);
    let answer = serde_json::from_slice::<ServiceAnswer<'_>>(body).ok();
    let answer = (answer.filter(|_| body.trim_ascii_start().starts_with(b"{")))
        .ok_or("its answer is not a JSON object with a result")?;
    match &*answer.result {
        "allow" => {}
        "deny" | "ignore" => return Ok(None),
        _ => return Err("its result is not allow, deny or ignore".to_owned()),
    }
    let rules = RuleList::parse(answer.acl.map_or("[]", RawValue::get).as_bytes());
    let expires_at = (answer.expire_at)
        .map(|it| unix_ms(it.get()).ok_or("its expire_at is not a number of seconds"));
    let login = ExternalLogin {
        source: LoginSource::Service,
        name: user.into(),
        rules: Arc::new(rules.map_err(|why| format!("its acl{why}"))?),
        expires_at: expires_at.transpose()?,
    };
    Ok(Some(login).filter(|it| it.expires_at.is_none_or(|at| at > now)))
}
