//! Whether a user is let in, and the end of a connection whose user no longer is.

use super::timers::Timer;
use super::{ConnectionKey, Delivery};
use crate::auth::Identity;
use crate::broker::state::{DisconnectCause, USER_DELETED, View};
use crate::mqtt::Reason;

const LOGIN_EXPIRED: &str = "the login has expired";

impl Delivery {
    /// Says why a login is not let in, by what only this node knows. The state judges the rest.
    pub fn admit_login(&self, view: &View<'_>, identity: &Identity) -> Result<(), &'static str> {
        match identity.expires_at() {
            Some(at) if at <= view.now.wall => Err(LOGIN_EXPIRED),
            _ => self.login_policy.admit_by_files(identity),
        }
    }

    /// Closes those of a user's connections that its new record shuts out, or all if it has none.
    pub(super) fn user_changed(&mut self, view: &View<'_>, name: &str, is_deleted: bool) {
        for session in view.users().sessions_of(name) {
            let why = match is_deleted {
                true => Some(USER_DELETED.1),
                false => view.admit_user(&view.sessions()[session].identity).err(),
            };
            if let Some((&key, why)) = self.attached.get(session).zip(why) {
                let cause = DisconnectCause::Removed;
                self.disconnect_for(view, key, cause, Reason::NOT_AUTHORIZED, why);
            }
        }
        self.review_requests_soon(view);
    }

    /// Has waiting requests judged again. Any that ends before its turn is judged then.
    pub(super) fn review_requests_soon(&mut self, view: &View<'_>) {
        if self.has_scripts() {
            self.review_scripts(view);
        }
        self.review_waits_soon();
    }

    /// The time that is left is measured on the broker's clock, which a step of the wall cannot move.
    pub(super) fn start_login_timer(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        identity: &Identity,
    ) {
        if let Some(at) = identity.expires_at() {
            let at = (view.now.clock).saturating_add(at.saturating_sub(view.now.wall));
            self.login_ends.insert(key, at);
            self.move_timer(Timer::Login(key), None, Some(at));
        }
    }

    pub(super) fn stop_login_timer(&mut self, key: ConnectionKey) {
        let at = self.login_ends.remove(&key);
        self.move_timer(Timer::Login(key), at, None);
    }

    /// The will is published as for any lost connection, and a durable session stays.
    pub(super) fn end_login(&mut self, view: &View<'_>, key: ConnectionKey) {
        let (cause, reason) = (DisconnectCause::Kicked, Reason::MAXIMUM_CONNECT_TIME);
        self.disconnect_for(view, key, cause, reason, LOGIN_EXPIRED);
    }
}
