//! Work that grows with a scan or a deletion is done in turns, and nobody can tell but by the time.

mod ending;
pub mod unfinished;

use std::sync::Arc;

use serde_json::{Value, json};

use super::client::{Got, clean, durable, message};
use super::deadlines::with_will;
use super::rig::{Link, Rig};
use super::stream::{advance_all, cluster, settle_all};
use super::with_turn_work;
use crate::auth::{Identity, Policy};
use crate::broker::CheckpointDraft;
use crate::broker::stats::BacklogCount;
use crate::mqtt::{Connect, Disconnect, Packet, Reason};

/// A turn deletes 8 keys, ends 4 connections, or reviews 13 sessions.
const TURN_WORK: usize = 128;
const MANY: usize = 100;

/// Runs `test` with short turns, on a lone broker and on a cluster.
fn alone_and_in_a_cluster(test: impl Fn(&mut [Rig])) {
    for mut rigs in [vec![Rig::stopped(0)], cluster(2, 0)] {
        with_turn_work(TURN_WORK, || {
            rigs.iter_mut().for_each(|rig| rig.start().unwrap());
            settle_all(&mut rigs);
            test(&mut rigs);
            advance_all(&mut rigs, 3000);
        });
    }
}

fn user(name: &str) -> Identity {
    Identity::Certificate(name.into())
}

fn acl(text: &str) -> Arc<Policy> {
    Arc::new(Policy::with_acl(text, &["admin"]))
}

impl Rig {
    /// Runs all but the timers, so that no sweep goes on.
    fn settle_without_timers(&mut self) {
        while self.step_connection(|_| 0) || self.step_engine() || self.step_writer() {}
    }

    /// Lets the broker come to rest, and returns the most that one step changed `measure` by.
    fn largest_step(&mut self, measure: impl Fn(&mut Self) -> usize) -> usize {
        let (mut largest, mut before) = (0, measure(self));
        while self.step_connection(|_| 0)
            || self.step_timers()
            || self.step_engine()
            || self.step_writer()
        {
            let after = measure(self);
            largest = largest.max(std::mem::replace(&mut before, after).abs_diff(after));
        }
        largest
    }

    fn put_call(&mut self, link: Link, op: &str, mut fields: Value) {
        fields["replyTo"] = format!("reply/{}", link.0).into();
        self.put_publish(
            link,
            message(&format!("$request/{op}"), &fields.to_string(), 0),
        );
    }

    fn caller(&mut self, client_id: &str) -> Link {
        let link = self.connect(&clean(client_id));
        self.subscribe(link, &format!("reply/{}", link.0), 0);
        link
    }

    /// The next reply, if it has come. It runs no timer.
    fn take_reply(&mut self, link: Link) -> Option<Value> {
        self.settle_without_timers();
        let Got::Message(reply) = self.take(link)? else {
            panic!("expected a reply")
        };
        Some(serde_json::from_str(&reply.payload).unwrap())
    }

    fn ask_in_sweep(&mut self, link: Link, op: &str, fields: Value) -> Value {
        self.put_call(link, op, fields);
        self.take_reply(link).unwrap()
    }

    fn owner_of_keys(&mut self, count: usize) -> Link {
        let link = self.connect(&clean("owner"));
        for n in 0..count {
            let set = json!({"key": format!("e/{n:04}"), "value": 1, "ephemeral": true});
            self.put_publish(link, message("$request/kv/set", &set.to_string(), 0));
        }
        self.settle();
        link
    }

    fn begin_losing(&mut self, link: Link) {
        self.socket(link).is_shut_by_client = true;
        self.settle_without_timers();
    }

    fn count_keys(&mut self) -> usize {
        self.core().state.store().usage().keys
    }

    fn head(&mut self) -> usize {
        self.core().journal.next_offset() as usize
    }

    fn is_sweeping(&mut self) -> bool {
        self.core().state.is_sweeping()
    }
}

