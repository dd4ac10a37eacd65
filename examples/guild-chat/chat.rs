//! A chat server: activates the rooms that it is given, and passes on what is said in them.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::link::{Link, Result};

pub fn serve(name: &str, port: u16) -> Result<()> {
    let mut link = Link::connect(name, port)?;
    link.subscribe("$rooms/+")?;
    link.subscribe(&format!("chats/{name}/say"))?;
    // The registration lasts as long as this connection, and the rooms as long as the registration.
    link.request("service/register", json!({"service": "chat"}))?;

    let mut serials: HashMap<String, Value> = HashMap::new();
    loop {
        let message = link.receive()?;
        match message.topic.strip_prefix("$rooms/") {
            Some(id) if message.payload.is_empty() => drop(serials.remove(id)),
            Some(id) => {
                let room = message.json()?;
                if room["server"] == name && room["state"] == "creating" {
                    // This fails if the room has since been deleted or created again.
                    match link.request("room/activate", json!({"id": id, "serial": room["serial"]}))
                    {
                        Ok(_) => drop(serials.insert(id.to_owned(), room["serial"].clone())),
                        Err(error) => eprintln!("{name} lost room {id}: {error}"),
                    }
                }
            }
            None => relay(&mut link, &serials, &message.json()?)?,
        }
    }
}

/// Publishes a line only while the room is still the one that this server activated, so a server
/// that was given up for dead cannot talk over its successor.
fn relay(link: &mut Link, serials: &HashMap<String, Value>, said: &Value) -> Result<()> {
    let id = said["guild"].to_string();
    let (Some(serial), Some(player), Some(text)) = (
        serials.get(&id),
        said["player"].as_str(),
        said["text"].as_str(),
    ) else {
        return Ok(());
    };
    let txn = json!({
        "if": [{"key": format!("$rooms/{id}"), "field": "serial", "equals": serial}],
        "then": [{"op": "publish", "topic": format!("guilds/{id}/lines"), "payload": format!("{player}: {text}")}],
    });
    link.request("txn", txn).map(drop)
}
