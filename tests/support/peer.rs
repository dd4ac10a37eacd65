//! Another server, such as Redis or Mosquitto, that a test starts on loopback.

use std::io::{self, BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::thread;

use rustix::process::{Pid, Signal, kill_process};

/// Dropping it kills it.
pub struct Peer {
    pub port: u16,
    process: Child,
}

impl Peer {
    /// Returns once the program has printed `ready`. `configure` tells it which port to take.
    #[track_caller]
    pub fn start(program: &str, ready: &str, configure: impl Fn(&mut Command, u16)) -> Self {
        let mut output = Vec::new();
        // These servers cannot pick a port, and another test may take a free one first.
        for _ in 0..5 {
            let free = TcpListener::bind("127.0.0.1:0").and_then(|socket| socket.local_addr());
            let port = free.unwrap().port();
            let (reader, writer) = io::pipe().unwrap();
            let mut command = Command::new(program);
            configure(&mut command, port);
            command.stdin(Stdio::null());
            command.stdout(writer.try_clone().unwrap()).stderr(writer);
            let process = command.spawn();
            let process = process.unwrap_or_else(|error| panic!("{program}: {error}"));
            drop(command);

            let peer = Self { port, process };
            let mut lines = BufReader::new(reader).lines().map_while(Result::ok);
            let mut seen = lines.by_ref().inspect(|line| output.push(line.clone()));
            if seen.any(|line| line.contains(ready)) {
                thread::spawn(|| lines.count());
                return peer;
            }
        }
        panic!("{program} did not start:\n{}", output.join("\n"));
    }

    /// Asks it to exit, and waits until it has.
    pub fn stop(mut self) {
        kill_process(Pid::from_child(&self.process), Signal::TERM).unwrap();
        self.process.wait().unwrap();
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