#[test]
fn an_owners_keys_go_at_once_and_their_deletions_are_published_in_turns() {
    alone_and_in_a_cluster(|rigs| {
        let rig = &mut rigs[0];
        let (owner, other) = (rig.owner_of_keys(MANY), rig.caller("other"));
        let watcher = rig.subscriber(&clean("watcher"), "$replay/latest/$kv/e/0099", 1);
        rig.begin_losing(owner);
        assert_eq!(rig.count_keys(), MANY - 8);

        let entry = rig.ask_in_sweep(other, "kv/get", json!({"key": "e/0099"}));
        assert_eq!(
            (&entry["exists"], &entry["version"]),
            (&json!(false), &json!(2))
        );
        assert_eq!(
            rig.ask_in_sweep(other, "kv/list", json!({}))["entries"],
            json!([])
        );
        let set = json!({"key": "e/0099", "value": 7, "ifVersion": 0});
        assert_eq!(rig.ask_in_sweep(other, "kv/set", set)["version"], 3);

        assert_eq!(rig.largest_step(Rig::count_keys), 8);
        assert_eq!(rig.count_keys(), 1);
        assert!(
            rig.payloads(watcher)
                .iter()
                .map(String::is_empty)
                .eq([true, false])
        );
        assert_eq!(
            rig.request("kv/get", json!({"key": "e/0098"}))["version"],
            2
        );
    });
}

#[test]
fn a_sweep_goes_on_after_a_crash_and_spares_what_the_owner_has_written_since() {
    for has_checkpoint in [false, true] {
        alone_and_in_a_cluster(|rigs| {
            let rig = &mut rigs[0];
            let owner = rig.owner_of_keys(MANY);
            rig.begin_losing(owner);
            let link = rig.dial(&clean("owner"), Identity::Open);
            for key in ["e/0050", "new"] {
                let set = json!({"key": key, "value": 2, "ephemeral": true}).to_string();
                rig.put_publish(link, message("$request/kv/set", &set, 1));
            }
            rig.settle_without_timers();
            if has_checkpoint {
                rig.begin_checkpoint();
                rig.settle_without_timers();
                rig.step_keeper().unwrap();
            }
            assert!(rig.is_sweeping());
            rig.crash_for(0);
            assert!(!rig.is_sweeping());
            assert_eq!(rig.count_keys(), 2);
            let deletions = rig.look("$replay/earliest/$kv/#");
            assert_eq!(
                deletions.iter().filter(|it| it.payload.is_empty()).count(),
                MANY
            );
        });
    }
}

#[test]
fn a_list_waits_for_a_sweep_only_if_many_lapsed_keys_are_in_its_way() {
    let mut rig = Rig::new();
    let (owner, lister, waiter) = (
        rig.owner_of_keys(2000),
        rig.caller("lister"),
        rig.caller("waiter"),
    );
    rig.request("kv/set", json!({"key": "z", "value": 1}));
    rig.put_call(waiter, "kv/list", json!({"waitRevision": 2001}));
    rig.settle();
    rig.begin_losing(owner);
    assert_eq!(
        rig.ask_in_sweep(lister, "kv/list", json!({"prefix": "z"}))["entries"][0]["key"],
        "z"
    );
    rig.put_call(lister, "kv/list", json!({}));
    assert_eq!([lister, waiter].map(|it| rig.take_reply(it)), [None, None]);
    rig.flush();
    for link in [lister, waiter] {
        let reply = rig.take_reply(link).unwrap();
        assert_eq!(reply["entries"].as_array().unwrap().len(), 1, "{reply}");
        assert_ne!(reply["timedOut"], true);
    }
}

#[test]
fn an_instances_rooms_go_with_it_at_once_and_stay_gone_when_it_returns() {
    alone_and_in_a_cluster(|rigs| {
        let rig = &mut rigs[0];
        let (link, instance) = (
            rig.caller("server"),
            json!({"service": "chat", "instance": "1"}),
        );
        let room = |n: usize| json!({"id": n.to_string(), "serial": "s", "service": "chat"});
        rig.ask_in_sweep(link, "service/register", instance.clone());
        (0..MANY).for_each(|n| _ = rig.ask_in_sweep(link, "room/create", room(n)));
        rig.ask_in_sweep(link, "service/deregister", instance.clone());
        rig.ask_in_sweep(link, "service/register", instance);
        assert_eq!(rig.count_keys(), MANY + 1);
        assert_eq!(
            rig.ask_in_sweep(link, "room/list", json!({}))["rooms"],
            json!([])
        );
        assert_eq!(
            rig.ask_in_sweep(link, "room/create", room(7))["created"],
            true
        );
        rig.crash_for(0);
        assert_eq!(rig.count_keys(), 2);
    });
}

