//! What logins need from the core, and the hashing of new passwords outside the lock.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{Mutex, Semaphore};
use tokio::task::spawn_blocking;

use super::Runtime;
use crate::auth::{
    HashedPassword, Identity, LoginError, StoredUser, UserDirectory, hash_concurrency,
};
use crate::broker::{ConnectionKey, PasswordJob};

pub struct UserTasks {
    /// One permit for each new password that may be hashed at once.
    hashers: Arc<Semaphore>,
    /// When the last barrier that came back was proposed. It is held while one is on its way, so
    /// however many logins there are, the stream has one from this node at a time.
    last_barrier: Mutex<Option<Instant>>,
}

impl Default for UserTasks {
    fn default() -> Self {
        Self {
            hashers: Arc::new(Semaphore::new(hash_concurrency())),
            last_barrier: Mutex::default(),
        }
    }
}

impl UserDirectory for Runtime {
    fn has_stored_users(&self) -> bool {
        self.lock().core.has_stored_users()
    }

    async fn find(&self, name: &str) -> Result<Option<Arc<StoredUser>>, LoginError> {
        let (is_replicated, user) = {
            let core = &self.lock().core;
            (core.is_replicated(), core.stored_user(name))
        };
        if !is_replicated {
            return Ok(user);
        }
        // Another node may have acknowledged a change that this one has yet to apply.
        let asked_at = Some(Instant::now());
        let mut last_barrier = self.0.user_tasks.last_barrier.lock().await;
        if *last_barrier <= asked_at {
            let proposed_at = Instant::now();
            if !self.pass_barrier().await {
                let why = "the node is not in touch with the cluster";
                return Err(LoginError::Unavailable(why));
            }
            *last_barrier = Some(proposed_at);
        }
        Ok(self.lock().core.stored_user(name))
    }
}

impl Runtime {
    /// Says why a login is not let in. A connection or a request is checked by the core anyway.
    pub fn admit(&self, identity: &Identity) -> Result<(), &'static str> {
        self.lock().core.admit(identity)
    }

    /// Hashes the password of a request from outside MQTT, if it sets one.
    pub(super) async fn hash_for_call(
        &self,
        identity: &Identity,
        op: &str,
        payload: &[u8],
    ) -> Option<HashedPassword> {
        let password = self.lock().core.password_to_hash(identity, op, payload)?;
        (self.run_hash(password.is_slow(), move || password.hash())).await
    }

    pub(super) fn spawn_password_job(&self, key: ConnectionKey, job: PasswordJob) {
        let runtime = self.clone();
        tokio::spawn(async move {
            runtime.run_hash(job.is_slow(), || job.run()).await;
            runtime.lock().core.resume(key);
        });
    }

    /// Returns `None` only if tokio is shutting down.
    async fn run_hash<T: Send + 'static>(
        &self,
        is_slow: bool,
        hash: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        if !is_slow {
            return Some(hash());
        }
        let permit = self.0.user_tasks.hashers.clone().acquire_owned().await;
        // The thread holds the permit, because a hash goes on after its caller has gone.
        let hashing = spawn_blocking(move || (hash(), permit).0);
        hashing.await.ok()
    }
}
