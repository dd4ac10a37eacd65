//! A gate server: finds or creates a guild's room for each player who joins.

use std::process;

use serde_json::json;

use crate::link::{Link, Result};

pub fn serve(name: &str, port: u16) -> Result<()> {
    let mut link = Link::connect(name, port)?;
    link.subscribe(&format!("gates/{name}/join"))?;
    link.request("service/register", json!({"service": "gate"}))?;

    for attempt in 1_u64.. {
        let join = link.receive()?.json()?;
        let (id, player) = (&join["guild"], join["player"].as_str().ok_or("no player")?);

        // Every gate just tries. The first makes the room, on the chat server that has the
        // fewest, and the others are given that room.
        let serial = format!("{name}.{}.{attempt}", process::id());
        let creation = link.request(
            "room/create",
            json!({"id": id, "serial": serial, "service": "chat"}),
        )?;
        let active = link.request("room/get", json!({"id": id, "waitActive": true}))?;

        let answer = json!({"created": creation["created"], "room": active["room"]});
        link.publish(&format!("players/{player}"), &answer)?;
    }
    Ok(())
}
