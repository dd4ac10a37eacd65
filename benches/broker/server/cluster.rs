//! Three NATS servers and some nodes of Caddis.

use super::{Ports, Program, Server, Setup};
use crate::Result;
use crate::process::Cores;

impl<'a> Server<'a> {
    /// The first node, which holds the other servers.
    pub(super) fn start_cluster(program: Program, setup: &Setup, cores: &'a Cores) -> Result<Self> {
        let all_ports = Ports::find_free::<3>()?;
        let url = |port| format!("nats://127.0.0.1:{port}");
        let routes = all_ports.map(|ports| url(ports.layered));
        let mut engines = Vec::new();
        for (index, ports) in all_ports.into_iter().enumerate() {
            let more = format!(
                "server_name: \"{index}\"\nhttp: \"127.0.0.1:{}\"\n\
                 cluster {{ name: bench, listen: \"127.0.0.1:{}\", routes: {routes:?} }}\n",
                ports.http, ports.layered
            );
            engines.push(Self::launch(Program::Nats, setup, cores, ports, &more)?);
        }
        let servers = all_ports.map(|ports| url(ports.plain));
        let monitor = all_ports.map(|ports| format!("http://127.0.0.1:{}", ports.http));
        let node = |index: u8| {
            let table = format!("[cluster]\nnode = '{index}'\nservers = {servers:?}\n");
            let [ports] = Ports::find_free()?;
            let launch = |more: &str| Self::launch(program, setup, cores, ports, more);
            match launch(&format!("{table}monitor = {monitor:?}\n")) {
                // The first release does not know that key, and later ones need it.
                Err(_) if program == Program::Baseline => launch(&table),
                launched => launched,
            }
        };
        let mut first = node(0)?;
        first.other_nodes = (1..setup.nodes).map(node).collect::<Result<_>>()?;
        first.engines = engines;
        Ok(first)
    }

    /// Kills the NATS server that first led the stream of entries.
    pub fn kill_leader(&mut self) -> Result<()> {
        let leads = |engine: &Self| engine.log().contains("new stream leader for '$G > caddis'");
        let leader = self.engines.iter().position(leads);
        self.engines
            .remove(leader.ok_or("the stream has no leader")?);
        Ok(())
    }
}
