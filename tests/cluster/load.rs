//! Clients that go on through any failure, moving from node to node, and the check of what they saw.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::{Value, json};

use crate::model::{Event, Op, answer_in, is_linearizable};
use crate::support::mqtt::{QoS, Subscribe};
use crate::support::{
    AckKind, Broker, Client, Connect, Packet, Publish, Reply, V5, durable, message,
};
use crate::{PATIENCE, eventually, history, ok};

const NODES: usize = 3;
/// Messages in flight for each publisher.
const WINDOW: u64 = 8;
/// The checker's time grows fast with a history's length, so ops move on to new keys.
const OPS_PER_ROUND: u64 = 24;
/// Between a client's steps, to leave the machine to the other tests.
const PACE: Duration = Duration::from_millis(40);

/// Each node starts with a subscriber, two publishers, a racer for rooms and a user of keys.
pub struct Load {
    shared: Arc<Shared>,
    subscribers: Vec<JoinHandle<Received>>,
    /// Each gives its topic, and how many messages were acknowledged.
    publishers: Vec<JoinHandle<(String, u64)>>,
    askers: Vec<JoinHandle<()>>,
}

/// The numbers that arrived on each topic.
type Received = BTreeMap<String, Vec<u64>>;

#[derive(Default)]
struct Shared {
    addresses: Mutex<Vec<SocketAddr>>,
    is_ending: AtomicBool,
    /// Counts, for each client that writes, the steps that it has completed.
    steps: [AtomicU64; 4 * NODES],
    tickets: AtomicU64,
    rounds: Mutex<BTreeMap<u64, Vec<Event>>>,
    /// What versions have jumped past, if the cluster has been restored.
    version_floor: AtomicU64,
    races: AtomicU64,
    /// By room: the serial that each racer was told of.
    winners: Mutex<BTreeMap<u64, Vec<Value>>>,
}

impl Load {
    pub fn start(nodes: &[Broker; NODES]) -> Self {
        let mut load = Self {
            shared: Arc::default(),
            subscribers: Vec::new(),
            publishers: Vec::new(),
            askers: Vec::new(),
        };
        load.follow(nodes);
        for (home, node) in nodes.iter().enumerate() {
            let mut subscriber = node.connect(&durable(V5, &format!("subscriber-{home}")));
            subscriber.subscribe("load/#", 2);
            subscriber.disconnect();
        }
        for home in 0..NODES {
            let rover = |role: &str, slot: usize| Rover {
                shared: load.shared.clone(),
                id: format!("{role}-{home}"),
                next_node: home,
                slot: slot * NODES + home,
                client: None,
            };
            let (subscriber, racer, user) =
                (rover("subscriber", 0), rover("racer", 2), rover("user", 3));
            let publishers = [(rover("qos1", 0), 1), (rover("qos2", 1), 2)];
            (load.subscribers).push(thread::spawn(|| subscriber.receive()));
            (load.publishers)
                .extend(publishers.map(|(it, qos)| thread::spawn(move || it.publish(qos))));
            load.askers.push(thread::spawn(|| racer.race()));
            load.askers.push(thread::spawn(|| user.use_keys()));
        }
        load.await_progress();
        load
    }

    /// Tells the clients where the nodes are now.
    pub fn follow(&self, nodes: &[Broker; NODES]) {
        let addresses = nodes.iter().map(|node| node.address("mqtt"));
        *self.shared.addresses.lock().unwrap() = addresses.collect();
    }

    /// Lets no client connect until `follow`, since another test's broker may get a stopped node's port.
    pub fn hold(&self) {
        self.shared.addresses.lock().unwrap().clear();
    }

    /// Follows a cluster that has been restored, and so has moved its keys' versions on.
    pub fn follow_restored(&self, nodes: &[Broker; NODES]) {
        let first = ok(nodes[0]
            .http()
            .request("kv/set", json!({"key": "new", "value": 1})));
        let floor = first["version"].as_u64().unwrap() - 1;
        let mut rounds = self.shared.rounds.lock().unwrap();
        self.shared.version_floor.store(floor, SeqCst);
        rounds
            .values_mut()
            .for_each(|it| it.push(Event::Restore(floor)));
        self.follow(nodes);
    }

    /// Returns once every client has got further.
    #[track_caller]
    pub fn await_progress(&self) {
        let goals = (self.shared.steps.each_ref()).map(|steps| steps.load(SeqCst) + 5);
        eventually("every client gets further", || {
            let mut steps = self.shared.steps.iter().zip(goals);
            (steps.all(|(steps, goal)| steps.load(SeqCst) >= goal)).then_some(())
        });
    }

