//! NATS servers on loopback, and just enough of a client to ask JetStream things.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::eventually;

pub const JETSTREAM: &str = "jetstream { store_dir: store, sync_interval: always }\n";

/// The subject of the cluster metadata.
pub const CHARTER: &str = "$O.caddis.C.charter";

/// Dropping it kills the servers.
pub struct Nats {
    pub servers: Vec<Server>,
}

pub struct Server {
    pub address: SocketAddr,
    /// Where its peers reach it.
    pub route: Option<SocketAddr>,
    /// Whom it runs as, if not the test's own user.
    pub user: Option<u32>,
    program: &'static str,
    folder: TempDir,
    process: Option<Child>,
}

/// One that the system will not hand out by itself, so that it stays free while a server is down.
pub fn free_address() -> SocketAddr {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let first = 10_000 + (std::process::id() % 70) as u16 * 200;
    loop {
        let port = first + TAKEN.fetch_add(1, Ordering::Relaxed);
        if let Ok(socket) = TcpListener::bind(("127.0.0.1", port)) {
            return socket.local_addr().unwrap();
        }
    }
}

impl Nats {
    pub fn single() -> Self {
        Self::configured(JETSTREAM).started()
    }

    /// One server, not yet started.
    pub fn configured(config: &str) -> Self {
        let servers = vec![Server::new(config)];
        Self { servers }
    }

    pub fn three() -> Self {
        Self::clustered("no_advertise: true").started()
    }

    /// Three servers that tell their clients of each other, and each run as a user of its own.
    pub fn three_as_users() -> Self {
        let mut nats = Self::clustered("");
        for (server, user) in nats.servers.iter_mut().zip(61_000..) {
            chown(&server.folder, Some(user), None).unwrap();
            server.user = Some(user);
        }
        let nats = nats.started();
        // A node that came during the first election might move on from its server.
        eventually("JetStream has a leader", || {
            nats.call("INFO", "")["error"].is_null().then_some(())
        });
        nats
    }

    /// `more` goes on in the `cluster` block.
    fn clustered(more: &str) -> Self {
        let routes = [(); 3].map(|()| free_address());
        let urls = routes.map(|route| format!("nats://{route}"));
        let servers = routes.iter().enumerate().map(|(index, &route)| {
            let mut server = Server::new(&format!(
                "{JETSTREAM}server_name: n{index}\n\
                 cluster {{\nname: test, listen: \"{route}\", routes: {urls:?}\n{more}\n}}"
            ));
            server.route = Some(route);
            server
        });
        let servers = servers.collect();
        Self { servers }
    }

    /// The same, in the oldest version that is supported.
    pub fn oldest(mut self) -> Self {
        (self.servers.iter_mut()).for_each(|it| it.program = "nats-server-oldest");
        self
    }

    pub fn started(mut self) -> Self {
        self.servers.iter_mut().for_each(Server::start);
        self
    }

    /// Leaves what node `a` would once it had become the founder of an empty cluster. That saves a test
    /// which is not about founding or the store of snapshots the wait for a node with data.
    pub fn claimed(self) -> Self {
        let store = json!({
            "name": "OBJ_caddis",
            "subjects": ["$O.caddis.C.>", "$O.caddis.M.>"],
            "num_replicas": self.servers.len(),
        });
        let charter = json!({"format": 2, "id": [fastrand::u64(..), 0], "founder": "a"});
        eventually("the store has the charter", || {
            self.call("STREAM.CREATE.OBJ_caddis", &store.to_string());
            self.servers[0].call(CHARTER, &charter.to_string())?["seq"].as_u64()
        });
        self
    }

    pub fn urls(&self) -> Vec<String> {
        let url = |server: &Server| format!("nats://{}", server.address);
        self.servers.iter().map(url).collect()
    }

    /// Asks JetStream's API until it answers, be it with an error.
    pub fn call(&self, subject: &str, body: &str) -> Value {
        let mut running = self.servers.iter().filter(|it| it.process.is_some());
        let server = running.next().unwrap();
        eventually(subject, || server.call(&format!("$JS.API.{subject}"), body))
    }

    pub fn publish(&self, subject: &str, body: &str) {
        assert!(self.servers[0].call(subject, body).unwrap()["seq"].is_u64());
    }

