//! An edge broker bridges to a cloud broker. The link is cut and the edge is killed, and still every
//! reading reaches the cloud, and every command the edge, once and in order.
//!
//! ```sh
//! cargo run --example edge-to-cloud
//! ```

mod edge;
mod uplink;

use std::error::Error;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use caddis::{Config, Server};
use rumqttc::{AsyncClient, Event, EventLoop, MqttOptions, Packet, QoS};
use tokio::time::timeout;

use crate::edge::Edge;
use crate::uplink::Uplink;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const PATIENCE: Duration = Duration::from_secs(30);
/// How many messages are published at a time.
const BATCH: usize = 1000;

#[tokio::main]
async fn main() -> Result {
    if let Some(config) = std::env::var_os(edge::CONFIG_VARIABLE) {
        return edge::serve(config.as_ref()).await;
    }
    let folder = tempfile::tempdir()?;
    let config = Config::default()
        .with_data_dir(folder.path().join("cloud-data"))
        .with_mqtt([([127, 0, 0, 1], 0).into()])
        .with_http([]);
    let server = Server::start(config).await?;
    let cloud = server.address("mqtt").ok_or("no MQTT listener")?;
    let uplink = Uplink::to(cloud).await?;
    let config = folder.path().join("edge.toml");
    let text = include_str!("edge.toml").replace("UPLINK", &uplink.address.to_string());
    std::fs::write(&config, text)?;

    let edge = Edge::start(&config).await?;
    println!("The link is up. A sensor publishes {BATCH} readings at the edge.");
    publish(edge.address, "sensor/1", 0..BATCH).await?;
    audit(cloud, "site-7/sensor/1", BATCH).await?;

    uplink.set_cut(true);
    println!("The link is cut. The sensor publishes {BATCH} more, and the cloud 10 commands.");
    publish(edge.address, "sensor/1", BATCH..2 * BATCH).await?;
    publish(cloud, "site-7/cmd/1", 0..10).await?;

    edge.kill().await?;
    println!(
        "The edge is killed with SIGKILL, and starts again. The sensor publishes {BATCH} more."
    );
    let edge = Edge::start(&config).await?;
    publish(edge.address, "sensor/1", 2 * BATCH..3 * BATCH).await?;

    uplink.set_cut(false);
    println!("The link is back.");
    audit(cloud, "site-7/sensor/1", 3 * BATCH).await?;
    audit(edge.address, "cmd/1", 10).await?;
    edge.kill().await?;
    Ok(server.shutdown().await?)
}

fn connect(broker: SocketAddr) -> (AsyncClient, EventLoop) {
    let options = MqttOptions::new("example", broker.ip().to_string(), broker.port());
    AsyncClient::new(options, BATCH)
}

async fn next_packet(events: &mut EventLoop) -> Result<Packet> {
    loop {
        if let Event::Incoming(packet) = timeout(PATIENCE, events.poll()).await?? {
            return Ok(packet);
        }
    }
}

/// Returns once the broker has acknowledged every number.
async fn publish(broker: SocketAddr, topic: &str, numbers: Range<usize>) -> Result {
    let (client, mut events) = connect(broker);
    for number in numbers.clone() {
        client.try_publish(topic, QoS::AtLeastOnce, false, number.to_string())?;
    }
    for _ in numbers {
        while !matches!(next_packet(&mut events).await?, Packet::PubAck(_)) {}
    }
    Ok(())
}

/// Replays a topic until its last number comes. Fails unless each came once, and in order.
async fn audit(broker: SocketAddr, topic: &str, count: usize) -> Result {
    let (client, mut events) = connect(broker);
    client.try_subscribe(format!("$replay/earliest/{topic}"), QoS::AtLeastOnce)?;
    let mut found: Vec<usize> = Vec::new();
    while found.last() != Some(&(count - 1)) {
        if let Packet::Publish(message) = next_packet(&mut events).await? {
            found.push(str::from_utf8(&message.payload)?.parse()?);
        }
    }
    let missing = (0..count).filter(|it| !found.contains(it)).count();
    let repeated = found.len() + missing - count;
    println!(
        "  {topic} has {} messages: {missing} missing, {repeated} repeated",
        found.len()
    );
    assert!(found.into_iter().eq(0..count));
    Ok(())
}
