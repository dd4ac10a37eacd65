//! The real binary, on free ports and in a folder of its own.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{Client, Connect, Http, PASSWORD, PATIENCE, V5, eventually};

const CONFIG_FILE: &str = "caddis.toml";
const ANY_PORT: &str = "127.0.0.1:0";

/// The binary under test. `CADDIS_BINARY` names another, such as a script that runs an ARM build.
pub fn binary() -> PathBuf {
    let chosen = std::env::var_os("CADDIS_BINARY");
    chosen.map_or(env!("CARGO_BIN_EXE_caddis").into(), PathBuf::from)
}

/// The binary, unaffected by the `CADDIS_*` variables of whoever runs the tests.
pub fn caddis() -> Command {
    caddis_under("", binary())
}

fn caddis_under(wrapper: &str, program: PathBuf) -> Command {
    let mut words = wrapper
        .split_whitespace()
        .map(PathBuf::from)
        .chain([program]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"CADDIS_") {
            command.env_remove(name);
        }
    }
    command.stdin(Stdio::null());
    command
}

/// A broker's folder and command line, before it starts.
pub struct Setup {
    folder: TempDir,
    wrapper: String,
    program: PathBuf,
    args: Vec<String>,
    env: Vec<(String, String)>,
}

impl Setup {
    /// With no `[[listener]]` in `config`, the broker gets one for MQTT and one for HTTP. Any that
    /// it does list should bind `127.0.0.1:0`.
    pub fn new(config: &str) -> Self {
        let setup = Self {
            folder: TempDir::new().unwrap(),
            wrapper: String::new(),
            program: binary(),
            args: Vec::new(),
            env: Vec::new(),
        };
        setup.file(CONFIG_FILE, config)
    }

    /// Writes a file beside the configuration.
    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        fs::write(self.path(name), content).unwrap();
        self
    }

    pub fn args(mut self, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(ToString::to_string));
        self
    }

    /// Runs the broker through a command that then becomes it, such as `strace -D`.
    pub fn under(mut self, wrapper: &str) -> Self {
        self.wrapper = wrapper.into();
        self
    }

    /// Runs another build than the one under test.
    pub fn program(mut self, program: &Path) -> Self {
        self.program = program.into();
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    #[track_caller]
    pub fn start(self) -> Broker {
        let process = Process::spawn(self.command(ANY_PORT, ANY_PORT));
        Broker {
            listeners: process.listeners(),
            process,
            setup: self,
        }
    }

    /// Checks that the broker refuses to start, and returns what it said.
    #[track_caller]
    pub fn refusal(&self) -> String {
        let mut process = Process::spawn(self.command(ANY_PORT, ANY_PORT));
        let status = process.wait();
        assert!(status.code().is_some_and(|code| code != 0), "{status}");
        process.stderr.text()
    }

    fn command(&self, mqtt: &str, http: &str) -> Command {
        let mut command = caddis_under(&self.wrapper, self.program.clone());
        command.current_dir(self.folder.path());
        command.args(["serve", "--config", CONFIG_FILE]);
        let config = fs::read_to_string(self.path(CONFIG_FILE)).unwrap();
        for (flag, address) in [("--mqtt", mqtt), ("--http", http)] {
            if !config.contains("[[listener]]") && !self.args.iter().any(|arg| arg == flag) {
                command.args([flag, address]);
            }
        }
        command.args(&self.args).envs(self.env.iter().cloned());
        command
    }
}

/// A running broker. Dropping it kills it, and prints its log if the test failed.
pub struct Broker {
    process: Process,
    listeners: Vec<(String, SocketAddr)>,
    setup: Setup,
}

impl Broker {
    #[track_caller]
    pub fn start() -> Self {
        Self::with_config("")
    }

    /// See [`Setup::new`].
    #[track_caller]
    pub fn with_config(config: &str) -> Self {
        Setup::new(config).start()
    }

    /// Every listener of a scheme: `mqtt`, `mqtts`, `http` or `https`.
    pub fn addresses(&self, scheme: &str) -> Vec<SocketAddr> {
        let listeners = self.listeners.iter().filter(|(found, _)| found == scheme);
        listeners.map(|&(_, address)| address).collect()
    }

