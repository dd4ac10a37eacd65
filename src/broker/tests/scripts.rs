//! Scripts where the order of events matters: across a crash, and across the nodes of a cluster.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use serde_json::{Value, json};

use super::client::{Got, clean, durable, message};
use super::for_each_seed;
use super::rig::Rig;
use crate::auth::{Identity, Policy};
use crate::broker::order::Binding;
use crate::broker::{CallId, ConnectionKey, Core, Flow, Input, Recovery};
use crate::config::Config;
use crate::log::Journal;
use crate::mqtt::client::{self, Incoming};
use crate::mqtt::{self, AckKind, Connect, Packet, Publish, Reason, Version, Will};
use crate::store::Key;
use crate::store::script::{Sandbox, ScriptBudget, Sha};

const RUN: &str = "$request/script/run";
const APPEND: &str = "local text = redis.call('HGET', 'k', 'log') or ''
                      redis.call('HSET', 'k', 'log', text .. ARGV[1]:rep(ARGV[2] or 1))";

fn append(text: &str) -> Value {
    json!({ "sha": Sha::of(APPEND.as_bytes()).to_string(), "keys": ["k"], "args": [text] })
}

fn with_will<'a>(client_id: &'a str, request: &'a str) -> Connect<'a> {
    let will = Will {
        topic: RUN,
        payload: request.as_bytes(),
        ..Will::default()
    };
    Connect {
        will: Some(will),
        ..clean(client_id)
    }
}

fn sandbox() -> Sandbox {
    Sandbox::new(ScriptBudget {
        time: Duration::from_secs(60),
        ..ScriptBudget::default()
    })
}

fn run_script(core: &mut Core, sandbox: &mut Sandbox) -> bool {
    let task = core.next_script();
    task.map(|task| core.finish_script(task.run(sandbox)))
        .is_some()
}

fn value(core: &Core) -> Value {
    let key = Key::plain("k").unwrap();
    serde_json::from_slice(core.state.store().entry(&key).value.unwrap_or(b"null")).unwrap()
}

fn call(core: &mut Core, op: &str, fields: &Value) {
    core.call(
        CallId(0),
        &Identity::Open,
        op,
        fields.to_string().as_bytes(),
        None,
    );
}

fn rig_with_script() -> Rig {
    let mut rig = Rig::new();
    call(rig.core(), "script/load", &json!({ "source": APPEND }));
    assert!(run_script(rig.core(), &mut sandbox()));
    rig
}

#[test]
fn a_will_whose_script_a_crash_cut_short_runs_once_after_it() {
    let (mut rig, mut sandbox) = (rig_with_script(), sandbox());
    let link = rig.connect(&with_will("leaver", &append("w").to_string()));
    rig.lose(link);
    rig.flush();
    for runs in [true, false] {
        rig.crash_for(0);
        assert_eq!(run_script(rig.core(), &mut sandbox), runs);
        rig.flush();
        assert_eq!(value(rig.core())["log"], "w");
    }
}

fn rig_with_acl(acl: &str) -> Rig {
    let mut rig = rig_with_script();
    rig.policy = Arc::new(Policy::with_acl(acl, &[]));
    rig.flush();
    rig.crash_for(0);
    rig
}

fn user(name: &str) -> Identity {
    Identity::Certificate(name.into())
}

