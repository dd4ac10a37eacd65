//! Reading certificates, passwords and the ACL again, on request or when their files change, and
//! `[history]` and `[[bridge]]` on request.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use tracing::{error, info, warn};

use super::acceptor::{Acceptor, ServerContext};
use super::tls::ListenerTls;
use crate::auth::Policy;
use crate::bridge::BridgeSettings;
use crate::broker::SharedPart;
use crate::config::{Config, FileError, History};

/// Files are polled, since that also sees a swapped symlink and works on every file system. A
/// change counts once it has held still for this long, so a file is not read while half written.
const POLL_INTERVAL: Duration = Duration::from_millis(400);

/// The metadata that changes when a file is written, replaced or made readable, if the file exists.
type FileStamp = Option<[i128; 4]>;

/// Something that is loaded as a whole.
enum Subject {
    Passwords,
    Acl,
    /// The keys or the secret of `[auth.jwt]`.
    TokenKeys,
    /// The certificates of the listener with this index.
    Certificates(usize),
    /// Its revocation lists.
    Revocations(usize),
}

struct WatchedFiles {
    subject: Subject,
    files: Vec<PathBuf>,
    /// The files' stamps at the last attempt to load, so that a broken file is reported once.
    tried: Vec<FileStamp>,
    last_seen: Vec<FileStamp>,
}

impl WatchedFiles {
    fn new(subject: Subject, files: Vec<PathBuf>) -> Self {
        let tried = stamps(&files);
        Self {
            subject,
            files,
            last_seen: tried.clone(),
            tried,
        }
    }

    fn is_due(&mut self, was_asked: bool) -> bool {
        let now = stamps(&self.files);
        let is_due = was_asked || (now != self.tried && now == self.last_seen);
        if is_due {
            self.tried.clone_from(&now);
        }
        self.last_seen = now;
        is_due
    }

    /// Loads a changed file into `policy`, or into its listener.
    fn load(&self, policy: &mut Policy, acceptors: &[Arc<Acceptor>]) -> Result<(), FileError> {
        let tls = |index: usize| acceptors[index].tls.as_ref();
        match self.subject {
            Subject::Passwords => policy.read_passwords(&self.files[0]),
            Subject::Acl => policy.read_acl(&self.files[0]),
            Subject::TokenKeys => acceptors[0].context.authenticator.reload_token_keys(),
            Subject::Certificates(index) => {
                tls(index).map_or(Ok(()), ListenerTls::reload_certificates)
            }
            Subject::Revocations(index) => {
                tls(index).map_or(Ok(()), ListenerTls::reload_revocations)
            }
        }
    }
}

fn stamps(files: &[PathBuf]) -> Vec<FileStamp> {
    let stamp = |file: fs::Metadata| {
        let (inode, len) = (file.ino().into(), file.len().into());
        [inode, len, file.ctime().into(), file.ctime_nsec().into()]
    };
    let found = files.iter().map(|path| fs::metadata(path).ok());
    found.map(|file| file.map(stamp)).collect()
}

pub(crate) struct Reloader {
    watches: Vec<WatchedFiles>,
    /// The configuration file, and what it last said of history.
    config_file: Option<PathBuf>,
    history: History,
    /// It is there once the bridges have been started.
    pub(crate) bridges: Option<BridgeSettings>,
}

impl Reloader {
    /// Notes the files' stamps. Call it before they are first read, so that no change is missed.
    pub(crate) fn new(config: &Config) -> Self {
        let mut watches = Vec::new();
        if let Some(auth) = config.auth.clone() {
            let files = [
                (Subject::Passwords, auth.password_file),
                (Subject::Acl, auth.acl_file),
                (
                    Subject::TokenKeys,
                    auth.jwt.and_then(|it| it.key_file.or(it.secret_file)),
                ),
            ];
            let named = files.into_iter().filter_map(|(it, file)| Some((it, file?)));
            watches.extend(named.map(|(subject, file)| WatchedFiles::new(subject, vec![file])));
        }
        for (index, listener) in config.listeners.iter().enumerate() {
            if let Some(tls) = listener.tls.clone() {
                if let (Some(crl), Some(client_ca)) = (tls.crl, tls.client_ca.clone()) {
                    watches.push(WatchedFiles::new(
                        Subject::Revocations(index),
                        vec![crl, client_ca],
                    ));
                }
                let files = [tls.cert, tls.key]
                    .into_iter()
                    .chain(tls.chain)
                    .chain(tls.client_ca);
                watches.push(WatchedFiles::new(
                    Subject::Certificates(index),
                    files.collect(),
                ));
            }
        }
        Self {
            watches,
            config_file: config.source().map(Into::into),
            history: config.history.clone(),
            bridges: None,
        }
    }