    /// Ends the load, and checks every promise.
    pub fn check(self, nodes: &[Broker; NODES]) {
        self.await_progress();
        self.shared.is_ending.store(true, SeqCst);
        let sent: Vec<_> = self.publishers.into_iter().map(join).collect();
        self.askers.into_iter().for_each(join);
        nodes[0].client("ender").publish("load/end", "", 1);
        for received in self.subscribers.into_iter().map(join) {
            for (topic, count) in &sent {
                let mut numbers = received[topic].clone();
                if topic.contains("qos1") {
                    let mut seen = BTreeSet::new();
                    numbers.retain(|&number| seen.insert(number));
                }
                assert!(
                    numbers.iter().copied().eq(0..*count),
                    "{topic}: {count} sent, {numbers:?}"
                );
            }
        }
        self.shared.check_keys(nodes);
        self.shared.check_rooms(nodes);
        for filter in ["load/#", "$kv/#"] {
            let [a, b, c] = nodes.each_ref().map(|node| history(node, filter));
            assert!(
                !a.is_empty() && a == b && b == c,
                "histories of {filter} differ"
            );
        }
    }
}

fn join<T>(thread: JoinHandle<T>) -> T {
    thread.join().unwrap()
}

impl Shared {
    fn record(&self, round: u64, event: Event) {
        let mut rounds = self.rounds.lock().unwrap();
        let start = || vec![Event::Restore(self.version_floor.load(SeqCst))];
        rounds.entry(round).or_insert_with(start).push(event);
    }

    fn check_keys(&self, nodes: &[Broker]) {
        for (&round, events) in self.rounds.lock().unwrap().iter_mut() {
            // What is there in the end shows a write that was lost later.
            for op in [Op::Get(0), Op::Get(1)] {
                let (name, request) = op.request(round);
                let reply = nodes[round as usize % NODES].http().request(name, request);
                events.push(Event::Invoke(usize::MAX, op));
                events.push(Event::Return(usize::MAX, answer_in(&reply)));
            }
            assert!(is_linearizable(events), "round {round}: {events:?}");
        }
    }

    fn check_rooms(&self, nodes: &[Broker]) {
        for (&id, serials) in self.winners.lock().unwrap().iter() {
            let http = nodes[id as usize % NODES].http();
            let reply = ok(http.request("room/get", json!({"id": id.to_string()})));
            let winner = &reply["room"]["serial"];
            assert!(
                serials.iter().all(|it| it == winner),
                "{reply}: {serials:?}"
            );
        }
    }
}

/// A client that goes to the next node whenever it loses one.
struct Rover {
    shared: Arc<Shared>,
    id: String,
    next_node: usize,
    slot: usize,
    client: Option<Client>,
}

impl Rover {
    /// Tries `exchange` once, on a new connection if the last one has been lost.
    fn attempt<T>(
        &mut self,
        connect: &Connect,
        exchange: impl FnOnce(&mut Client) -> Option<T>,
    ) -> Option<T> {
        let mut client = self
            .client
            .take()
            .unwrap_or_else(|| self.reconnect(connect));
        let outcome = exchange(&mut client)?;
        self.client = Some(client);
        Some(outcome)
    }

