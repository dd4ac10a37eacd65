//! Checking a name and a password, without holding up anything else.

use std::net::IpAddr;
use std::num::NonZero;
use std::sync::Arc;

use aws_lc_rs::error::Unspecified;
use aws_lc_rs::hmac;
use aws_lc_rs::rand::SystemRandom;
use dashmap::{DashMap, DashSet};
use parking_lot::RwLock;
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;

use super::{Identity, PasswordHash, Policy};

/// All recent failures are forgotten once there are this many.
const MAX_RECENT_FAILURES: usize = 1 << 16;

/// What a client presents. An empty name counts as none, since many devices cannot omit it.
#[derive(Clone, Copy)]
pub(crate) struct Credentials<'a> {
    pub user: &'a str,
    pub password: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LoginError {
    NameRequired,
    WrongPassword,
}

impl LoginError {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::NameRequired => "a user name and a password are required",
            Self::WrongPassword => "wrong user name or password",
        }
    }
}

pub(crate) struct Authenticator {
    policy: RwLock<Arc<Policy>>,
    /// For each user who has logged in, a keyed digest of their entry and the password that matched
    /// it. It holds at most one for each line of the password file.
    verified: Arc<DashMap<Arc<str>, hmac::Tag>>,
    proof_key: hmac::Key,
    /// The addresses that recently gave a user's password wrongly. They queue for a hash even with
    /// the right password, or a guesser could tell a miss by the delay and need never wait.
    recent_failures: DashSet<(IpAddr, Arc<str>)>,
    /// One permit for each hash that may run at once.
    hashers: Arc<Semaphore>,
    /// A queue for each address with a login waiting, ahead of the common queue. So addresses take
    /// turns, and a flood from one delays the others by a few hashes at most.
    queues: DashMap<IpAddr, Arc<Semaphore>>,
    concurrency: usize,
}

impl Authenticator {
    /// Fails only if the system has no source of randomness.
    pub(crate) fn new(policy: Arc<Policy>) -> Result<Self, Unspecified> {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let concurrency = cores.div_ceil(2).min(8);
        Ok(Self {
            policy: RwLock::new(policy),
            verified: Arc::default(),
            proof_key: hmac::Key::generate(hmac::HMAC_SHA256, &SystemRandom::new())?,
            recent_failures: DashSet::new(),
            hashers: Arc::new(Semaphore::new(concurrency)),
            queues: DashMap::new(),
            concurrency,
        })
    }

    pub(crate) fn policy(&self) -> Arc<Policy> {
        Arc::clone(&self.policy.read())
    }

    pub(crate) fn set_policy(&self, policy: Arc<Policy>) {
        let passwords = policy.passwords();
        self.verified
            .retain(|user, _| passwords.is_some_and(|file| file.get(user).is_some()));
        *self.policy.write() = policy;
    }

    /// Finds whose credentials these are. It may queue for a hash, so set a deadline.
    pub(crate) async fn log_in(
        &self,
        Credentials { user, password }: Credentials<'_>,
        from: IpAddr,
    ) -> Result<Identity, LoginError> {
        let policy = self.policy();
        // With no password file a name cannot be checked, so it is not believed.
        let Some(passwords) = policy.passwords().filter(|_| !user.is_empty()) else {
            return policy.anonymous_identity().ok_or(LoginError::NameRequired);
        };
        let known = passwords.get(user);
        let hash = known.map_or_else(|| passwords.decoy(user), |(_, hash)| Some(hash));
        let attempt = Attempt::new(
            known.map(|(name, _)| name),
            hash.ok_or(LoginError::WrongPassword)?,
            password,
            &self.proof_key,
        );
        let verified = match self.check_cache_at_once(&attempt, from) {
            Some(name) => Some(name),
            None => Box::pin(self.hash_in_turn(attempt, from)).await,
        };
        verified
            .map(Identity::Password)
            .ok_or(LoginError::WrongPassword)
    }

    fn check_cache_at_once(&self, attempt: &Attempt, from: IpAddr) -> Option<Arc<str>> {
        let user = attempt.user.as_ref();
        let user = user.filter(|&user| self.verified.contains_key(user))?;
        let failure = (from, Arc::clone(user));
        if self.recent_failures.contains(&failure) {
            return None;
        }
        let recalled = attempt.check_cache(&self.verified);
        if recalled.is_none() {
            if self.recent_failures.len() >= MAX_RECENT_FAILURES {
                self.recent_failures.clear();
            }
            self.recent_failures.insert(failure);
        }
        recalled
    }

    async fn hash_in_turn(&self, attempt: Attempt, from: IpAddr) -> Option<Arc<str>> {
        let place = QueuedLogin::take(self, from);
        let _turn = place.queue.as_ref()?.acquire().await.ok()?;
        let hasher = Arc::clone(&self.hashers).acquire_owned().await.ok()?;
        let verified = Arc::clone(&self.verified);
        let hashing = tokio::task::spawn_blocking(move || {
            // The thread holds the permit, because a hash goes on after its client has given up.
            let _hasher = hasher;
            // Another client with the same login may have verified it while this one waited.
            attempt
                .check_cache(&verified)
                .or_else(|| attempt.verify(&verified))
        });
        let user = hashing.await.ok()??;
        self.recent_failures.remove(&(from, Arc::clone(&user)));
        Some(user)
    }
}

