//! A standard error that nobody reads.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::net::SocketAddr;
use std::process::{Child, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread;

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::fixtures::*;
use crate::support::*;

/// With long topics, these log several times what the pipe and the broker's queue can hold. They are
/// a few less than the 1,000 lines about clients that the broker allows itself in an interval.
const REFUSALS: usize = 990;
const TOPIC_LEN: usize = 4000;

/// A broker whose output is the test's to read or leave.
struct Process {
    child: Child,
    _setup: Setup,
}

impl Process {
    fn spawn(config: &str, stdout: impl Into<Stdio>, stderr: PipeWriter) -> Self {
        let setup = Setup::new(&(config.to_owned() + &listener("mqtt", "")));
        let mut command = caddis();
        command.current_dir(folder_of(&setup));
        command.args(["--config", "caddis.toml"]);
        Self {
            child: command.stdout(stdout).stderr(stderr).spawn().unwrap(),
            _setup: setup,
        }
    }

    fn address(&mut self) -> SocketAddr {
        let mut greeting = BufReader::new(self.child.stdout.take().unwrap()).lines();
        let first = greeting.next().unwrap().unwrap();
        first.split_once("://").unwrap().1.parse().unwrap()
    }

    fn terminate(&self) {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
    }

    fn wait(&mut self) -> ExitStatus {
        eventually("the broker exits", || self.child.try_wait().unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if the process has gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A pipe on which the next write blocks.
fn full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = io::pipe().unwrap();
    fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
    while writer.write(b"\n").is_ok() {}
    fcntl_setfl(&writer, OFlags::empty()).unwrap();
    (reader, writer)
}

/// Has the broker log [`REFUSALS`] lines, and checks that it still serves.
fn flood_the_log(address: SocketAddr) {
    let topic = format!("$SYS/{}", "x".repeat(TOPIC_LEN));
    let mut client = Client::dial(address);
    client.connect(&Connect::new(V5, ""));
    for _ in 0..REFUSALS {
        let answer = client.try_publish(message(&topic, "", 1));
        assert!(answer.reason.is_failure());
    }
    assert_round_trip(&mut client, b"still here");
}

#[test]
fn a_broker_whose_log_is_not_read_serves_and_stops() {
    let (_unread, stderr) = io::pipe().unwrap();
    let mut broker = Process::spawn("", Stdio::piped(), stderr);
    flood_the_log(broker.address());
    broker.terminate();
    assert!(broker.wait().success());
}

#[test]
fn every_line_is_written_or_counted_once_the_log_is_read_again() {
    let (reader, stderr) = io::pipe().unwrap();
    let config = "[log]\nformat = 'json'\nlevel = 'warn'\n";
    let mut broker = Process::spawn(config, Stdio::piped(), stderr);
    let address = broker.address();
    flood_the_log(address);

    let (sender, lines) = mpsc::channel();
    thread::spawn(move || (BufReader::new(reader).lines()).try_for_each(|line| sender.send(line)));
    let next = || -> Value {
        let line = lines.recv_timeout(PATIENCE).unwrap().unwrap();
        serde_json::from_str(&line).unwrap()
    };
    let mut written = 0;
    let dropped = loop {
        let line = next();
        written += usize::from(line.get("topic").is_some());
        if let Some(count) = line["lines"].as_u64() {
            break count as usize;
        }
    };
    assert!(written > 0 && dropped > 0);
    assert_eq!(written + dropped, REFUSALS);

    let mut client = Client::dial(address);
    client.connect(&Connect::new(V5, ""));
    client.try_publish(message("$SYS/after", "", 1));
    broker.terminate();
    assert_says(&next().to_string(), &["$SYS/after"]);
}

#[test]
fn a_broker_that_cannot_start_exits_though_nobody_reads_why() {
    for config in ["no_such_key = 1\n", "[auth]\npassword_file = 'missing'\n"] {
        let (_unread, stderr) = full_pipe();
        let mut broker = Process::spawn(config, Stdio::null(), stderr);
        assert_eq!(broker.wait().code(), Some(1));
    }
}

#[test]
fn a_broker_whose_greeting_is_not_read_stops() {
    let ((_unread, stdout), (log, stderr)) = (full_pipe(), io::pipe().unwrap());
    let mut broker = Process::spawn("", stdout, stderr);
    let mut lines = BufReader::new(log).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains("started")));
    broker.terminate();
    assert!(broker.wait().success());
}