    /// It waits for as long as a new cluster may take to be founded.
    fn reconnect(&mut self, connect: &Connect) -> Client {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let index = self.next_node % NODES;
            let address = self.shared.addresses.lock().unwrap().get(index).copied();
            if let Some(address) = address {
                self.next_node += 1;
                if let Some(client) = Client::reach(address, connect) {
                    // A node may be paused for longer than a client usually waits.
                    client.set_patience(PATIENCE);
                    return client;
                }
            }
            assert!(Instant::now() < deadline, "no node takes the client");
            thread::sleep(PACE);
        }
    }

    fn goes_on(&self) -> bool {
        self.shared.steps[self.slot].fetch_add(1, SeqCst);
        thread::sleep(PACE);
        !self.shared.is_ending.load(SeqCst)
    }

    fn receive(mut self) -> Received {
        let id = self.id.clone();
        let (mut received, mut unreleased) = (Received::new(), HashSet::new());
        let mut listen = |client: &mut Client| loop {
            assert!(client.accepted.session_present);
            match client.read()? {
                Reply::Message(message) if message.topic == "load/end" => return Some(()),
                Reply::Message(message) => {
                    if message.qos == 1 || unreleased.insert(message.packet_id) {
                        let number = message.text().parse().unwrap();
                        received.entry(message.topic).or_default().push(number);
                    }
                    let kind = [AckKind::PubAck, AckKind::PubRec][usize::from(message.qos) - 1];
                    client.send_ack(kind, message.packet_id);
                }
                Reply::Ack(AckKind::PubRel, packet_id, _) => {
                    unreleased.remove(&packet_id);
                    client.send_ack(AckKind::PubComp, packet_id);
                }
                Reply::Disconnect(_) => return None,
                other => panic!("{other:?}"),
            }
        };
        while self.attempt(&durable(V5, &id), &mut listen).is_none() {}
        received
    }

    fn publish(mut self, qos: u8) -> (String, u64) {
        let (id, topic) = (self.id.clone(), format!("load/{}", self.id));
        let packet_id = |number: u64| (number % 1000 + 1) as u16;
        let mut count = 0;
        while self.goes_on() {
            let (mut unanswered, mut unreleased) = (count..count + WINDOW, count..count + WINDOW);
            let mut is_repeat = false;
            let mut exchange = |client: &mut Client| {
                let dup = std::mem::replace(&mut is_repeat, true);
                for number in unanswered.clone() {
                    client.send(&Packet::Publish(Publish {
                        packet_id: packet_id(number),
                        dup,
                        ..message(&topic, &number.to_string(), qos)
                    }));
                }
                for number in unanswered.clone() {
                    let is_taken = take_ack(client, packet_id(number))?;
                    assert!(is_taken, "{topic}: {number} was refused");
                    unanswered.start += 1;
                }
                if qos == 2 {
                    for number in unreleased.clone() {
                        client.send_ack(AckKind::PubRel, packet_id(number));
                    }
                    for number in unreleased.clone() {
                        take_ack(client, packet_id(number))?;
                        unreleased.start += 1;
                    }
                }
                Some(())
            };
            while self.attempt(&durable(V5, &id), &mut exchange).is_none() {}
            count += WINDOW;
        }
        (topic, count)
    }

    /// `None` if the request may or may not have taken effect.
    fn ask(&mut self, op: &str, mut request: Value) -> Option<Value> {
        let (id, is_new) = (self.id.clone(), self.client.is_none());
        let reply_to = format!("reply/{id}");
        request["replyTo"] = reply_to.as_str().into();
        self.attempt(&Connect::new(V5, &id), |client| {
            if is_new {
                client.send(&Packet::Subscribe(Subscribe {
                    packet_id: 1,
                    filters: vec![(&reply_to, QoS::AtMostOnce.into())],
                    ..Default::default()
                }));
            }
            let (topic, payload) = (format!("$request/{op}"), request.to_string());
            client.send(&Packet::Publish(message(&topic, &payload, 0)));
            loop {
                if let Reply::Message(reply) = client.read()? {
                    return Some(reply.json()).filter(|it| it["error"]["code"] != "unavailable");
                }
            }
        })
    }

    fn race(mut self) {
        while self.goes_on() {
            let ticket = self.shared.races.fetch_add(1, SeqCst);
            let (room, serial) = (ticket / NODES as u64, ticket.to_string());
            let request = json!({
                "id": room.to_string(), "serial": serial, "server": self.id, "activateWithin": 600,
            });
            if let Some(reply) = self.ask("room/create", request).map(ok) {
                let winner = &reply["room"]["serial"];
                assert_eq!(reply["created"], *winner == serial, "{reply}");
                let mut winners = self.shared.winners.lock().unwrap();
                winners.entry(room).or_default().push(winner.clone());
            }
        }
    }

    fn use_keys(mut self) {
        let (mut rng, mut version) = (Rng::with_seed(self.slot as u64), 0);
        // To the checker, a client whose op is never answered does nothing more.
        let mut actor = self.slot;
        while self.goes_on() {
            let round = self.shared.tickets.fetch_add(1, SeqCst) / OPS_PER_ROUND;
            let op = Op::random(&mut rng, version);
            let (name, request) = op.request(round);
            self.shared.record(round, Event::Invoke(actor, op));
            match self.ask(name, request) {
                Some(reply) => {
                    let answer = answer_in(&reply);
                    version = answer.last().map_or(0, |entry| entry.version);
                    self.shared.record(round, Event::Return(actor, answer));
                }
                None => actor += NODES,
            }
        }
    }
}

/// Whether the next acknowledgement is a success, or `None` once the connection has gone.
fn take_ack(client: &mut Client, packet_id: u16) -> Option<bool> {
    match client.read()? {
        Reply::Ack(_, id, answer) if id == packet_id => Some(!answer.reason.is_failure()),
        Reply::Disconnect(_) => None,
        other => panic!("expected an acknowledgement of {packet_id}, got {other:?}"),
    }
}
