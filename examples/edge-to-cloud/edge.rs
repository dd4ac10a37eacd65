//! The edge broker. It is this program run again as a process of its own, so that it can be killed.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Stdio;

use caddis::{Config, Server};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::Result;

/// With this variable set to a configuration file, the program is the edge.
pub const CONFIG_VARIABLE: &str = "EDGE_CONFIG";

/// Does what `caddis --config` would, and prints the broker's address.
pub async fn serve(config: &Path) -> Result {
    let server = Server::start(Config::from_file(config)?).await?;
    println!("{}", server.address("mqtt").ok_or("no MQTT listener")?);
    Err(server.failed().await.into())
}

pub struct Edge {
    pub address: SocketAddr,
    process: Child,
}

impl Edge {
    pub async fn start(config: &Path) -> Result<Self> {
        let mut process = Command::new(std::env::current_exe()?)
            .env(CONFIG_VARIABLE, config)
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let output = BufReader::new(process.stdout.as_mut().ok_or("no output")?);
        let line = output.lines().next_line().await?;
        let address = line.ok_or("the edge did not start")?.parse()?;
        Ok(Self { address, process })
    }

    /// Sends SIGKILL, as `kill -9` does.
    pub async fn kill(mut self) -> Result {
        Ok(self.process.kill().await?)
    }
}
