//! Everything at once, from clients that keep no promises: tight limits, ACL reloads, changes to
//! users and roles, tokens that expire, seeks, deletions, and wills that are requests.
//!
//! Nothing here knows who should get what. The broker must not panic or stall, must come back from
//! a restart as it was, and must leave nothing behind.

use std::sync::Arc;

use fastrand::Rng;
use serde_json::{Value, json};

use super::client::{Got, clean, message, qos, subscription};
use super::for_each_seed;
use super::rig::{Link, Rig};
use super::stream::{advance_all, cluster, settle_all};
use crate::auth::{Identity, Policy};
use crate::broker::state::DropCause;
use crate::broker::state::rows;
use crate::config::{Config, SlowConsumer};
use crate::log::{self, Recovered};
use crate::mqtt::AckKind::{PubAck, PubComp, PubRec, PubRel};
use crate::mqtt::{Connect, Disconnect, Packet, Publish, QoS, Unsubscribe, Version, Will};

const USERS: [&str; 4] = ["admin", "root", "x", "y"];
const TOPICS: [&str; 4] = ["t/x", "t/y", "t/none", "unkept"];
const FILTERS: [&str; 4] = ["t/#", "#", "t/x", "$kv/#"];
const POSITIONS: [&str; 5] = ["earliest", "latest", "1", "last-2", "1s"];
const RULES: &str = "pattern write #\npattern readwrite $kv/#\npattern read reply\n";

struct Mayhem {
    rigs: Vec<Rig>,
    /// The one that the current step is on.
    node: usize,
    rng: Rng,
    links: [Option<(usize, Link)>; USERS.len()],
    /// Still open, if the connection that was to take over was refused.
    abandoned: Vec<(usize, Link)>,
}

fn random_policy(rng: &mut Rng) -> Arc<Policy> {
    let reads = rng.choice(["pattern read #", "pattern read t/%u"]).unwrap();
    Arc::new(Policy::with_acl(&[RULES, reads].concat(), &USERS[..2]))
}

impl Mayhem {
    fn rig(&mut self) -> &mut Rig {
        &mut self.rigs[self.node]
    }

