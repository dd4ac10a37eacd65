//! Fetching keys from `auth.jwt.jwks_url`. The last good ones stay until better ones come.

use std::sync::Arc;
use std::time::Duration;

use hyper::{StatusCode, Uri};
use parking_lot::RwLock;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::keys::Keys;
use crate::auth::LoginError;
use crate::auth::service::client_for;
use crate::client::http::HttpClient;
use crate::config::{FileError, SecretUrl};

const TIMEOUT: Duration = Duration::from_secs(5);
/// How soon a key that has been withdrawn stops working.
const REFRESH_INTERVAL: Duration = Duration::from_mins(5);
/// Logins may set off this many fetches at once, and then one each interval.
const BURST: u32 = 3;
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

const NO_KEYS: LoginError = LoginError::Unavailable("the keys of auth.jwt.jwks_url cannot be had");
const TOO_SOON: LoginError =
    LoginError::Unavailable("the token's key is unknown, and the keys were fetched a moment ago");

pub(super) struct KeyServer {
    url: SecretUrl,
    uri: Uri,
    client: HttpClient,
    /// It is held during a fetch, so that there is one at a time.
    fetches: Arc<Mutex<FetchRecord>>,
}

struct FetchRecord {
    /// When the last fetch began, if it succeeded.
    fetched_at: Option<Instant>,
    /// When the last one ended, if it failed.
    failed_at: Option<Instant>,
    /// When logins will have their whole burst again.
    rested_at: Instant,
}

impl KeyServer {
    pub(super) fn new(url: &SecretUrl) -> Result<Self, FileError> {
        let (client, uri) = client_for("auth.jwt.jwks_url", url, TIMEOUT)?;
        Ok(Self {
            url: url.clone(),
            uri,
            client,
            fetches: Arc::new(Mutex::new(FetchRecord {
                fetched_at: None,
                failed_at: None,
                rested_at: Instant::now(),
            })),
        })
    }

    pub(super) async fn keep_fresh(&self, keys: &RwLock<Arc<Keys>>) {
        loop {
            let outcome = self.fetch(&mut *self.fetches.lock().await, keys).await;
            sleep(outcome.map_or(RETRY_INTERVAL, |()| REFRESH_INTERVAL)).await;
        }
    }

    /// Succeeds once `keys` are no older than this call. Logins that wait together share a fetch.
    pub(super) async fn fetch_now(
        self: &Arc<Self>,
        keys: &Arc<RwLock<Arc<Keys>>>,
    ) -> Result<(), LoginError> {
        let asked_at = Some(Instant::now());
        let mut fetches = self.fetches.clone().lock_owned().await;
        let now = Instant::now();
        let rested_at = fetches.rested_at.max(now) + RETRY_INTERVAL;
        if fetches.fetched_at > asked_at {
            Ok(())
        } else if fetches.failed_at > asked_at {
            Err(NO_KEYS)
        } else if rested_at > now + RETRY_INTERVAL * BURST {
            Err(fetches.failed_at.map_or(TOO_SOON, |_| NO_KEYS))
        } else {
            fetches.rested_at = rested_at;
            // It has its own task, or logins that give up would spend every turn and fetch nothing.
            let (server, keys) = (self.clone(), keys.clone());
            let fetch = tokio::spawn(async move { server.fetch(&mut fetches, &keys).await });
            fetch.await.unwrap_or(Err(NO_KEYS))
        }
    }

    async fn fetch(
        &self,
        fetches: &mut FetchRecord,
        keys: &RwLock<Arc<Keys>>,
    ) -> Result<(), LoginError> {
        let (began_at, server) = (Instant::now(), &self.url);
        let fetched = match self.client.get(&self.uri).await {
            Err(error) => Err(error.to_string()),
            Ok(answer) if answer.status() != StatusCode::OK => {
                Err(format!("it answered {}", answer.status()))
            }
            Ok(answer) => Keys::parse_set(answer.body()).map_err(String::from),
        };
        match fetched {
            Ok(fresh) => {
                *keys.write() = Arc::new(fresh);
                if fetches.fetched_at.is_none() {
                    info!(%server, "fetched the keys for tokens");
                }
                (fetches.fetched_at, fetches.failed_at) = (Some(began_at), None);
                Ok(())
            }
            Err(cause) => {
                if fetches.failed_at.is_none() {
                    warn!(%server, %cause, "cannot fetch the keys for tokens, so any old ones stay");
                }
                (fetches.fetched_at, fetches.failed_at) = (None, Some(Instant::now()));
                Err(NO_KEYS)
            }
        }
    }
}
