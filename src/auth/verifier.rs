//! Checking a password against its hash, without holding up anything else.

use std::net::IpAddr;
use std::num::NonZero;
use std::sync::Arc;

use aws_lc_rs::hmac;
use dashmap::{DashMap, DashSet};
use subtle::ConstantTimeEq;

use super::queue::LoginQueue;
use super::{LoginError, PasswordHash};

/// All recent failures are forgotten once there are this many.
const MAX_RECENT_FAILURES: usize = 1 << 16;
/// All right passwords are forgotten once there are this many.
const MAX_VERIFIED: usize = 1 << 20;

pub(super) struct PasswordVerifier {
    /// For each user who has logged in, a keyed digest of their hash and the password that matched.
    verified: Arc<DashMap<Arc<str>, hmac::Tag>>,
    proof_key: hmac::Key,
    /// The addresses that recently gave a user's password wrongly. They queue for a hash even with
    /// the right password, or a guesser could tell a miss by the delay and need never wait.
    recent_failures: DashSet<(IpAddr, Arc<str>)>,
    hashers: LoginQueue,
}

/// How many slow hashes may run at once for one purpose.
pub(crate) fn hash_concurrency() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    cores.div_ceil(2).min(8)
}

impl PasswordVerifier {
    pub(super) fn new() -> Self {
        Self {
            verified: Arc::default(),
            proof_key: hmac::Key::new(hmac::HMAC_SHA256, &crate::random::bytes::<32>()),
            recent_failures: DashSet::new(),
            hashers: LoginQueue::new(hash_concurrency()),
        }
    }

    pub(super) fn forget(&self, has_left: impl Fn(&str) -> bool) {
        self.verified.retain(|user, _| !has_left(user));
    }

    /// Whether the password is right. A `user` of `None` costs the same work, and always fails.
    pub(super) async fn verify(
        &self,
        user: Option<&Arc<str>>,
        hash: &Arc<PasswordHash>,
        password: &[u8],
        from: IpAddr,
    ) -> Result<bool, LoginError> {
        let attempt = LoginAttempt::new(user, hash, password, &self.proof_key);
        Ok(self.check_cache_at_once(&attempt, from)
            || Box::pin(self.hash_in_turn(attempt, from)).await?)
    }

    fn check_cache_at_once(&self, attempt: &LoginAttempt, from: IpAddr) -> bool {
        let user = attempt.user.as_ref();
        let Some(user) = user.filter(|&user| self.verified.contains_key(user)) else {
            return false;
        };
        let failure = (from, Arc::clone(user));
        if self.recent_failures.contains(&failure) {
            return false;
        }
        let is_recalled = attempt.is_in(&self.verified);
        if !is_recalled {
            if self.recent_failures.len() >= MAX_RECENT_FAILURES {
                self.recent_failures.clear();
            }
            self.recent_failures.insert(failure);
        }
        is_recalled
    }

    async fn hash_in_turn(&self, attempt: LoginAttempt, from: IpAddr) -> Result<bool, LoginError> {
        let (verified, user) = (Arc::clone(&self.verified), attempt.user.clone());
        // Another client with the same login may have verified it while this one waited.
        let hash = move || attempt.is_in(&verified) || attempt.verify(&verified);
        let is_right = self.hashers.run_on_thread(from, hash).await?;
        if let Some(user) = user.filter(|_| is_right) {
            self.recent_failures.remove(&(from, user));
        }
        Ok(is_right)
    }
}

/// One password, to be tried against one hash.
struct LoginAttempt {
    user: Option<Arc<str>>,
    hash: Arc<PasswordHash>,
    password: Vec<u8>,
    proof: hmac::Tag,
}

impl LoginAttempt {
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

    fn is_in(&self, verified: &DashMap<Arc<str>, hmac::Tag>) -> bool {
        let earlier = self.user.as_ref().and_then(|user| verified.get(user));
        earlier.is_some_and(|it| it.value().as_ref().ct_eq(self.proof.as_ref()).into())
    }

    fn verify(self, verified: &DashMap<Arc<str>, hmac::Tag>) -> bool {
        let is_right = self.hash.verify(&self.password);
        let Some(user) = self.user.filter(|_| is_right) else {
            return false;
        };
        if verified.len() >= MAX_VERIFIED {
            verified.clear();
        }
        verified.insert(user, self.proof);
        true
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::task::JoinSet;

    use super::*;

    /// Makes a verifier that has no permit to hash.
    fn stalled_verifier() -> Arc<PasswordVerifier> {
        let hashers = LoginQueue::new(1);
        hashers.permits.forget_permits(1);
        Arc::new(PasswordVerifier {
            hashers,
            ..PasswordVerifier::new()
        })
    }

    /// Tries a password for ann, whose password is `right`.
    async fn log_in(verifier: &PasswordVerifier, host: u8, password: &str) -> bool {
        static HASH: std::sync::LazyLock<Arc<PasswordHash>> = std::sync::LazyLock::new(|| {
            let text = PasswordHash::create(b"right", NonZero::<u32>::MIN);
            Arc::new(text.parse().unwrap())
        });
        let (ann, from) = ("ann".into(), [192, 0, 2, host].into());
        (verifier
            .verify(Some(&ann), &HASH, password.as_bytes(), from)
            .await)
            .unwrap()
    }

    #[tokio::test]
    async fn a_remembered_password_cannot_be_guessed_at_without_waiting_for_hashes() {
        let verifier = stalled_verifier();
        let is_answered_at_once =
            |host, password| log_in(&verifier, host, password).now_or_never().is_some();
        verifier.hashers.permits.add_permits(1);
        assert!(log_in(&verifier, 1, "right").await);

        let busy = verifier.hashers.permits.acquire().await;
        assert!(is_answered_at_once(2, "right"));
        assert!(!is_answered_at_once(2, "wrong"));
        assert!(!is_answered_at_once(2, "right"));
        assert!(is_answered_at_once(1, "right"));
        drop(busy);

        assert!(log_in(&verifier, 2, "right").await);
        let _busy = verifier.hashers.permits.acquire().await;
        assert!(is_answered_at_once(2, "right"));
    }

    #[tokio::test]
    async fn a_flood_from_one_address_does_not_keep_another_waiting() {
        let verifier = stalled_verifier();
        let mut logins = JoinSet::new();
        for (host, password) in std::iter::repeat_n((1, "wrong"), 30).chain([(2, "right")]) {
            let verifier = Arc::clone(&verifier);
            logins.spawn(async move { log_in(&verifier, host, password).await });
        }
        while verifier.hashers.by_address.len() < 2 {
            tokio::task::yield_now().await;
        }
        verifier.hashers.permits.add_permits(1);

        for _ in 0..3 {
            logins.join_next().await.unwrap().unwrap();
        }
        assert!(verifier.verified.contains_key("ann"));
        logins.join_all().await;
        assert!(verifier.hashers.by_address.is_empty());
    }
}
