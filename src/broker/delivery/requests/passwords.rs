//! Keeping the passwords of `user/set` on this node, and in its memory.
//!
//! A connection stops at such a request until its driver has made the hash. What is then ordered is
//! a scrubbed copy. A generated password waits here, and is added to the reply.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;

use crate::api::{ProposerNote, REQUEST_PREFIX, Reply, SET_USER, SensitiveRequest};
use crate::auth::{HashedPassword, Identity, NewPassword};
use crate::broker::delivery::{ConnectionKey, Delivery};
use crate::broker::state::{Publication, SessionKey, View};
use crate::mqtt::Publish;

/// There is an entry for each open connection that has sent a `user/set`.
pub type PasswordsByConnection = HashMap<ConnectionKey, NewPasswords>;

#[derive(Default)]
pub struct NewPasswords {
    /// The work for the request that the connection has stopped at, until its driver takes it.
    job: Option<PasswordJob>,
    hashed: Option<Arc<OnceLock<HashedPassword>>>,
    /// For each `user/set` that is on its way through the order, its generated password.
    unordered: VecDeque<Option<String>>,
    /// That of the one that is being applied.
    current: Option<String>,
}

/// A hash for the driver to make outside the lock. It then calls `Core::resume`.
pub struct PasswordJob {
    password: NewPassword,
    hashed: Arc<OnceLock<HashedPassword>>,
}

impl PasswordJob {
    pub fn is_slow(&self) -> bool {
        self.password.is_slow()
    }

    /// It does nothing once the connection has ended.
    pub fn run(self) {
        if Arc::strong_count(&self.hashed) > 1 {
            self.hashed.get_or_init(|| self.password.hash());
        }
    }
}

fn is_set_user(topic: &str) -> bool {
    topic.strip_prefix(REQUEST_PREFIX) == Some(SET_USER)
}

impl Delivery {
    /// What must be hashed before a request is proposed. One that is bound to fail needs nothing.
    pub fn password_to_hash(
        &self,
        view: &View<'_>,
        caller: &Identity,
        op: &str,
        payload: &[u8],
    ) -> Option<NewPassword> {
        let may_succeed = op == SET_USER
            && !view.rules().policy.is_open()
            && view.rights_of(caller, None).is_some_and(|it| it.is_admin());
        may_succeed.then(|| SensitiveRequest::of(op, payload)?.into_new_password())?
    }

    /// The payload to order in place of one that may hold a password.
    pub fn scrub(
        &self,
        caller: &Identity,
        op: &str,
        payload: &[u8],
        hash: Option<String>,
    ) -> Option<Vec<u8>> {
        let (request, policy) = (SensitiveRequest::of(op, payload)?, &self.login_policy);
        let user = request.user();
        let is_own = user.is_some() && user.as_deref() == caller.user();
        Some(request.scrub(&ProposerNote {
            hash,
            needs_stored_password:
                (user.as_ref()).is_some_and(|it| policy.needs_stored_password(it)),
            is_in_file: user.is_some_and(|it| policy.has_in_file(&it)),
            admins_in_file: if is_own {
                policy.admins_in_file()
            } else {
                Vec::new()
            },
        }))
    }

    /// Whether a connection must stop at this PUBLISH until its password has been hashed.
    #[inline]
    pub(in crate::broker::delivery) fn waits_for_hash(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        publish: &Publish<'_>,
    ) -> bool {
        self.topic_of(key, publish).is_some_and(is_set_user)
            && self.start_hash(view, key, publish.payload)
    }

    #[cold]
    fn start_hash(&mut self, view: &View<'_>, key: ConnectionKey, payload: &[u8]) -> bool {
        if let Some(hashed) = (self.requests.passwords.get(&key)).and_then(|it| it.hashed.as_ref())
        {
            return hashed.get().is_none();
        }
        let caller = &self.session_of(view, key).identity;
        let Some(password) = self.password_to_hash(view, caller, SET_USER, payload) else {
            return false;
        };
        let passwords = self.requests.passwords.entry(key).or_default();
        let hashed = passwords.hashed.insert(Arc::default()).clone();
        passwords.job = Some(PasswordJob { password, hashed });
        true
    }

    pub fn take_password_job(&mut self, key: ConnectionKey) -> Option<PasswordJob> {
        self.requests.passwords.get_mut(&key)?.job.take()
    }

    /// Has a connection offer its input again.
    pub fn resume(&mut self, key: ConnectionKey) {
        self.wake(key);
    }

    /// Scrubs a request that is about to be proposed. One that is refused is ordered too.
    pub fn scrub_publication(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        publication: &Publication<'_>,
    ) -> Option<Vec<u8>> {
        let (message, mut hash) = (&publication.message, None);
        let op = message.topic.strip_prefix(REQUEST_PREFIX)?;
        if op == SET_USER {
            let passwords = self.requests.passwords.entry(key).or_default();
            let hashed = passwords.hashed.take().and_then(|it| it.get().cloned());
            let generated = hashed.as_ref().and_then(|it| it.generated.clone());
            (passwords.unordered).extend(publication.refusal.is_none().then_some(generated));
            hash = hashed.map(|it| it.hash);
        }
        let caller = &self.session_of(view, key).identity;
        self.scrub(caller, op, message.payload, hash)
    }

    /// A session's requests are ordered as they were proposed, so the oldest password is this one's.
    pub(in crate::broker::delivery) fn ready_password(&mut self, session: SessionKey, topic: &str) {
        if is_set_user(topic)
            && let Some(key) = self.attached.get(session)
            && let Some(passwords) = self.requests.passwords.get_mut(key)
        {
            passwords.current = passwords.unordered.pop_front().flatten();
        }
    }

    /// Completes the reply to the `user/set` that is being applied.
    pub(super) fn add_password(&mut self, key: ConnectionKey, reply: Reply) -> Reply {
        let passwords = self.requests.passwords.get_mut(&key);
        reply.with_password(passwords.and_then(|it| it.current.take()))
    }
}