    /// Moves to the client's node.
    fn link(&mut self, client: usize) -> Option<Link> {
        let (node, link) = self.links[client]?;
        self.node = node;
        Some(link)
    }
    fn pick<const N: usize>(&mut self, from: [&'static str; N]) -> &'static str {
        self.rng.choice(from).unwrap()
    }

    fn filter(&mut self) -> String {
        let group = self.pick(["", "", "$share/g/"]);
        let (from, inner) = (self.pick(POSITIONS), self.pick(FILTERS));
        match self.rng.bool() {
            true => format!("{group}$replay/{from}/{inner}"),
            false => format!("{group}{inner}"),
        }
    }

    fn rules(&mut self) -> Value {
        let rule = json!({
            "permission": self.pick(["allow", "deny"]),
            "action": self.pick(["subscribe", "subscribe", "all"]),
            "topic": self.pick(["t/x", "t/+", "t/${username}"]),
        });
        Value::from_iter(self.rng.bool().then_some(rule))
    }

    fn change_to_users(&mut self) -> (&'static str, Value) {
        let name = self.pick(["root", "x", "x", "y", "y"]);
        match self.rng.u8(..10) {
            0 => ("user/delete", json!({"name": name})),
            1 => ("role/delete", json!({"name": "r"})),
            2..5 => ("role/set", json!({"name": "r", "acl": self.rules()})),
            5 => ("user/set", json!({"name": name, "roles": ["r"]})),
            6 => (
                "user/set",
                json!({"name": "x", "generatePassword": true, "admin": self.rng.bool()}),
            ),
            _ => (
                "user/set",
                json!({"name": name, "acl": self.rules(), "disabled": self.rng.u8(..4) == 0}),
            ),
        }
    }

    /// The last user has tokens, and the others certificates.
    fn identity(&mut self, user: &str, lifetime_ms: u64) -> Identity {
        let (rules, expires_at) = (self.rules().to_string(), self.rig().wall + lifetime_ms);
        let token = Identity::with_token(user, rules.as_bytes(), Some(expires_at));
        token
            .filter(|_| user == "y")
            .unwrap_or(Identity::Certificate(user.into()))
    }

    /// A topic and a payload.
    fn anything(&mut self) -> (String, String) {
        let (client, key) = (self.pick(USERS), self.pick(["a", "b"]));
        let filter = [self.pick(["", "$share/g/"]), self.pick(FILTERS)].concat();
        let (from, is_tied) = (self.pick(POSITIONS), self.rng.bool());
        let (op, mut fields) = match self.rng.u8(..28) {
            24..28 => self.change_to_users(),
            0 => ("session/delete", json!({"clientId": client})),
            1 => {
                let fields = json!({"clientId": client, "filter": filter, "from": from});
                ("session/seek", fields)
            }
            2 => ("history/read", json!({"filter": "t/#", "from": from})),
            3 => ("kv/list", json!({"waitRevision": 5, "waitTimeout": 1})),
            4 => ("kv/set", json!({"key": key, "value": 1, "expire": 1})),
            5 => (
                "kv/set",
                json!({"key": key, "value": 2, "ephemeral": is_tied}),
            ),
            17 | 18 => {
                let order_by = self.rng.choice([None, Some("topic"), Some("1")]).unwrap();
                let most = is_tied.then_some(2);
                (
                    "group/set",
                    json!({"group": "g", "filter": self.pick(FILTERS), "from": from, "orderBy": order_by, "maxDeliveries": most}),
                )
            }
            19 if is_tied => ("group/list", json!({})),
            19 => (
                "group/delete",
                json!({"group": "g", "filter": self.pick(FILTERS)}),
            ),
            20 => ("retained/delete", json!({"filter": self.pick(FILTERS)})),
            21 => ("retained/list", json!({"filter": self.pick(FILTERS)})),
            _ => {
                let len = self.rng.choice([0, 1, 1, 1, 600, 600, 6000]).unwrap();
                return (self.pick(TOPICS).into(), "x".repeat(len));
            }
        };
        if self.rng.bool() {
            fields["replyTo"] = "reply".into();
        }
        (format!("$request/{op}"), fields.to_string())
    }

    fn dial(&mut self, user: &str) -> Link {
        let (topic, payload) = self.anything();
        let lifetime_ms = self.rng.u64(..10_000);
        let identity = self.identity(user, lifetime_ms);
        let rng = &mut self.rng;
        let will = Will {
            topic: &topic,
            payload: payload.as_bytes(),
            qos: qos(rng.u8(..3)),
            retain: rng.bool(),
            delay: rng.u32(..2),
            ..Will::default()
        };
        let connect = Connect {
            version: rng
                .choice([Version::V311, Version::V5, Version::V5])
                .unwrap(),
            clean_start: rng.u8(..8) == 0,
            session_expiry: rng.choice([0, 2, u32::MAX, u32::MAX]).unwrap(),
            keep_alive: rng.u16(..3),
            receive_maximum: rng.choice([1, 3, 100]).unwrap(),
            maximum_packet_size: rng.choice([400, u32::MAX]).unwrap(),
            will: rng.bool().then_some(will),
            ..clean(user)
        };
        self.rig().dial(&connect, identity)
    }

    fn publish(&mut self, link: Link) {
        let (topic, payload) = self.anything();
        let publish = Publish {
            retain: self.rng.u8(..4) == 0,
            expiry: (self.rng.u8(..6) == 0).then_some(1),
            ..message(&topic, &payload, self.rng.u8(..3))
        };
        self.rig().put_publish(link, publish);
    }

    /// False if there was nothing to read.
    fn read(&mut self, link: Link) -> bool {
        let (kind, id) = match self.rig().take(link) {
            None => return false,
            Some(Got::Message(it)) if it.qos > QoS::AtMostOnce && self.rng.u8(..20) == 0 => {
                self.rig().refuse(link, &it);
                return true;
            }
            Some(Got::Message(it)) if it.qos == QoS::AtLeastOnce => (PubAck, it.packet_id),
            Some(Got::Message(it)) if it.qos == QoS::ExactlyOnce => (PubRec, it.packet_id),
            Some(Got::Ack(PubRec, id, _)) => (PubRel, id),
            Some(Got::Ack(PubRel, id, _)) => (PubComp, id),
            Some(_) => return true,
        };
        self.rig().put_ack(link, kind, id);
        true
    }

    fn step_client(&mut self) {
        let index = self.rng.usize(..USERS.len());
        let link = self
            .link(index)
            .filter(|&link| !self.rig().socket(link).is_shut_by_broker);
        match (self.rng.u8(..100), link) {
            (0..1, _) | (1..20, None) => {
                self.node = self.rng.usize(..self.rigs.len());
                let link = (self.node, self.dial(USERS[index]));
                self.abandoned.extend(self.links[index].replace(link));
            }
            (_, None) => {}
            (1..2, Some(link)) => self
                .rig()
                .put(link, &Packet::Disconnect(Disconnect::default())),
            (2..4, Some(link)) => self.rig().socket(link).is_shut_by_client = true,
            (4..16, Some(link)) => {
                let (filter, level) = (self.filter(), self.rng.u8(..3));
                self.rig()
                    .put(link, &Packet::Subscribe(subscription(&filter, level)));
            }
            (16..20, Some(link)) => {
                let filter = self.filter();
                let (packet_id, filters) = (1, vec![filter.as_str()]);
                self.rig().put(
                    link,
                    &Packet::Unsubscribe(Unsubscribe { packet_id, filters }),
                );
            }
            (20..55, Some(link)) => self.publish(link),
            (_, Some(link)) => (0..self.rng.u8(..10)).for_each(|_| _ = self.read(link)),
        }
    }

    fn step(&mut self) {
        self.node = self.rng.usize(..self.rigs.len());
        let (rig, rng) = (&mut self.rigs[self.node], &mut self.rng);
        rig.step_engine_at_random(rng);
        match rng.u16(..1000) {
            0..350 => self.step_client(),
            350..650 => _ = rig.step_connection(|count| rng.usize(..count)),
            650..840 => _ = rig.step_writer(),
            840..874 => _ = rig.step_timers(),
            874..880 => rig.take_census(),
            880..950 => _ = rig.step_reader(),
            950..970 => _ = rig.step_keeper(),
            970..988 => {
                let ms = rng.u64(..500);
                self.rigs.iter_mut().for_each(|rig| rig.skip(ms));
                self.rig().step_timers();
            }
            988..994 => rig.begin_checkpoint(),
            994..996 => {
                rig.policy = random_policy(rng);
                let policy = rig.policy.clone();
                rig.core().set_policy(policy);
            }
            996 => {
                rig.cut_power();
                advance_all(&mut self.rigs, self.rng.u64(..3000));
                self.rig().start().unwrap();
            }
            997 if rig.seat.is_none() => self.check_restart(),
            _ => self.check_nobody_is_stalled(),
        }
        let failure = &self.rig().failure;
        assert!(failure.is_none(), "{failure:?}");
        assert_eq!(
            self.rig().core().stats().dropped[DropCause::Damaged as usize],
            0
        );
    }

    /// Once everyone has acknowledged everything, nothing waits for a client that is connected.
    fn check_nobody_is_stalled(&mut self) {
        for (node, link) in self.abandoned.drain(..) {
            self.rigs[node].socket(link).is_shut_by_client = true;
        }
        self.read_everything();
        // Room is found on a timer. This ends before a client that is stuck would be disconnected.
        for _ in 0..1000 {
            if !(self.rigs.iter_mut()).any(|rig| rig.core().delivery.is_looking_for_room()) {
                break;
            }
            advance_all(&mut self.rigs, 10);
            self.read_everything();
        }
        for core in self.rigs.iter_mut().map(Rig::core) {
            core.delivery.assert_nothing_waits(&core.view());
        }
    }

    fn read_everything(&mut self) {
        settle_all(&mut self.rigs);
        while (0..USERS.len()).any(|client| self.link(client).is_some_and(|it| self.read(it))) {
            settle_all(&mut self.rigs);
        }
    }

    /// Of the sessions that never end: all that a client could find out.
    fn describe(&mut self) -> Vec<String> {
        let core = self.rig().core();
        let (view, mut lines) = (core.view(), Vec::new());
        for (key, session) in view
            .sessions()
            .iter()
            .filter(|(_, it)| it.expiry == u32::MAX)
        {
            let (id, received) = (&session.client_id, &session.received);
            let outbox = core.delivery.outbox_of(&view, key).into_iter();
            let queued: Vec<_> = outbox
                .clone()
                .flat_map(|it| it.backlog.ranges().flatten())
                .collect();
            let window = outbox
                .flat_map(|it| it.window.iter())
                .filter(|it| !it.is_assigned);
            let sent: Vec<_> = window.map(|it| (it.packet_id(), it.offset())).collect();
            lines.push(format!("{id} {received:?} {queued:?} {sent:?}"));
            for (name, subscription) in &session.subscriptions {
                let consumer = subscription
                    .consumer
                    .map(|consumer| &core.state.consumers()[consumer]);
                let from = consumer.map(|consumer| consumer.cursor.as_ref().map(|it| &it.from));
                lines.push(format!("{id} {name} {:?} {from:?}", subscription.options));
            }
        }
        lines.sort();
        lines
    }

    fn check_restart(&mut self) {
        // What was in a socket, or was due, would otherwise happen after the description.
        self.rig().flush();
        self.rig().core().delivery.hurry();
        self.rig().settle();

        let before = self.describe();
        let has_wills = !self.rig().core().state.wills().is_empty();
        self.rig().policy = random_policy(&mut self.rng);
        self.rig().crash_for(0);
        // A restart ends some sessions, and so may publish their wills.
        if !has_wills {
            assert_eq!(self.describe(), before);
        }
    }

    fn check_nothing_is_left(mut self) {
        // A client that is moving between nodes would take over from its clean start below.
        advance_all(&mut self.rigs, 2_000);
        for user in USERS {
            // The first deletion may leave a tombstone, which the other two requests take away.
            for (op, fields) in [
                ("user/delete", json!({"name": user})),
                ("user/set", json!({"name": user, "disabled": false})),
                ("user/delete", json!({"name": user})),
            ] {
                self.rig().call_as_admin(op, &fields);
                advance_all(&mut self.rigs, 100);
            }
            let identity = self.identity(user, 60_000);
            let link = self.rig().dial(&clean(user), identity);
            // A client that leaves before CONNACK may not have had its clean start.
            advance_all(&mut self.rigs, 2_000);
            self.rig().lose(link);
        }
        advance_all(&mut self.rigs, 60_000);
        let link = self
            .rig()
            .dial(&clean("admin"), Identity::Certificate("admin".into()));
        for filter in FILTERS {
            let fields = json!({"group": "g", "filter": filter}).to_string();
            self.rig()
                .put_publish(link, message("$request/group/delete", &fields, 0));
        }
        advance_all(&mut self.rigs, 2_000);
        self.rig().lose(link);
        advance_all(&mut self.rigs, 60_000);
        self.rig().checkpoint();
        let core = self.rig().core();
        let sizes = [
            core.state.sessions().len(),
            core.state.consumers().len(),
            core.state.wills().len(),
        ];
        assert_eq!(sizes, [0; 3]);
        assert_eq!(core.state.session_memory(), 0);
        assert_eq!(core.delivery.table_sizes(), [0; 5]);
        assert_eq!((core.stats().subscriptions, core.stats().connected), (0, 0));

        let rig = self.rig();
        rig.cut_power();
        let opened = log::open(rig.disk.disk(), rig.log_options(), 0, |entry| {
            if let Recovered::Row {
                table,
                key,
                value: Some(_),
            } = entry
            {
                let is_of_client = (rows::WILLS..=rows::GROUPS).contains(&table)
                    && table != rows::NODES
                    || table == rows::CLEARINGS
                    || table == rows::BROKER
                        && [rows::RULE_SET, rows::RULE_LIST]
                            .iter()
                            .any(|it| key.starts_with(it));
                assert!(!is_of_client, "table {table} still has {key:?}");
            }
            Ok(())
        });
        opened.unwrap();
    }
}

fn run(mut rigs: Vec<Rig>, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let policies = [
        SlowConsumer::Drop,
        SlowConsumer::Disconnect,
        SlowConsumer::Backpressure,
    ];
    let mut config = Config::default();
    config.sessions.slow_consumer = Some(rng.choice(policies).unwrap());
    config.sessions.max_backlog = Some(rng.choice([2, 10, 1000]).unwrap());
    config.limits.max_output_buffer = rng.choice([1 << 10, 1 << 20]).unwrap();
    config.limits.max_buffered = rng.choice([None, Some(24 << 10)]).unwrap();
    config.limits.max_backlog_memory = rng.choice([100, 1 << 20, 1 << 20]).unwrap();
    config.history.max_size = 8 << 10;
    config.history.exclude = vec!["unkept".into()];
    for rig in &mut rigs {
        (rig.config, rig.policy) = (config.clone(), random_policy(&mut rng));
        rig.start().unwrap();
    }
    let (node, links) = (0, [None; USERS.len()]);
    let mut mayhem = Mayhem {
        rigs,
        node,
        rng,
        links,
        abandoned: Vec::new(),
    };
    (0..4000).for_each(|_| mayhem.step());
    mayhem.check_nobody_is_stalled();
    mayhem.check_nothing_is_left();
}

#[test]
fn no_mix_of_features_panics_stalls_or_leaks() {
    for_each_seed(12, |seed| run(vec![Rig::stopped(seed)], seed));
}

#[test]
fn no_mix_of_features_makes_the_nodes_of_a_cluster_differ() {
    for_each_seed(8, |seed| run(cluster(3, seed), seed));
}
