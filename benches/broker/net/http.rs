//! HTTP/1.1 responses of a known length, and blocking GETs.

use std::io::{BufRead, BufReader, Write};

use crate::Result;

pub struct Response<'a> {
    status: u16,
    pub body: &'a [u8],
    /// Of the head and the body together.
    pub length: usize,
}

impl<'a> Response<'a> {
    /// The first response in `input`, if it is whole.
    pub fn parse(input: &'a [u8]) -> Result<Option<Self>> {
        let Some(end) = input.windows(4).position(|bytes| bytes == b"\r\n\r\n") else {
            return Ok(None);
        };
        let head = str::from_utf8(&input[..end])?;
        let status = head.split(' ').nth(1).unwrap_or_default().parse()?;
        let body_length = head
            .lines()
            .filter_map(|line| line.split_once(':'))
            .find(|(name, _)| name.eq_ignore_ascii_case("content-length"))
            .map_or(Ok(0), |(_, value)| value.trim().parse())?;
        let length = end + 4 + body_length;
        Ok(input.get(end + 4..length).map(|body| Self {
            status,
            body,
            length,
        }))
    }

    pub fn expect_status(&self, status: u16) -> Result<()> {
        if self.status == status {
            return Ok(());
        }
        let body = String::from_utf8_lossy(self.body);
        Err(format!("HTTP status {}: {body:?}", self.status).into())
    }
}

pub fn get(port: u16, path: &str) -> Result<String> {
    Ok(std::io::read_to_string(stream(port, path)?)?)
}

/// The body of a response, as it comes. HTTP/1.0 has no chunks, so it ends with the connection.
pub fn stream(port: u16, path: &str) -> Result<impl BufRead + use<>> {
    let mut socket = super::connect(port)?;
    socket
        .write_all(format!("GET {path} HTTP/1.0\r\nHost: 127.0.0.1:{port}\r\n\r\n").as_bytes())?;
    let (mut input, mut head) = (BufReader::with_capacity(256 << 10, socket), String::new());
    while !head.ends_with("\r\n\r\n") {
        if input.read_line(&mut head)? == 0 {
            return Err("the HTTP response is cut short".into());
        }
    }
    match head.split(' ').nth(1) {
        Some("200") => Ok(input),
        status => Err(format!("HTTP status {} for {path}", status.unwrap_or("?")).into()),
    }
}