#[test]
fn many_waiters_on_one_key_are_answered_in_turns() {
    alone_and_in_a_cluster(|rigs| {
        let rig = &mut rigs[0];
        let (waiter, writer) = (rig.caller("waiter"), rig.caller("writer"));
        for _ in 0..MANY {
            rig.put_call(waiter, "kv/get", json!({"key": "k", "waitVersion": 0}));
            rig.put_call(waiter, "kv/list", json!({"waitRevision": 0}));
        }
        rig.settle();
        rig.put_call(writer, "kv/set", json!({"key": "k", "value": 1}));
        assert!(rig.largest_step(|rig| rig.core().delivery.count_waits()) <= 32);
        assert_eq!(rig.payloads(waiter).len(), 2 * MANY);
    });
}

#[test]
fn the_wills_of_many_lost_connections_are_published_in_turns() {
    alone_and_in_a_cluster(|rigs| {
        let rig = &mut rigs[0];
        let links =
            Vec::from_iter((0..MANY).map(|n| rig.connect(&with_will(clean(&n.to_string()), 0))));
        links
            .iter()
            .for_each(|&link| rig.socket(link).is_shut_by_client = true);
        assert!((1..=4).contains(&rig.largest_step(Rig::head)));
        assert_eq!(rig.wills().len(), MANY);
        assert!(links.iter().all(|&link| rig.socket(link).is_shut_by_broker));
    });
}

#[test]
fn a_disconnect_that_waits_for_its_turn_still_withdraws_its_will() {
    for end in ["reconnect", "stop"] {
        alone_and_in_a_cluster(|rigs| {
            let links = Vec::from_iter(
                (0..MANY).map(|n| rigs[0].connect(&with_will(clean(&n.to_string()), 0))),
            );
            for link in links {
                rigs[0].put(link, &Packet::Disconnect(Disconnect::default()));
            }
            rigs[0].settle_without_timers();
            assert!(rigs[0].core().has_turns_waiting());
            if end == "stop" {
                rigs[0].stop();
                rigs[0].start().unwrap();
            } else {
                rigs.last_mut().unwrap().dial(&clean("99"), Identity::Open);
                (0..4).for_each(|_| rigs.iter_mut().for_each(Rig::settle_without_timers));
            }
            advance_all(rigs, 40_000);
            assert_eq!(rigs[0].wills().len(), 0, "{end}");
        });
    }
}

#[test]
fn a_turn_of_wills_that_fall_due_counts_their_subscribers() {
    alone_and_in_a_cluster(|rigs| {
        let rig = &mut rigs[0];
        for n in 0..32 {
            rig.subscriber(&clean(&format!("watcher {n}")), "wills", 0);
            let link = rig.connect(&with_will(durable(&n.to_string()), 1));
            rig.lose(link);
        }
        rig.skip(1000);
        assert_eq!(rig.largest_step(Rig::head), 2);
        assert_eq!(rig.wills().len(), 32);
    });
}

#[test]
fn a_dead_nodes_clients_get_their_grace_in_turns_whatever_restarts_come_between() {
    with_turn_work(TURN_WORK, || {
        let mut rigs = cluster(3, 0);
        rigs.iter_mut().for_each(|rig| rig.start().unwrap());
        settle_all(&mut rigs);
        (0..MANY).for_each(|n| _ = rigs[2].connect(&with_will(clean(&n.to_string()), 0)));
        settle_all(&mut rigs);
        rigs[2].stop();
        rigs[1].settle_without_timers();
        let sessions = |rig: &mut Rig| rig.core().state.sessions().len();
        assert_eq!(sessions(&mut rigs[1]), MANY - 4);
        rigs[1].dial(&clean("99"), Identity::Open);
        rigs[1].begin_checkpoint();
        rigs[1].settle_without_timers();
        rigs[1].step_keeper().unwrap();
        rigs[1].cut_power();
        rigs[1].start().unwrap();
        rigs[0].settle_without_timers();
        assert_eq!(rigs[0].largest_step(sessions), 4);
        advance_all(&mut rigs, 29_000);
        assert_eq!(rigs[0].wills().len(), 0);
        advance_all(&mut rigs, 2_000);
        assert_eq!(rigs[1].wills().len(), MANY - 1);
    });
}