#[test]
fn only_an_admins_will_reaches_the_compiler() {
    let mut rig = rig_with_acl("user ann\ntopic readwrite reply");
    let (listener, _) = rig.connect_as(user("ann"), &clean("listener"));
    rig.subscribe(listener, "reply", 0);
    let request = json!({ "source": "not Lua", "replyTo": "reply" }).to_string();
    let mut connect = with_will("leaver", &request);
    connect.will.as_mut().unwrap().topic = "$request/script/load";
    let (link, _) = rig.connect_as(user("ann"), &connect);
    rig.lose(link);
    assert!(run_script(rig.core(), &mut sandbox()));
    let reply = rig.payloads(listener).concat();
    assert!(reply.contains(r#""code":"forbidden""#), "{reply}");
}

#[test]
fn a_script_takes_no_turn_on_a_key_that_its_caller_has_no_right_to() {
    let mut rig = rig_with_acl("user ann\ntopic readwrite $kv/k");
    let (core, request) = (rig.core(), append("x").to_string());
    for (id, name) in [(1, "bob"), (2, "ann")] {
        core.call(
            CallId(id),
            &user(name),
            "script/run",
            request.as_bytes(),
            None,
        );
    }
    let _bobs = core.next_script().unwrap();
    assert!(run_script(core, &mut sandbox()));
    assert_eq!(value(core)["log"], "x");
}

#[test]
fn an_owed_will_whose_user_has_been_removed_never_runs() {
    let (mut rig, mut sandbox) = (rig_with_script(), sandbox());
    let link = rig.connect(&with_will("leaver", &append("w").to_string()));
    rig.lose(link);
    for policy in [Policy::default(), Policy::open()] {
        rig.flush();
        rig.policy = Arc::new(policy);
        rig.crash_for(0);
        while run_script(rig.core(), &mut sandbox) {}
        assert!(rig.core().state.store().next_owed_will(0).is_none());
    }
    assert_eq!(value(rig.core()), Value::Null);
}

/// Three nodes on one stream, whose every step is taken at random.
struct Cluster {
    nodes: Vec<Core>,
    /// Nodes that take no steps.
    halted: Vec<usize>,
    stream: Vec<Bytes>,
    clients: Vec<Client>,
    sandbox: Sandbox,
    rng: Rng,
}

struct Client {
    node: usize,
    key: ConnectionKey,
    input: Input,
    unsent: Vec<u8>,
    sent: u16,
    got: Vec<Got>,
}

impl Cluster {
    fn new(seed: u64) -> Self {
        let start = |(name, seed)| {
            let recovery = Recovery::new(&Config::default(), Arc::new(Policy::open()), seed);
            let mut core = recovery.finish_as_replica(Journal::default(), 1 << 40, name);
            core.bind(Binding {
                stream: 1,
                sequence: 0,
            });
            core.start_proposing(64 << 10).unwrap();
            core
        };
        let mut cluster = Self {
            nodes: [("a", 1), ("b", 2), ("c", 3)].map(start).into(),
            halted: Vec::new(),
            stream: Vec::new(),
            clients: Vec::new(),
            sandbox: sandbox(),
            rng: Rng::with_seed(seed),
        };
        cluster.settle();
        call(
            &mut cluster.nodes[0],
            "script/load",
            &json!({ "source": APPEND }),
        );
        cluster.settle();
        cluster
    }

    fn connect(&mut self, node: usize, connect: &Connect<'_>) -> usize {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let key = self.nodes[node].connect(connect, Identity::Open, address);
        let (unsent, got) = Default::default();
        self.clients.push(Client {
            node,
            key,
            input: self.nodes[node].input(connect.version),
            unsent,
            sent: 0,
            got,
        });
        self.settle();
        assert!(matches!(
            self.clients.last_mut().unwrap().got.pop(),
            Some(Got::ConnAck { .. })
        ));
        self.clients.len() - 1
    }

    fn send(&mut self, client: usize, topic: &str, fields: &Value, qos: u8) {
        let (client, payload) = (&mut self.clients[client], fields.to_string());
        client.sent += 1;
        let publish = Publish {
            packet_id: client.sent,
            ..message(topic, &payload, qos)
        };
        client::encode(&mut client.unsent, Version::V5, &Packet::Publish(publish));
    }

    fn serve_clients(&mut self, node: usize) -> bool {
        let (core, mut has_moved) = (&mut self.nodes[node], false);
        for client in self.clients.iter_mut().filter(|it| it.node == node) {
            let taken = client
                .input
                .offer(&std::mem::take(&mut client.unsent), |packets| {
                    core.receive(client.key, packets);
                    packets.taken
                });
            let mut lease = None;
            assert_ne!(core.take_output(client.key, &mut lease), Flow::Dead);
            let output = Vec::from_iter(lease.iter().flat_map(|it| it.pieces())).concat();
            let had_entry = core.wants_entry();
            while core.continue_probe(client.key, true, false)
                && core.flow(client.key) == Flow::Open
            {}
            has_moved |= core.wants_entry() != had_entry;
            has_moved |= taken > 0 || !output.is_empty();
            let mut rest = &output[..];
            while let Some(frame) = mqtt::frame(rest, usize::MAX).unwrap() {
                rest = &rest[frame.len()..];
                client
                    .got
                    .push(Incoming::decode(frame, Version::V5).unwrap().into());
            }
        }
        has_moved
    }

    /// Serves clients, runs a script, appends an entry or applies one.
    fn step(&mut self, node: usize, action: usize) -> bool {
        let core = &mut self.nodes[node];
        let applied = core.binding().unwrap().sequence;
        match action {
            _ if self.halted.contains(&node) => false,
            0 => self.serve_clients(node),
            1 => run_script(core, &mut self.sandbox),
            2 => core
                .next_entry()
                .map(|entry| self.stream.push(entry))
                .is_some(),
            _ => (self.stream.get(applied as usize))
                .map(|entry| core.apply_entry(applied + 1, entry).unwrap())
                .is_some(),
        }
    }

    /// Also checks that the nodes agree.
    fn settle(&mut self) {
        let mut steps: Vec<_> = (0..12).collect();
        for _ in 0..100_000 {
            self.rng.shuffle(&mut steps);
            if !steps.iter().any(|step| self.step(step / 4, step % 4)) {
                let running = (0..3).filter(|node| !self.halted.contains(node));
                let mut states = running.map(|node| {
                    let core = &self.nodes[node];
                    let bound = |id: &str| {
                        Some(
                            core.state.sessions()[*core.state.clients().get(id)?]
                                .received
                                .clone(),
                        )
                    };
                    (
                        value(core),
                        core.journal.next_offset(),
                        ["0", "1", "2"].map(bound),
                    )
                });
                let first = states.next().unwrap();
                return states.for_each(|state| assert_eq!(state, first));
            }
        }
        panic!("the cluster never comes to rest");
    }

    fn log(&self) -> String {
        value(&self.nodes[0])["log"]
            .as_str()
            .unwrap_or_default()
            .to_owned()
    }
}

#[test]
fn scripts_that_contend_from_all_nodes_finish_in_order_and_lose_nothing() {
    for_each_seed(10, |seed| {
        let mut cluster = Cluster::new(seed);
        for node in 0..3 {
            let client = cluster.connect(node, &durable(&node.to_string()));
            assert_eq!(client, node);
        }
        let texts = ["abcde", "ABCDE", "12345"];
        for (client, text) in texts.into_iter().enumerate() {
            for letter in text.split_inclusive(|_| true) {
                cluster.send(client, RUN, &append(letter), 2);
                let patch = json!({ "key": "k", "value": { "last": letter } });
                cluster.send(client, "$request/kv/merge", &patch, 2);
            }
            cluster.send(client, RUN, &json!({ "no": "sha" }), 2);
            cluster.send(client, "t", &json!(1), 2);
        }
        cluster.settle();

        for (client, text) in cluster.clients.iter().zip(texts) {
            let own: String = cluster.log().matches(|c| text.contains(c)).collect();
            assert_eq!(own, text);
            let ack = |id| match id {
                11 => Got::Ack(AckKind::PubRec, id, Reason::PAYLOAD_FORMAT_INVALID),
                _ => Got::Ack(AckKind::PubRec, id, Reason::SUCCESS),
            };
            assert_eq!(client.got, (1..=12).map(ack).collect::<Vec<_>>());
        }
    });
}

#[test]
fn a_node_that_always_comes_second_still_gets_its_script_through() {
    let mut cluster = Cluster::new(0);
    let (slow, quick) = (
        cluster.connect(0, &clean("0")),
        cluster.connect(1, &clean("1")),
    );
    cluster.send(slow, RUN, &append("S"), 1);
    for _ in 0..40 {
        cluster.send(quick, RUN, &append("q"), 1);
        cluster.send(
            quick,
            "$request/kv/merge",
            &json!({ "key": "k", "value": {} }),
            1,
        );
    }
    for round in 0..200 {
        let node = usize::from(round % 10 != 0);
        (0..4).for_each(|action| while cluster.step(node, action) {});
    }
    cluster.settle();
    assert!(cluster.log().find('S').unwrap() < 20, "{}", cluster.log());
}

#[test]
fn a_will_runs_once_even_if_its_node_gets_no_further() {
    for_each_seed(10, |seed| {
        let mut cluster = Cluster::new(seed);
        let client = cluster.connect(2, &with_will("leaver", &append("w").to_string()));
        let key = cluster.clients.remove(client).key;
        cluster.nodes[2].release(key);
        cluster.step(2, 2);
        cluster.halted.extend((seed % 2 == 0).then_some(2));
        cluster.settle();
        assert_eq!(cluster.log(), "w");
    });
}

#[test]
fn a_qos_2_script_sent_again_through_another_node_runs_once() {
    for_each_seed(30, |seed| {
        let mut cluster = Cluster::new(seed);
        let first = cluster.connect(1, &durable("0"));
        cluster.send(first, RUN, &append("x"), 2);
        (0..seed as usize % 10).for_each(|action| _ = cluster.step(1, action % 4));
        let second = cluster.connect(0, &durable("0"));
        cluster.send(second, RUN, &append("x"), 2);
        cluster.settle();
        assert_eq!(cluster.log(), "x");
        assert_eq!(
            cluster.clients[second].got,
            [Got::Ack(AckKind::PubRec, 1, Reason::SUCCESS)]
        );
    });
}

#[test]
fn writes_may_be_larger_than_an_entry() {
    let mut cluster = Cluster::new(0);
    let mut request = append("x");
    request["args"] = json!(["x", 100_000]);
    call(&mut cluster.nodes[1], "script/run", &request);
    cluster.settle();
    let (_, reply, _) = cluster.nodes[1].next_answered_call().unwrap();
    assert_eq!(reply.http_status(), 200);
    assert!(cluster.log() == "x".repeat(100_000));
}

#[test]
fn an_error_reply_is_committed_on_every_node_and_time_is_the_clusters() {
    let mut rigs = super::cluster::started::<2>();
    let source = "redis.call('SET', KEYS[1], redis.call('TIME')[1]) return {err = 'NO thanks'}";
    call(rigs[0].core(), "script/load", &json!({ "source": source }));
    rigs[0].settle();
    assert!(run_script(rigs[0].core(), &mut sandbox()));
    rigs[0].settle();
    let sha = Sha::of(source.as_bytes()).to_string();
    let seconds = (rigs[0].wall / 1000).to_string();
    rigs[1].jump_wall(3000);
    let link = rigs[1].subscriber(&clean("caller"), "reply", 0);
    let run = json!({"sha": sha, "keys": ["k"], "replyTo": "reply"}).to_string();
    rigs[1].put_publish(link, message("$request/script/run", &run, 0));
    rigs[1].settle();
    assert!(run_script(rigs[1].core(), &mut sandbox()));
    assert!(
        rigs[1]
            .payloads(link)
            .concat()
            .contains(r#""committed":true"#)
    );
    assert_eq!(
        rigs[0].request("kv/get", json!({"key": "k"}))["value"],
        seconds
    );
}
