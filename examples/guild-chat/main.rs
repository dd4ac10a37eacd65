//! Guild chat with two gate servers and two chat servers around one broker.
//!
//! ```sh
//! cargo run --example guild-chat
//! ```
//!
//! This process is the broker and the players. It starts itself four more times, as the servers.

mod chat;
mod gate;
mod link;

use std::env;
use std::process::{Child, Command};

use serde_json::{Value, json};

use link::{Link, Result};

/// Set in the servers' environment, to a kind, a name and the broker's port.
const ROLE: &str = "GUILD_CHAT_ROLE";
const GUILD: u32 = 1004;

fn main() -> Result<()> {
    let role = env::var(ROLE).unwrap_or_default();
    match role.split(' ').collect::<Vec<_>>()[..] {
        ["gate", name, port] => gate::serve(name, port.parse()?),
        ["chat", name, port] => chat::serve(name, port.parse()?),
        _ => with_broker(play),
    }
}

fn with_broker(run: fn(u16) -> Result<()>) -> Result<()> {
    let data = tempfile::tempdir()?;
    let config = caddis::Config::default()
        .with_data_dir(data.path())
        .with_mqtt([([127, 0, 0, 1], 0).into()])
        .with_http([]);
    let runtime = tokio::runtime::Runtime::new()?;
    let broker = runtime.block_on(caddis::Server::start(config))?;
    run(broker.address("mqtt").ok_or("no MQTT listener")?.port())?;
    Ok(runtime.block_on(broker.shutdown())?)
}

fn play(port: u16) -> Result<()> {
    let mut servers = Vec::new();
    for (kind, name) in [
        ("gate", "gate-1"),
        ("gate", "gate-2"),
        ("chat", "chat-1"),
        ("chat", "chat-2"),
    ] {
        servers.push(Server::start(kind, name, port)?);
    }
    let mut operator = Link::connect("operator", port)?;
    println!("Live: {}", await_servers(&mut operator, 4)?);

    println!("\nAnn and Bob join guild {GUILD} at once, through different gates.");
    let mut ann = Player::knock("ann", "gate-1", port)?;
    let mut bob = Player::knock("bob", "gate-2", port)?;
    let (room, ann_won) = ann.enter()?;
    let (same_room, bob_won) = bob.enter()?;
    assert!(ann_won != bob_won && room["serial"] == same_room["serial"]);

    for number in 1..=60 {
        let speaker = if number % 2 == 1 { &mut ann } else { &mut bob };
        speaker.say(&room, &format!("line {number}"))?;
        assert_eq!(ann.hear()?, bob.hear()?);
    }
    println!("\nThey say 60 lines. Cat joins late, and gets the last 50.");
    let mut cat = Player::knock("cat", "gate-1", port)?;
    cat.enter()?;
    let lines = (0..50).map(|_| cat.hear()).collect::<Result<Vec<_>>>()?;
    println!("  cat reads from {:?} to {:?}", lines[0], lines[49]);
    assert_eq!([&lines[0], &lines[49]], ["ann: line 11", "bob: line 60"]);

    println!("\nThe room's server, {}, is killed.", room["server"]);
    servers.retain(|server| room["server"] != server.name);
    println!("Live: {}", await_servers(&mut operator, 3)?);
    assert_eq!(
        operator.request("room/list", json!({}))?["rooms"],
        json!([])
    );

    println!("\nIts room went with it, so the next join places the room again.");
    let mut dan = Player::knock("dan", "gate-2", port)?;
    let (new_room, dan_won) = dan.enter()?;
    assert!(dan_won && new_room["server"] != room["server"]);
    dan.say(&new_room, "anyone here?")?;
    let line = cat.hear()?;
    println!("  cat reads {line:?}");
    assert_eq!(line, "dan: anyone here?");
    Ok(())
}

/// Watches the registrations until there are `count`, and returns their names.
fn await_servers(link: &mut Link, count: usize) -> Result<Value> {
    let mut list = link.request("service/list", json!({}))?;
    loop {
        let instances = list["instances"].as_array().ok_or("no instances")?;
        if instances.len() == count {
            return Ok(instances.iter().map(|it| it["instance"].clone()).collect());
        }
        list = link.request("service/list", json!({"waitRevision": list["revision"]}))?;
    }
}

/// A server's process. Dropping it kills it, with no chance to say goodbye.
struct Server {
    name: &'static str,
    process: Child,
}

impl Server {
    fn start(kind: &str, name: &'static str, port: u16) -> Result<Self> {
        let role = format!("{kind} {name} {port}");
        let process = Command::new(env::current_exe()?).env(ROLE, role).spawn()?;
        Ok(Self { name, process })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Both fail only if it has gone already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

struct Player {
    name: &'static str,
    link: Link,
}

impl Player {
    /// Asks a gate for the guild's room.
    fn knock(name: &'static str, gate: &str, port: u16) -> Result<Self> {
        let link = Link::connect(name, port)?;
        link.subscribe(&format!("players/{name}"))?;
        link.publish(
            &format!("gates/{gate}/join"),
            &json!({"player": name, "guild": GUILD}),
        )?;
        Ok(Self { name, link })
    }

    /// Takes the gate's answer: the room, and whether that gate created it.
    fn enter(&mut self) -> Result<(Value, bool)> {
        let answer = self.link.receive()?.json()?;
        let (room, created) = (&answer["room"], answer["created"] == true);
        let verb = if created { "created" } else { "found" };
        println!(
            "  {}'s gate {verb} room {} on {}, now {}",
            self.name, room["serial"], room["server"], room["state"]
        );
        assert_eq!(room["state"], "active");
        self.link
            .subscribe(&format!("$replay/last-50/guilds/{GUILD}/lines"))?;
        Ok((room.clone(), created))
    }

    fn say(&mut self, room: &Value, text: &str) -> Result<()> {
        let server = room["server"].as_str().ok_or("a room without a server")?;
        self.link.publish(
            &format!("chats/{server}/say"),
            &json!({"player": self.name, "guild": GUILD, "text": text}),
        )
    }

    fn hear(&mut self) -> Result<String> {
        Ok(self.link.receive()?.payload)
    }
}
