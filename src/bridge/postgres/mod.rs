//! The PostgreSQL target: each batch is one COPY, which commits together with the bridge's position.

mod jsonb;
mod tables;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout, timeout_at};
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::batch::{ANSWER_TIMEOUT, BatchSize};
use super::{BridgeLink, LinkFault, Parcel, PeerMemory, Target, Verdict};
use crate::client::tls::TlsPaths;
use crate::config::{BridgeConfig, SecretUrl, postgres_settings};
use tables::{TableError, Tables};

const MAX_ROWS: usize = 1 << 16;
/// A batch takes no further parcel once its messages have this size.
const MAX_BYTES: usize = 4 << 20;
/// A parcel of this size suggests a backlog, so the next is waited for, up to this long in all.
const FULL_PARCEL_BYTES: usize = 32 << 10;
const GATHERING_TIME: Duration = Duration::from_millis(20);

pub struct PostgresTarget {
    config: Arc<BridgeConfig>,
    table: String,
}

async fn within<T, E: Into<TableError>>(
    deadline: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, TableError> {
    let outcome = timeout(deadline, work)
        .await
        .or(Err(TableError::Timeout(deadline)))?;
    outcome.map_err(Into::into)
}

impl Target for PostgresTarget {
    async fn run(&mut self, link: &mut BridgeLink) -> Result<Infallible, LinkFault> {
        let tls = MakeRustlsConnect::new(
            TlsPaths::from(&self.config.tls)
                .load()
                .map_err(LinkFault::new)?,
        );
        let mut faults = Vec::new();
        for url in &self.config.urls {
            let settings = self.settings_for(url)?;
            let deadline = settings
                .get_connect_timeout()
                .copied()
                .unwrap_or(ANSWER_TIMEOUT);
            let at_url = |error: TableError| format!("{url}: {error}");
            match within(deadline, settings.connect(tls.clone())).await {
                Err(error) => faults.push(at_url(error)),
                // The connection is a future that moves the client's bytes. It knows best why it has ended.
                Ok((client, connection)) => {
                    let error = tokio::select! {
                        biased;
                        ended = connection => ended.err().map(|it| at_url(it.into())),
                        Err(fault) = self.carry(link, client, deadline) => Some(format!("{url}: {}", fault.why)),
                    };
                    return Err(LinkFault::new(
                        error.unwrap_or_else(|| format!("{url}: the connection has ended")),
                    ));
                }
            }
        }
        Err(LinkFault::new(faults.join("; ")))
    }
}

impl PostgresTarget {
    pub fn new(config: Arc<BridgeConfig>, table: String) -> Self {
        Self { config, table }
    }

    fn settings_for(&self, url: &SecretUrl) -> Result<Config, LinkFault> {
        let mut settings = postgres_settings(url, &self.config.tls).map_err(LinkFault::new)?;
        if let Some(user) = &self.config.user {
            settings.user(user);
        }
        if let Some(password) = self.config.read_password().map_err(LinkFault::new)? {
            settings.password(password.expose());
        }
        Ok(settings)
    }

    async fn carry(
        &self,
        link: &mut BridgeLink,
        client: Client,
        deadline: Duration,
    ) -> Result<Infallible, LinkFault> {
        let (source, name) = (link.broker().to_string(), link.name().to_owned());
        let opening = Tables::open(client, &self.table, source, name, deadline / 2);
        let mut tables = within(deadline, opening).await.map_err(LinkFault::new)?;
        link.connected(PeerMemory::Bookmark(tables.bookmark))
            .await?;
        let mut size = BatchSize::new(MAX_ROWS, deadline);
        loop {
            let Ok(first) = timeout(deadline, link.next(size.len())).await else {
                within(deadline, tables.ping())
                    .await
                    .map_err(LinkFault::new)?;
                continue;
            };
            let parcels = gather(link, first, size.len()).await;
            let (len, sent_at) = (parcels.iter().map(Parcel::len).sum(), Instant::now());
            match within(size.deadline(&parcels), tables.insert(&parcels)).await {
                Ok(()) => {
                    size.accepted(len, sent_at.elapsed());
                    link.settle(len, Verdict::Accepted);
                }
                Err(error) if error.is_of_data() => {
                    within(deadline, tables.roll_back())
                        .await
                        .map_err(LinkFault::new)?;
                    link.settle(len, Verdict::Refused(error.to_string()));
                }
                // It may have committed. The next connection reads the position, and so finds out.
                Err(error) => return Err(LinkFault::new(error)),
            }
        }
    }
}

/// Adds what follows a parcel, since a commit costs as much as thousands of rows.
async fn gather(link: &mut BridgeLink, first: Parcel, most: usize) -> Vec<Parcel> {
    let until = Instant::now() + GATHERING_TIME;
    let (mut parcels, mut next, mut len, mut bytes) = (Vec::new(), Some(first), 0, 0);
    while let Some(parcel) = next.take() {
        let size: usize = parcel
            .iter()
            .map(|it| it.topic.len() + it.payload.len())
            .sum();
        (len, bytes) = (len + parcel.len(), bytes + size);
        if len < most && bytes < MAX_BYTES && size >= FULL_PARCEL_BYTES {
            next = timeout_at(until, link.next(most - len)).await.ok();
        }
        parcels.push(parcel);
    }
    parcels
}
