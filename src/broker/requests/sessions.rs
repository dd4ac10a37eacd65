//! `session/*`.

use std::ops::Bound;

use super::asker::Asker;
use crate::api::{Reply, SessionOp, excerpt};
use crate::broker::Core;
use crate::broker::fetch::{Question, Requester};
use crate::broker::filter::Filter;
use crate::broker::keys::{FeedKey, SessionKey};
use crate::broker::terms::Wishes;
use crate::mqtt::{QoS, Reason};

use crate::store::{Code, ListPage, Paging, Result};

impl Core {
    pub(super) fn ask_sessions(&mut self, asker: Asker, op: SessionOp) {
        let reply = match op {
            SessionOp::Get { client_id } => {
                match self.session_named(&asker, client_id.as_deref()) {
                    Ok(key) => return self.get_session(key, asker),
                    Err(error) => Err(error),
                }
            }
            SessionOp::List(paging) => Ok(self.list_sessions(&paging)),
            SessionOp::Seek {
                client_id,
                filter,
                from,
                qos,
            } => match self.seek_for(&asker, client_id.as_deref(), &filter, &from, qos) {
                Ok(feed) => return self.answer_once_placed(feed, asker),
                Err(error) => Err(error),
            },
            SessionOp::Delete { client_id } => match self.clients.get(client_id.as_str()) {
                Some(&key) => return self.delete_session(key, asker),
                None => Ok(deleted(false)),
            },
        };
        let reply = reply.unwrap_or_else(Reply::from);
        self.store.count_effort(reply.size());
        self.reply(asker, reply, self.journal.ticket());
    }

    fn session_named(&self, asker: &Asker, client_id: Option<&str>) -> Result<SessionKey> {
        let own = asker.client_id();
        let client_id = client_id
            .or(own)
            .ok_or_else(|| Code::BadRequest.because("clientId is required over HTTP"))?;
        let key = self.clients.get(client_id).copied();
        // A will can outlive its session, and the client id may be another user's by then.
        let is_foreign = |key| {
            !self
                .policy
                .may_claim(&self.sessions[key].identity, asker.rights.identity())
        };
        if own != Some(client_id) || key.is_some_and(is_foreign) {
            asker.check_admin("another client's session")?;
        }
        key.ok_or_else(|| {
            Code::NotFound.because(format!("there is no session {:?}", excerpt(client_id)))
        })
    }

    fn list_sessions(&self, paging: &Paging) -> Reply {
        let start = paging
            .after
            .as_deref()
            .map_or(Bound::Unbounded, Bound::Excluded);
        let mut page = ListPage::new(paging.limit);
        for (_, &key) in self.clients.range::<str, _>((start, Bound::Unbounded)) {
            if !page.push(&self.describe(key).to_json(|_, _| {})) {
                break;
            }
        }
        Reply::success(|reply| {
            reply
                .raw("sessions", page.as_json())
                .put("more", page.has_more());
        })
    }

    fn seek_for(
        &mut self,
        asker: &Asker,
        client_id: Option<&str>,
        filter: &str,
        from: &str,
        qos: QoS,
    ) -> Result<FeedKey> {
        let filter = Filter {
            from: Some(from),
            ..Filter::parse(filter)?
        };
        let mut member = None;
        if filter.group.is_some() {
            asker.check_admin("seeking a group")?;
            // The cursor is the whole group's, and the admin who moves it does not mean to join.
            let group = self
                .groups
                .get(&filter.name())
                .filter(|_| client_id.is_none());
            member = group
                .and_then(|&feed| self.feeds[feed].members.first())
                .map(|&(member, _)| member);
            if member.is_none() && client_id.or(asker.client_id()).is_none() {
                let why = format!("there is no group {:?}", excerpt(&filter.name()));
                return Err(Code::NotFound.because(why));
            }
        }
        let key = member.map_or_else(|| self.session_named(asker, client_id), Ok)?;
        Ok(self.seek(key, &filter, Wishes::new(qos.into(), None))?)
    }

    /// Whoever has the reply finds the cursor in its place, and what lay before it let go.
    fn answer_once_placed(&mut self, feed: FeedKey, mut asker: Asker) {
        let can_wait =
            asker.is_listening() && self.requests.pending.check_room_for_read(&asker).is_ok();
        if !can_wait || !self.feeds[feed].is_seeking() {
            return self.reply(asker, Reply::success(|_| {}), self.journal.ticket());
        }
        self.accept(&mut asker);
        let seek = self.requests.pending.add_read(asker);
        self.feeds[feed].seeks.push(seek);
    }

    pub(in crate::broker) fn answer_seeks(&mut self, feed: FeedKey) {
        for seek in std::mem::take(&mut self.feeds[feed].seeks) {
            if let Some(asker) = self.requests.pending.take_read(seek) {
                self.reply(asker, Reply::success(|_| {}), self.journal.ticket());
            }
        }
    }

    fn get_session(&mut self, key: SessionKey, mut asker: Asker) {
        let read = self.session_read(key);
        let unheard = || (!asker.is_listening()).then(|| Reply::success(|_| {}));
        if let Some(reply) = read.reply_at_once().or_else(unheard) {
            self.store.count_effort(reply.size());
            return self.reply(asker, reply, self.journal.ticket());
        } else if let Err(error) = self.requests.pending.check_room_for_read(&asker) {
            return self.refuse(asker, error);
        }
        self.accept(&mut asker);
        let requester = Requester::Request(self.requests.pending.add_read(asker));
        self.ask_disk(
            requester,
            Question::Session(Box::new(read)),
            self.journal.ticket(),
        );
    }

    /// Ending a session publishes its will, which may be a request to end another. Taking them in
    /// turn keeps a long chain of those off the stack.
    fn delete_session(&mut self, key: SessionKey, asker: Asker) {
        self.requests.doomed.push_back((key, asker));
        if self.requests.doomed.len() > 1 {
            return;
        }
        while let Some(&(key, _)) = self.requests.doomed.front() {
            let exists = self.sessions.get(key).is_some();
            if exists {
                self.evict(
                    key,
                    Reason::ADMINISTRATIVE_ACTION,
                    "an admin deleted the session",
                );
            }
            let (_, asker) = self
                .requests
                .doomed
                .pop_front()
                .expect("only this loop takes from it");
            self.reply(asker, deleted(exists), self.journal.ticket());
        }
    }
}

fn deleted(was_there: bool) -> Reply {
    Reply::success(|reply| {
        reply.put("deleted", was_there);
    })
}
