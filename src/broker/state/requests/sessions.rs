//! The `session/*` requests that change something.

use super::Caller;
use super::caller::check_admin;
use crate::api::{Deleted, Disconnected, Reply, excerpt};
use crate::broker::state::disconnect::FollowUp;
use crate::broker::state::{
    ConsumerKey, Context, DisconnectCause, Filter, Reveals, SessionKey, State, SubscriptionOptions,
    is_ended,
};
use crate::mqtt::{QoS, Reason};
use crate::store::{Code, Result};

impl State {
    /// Finds the session that a request names, or else the caller's own, if the caller may see it.
    pub fn session_named(&self, caller: &Caller, client_id: Option<&str>) -> Result<SessionKey> {
        let own = caller.client_id();
        let client_id = (client_id.or(own))
            .ok_or_else(|| Code::BadRequest.because("clientId is required over HTTP"))?;
        let key = self
            .clients
            .get(client_id)
            .copied()
            .filter(|_| !is_ended(client_id));
        // A will can outlive its session, and the client id may be another user's by then.
        let is_foreign = |key| {
            !(self.rules.policy).may_claim(&self.sessions[key].identity, caller.rights.identity())
        };
        if own != Some(client_id) || key.is_some_and(is_foreign) {
            check_admin(&caller.rights, "another client's session")?;
        }
        key.ok_or_else(|| {
            Code::NotFound.because(format!("there is no session {:?}", excerpt(client_id)))
        })
    }

    pub(super) fn seek_for(
        &mut self,
        cx: &mut Context<'_>,
        caller: &Caller,
        client_id: Option<&str>,
        filter: &str,
        from: &str,
        qos: QoS,
    ) -> Result<(ConsumerKey, bool)> {
        let filter = Filter {
            from: Some(from),
            ..Filter::parse(filter)?
        };
        let mut member = None;
        if filter.group.is_some() {
            check_admin(&caller.rights, "seeking a group")?;
            // The cursor is the whole group's, and the admin who moves it does not mean to join.
            let group = self
                .groups
                .get(&filter.name())
                .filter(|_| client_id.is_none());
            if let Some(&group) = group.filter(|&&it| self.consumers[it].standing.is_some()) {
                return self.seek_group(cx, group, from).map(|()| (group, false));
            }
            member = group.and_then(|&it| Some(self.consumers[it].members.first()?.0));
            if member.is_none() && client_id.or(caller.client_id()).is_none() {
                let why = format!("there is no group {:?}", excerpt(&filter.name()));
                return Err(Code::NotFound.because(why));
            }
        }
        let key = member.map_or_else(|| self.session_named(caller, client_id), Ok)?;
        Ok(self.seek(cx, key, &filter, SubscriptionOptions::new(qos.into(), None))?)
    }

    pub(super) fn delete_session(&mut self, cx: &mut Context<'_>, caller: Caller, client_id: &str) {
        let Some(&key) = self.clients.get(client_id).filter(|_| !is_ended(client_id)) else {
            let reply = Reply::success(&Deleted { deleted: false });
            return self.reply(cx, caller, reply, Reveals::Everything);
        };
        self.evict(
            cx,
            key,
            Reason::ADMINISTRATIVE_ACTION,
            "an admin deleted the session",
        );
        let reply = Reply::success(&Deleted { deleted: true });
        self.follow_ups
            .push(FollowUp::Answer(Box::new((caller, reply))));
    }

    pub(super) fn disconnect_session(
        &mut self,
        cx: &mut Context<'_>,
        caller: Caller,
        client_id: &str,
    ) {
        let key = self.clients.get(client_id).copied();
        let Some(key) = key.filter(|&it| self.sessions[it].link.is_some()) else {
            let reply = Reply::success(&Disconnected {
                disconnected: false,
            });
            return self.reply(cx, caller, reply, Reveals::Everything);
        };
        let reason = (
            Reason::ADMINISTRATIVE_ACTION,
            "an admin disconnected the client",
        );
        self.disconnect(cx, key, DisconnectCause::Kicked, Some(reason));
        let reply = Reply::success(&Disconnected { disconnected: true });
        self.follow_ups
            .push(FollowUp::Answer(Box::new((caller, reply))));
    }
}
