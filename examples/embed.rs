//! Runs a broker inside this process, and replays a message after starting it again.
//!
//! ```sh
//! cargo run --example embed
//! ```

use std::error::Error;
use std::path::Path;

use caddis::{Config, Server};
use rumqttc::{AsyncClient, Event, EventLoop, MqttOptions, Packet, QoS};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;

    let server = start(folder.path()).await?;
    let (client, mut events) = connect(&server)?;
    client
        .publish("sensor/1/temp", QoS::AtLeastOnce, false, "21.5")
        .await?;
    while !matches!(events.poll().await?, Event::Incoming(Packet::PubAck(_))) {}
    server.shutdown().await?;

    let server = start(folder.path()).await?;
    let (client, mut events) = connect(&server)?;
    client
        .subscribe("$replay/earliest/#", QoS::AtLeastOnce)
        .await?;
    let message = loop {
        if let Event::Incoming(Packet::Publish(message)) = events.poll().await? {
            break message;
        }
    };
    let payload = str::from_utf8(&message.payload)?;
    assert_eq!(payload, "21.5");
    println!("Replayed {payload} on {}", message.topic);
    Ok(server.shutdown().await?)
}

async fn start(folder: &Path) -> Result<Server, caddis::Error> {
    let config = Config::default()
        .with_data_dir(folder)
        .with_mqtt([([127, 0, 0, 1], 0).into()])
        .with_http([]);
    Server::start(config).await
}

fn connect(server: &Server) -> Result<(AsyncClient, EventLoop), Box<dyn Error>> {
    let address = server.address("mqtt").ok_or("no MQTT listener")?;
    let options = MqttOptions::new("embed", address.ip().to_string(), address.port());
    Ok(AsyncClient::new(options, 16))
}