    #[track_caller]
    pub fn address(&self, scheme: &str) -> SocketAddr {
        let first = self.addresses(scheme).first().copied();
        first.unwrap_or_else(|| panic!("no {scheme} listener among {:?}", self.listeners))
    }

    #[track_caller]
    pub fn url(&self, scheme: &str) -> String {
        format!("{scheme}://{}", self.address(scheme))
    }

    /// A file beside the configuration.
    pub fn path(&self, name: &str) -> PathBuf {
        self.setup.path(name)
    }

    pub fn data_dir(&self) -> PathBuf {
        self.path("caddis-data")
    }

    /// The size of all files in the data folder, but for the room reserved for a full disk.
    pub fn disk_usage(&self) -> u64 {
        let reserve = fs::metadata(self.data_dir().join("reserve"));
        size_of_tree(&self.data_dir()).saturating_sub(reserve.map_or(0, |file| file.len()))
    }

    pub fn pid(&self) -> u32 {
        self.process.child.id()
    }

    /// A figure from the kernel's status of the process, such as `VmRSS`, in bytes.
    #[cfg(target_os = "linux")]
    pub fn memory(&self, name: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find(|line| line.starts_with(name)).unwrap();
        let kib: u64 = line.split_whitespace().nth(1).unwrap().parse().unwrap();
        kib << 10
    }

    /// A clean MQTT 5 session.
    #[track_caller]
    pub fn client(&self, client_id: &str) -> Client {
        self.connect(&Connect::new(V5, client_id))
    }

    #[track_caller]
    pub fn connect(&self, connect: &Connect) -> Client {
        let mut client = self.dial();
        client.connect(connect);
        client
    }

    /// A connection on which nothing has been sent.
    #[track_caller]
    pub fn dial(&self) -> Client {
        Client::dial(self.address("mqtt"))
    }

    #[track_caller]
    pub fn http(&self) -> Http {
        Http::new(self.address("http"))
    }

    /// One series of `/metrics`, labels included. The login counts only with `[auth]`.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let text = self.http().login("ops", PASSWORD).get("/metrics").body;
        let value = (text.lines()).find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        let value = value.unwrap_or_else(|| panic!("no {series} in {text}"));
        value.parse().unwrap()
    }

    /// Standard output since the last start.
    pub fn stdout(&self) -> String {
        self.process.stdout.text()
    }

    /// The log since the last start. It is complete only once the broker has stopped.
    pub fn log(&self) -> String {
        self.process.stderr.text()
    }

    /// Waits for a line of the log that holds all of `parts`.
    #[track_caller]
    pub fn wait_for_log(&self, parts: &[&str]) -> String {
        self.wait_for_nth_log(1, parts)
    }

    /// Waits for the `nth` such line, counting from 1.
    #[track_caller]
    pub fn wait_for_nth_log(&self, nth: usize, parts: &[&str]) -> String {
        let is_wanted = |line: &str| parts.iter().all(|part| line.contains(part));
        let line = self.process.stderr.wait_for(nth, is_wanted);
        line.unwrap_or_else(|| panic!("the log has no line {nth} with {parts:?}"))
    }

    /// SIGHUP. Wait for a log line to know that it was handled.
    pub fn reload(&self) {
        self.signal(Signal::HUP);
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process.child), signal).unwrap();
    }

    /// Waits until the broker exits.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        self.process.wait()
    }

    /// SIGTERM, after which the broker must exit with 0.
    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        let status = self.wait();
        assert!(status.success(), "SIGTERM ended the broker with {status}");
    }

    /// SIGKILL.
    #[track_caller]
    pub fn kill(&mut self) {
        self.process.child.kill().unwrap();
        self.wait();
    }

    /// Replaces the configuration, for the next start or reload.
    pub fn set_config(&self, config: &str) {
        fs::write(self.path(CONFIG_FILE), config).unwrap();
    }

    /// Starts again on the same data and new ports, after a SIGKILL if it is still running.
    #[track_caller]
    pub fn restart(&mut self) {
        self.restart_on(ANY_PORT, ANY_PORT);
    }

    /// Restarts as the binary under test.
    #[track_caller]
    pub fn upgrade(&mut self) {
        self.setup.program = binary();
        self.restart();
    }

    /// For clients that reconnect by themselves. Prefer [`Self::restart`], as another test may
    /// take a port in between.
    #[track_caller]
    pub fn restart_on_same_ports(&mut self) {
        let [mqtt, http] = ["mqtt", "http"].map(|scheme| self.address(scheme).to_string());
        self.restart_on(&mqtt, &http);
    }

    /// Checks that another start on the same data is refused, and returns what it said.
    #[track_caller]
    pub fn refusal(&self) -> String {
        self.setup.refusal()
    }

    #[track_caller]
    fn restart_on(&mut self, mqtt: &str, http: &str) {
        self.kill();
        self.process = Process::spawn(self.setup.command(mqtt, http));
        self.listeners = self.process.listeners();
    }
}

