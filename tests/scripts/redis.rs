//! A Redis of the test's own, and just enough of a client for it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{PATIENCE, Peer};

pub struct Redis {
    stream: BufReader<TcpStream>,
    _server: Peer,
    _folder: TempDir,
}

impl Redis {
    pub fn start() -> Self {
        let folder = TempDir::new().unwrap();
        let server = Peer::start("redis-server", "Ready to accept", |command, port| {
            command.args(["--bind", "127.0.0.1", "--port", &port.to_string()]);
            command.args(["--save", "", "--dir"]).arg(folder.path());
            // Its Lua orders strings by the locale.
            command.env("LC_ALL", "C");
        });
        let stream = TcpStream::connect(("127.0.0.1", server.port)).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self {
            stream: BufReader::new(stream),
            _server: server,
            _folder: folder,
        }
    }

    /// The reply in the shape of a script's result, where an error is `{"err": text}`.
    pub fn call(&mut self, words: &[&str]) -> Value {
        let mut request = format!("*{}\r\n", words.len());
        for word in words {
            request += &format!("${}\r\n{word}\r\n", word.len());
        }
        self.stream.get_mut().write_all(request.as_bytes()).unwrap();
        self.reply()
    }

    fn reply(&mut self) -> Value {
        let mut line = String::new();
        self.stream.read_line(&mut line).unwrap();
        let line = line.strip_suffix("\r\n").expect("Redis has gone");
        match line.split_at(1) {
            ("+", status) => status.into(),
            ("-", error) => json!({ "err": error }),
            (":", integer) => integer.parse::<i64>().unwrap().into(),
            ("$" | "*", "-1") => Value::Null,
            ("$", length) => {
                let mut text = vec![0; length.parse::<usize>().unwrap() + 2];
                self.stream.read_exact(&mut text).unwrap();
                str::from_utf8(&text[..text.len() - 2]).unwrap().into()
            }
            ("*", count) => (0..count.parse().unwrap())
                .map(|_: usize| self.reply())
                .collect(),
            _ => panic!("not a reply: {line:?}"),
        }
    }
}
