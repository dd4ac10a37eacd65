//! HTTP/1.1 responses of a known length, and a blocking GET.

use std::io::{Read, Write};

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
    let mut socket = super::connect(port)?;
    let request =
        format!("GET {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n\r\n");
    socket.write_all(request.as_bytes())?;
    let mut input = Vec::new();
    socket.read_to_end(&mut input)?;
    let response = Response::parse(&input)?.ok_or("the HTTP response is cut short")?;
    response.expect_status(200)?;
    Ok(str::from_utf8(response.body)?.to_owned())
}
