//! An HTTP/1.1 client that opens a connection for each request.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::SocketAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::client::open_socket;

#[derive(Clone)]
pub struct Http {
    address: SocketAddr,
    headers: Vec<(String, String)>,
}

impl Http {
    pub fn new(address: SocketAddr) -> Self {
        let headers = Vec::new();
        Self { address, headers }
            .header("Host", &address.to_string())
            .header("Connection", "close")
    }

    /// Sets a header, in place of any earlier one of that name.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers
            .retain(|(found, _)| !found.eq_ignore_ascii_case(name));
        self.headers.push((name.into(), value.into()));
        self
    }

    pub fn login(self, user: &str, password: &str) -> Self {
        let token = BASE64_STANDARD.encode(format!("{user}:{password}"));
        self.header("Authorization", &format!("Basic {token}"))
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Response {
        self.send("GET", path, "")
    }

    /// Posts a request to `/v1/<op>`, and returns its reply.
    #[track_caller]
    pub fn request(&self, op: &str, fields: Value) -> Value {
        let path = format!("/v1/{op}");
        self.send("POST", &path, fields.to_string()).json()
    }

    #[track_caller]
    pub fn send(&self, method: &str, path: &str, body: impl AsRef<[u8]>) -> Response {
        self.send_over(&mut open_socket(self.address), method, path, body)
    }

    /// Sends on a stream of the caller's, such as a TLS one, and reads nothing past the response.
    #[track_caller]
    pub fn send_over(
        &self,
        stream: &mut (impl Read + Write),
        method: &str,
        path: &str,
        body: impl AsRef<[u8]>,
    ) -> Response {
        let body = body.as_ref();
        let mut head = format!("{method} {path} HTTP/1.1\r\n");
        for (name, value) in &self.headers {
            head += &format!("{name}: {value}\r\n");
        }
        head += &format!("Content-Length: {}\r\n\r\n", body.len());
        // A server may answer and close before it has read a body that it refuses.
        let _ = stream.write_all(&[head.as_bytes(), body].concat());
        Response::read(&mut BufReader::with_capacity(1, stream), method != "HEAD")
    }
}

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: String,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.headers.iter();
        let (_, value) = headers.find(|(found, _)| found.eq_ignore_ascii_case(name))?;
        Some(value)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    #[track_caller]
    fn read(input: &mut impl BufRead, has_body: bool) -> Self {
        let status_line = read_line(input);
        let status = status_line.split(' ').nth(1).expect("an HTTP response");
        let mut response = Self {
            status: status.parse().unwrap(),
            headers: Vec::new(),
            body: String::new(),
        };
        while let Some((name, value)) = read_line(input).split_once(':') {
            response.headers.push((name.into(), value.trim().into()));
        }

        let mut body = Vec::new();
        if has_body && response.header("Transfer-Encoding") == Some("chunked") {
            while let len @ 1.. = u64::from_str_radix(&read_line(input), 16).unwrap() {
                input.take(len).read_to_end(&mut body).unwrap();
                read_line(input);
            }
        } else if has_body && let Some(len) = response.header("Content-Length") {
            body.resize(len.parse().unwrap(), 0);
            input.read_exact(&mut body).unwrap();
        }
        response.body = String::from_utf8(body).unwrap();
        response
    }
}

#[track_caller]
fn read_line(input: &mut impl BufRead) -> String {
    let mut line = String::new();
    input.read_line(&mut line).unwrap();
    line.trim_end().into()
}