    /// The body of a subject's last message in the store of snapshots.
    pub fn stored(&self, subject: &str) -> String {
        let request = json!({"last_by_subj": subject}).to_string();
        let found = self.call("STREAM.MSG.GET.OBJ_caddis", &request);
        let body = BASE64_STANDARD.decode(found["message"]["data"].as_str().unwrap());
        String::from_utf8(body.unwrap()).unwrap()
    }

    pub fn state(&self, stream: &str) -> Value {
        self.call(&format!("STREAM.INFO.{stream}"), "")["state"].take()
    }

    /// The server that leads the stream of entries.
    pub fn leader_index(&self) -> usize {
        eventually("the stream has a leader", || {
            let info = self.call("STREAM.INFO.caddis", "");
            info["cluster"]["leader"].as_str()?.get(1..)?.parse().ok()
        })
    }
}

impl Server {
    fn new(config: &str) -> Self {
        let server = Self {
            address: free_address(),
            route: None,
            user: None,
            program: "nats-server",
            folder: TempDir::new().unwrap(),
            process: None,
        };
        server.configure(config);
        server
    }

    /// Replaces the configuration, for the next start.
    pub fn configure(&self, config: &str) {
        let config = format!("listen: \"{}\"\n{config}\n", self.address);
        fs::write(self.folder.path().join("nats.conf"), config).unwrap();
    }

    pub fn start(&mut self) {
        let log = self.folder.path().join("log");
        let mut command = Command::new(self.program);
        if let Some(user) = self.user {
            command.uid(user);
        }
        let process = command
            .args(["-c", "nats.conf"])
            // Avoids the race at the start of NATS 2.10 that `docs/how-to/cluster.md` describes.
            .env("GOMAXPROCS", "1")
            .current_dir(&self.folder)
            .stdin(Stdio::null())
            .stderr(File::create(&log).unwrap())
            .spawn();
        self.process = Some(process.expect("nats-server is installed"));
        eventually("nats-server is ready", || {
            self.log().contains("Server is ready").then_some(())
        });
    }

    /// SIGKILL.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _has_gone_already = process.kill();
            process.wait().unwrap();
        }
    }

    /// Copies the store aside, during a restart.
    pub fn save_store(&mut self) {
        self.kill();
        let copied = Command::new("cp")
            .arg("-a")
            .args([self.store(), self.saved_store()])
            .status();
        assert!(copied.unwrap().success());
        self.start();
    }

    /// A server on its own, not yet started, that has what this one had at `save_store`.
    pub fn stale_twin(&self) -> Self {
        let twin = Self::new(JETSTREAM);
        fs::rename(self.saved_store(), twin.store()).unwrap();
        twin
    }

    /// Waits until this server reaches a leader of the stream, and one of JetStream's metadata.
    pub fn await_leaders(&self) {
        eventually("the stream has a leader", || {
            let info = self.call("$JS.API.STREAM.INFO.caddis", "")?;
            info["cluster"]["leader"].as_str().map(drop)
        });
        eventually("JetStream has a leader", || {
            self.call("$JS.API.INFO", "")?["error"]
                .is_null()
                .then_some(())
        });
    }

    /// Loses all that was written since `save_store`.
    pub fn put_store_back(&mut self) {
        self.put_back("jetstream");
    }

    /// Loses what was written to one stream since `save_store`.
    pub fn put_stream_back(&mut self, stream: &str) {
        self.put_back(&format!("jetstream/$G/streams/{stream}"));
    }

    fn put_back(&mut self, part: &str) {
        self.kill();
        fs::remove_dir_all(self.store().join(part)).unwrap();
        fs::rename(self.saved_store().join(part), self.store().join(part)).unwrap();
        self.start();
    }

    fn saved_store(&self) -> PathBuf {
        self.folder.path().join("saved")
    }

    pub fn store(&self) -> PathBuf {
        self.folder.path().join("store")
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }

    fn call(&self, subject: &str, body: &str) -> Option<Value> {
        let mut socket = TcpStream::connect(self.address).ok()?;
        socket.set_read_timeout(Some(Duration::from_secs(2))).ok()?;
        let request = format!(
            "CONNECT {{}}\r\nSUB answer 1\r\nPUB {subject} answer {}\r\n{body}\r\n",
            body.len()
        );
        socket.write_all(request.as_bytes()).ok()?;
        let mut lines = BufReader::new(socket).lines().map_while(Result::ok);
        lines.find(|line| line.starts_with("MSG"))?;
        serde_json::from_str(&lines.next()?).ok()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!(
                "--- the log of NATS on {} ---\n{}",
                self.address,
                self.log()
            );
        }
    }
}