/// One password, to be tried against one entry.
struct Attempt {
    /// The user, or `None` for an unknown one, who costs the same work and always fails.
    user: Option<Arc<str>>,
    hash: Arc<PasswordHash>,
    password: Vec<u8>,
    proof: hmac::Tag,
}

impl Attempt {
    fn new(
        user: Option<&Arc<str>>,
        hash: &Arc<PasswordHash>,
        password: &[u8],
        key: &hmac::Key,
    ) -> Self {
        let mut proof = hmac::Context::with_key(key);
        proof.update(hash.digest());
        proof.update(password);
        Self {
            user: user.cloned(),
            hash: Arc::clone(hash),
            password: password.to_vec(),
            proof: proof.sign(),
        }
    }

    fn check_cache(&self, verified: &DashMap<Arc<str>, hmac::Tag>) -> Option<Arc<str>> {
        let earlier = verified.get(self.user.as_ref()?)?;
        let is_same = earlier.value().as_ref().ct_eq(self.proof.as_ref());
        bool::from(is_same).then(|| Arc::clone(earlier.key()))
    }

    fn verify(self, verified: &DashMap<Arc<str>, hmac::Tag>) -> Option<Arc<str>> {
        let is_right = self.hash.verify(&self.password);
        let user = self.user.filter(|_| is_right)?;
        verified.insert(Arc::clone(&user), self.proof);
        Some(user)
    }
}

/// A login in its address's queue. The queue is removed with its last login.
struct QueuedLogin<'a> {
    queues: &'a DashMap<IpAddr, Arc<Semaphore>>,
    address: IpAddr,
    queue: Option<Arc<Semaphore>>,
}

impl<'a> QueuedLogin<'a> {
    fn take(authenticator: &'a Authenticator, address: IpAddr) -> Self {
        let queues = &authenticator.queues;
        let new_queue = || Arc::new(Semaphore::new(authenticator.concurrency));
        let queue = Arc::clone(&queues.entry(address).or_insert_with(new_queue));
        Self {
            queues,
            address,
            queue: Some(queue),
        }
    }
}

impl Drop for QueuedLogin<'_> {
    fn drop(&mut self) {
        self.queue = None;
        self.queues
            .remove_if(&self.address, |_, queue| Arc::strong_count(queue) == 1);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::task::JoinSet;

    use super::*;

    /// Makes an authenticator that knows ann's password, `right`, and has no permit to hash.
    fn stalled_authenticator() -> Arc<Authenticator> {
        let file = tempfile::NamedTempFile::new().unwrap();
        let hash = PasswordHash::create(b"right", NonZero::<u32>::MIN).unwrap();
        std::fs::write(&file, format!("ann:{hash}")).unwrap();
        let mut policy = Policy::default();
        policy.read_passwords(file.path()).unwrap();
        Arc::new(Authenticator {
            hashers: Arc::new(Semaphore::new(0)),
            concurrency: 1,
            ..Authenticator::new(Arc::new(policy)).unwrap()
        })
    }

    #[tokio::test]
    async fn a_remembered_password_cannot_be_guessed_at_without_waiting_for_hashes() {
        let authenticator = stalled_authenticator();
        let log_in = |host: u8, password: &'static str| {
            let (user, password) = ("ann", password.as_bytes());
            authenticator.log_in(Credentials { user, password }, [192, 0, 2, host].into())
        };
        let is_answered_at_once = |host, password| log_in(host, password).now_or_never().is_some();
        authenticator.hashers.add_permits(1);
        log_in(1, "right").await.unwrap();

        let busy = authenticator.hashers.acquire().await;
        assert!(is_answered_at_once(2, "right"));
        assert!(!is_answered_at_once(2, "wrong"));
        assert!(!is_answered_at_once(2, "right"));
        assert!(is_answered_at_once(1, "right"));
        drop(busy);

        log_in(2, "right").await.unwrap();
        let _busy = authenticator.hashers.acquire().await;
        assert!(is_answered_at_once(2, "right"));
    }

    #[tokio::test]
    async fn a_flood_from_one_address_does_not_keep_another_waiting() {
        let authenticator = stalled_authenticator();
        let mut logins = JoinSet::new();
        let flood = std::iter::repeat_n(([192, 0, 2, 1], "wrong"), 30);
        for (address, password) in flood.chain([([192, 0, 2, 2], "right")]) {
            let authenticator = Arc::clone(&authenticator);
            let (user, password) = ("ann", password.as_bytes());
            let presented = Credentials { user, password };
            logins.spawn(async move { authenticator.log_in(presented, address.into()).await });
        }
        while authenticator.queues.len() < 2 {
            tokio::task::yield_now().await;
        }
        authenticator.hashers.add_permits(1);

        for _ in 0..3 {
            logins.join_next().await.unwrap().unwrap().ok();
        }
        assert!(authenticator.verified.contains_key("ann"));
        logins.join_all().await;
        assert!(authenticator.queues.is_empty());
    }
}