#[test]
fn a_reload_changes_all_rights_at_once_and_a_crash_in_its_review_keeps_what_is_owed() {
    for has_checkpoint in [false, true] {
        alone_and_in_a_cluster(|rigs| {
            for rig in rigs.iter_mut() {
                (rig.policy, rig.identity) = (acl("pattern readwrite t/old"), user("admin"));
                rig.stop();
            }
            rigs.iter_mut().for_each(|rig| rig.start().unwrap());
            settle_all(rigs);
            let rig = &mut rigs[0];
            let links = Vec::from_iter((0..MANY).map(|n| {
                let (link, _) = rig.connect_as(user("u"), &durable(&format!("{n:02}")));
                rig.subscribe(link, if n < 98 { "other" } else { "t/#" }, 1);
                link
            }));
            rig.disconnect(links[98]);
            let admin = rig.connect(&clean("admin"));

            rig.policy = acl("pattern readwrite t/new");
            let policy = rig.policy.clone();
            rig.core().set_policy(policy);
            rig.settle_without_timers();
            if has_checkpoint {
                rig.begin_checkpoint();
                rig.settle_without_timers();
                rig.step_keeper().unwrap();
            }
            rig.put_publish(links[97], message("t/old", "refused", 1));
            rig.put_publish(admin, message("t/old", "old", 1));
            rig.put_publish(admin, message("t/new", "new", 1));
            rig.settle_without_timers();
            assert!(rig.is_sweeping());
            assert!(matches!(
                rig.take(links[97]),
                Some(Got::Ack(.., Reason::NOT_AUTHORIZED))
            ));
            assert!(matches!(rig.take(links[99]), Some(Got::Message(it)) if it.payload == "new"));

            rig.crash_for(0);
            assert_eq!(rig.core().gauges().backlog, 2);
            let (link, _) = rig.connect_as(user("u"), &durable("98"));
            assert_eq!(rig.payloads(link), ["new"]);
        });
    }
}

fn absent_subscribers(rig: &mut Rig) {
    for n in 0..MANY {
        let link = rig.subscriber(&durable(&format!("{n:02}")), "all", 1);
        rig.subscribe(link, &format!("own/{n:02}"), 1);
        rig.disconnect(link);
    }
}

#[test]
fn a_census_the_gauges_and_a_checkpoint_take_turns_and_miss_nothing_that_comes_between() {
    alone_and_in_a_cluster(|rigs| {
        let rig = &mut rigs[0];
        absent_subscribers(rig);
        rig.publish(message("all", "before", 1));
        let (core, count) = (rig.core(), &mut BacklogCount::default());
        let mut census = core.census();
        assert_eq!((1..).find(|_| core.continue_census(&mut census)), Some(4));
        let gauges = (1..).find_map(|turns| Some((turns, core.continue_gauges(count)?.backlog)));
        assert_eq!(gauges, Some((4, MANY as u64)));

        let draft = &mut CheckpointDraft::default();
        assert!(rig.core().continue_checkpoint(draft).is_none());
        rig.publish(message("own/00", "between", 1));
        rig.finish_checkpoint(draft);
        rig.crash_for(0);
        let link = rig.resume(&durable("00"));
        assert_eq!(rig.payloads(link), ["before", "between"]);
    });
}

#[test]
fn a_nodes_wide_messages_wait_for_their_turn_and_others_pass_them() {
    with_turn_work(TURN_WORK, || {
        let mut rig = cluster(1, 0).remove(0);
        rig.start().unwrap();
        rig.settle();
        absent_subscribers(&mut rig);
        let (heavy, light) = (rig.connect(&clean("heavy")), rig.connect(&clean("light")));
        (0..MANY).for_each(|_| _ = rig.put_publish(heavy, message("all", "x", 1)));
        while rig.step_connection(|_| 0) {}
        rig.put_publish(light, message("light", "x", 1));
        let start = rig.head();
        while rig.take(light).is_none() {
            assert!(rig.step_connection(|_| 0) || rig.step_engine());
        }
        assert!(rig.head() - start < MANY / 4);
        assert_eq!(rig.largest_step(Rig::head), 5);
        assert_eq!(rig.core().gauges().backlog, (MANY * MANY) as u64);
    });
}
