//! Three NATS servers and three nodes of Caddis.

use super::{Ports, Program, Server, Setup};
use crate::Result;
use crate::process::Cores;

impl<'a> Server<'a> {
    /// The first node, which holds the five other servers.
    pub(super) fn start_cluster(setup: &Setup, cores: &'a Cores) -> Result<Self> {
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
        let node = |name: &str| {
            let more = format!(
                "[cluster]\nnode = '{name}'\nservers = {servers:?}\nmonitor = {monitor:?}\n"
            );
            let [ports] = Ports::find_free()?;
            Self::launch(Program::Caddis, setup, cores, ports, &more)
        };
        let mut first = node("a")?;
        first.other_nodes = vec![node("b")?, node("c")?];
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