    /// Reloads until `requests` is closed. `acceptors` are in the order of the listeners.
    pub(crate) fn run(
        mut self,
        context: &ServerContext,
        acceptors: &[Arc<Acceptor>],
        requests: &Receiver<()>,
    ) {
        let interval = match self.watches[..] {
            [] => Duration::MAX,
            _ => POLL_INTERVAL,
        };
        loop {
            match requests.recv_timeout(interval) {
                Ok(()) if self.watches.is_empty() && self.config_file.is_none() => {
                    info!("there are no files to reload")
                }
                Ok(()) => {
                    self.reload(context, acceptors, true);
                    self.reload_history(context);
                    self.reload_bridges(context);
                }
                Err(RecvTimeoutError::Timeout) => self.reload(context, acceptors, false),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// A mistake here can remove history, so it is read only on request, and never half saved.
    fn reload_history(&mut self, context: &ServerContext) {
        let Some(file) = self.config_file.as_deref() else {
            return;
        };
        let loaded = Config::from_file_and_environment(Some(file));
        match loaded.and_then(|it| it.check_history().map(|()| it.history)) {
            Err(cause) => error!(%cause, "cannot read [history] again, so it stays as it was"),
            Ok(history) if history == self.history => info!(?file, "[history] has not changed"),
            Ok(history) => {
                history.warn_of_idle_rules();
                context.runtime.set_history(history.clone());
                self.history = history;
                if takes_effect(context, SharedPart::History, file) {
                    info!(?file, "reloaded [history]");
                }
            }
        }
    }

    fn reload_bridges(&self, context: &ServerContext) {
        let Some((file, settings)) = self.config_file.as_deref().zip(self.bridges.as_ref()) else {
            return;
        };
        let loaded = Config::from_file_and_environment(Some(file));
        match loaded.and_then(|it| it.check_bridges().map(|()| it.bridges)) {
            Err(cause) => {
                error!(%cause, "cannot read [[bridge]] again, so the bridges stay as they were")
            }
            Ok(bridges) => {
                if settings.replace(bridges) && takes_effect(context, SharedPart::Bridges, file) {
                    info!(?file, "reloaded [[bridge]]");
                }
            }
        }
    }

    /// Reloads each subject separately, so that a broken ACL does not keep a removed user in.
    fn reload(&mut self, context: &ServerContext, acceptors: &[Arc<Acceptor>], was_asked: bool) {
        let (mut policy, mut acl) = (None, None);
        let mut loaded = BTreeSet::<&PathBuf>::new();
        for watch in &mut self.watches {
            if !watch.is_due(was_asked) {
                continue;
            }
            let before = policy
                .clone()
                .unwrap_or_else(|| context.authenticator.policy());
            let mut after = Policy::clone(&before);
            match watch.load(&mut after, acceptors) {
                Err(cause) => error!(%cause, "cannot reload, so the old file stays in force"),
                Ok(())
                    if matches!(
                        watch.subject,
                        Subject::Certificates(_) | Subject::Revocations(_) | Subject::TokenKeys
                    ) =>
                {
                    loaded.extend(&watch.files);
                }
                // The file was read in the middle of a write. It is read again once it holds still.
                Ok(()) if stamps(&watch.files) != watch.tried => {}
                Ok(()) => {
                    policy = Some(Arc::new(after));
                    match watch.subject {
                        Subject::Acl => acl = watch.files.first(),
                        _ => loaded.extend(&watch.files),
                    }
                }
            }
        }
        if let Some(policy) = policy {
            // The runtime is told first, or it would refuse a new user who had just logged in.
            context.runtime.set_policy(Arc::clone(&policy));
            context.authenticator.set_policy(policy);
        }
        loaded.extend(acl.filter(|file| takes_effect(context, SharedPart::Acl, file)));
        if !loaded.is_empty() {
            info!(files = ?loaded, "reloaded");
        }
    }
}

/// Whether a file that has been read is in force. In a cluster it may not be, and this logs why.
fn takes_effect(context: &ServerContext, part: SharedPart, file: &Path) -> bool {
    let outcome = context.runtime.await_reload(part);
    match outcome {
        Some(true) => {}
        Some(false) => error!(
            ?file,
            "cannot reload, so the cluster's settings stay in force: this node's were not the \
             cluster's before. Reload on a node whose are, or start this one with --apply-settings"
        ),
        None => warn!(
            ?file,
            "the file is not in force yet, and waits for the cluster"
        ),
    }
    outcome == Some(true)
}
