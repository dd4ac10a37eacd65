//! A room's whole life: created by one of many, activated, and deleted.

use std::io::Write;
use std::sync::Barrier;
use std::thread;

use rumqttc::{Client, Connection, Event, MqttOptions, Packet, QoS};
use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const GATES: usize = 20;
const GUILD: &str = "1004";

pub fn run(host: &str, port: u16, out: &mut impl Write) -> Result<()> {
    let mut chat = Server::connect("chat", host, port)?;
    let create = chat.load(include_str!("create.lua"))?;
    let activate = chat.load(include_str!("activate.lua"))?;
    let delete = chat.load(include_str!("delete.lua"))?;

    let gates = (0..GATES).map(|gate| Server::connect(&format!("gate{gate}"), host, port));
    let gates = gates.collect::<Result<Vec<_>>>()?;
    let start = Barrier::new(GATES);
    // Each gate proposes a serial of its own, and learns from the room whose was taken.
    let race = |mut gate: Server| -> Result<(String, Value)> {
        let serial = format!("{}-1", gate.name);
        start.wait();
        let room = gate.run(&create, &[GUILD, &serial, "chat"])?;
        Ok((serial, room))
    };
    let outcomes = thread::scope(|scope| {
        let racers = gates.into_iter().map(|gate| scope.spawn(|| race(gate)));
        let racers: Vec<_> = racers.collect();
        let outcomes = racers
            .into_iter()
            .map(|racer| racer.join().expect("a gate"));
        outcomes.collect::<Result<Vec<_>>>()
    })?;

    // HGETALL gives names and values in turn, and the serial was set first.
    let (winners, losers): (Vec<_>, Vec<_>) = outcomes
        .iter()
        .partition(|(serial, room)| room[1] == **serial);
    let [(serial, room)] = winners[..] else {
        return Err(format!("{} gates won", winners.len()).into());
    };
    let agreeing = losers.iter().filter(|(_, seen)| seen == room).count();
    writeln!(out, "1 gate created {room}")?;
    writeln!(out, "{agreeing} gates were given that room")?;

    for (step, script, args) in [
        (
            "activate with a loser's serial",
            &activate,
            &[GUILD, &losers[0].0][..],
        ),
        (
            "activate with the winner's serial",
            &activate,
            &[GUILD, serial],
        ),
        (
            "delete if still creating",
            &delete,
            &[GUILD, serial, "creating"],
        ),
        ("delete if active", &delete, &[GUILD, serial, "active"]),
    ] {
        writeln!(out, "{step}: {}", chat.run(script, args)?)?;
    }
    Ok(())
}

/// A game server, which is an ordinary MQTT 3.1.1 client.
struct Server {
    name: String,
    client: Client,
    connection: Connection,
}

impl Server {
    fn connect(name: &str, host: &str, port: u16) -> Result<Self> {
        let (client, connection) = Client::new(MqttOptions::new(name, host, port), 4);
        client.subscribe(format!("reply/{name}"), QoS::AtLeastOnce)?;
        let mut server = Self {
            name: name.to_owned(),
            client,
            connection,
        };
        let unreachable = |error| format!("cannot reach {host}:{port}: {error}");
        while !matches!(server.next().map_err(unreachable)?, Packet::SubAck(_)) {}
        Ok(server)
    }

    /// In Redis: `SCRIPT LOAD`.
    fn load(&mut self, source: &str) -> Result<Value> {
        Ok(self.request("script/load", json!({ "source": source }))?["sha"].take())
    }

    /// In Redis: `EVALSHA sha 2 guilds room:1004 args...`.
    fn run(&mut self, sha: &Value, args: &[&str]) -> Result<Value> {
        let keys = ["guilds", &format!("room:{GUILD}")];
        let fields = json!({ "sha": sha, "keys": keys, "args": args });
        Ok(self.request("script/run", fields)?["result"].take())
    }

    fn request(&mut self, op: &str, mut fields: Value) -> Result<Value> {
        fields["replyTo"] = format!("reply/{}", self.name).into();
        let (topic, payload) = (format!("$request/{op}"), fields.to_string());
        self.client
            .publish(topic, QoS::AtLeastOnce, false, payload)?;
        loop {
            if let Packet::Publish(reply) = self.next()? {
                let reply: Value = serde_json::from_slice(&reply.payload)?;
                return match reply.get("error") {
                    Some(error) => Err(format!("{op}: {error}").into()),
                    None => Ok(reply),
                };
            }
        }
    }

    fn next(&mut self) -> Result<Packet> {
        for event in self.connection.iter() {
            if let Event::Incoming(packet) = event? {
                return Ok(packet);
            }
        }
        Err("the connection has ended".into())
    }
}
