//! The client commands, run as a user runs them, against a real broker.

#[path = "../support/mod.rs"]
mod support;

mod bridges;
mod connecting;
mod groups;
mod history;
mod manual;
mod messages;
mod requests;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use support::*;

/// A command aimed at the broker's plain MQTT listener.
fn command(broker: &Broker, args: &[&str]) -> Command {
    let mut command = caddis();
    command.args(args).env("CADDIS_URL", broker.url("mqtt"));
    command
}

fn run(broker: &Broker, args: &[&str]) -> Finished {
    Running::start(&mut command(broker, args)).finish()
}

/// A command that is killed when dropped.
struct Running {
    child: Child,
    lines: mpsc::Receiver<String>,
}

impl Running {
    fn start(command: &mut Command) -> Self {
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            stdout
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        Self { child, lines }
    }

    fn input(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(bytes.as_ref())
            .unwrap();
        self
    }

    #[track_caller]
    fn line(&self) -> String {
        self.lines.recv_timeout(PATIENCE).expect("a line of output")
    }

    fn interrupt(self) -> Finished {
        kill_process(Pid::from_child(&self.child), Signal::INT).unwrap();
        self.finish()
    }

    fn finish(mut self) -> Finished {
        drop(self.child.stdin.take());
        let status = eventually("the command exits", || self.child.try_wait().unwrap());
        Finished {
            code: status.code(),
            lines: self.lines.iter().collect(),
            stderr: std::io::read_to_string(self.child.stderr.take().unwrap()).unwrap(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Both fail only if the process has gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
struct Finished {
    code: Option<i32>,
    lines: Vec<String>,
    stderr: String,
}

impl Finished {
    /// The output of a success.
    #[track_caller]
    fn ok(self) -> Vec<String> {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.lines
    }

    /// The one line of JSON that a success printed.
    #[track_caller]
    fn json(self) -> Value {
        let [line] = self.ok().try_into().unwrap();
        serde_json::from_str(&line).unwrap()
    }

    /// The output of a success, with single spaces between its columns.
    #[track_caller]
    fn table(self) -> Vec<String> {
        let squeeze = |line: String| line.split_whitespace().collect::<Vec<_>>().join(" ");
        self.ok().into_iter().map(squeeze).collect()
    }

    #[track_caller]
    fn fails(self, code: i32, cause: &str) -> Self {
        assert!(
            self.code == Some(code) && self.stderr.contains(cause),
            "expected {code} and {cause:?}: {self:?}"
        );
        self
    }
}