fn size_of_tree(path: &Path) -> u64 {
    // The broker may remove a file while this looks at it.
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries
        .map(|entry| match entry.metadata() {
            Ok(metadata) if metadata.is_dir() => size_of_tree(&entry.path()),
            Ok(metadata) => metadata.len(),
            Err(_) => 0,
        })
        .sum()
}

struct Process {
    child: Child,
    stdout: Capture,
    stderr: Capture,
}

impl Process {
    fn spawn(mut command: Command) -> Self {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command
            .spawn()
            .unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self {
            stdout: Capture::new(child.stdout.take().unwrap()),
            stderr: Capture::new(child.stderr.take().unwrap()),
            child,
        }
    }

    #[track_caller]
    fn listeners(&self) -> Vec<(String, SocketAddr)> {
        let ready = self.stdout.wait_for(1, |line| line.starts_with("try:"));
        assert!(ready.is_some(), "the broker did not start");
        let parse = |line: &str| {
            let url = line.strip_prefix("listening on ")?.split(' ').next()?;
            let (scheme, address) = url.split_once("://")?;
            Some((scheme.to_owned(), address.parse().ok()?))
        };
        self.stdout.text().lines().filter_map(parse).collect()
    }

    #[track_caller]
    fn wait(&mut self) -> ExitStatus {
        // The pipe closes as the process ends, which saves nearly all of the polling.
        self.stderr.wait_for(1, |_| false);
        let status = eventually("the broker exits", || self.child.try_wait().unwrap());
        self.stdout.finish();
        self.stderr.finish();
        status
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if the process has gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
        self.stderr.finish();
        let log = self.stderr.text();
        if thread::panicking() {
            eprintln!("--- the broker's log ---\n{log}");
        } else {
            assert!(!log.contains("panicked at"), "the broker panicked:\n{log}");
        }
    }
}

/// The lines that a pipe has carried so far.
struct Capture {
    shared: Arc<(Mutex<Lines>, Condvar)>,
    reader: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Lines {
    lines: Vec<String>,
    is_closed: bool,
}

impl Capture {
    fn new(pipe: impl Read + Send + 'static) -> Self {
        let shared = Arc::new((Mutex::new(Lines::default()), Condvar::new()));
        let writer = Arc::clone(&shared);
        let reader = thread::spawn(move || {
            let (state, changed) = &*writer;
            for line in BufReader::new(pipe).lines().map_while(Result::ok) {
                state.lock().unwrap().lines.push(line);
                changed.notify_all();
            }
            state.lock().unwrap().is_closed = true;
            changed.notify_all();
        });
        Self {
            shared,
            reader: Some(reader),
        }
    }

    fn text(&self) -> String {
        self.shared.0.lock().unwrap().lines.join("\n")
    }

    /// The `nth` wanted line, or `None` if the pipe closes or patience runs out first.
    fn wait_for(&self, nth: usize, is_wanted: impl Fn(&str) -> bool) -> Option<String> {
        let (state, changed) = &*self.shared;
        let mut found = None;
        let waited = changed.wait_timeout_while(state.lock().unwrap(), PATIENCE, |state| {
            let mut wanted = state.lines.iter().filter(|line| is_wanted(line));
            found = wanted.nth(nth - 1).cloned();
            found.is_none() && !state.is_closed
        });
        drop(waited);
        found
    }

    fn finish(&mut self) {
        if let Some(reader) = self.reader.take() {
            reader.join().unwrap();
        }
    }
}
