//! A server under test, on loopback, with a folder of its own that goes when it does.

mod cluster;
mod credentials;
mod disk;
mod program;
mod settings;

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, TcpListener};

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

pub use self::credentials::{ADMIN, PASSWORD, fleet_acl, token_for, user_name};
pub use self::disk::SLOW_SYNC;
pub use self::program::{BASELINE, Program};
pub use self::settings::{Access, Listener, Setup};
use crate::Result;
use crate::client::Client;
use crate::net::{self, Endpoint, Transport, http};
use crate::packets::Session;
use crate::process::{Cores, Process};

const START_LIMIT: Duration = Duration::from_secs(60);
const LOG: &str = "server.log";
const DATA: &str = "data";

/// Where a server listens.
#[derive(Clone, Copy)]
pub struct Ports {
    /// Its own protocol over plain TCP.
    pub plain: u16,
    /// Caddis's HTTP API, NATS's monitoring, or the port that etcd keeps for its peers.
    pub http: u16,
    /// MQTT over TLS or WebSocket, if the setup asks for it, or the port of NATS's routes.
    pub layered: u16,
}

impl Ports {
    fn find_free<const N: usize>() -> Result<[Self; N]> {
        let bind = |_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
        let held = (0..3 * N).map(bind).collect::<io::Result<Vec<_>>>()?;
        let free = held.iter().map(|socket| Ok(socket.local_addr()?.port()));
        let free = free.collect::<io::Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|index| Self {
            plain: free[3 * index],
            http: free[3 * index + 1],
            layered: free[3 * index + 2],
        }))
    }
}

pub struct Server<'a> {
    pub ports: Ports,
    /// Where the load connects.
    pub endpoint: Endpoint,
    /// In a cluster: its other nodes, and its NATS servers. Dropping one kills it.
    pub other_nodes: Vec<Server<'a>>,
    pub engines: Vec<Server<'a>>,
    program: Program,
    cores: &'a Cores,
    setup: Setup,
    command: Command,
    child: Child,
    folder: TempDir,
}

impl<'a> Server<'a> {
    pub fn start(program: Program, setup: &Setup, cores: &'a Cores) -> Result<Self> {
        if setup.is_cluster {
            return Self::start_cluster(program, setup, cores);
        }
        let [ports] = Ports::find_free()?;
        Self::launch(program, setup, cores, ports, "")
    }

    /// Another server like this one. `more` ends its configuration.
    pub fn start_another(&self, more: &str) -> Result<Self> {
        let [ports] = Ports::find_free()?;
        Self::launch(self.program, &self.setup, self.cores, ports, more)
    }

    /// `more` ends its configuration.
    fn launch(
        program: Program,
        setup: &Setup,
        cores: &'a Cores,
        ports: Ports,
        more: &str,
    ) -> Result<Self> {
        // The system's temporary folder is often in memory, where a sync costs nothing.
        fs::create_dir_all(env!("CARGO_TARGET_TMPDIR"))?;
        let folder = TempDir::with_prefix_in("bench-", env!("CARGO_TARGET_TMPDIR"))?;
        let (port, transport) = match setup.listener {
            Listener::Tcp => (ports.plain, Transport::Tcp),
            Listener::WebSocket => (ports.layered, Transport::WebSocket),
            Listener::Tls => {
                let config = credentials::write_certificate(folder.path())?;
                (ports.layered, Transport::Tls(config))
            }
        };
        let mut command = settings::command(program, setup, ports, folder.path(), more)?;
        let log = File::create(folder.path().join(LOG))?;
        command.current_dir(folder.path()).stdin(Stdio::null());
        command.stdout(log.try_clone()?).stderr(log);
        let mut server = Self {
            ports,
            endpoint: Endpoint {
                transport,
                ..Endpoint::tcp(port)
            },
            other_nodes: Vec::new(),
            engines: Vec::new(),
            program,
            cores,
            setup: *setup,
            child: cores.spawn(&mut command, setup.cores)?,
            command,
            folder,
        };
        let ready = server.wait_until_ready();
        ready.map_err(|error| server.explain(&error.to_string()))?;
        Ok(server)
    }

    pub fn process(&self) -> Process {
        Process(self.child.id())
    }

    pub fn is_caddis(&self) -> bool {
        self.program == Program::Caddis
    }

    /// Plain TCP, whatever the load uses.
    pub fn plain_endpoint(&self) -> Endpoint {
        Endpoint::tcp(self.ports.plain)
    }

    /// Replaces the ACL file, and tells the server so.
    pub fn reload_acl(&self, acl: &str) -> Result<()> {
        let new = self.folder.path().join("acl.new");
        fs::write(&new, acl)?;
        fs::rename(new, self.folder.path().join(credentials::ACL))?;
        self.process().hang_up()
    }

    /// Kills the server and starts it again. Returns how long it then took to let a client in.
    pub fn crash_and_restart(&mut self) -> Result<Duration> {
        self.child.kill()?;
        self.child.wait()?;
        let started = Instant::now();
        self.child = self.cores.spawn(&mut self.command, self.setup.cores)?;
        self.wait_until_ready()?;
        Ok(started.elapsed())
    }

    /// One of Caddis's metrics.
    pub fn metric(&self, name: &str) -> Result<f64> {
        let page = http::get(self.ports.http, "/metrics")?;
        let mut lines = page.lines();
        let value = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        Ok(value.ok_or(format!("no metric {name}"))?.parse()?)
    }

    fn log(&self) -> String {
        let log = fs::read(self.folder.path().join(LOG)).unwrap_or_default();
        String::from_utf8_lossy(&log).into_owned()
    }

    /// A fault, with the server's last words.
    pub fn explain(&mut self, fault: &str) -> String {
        // A server that aborts closes its connections a moment before it can be waited for.
        std::thread::sleep(Duration::from_millis(200));
        let fault = match self.child.try_wait() {
            Ok(Some(status)) => format!("the server ended ({status})\n{fault}"),
            _ => fault.to_owned(),
        };
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        let last = &lines[lines.len().saturating_sub(4)..];
        (last.iter()).fold(fault, |text, line| format!("{text}\n{line:?}"))
    }

    fn wait_until_ready(&mut self) -> Result<()> {
        if let Some(mebibytes) = self.setup.memory_cap {
            self.process().cap_memory(mebibytes << 20)?;
        }
        let started = Instant::now();
        loop {
            let probe = match self.program {
                Program::Redis | Program::Nats => net::connect(self.ports.plain).map(drop),
                Program::Etcd => http::get(self.ports.plain, "/health").map(drop),
                _ => Client::connect(self.ports.plain, "probe", Session::Clean)
                    .and_then(Client::leave),
            };
            let Err(error) = probe else { return Ok(()) };
            if self.child.try_wait()?.is_some() || started.elapsed() > START_LIMIT {
                return Err(format!("the server did not start: {error}").into());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        // Both fail only if it has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
