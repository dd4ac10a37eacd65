//! Finding out who a client is, from what it presents.
//!
//! Exactly one source judges a login, and its refusal is final. A name that has a password here is
//! checked against that. Otherwise a token is checked against its keys, and the rest go to the
//! login service.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::RwLock;

use super::service::LoginService;
use super::token::{Token, TokenVerifier};
use super::verifier::PasswordVerifier;
use super::{Identity, PasswordHash, Policy, StoredUser};
use crate::config::{Auth, FileError};

/// What a client presents. An empty name counts as none, since many devices cannot omit it.
#[derive(Clone, Copy)]
pub(crate) struct Credentials<'a> {
    pub user: &'a str,
    pub password: &'a [u8],
    /// It is empty over HTTP.
    pub client_id: &'a str,
}

/// Where a login comes from.
#[derive(Clone, Copy)]
pub(crate) struct LoginOrigin {
    pub address: IpAddr,
    /// What the address counts as in queues, which for IPv6 is its network.
    pub network: IpAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LoginError {
    NameRequired,
    WrongPassword,
    BadToken(&'static str),
    /// The credentials could not be judged, and may well be right.
    Unavailable(&'static str),
}

impl LoginError {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::NameRequired => "a user name and a password are required",
            Self::WrongPassword => "wrong user name or password",
            Self::BadToken(why) | Self::Unavailable(why) => why,
        }
    }
}

/// Whoever has the stored users.
pub(crate) trait UserDirectory: Sync {
    fn has_stored_users(&self) -> bool;

    /// The record under this name, after every change that was acknowledged before the call.
    fn find(
        &self,
        name: &str,
    ) -> impl Future<Output = Result<Option<Arc<StoredUser>>, LoginError>> + Send;
}

/// `[auth.jwt]` and `[auth.http]`, with their files read.
#[derive(Default)]
pub(crate) struct ExternalSources {
    tokens: Option<TokenVerifier>,
    service: Option<LoginService>,
}

impl ExternalSources {
    pub(crate) fn load(auth: Option<&Auth>) -> Result<Self, FileError> {
        let (jwt, http) = auth.map_or((None, None), |it| (it.jwt.as_ref(), it.http.as_ref()));
        Ok(Self {
            tokens: jwt.map(TokenVerifier::load).transpose()?,
            service: http.map(LoginService::new).transpose()?,
        })
    }

    fn is_empty(&self) -> bool {
        self.tokens.is_none() && self.service.is_none()
    }
}

pub(crate) struct Authenticator {
    policy: RwLock<Arc<Policy>>,
    passwords: PasswordVerifier,
    external: ExternalSources,
    /// What an unknown name is hashed against, unless the password file has an entry to use.
    decoy: Arc<PasswordHash>,
}

impl Authenticator {
    pub(crate) fn new(policy: Arc<Policy>, external: ExternalSources) -> Self {
        Self {
            policy: RwLock::new(policy),
            passwords: PasswordVerifier::new(),
            external,
            decoy: Arc::new(PasswordHash::unmatchable()),
        }
    }

    pub(crate) fn policy(&self) -> Arc<Policy> {
        Arc::clone(&self.policy.read())
    }

    pub(crate) fn set_policy(&self, policy: Arc<Policy>) {
        let earlier = self.policy();
        (self.passwords).forget(|user| earlier.has_in_file(user) && !policy.has_in_file(user));
        *self.policy.write() = policy;
    }

    /// Whether the configuration has anything to check a password or a token against.
    pub(crate) fn checks_passwords(&self) -> bool {
        self.policy().passwords().is_some() || !self.external.is_empty()
    }

    /// Reads `key_file` or `secret_file` again, or changes nothing if it is broken.
    pub(crate) fn reload_token_keys(&self) -> Result<(), FileError> {
        (self.external.tokens.as_ref()).map_or(Ok(()), TokenVerifier::read_key_file)
    }

    /// Keeps the keys from `jwks_url` fresh, until it is cancelled.
    pub(crate) async fn refresh_token_keys(&self) {
        if let Some(tokens) = &self.external.tokens {
            tokens.refresh_keys().await;
        }
    }

    /// The user whom a client says that it is. Nothing has been checked.
    pub(crate) fn claimed_user<'a>(&self, presented: Credentials<'a>) -> Option<Cow<'a, str>> {
        let token = (self.external.tokens.as_ref()).zip(Token::parse(presented.password));
        match token {
            Some((tokens, token)) => tokens.claimed_user(&token).map(Cow::from),
            None => Some(presented.user.into()).filter(|_| !presented.user.is_empty()),
        }
    }

    /// Finds whose credentials these are. It may queue or call out, so set a deadline.
    pub(crate) async fn log_in(
        &self,
        presented: Credentials<'_>,
        from: LoginOrigin,
        users: &impl UserDirectory,
    ) -> Result<Identity, LoginError> {
        let (policy, Credentials { user, password, .. }) = (self.policy(), presented);
        if let Some((name, hash)) = policy.passwords().and_then(|file| file.get(user)) {
            let is_right = hash.is_quick() && hash.verify(password)
                || (self
                    .passwords
                    .verify(Some(name), hash, password, from.network))
                .await?;
            return (is_right.then(|| Identity::Password(name.clone())))
                .ok_or(LoginError::WrongPassword);
        }
        if policy.is_open() || user.is_empty() && (password.is_empty() || self.external.is_empty())
        {
            return policy.anonymous_identity().ok_or(LoginError::NameRequired);
        }
        // It is boxed, or every connection's task would have room for it.
        Box::pin(self.log_in_outside_file(&policy, presented, from, users)).await
    }

    async fn log_in_outside_file(
        &self,
        policy: &Policy,
        presented: Credentials<'_>,
        from: LoginOrigin,
        users: &impl UserDirectory,
    ) -> Result<Identity, LoginError> {
        let Credentials { user, password, .. } = presented;
        let record = match user {
            "" => None,
            name => users.find(name).await?,
        };
        let ExternalSources { tokens, service } = &self.external;
        if let Some(text) = record.as_ref().and_then(|it| it.password.as_deref()) {
            let hash: PasswordHash = text.parse().or(Err(LoginError::WrongPassword))?;
            if !hash.is_quick() {
                let (name, hash) = (user.into(), &Arc::new(hash));
                let verifying = (self.passwords).verify(Some(&name), hash, password, from.network);
                // The user may have been deleted and made anew while this login waited.
                let is_current = |now: Arc<StoredUser>| now.password.as_deref() == Some(text);
                let is_right = verifying.await? && users.find(user).await?.is_some_and(is_current);
                return (is_right.then_some(Identity::Stored(name)))
                    .ok_or(LoginError::WrongPassword);
            } else if hash.verify(password) {
                return Ok(Identity::Stored(user.into()));
            }
        } else if let Some((tokens, token)) = tokens.as_ref().zip(Token::parse(password)) {
            return tokens.verify(&token, from.network).await;
        } else if let Some(service) = service
            && !user.is_empty()
            && !policy.is_admin(user, record.as_deref())
        {
            return service.ask(presented, from).await;
        } else if let Some(anonymous) = policy.anonymous_identity()
            && !self.checks_passwords()
            && (password.is_empty() || !users.has_stored_users())
        {
            // The name cannot be checked, so it is not believed.
            return Ok(anonymous);
        }
        // An unknown name takes as long to refuse as a known one.
        let decoy = policy.passwords().and_then(|file| file.decoy(user));
        let decoy = decoy.unwrap_or(&self.decoy);
        (self.passwords.verify(None, decoy, password, from.network)).await?;
        Err(LoginError::WrongPassword)
    }
}
