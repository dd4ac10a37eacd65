//! Learning a client's address from a proxy, by a PROXY header or by `X-Forwarded-For`.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

use proxy_header::{Error, ParseConfig, ProxyHeader};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::config::TrustedProxies;

const V1_START: &[u8] = b"PROXY ";
const V2_START: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
/// The part of a v2 header that every one has. It ends with the length of the rest.
const V2_FIXED_LEN: usize = 16;
const SHORTEST_HEADER: usize = b"PROXY UNKNOWN\r\n".len();

pub(super) const UNEXPECTED_HEADER: &str = "a PROXY header arrived where none is expected; set \
    proxy_protocol and trusted_proxies on this listener, or stop the proxy from sending it";
pub(super) const UNTRUSTED: &str =
    "this listener has proxy_protocol, and the address is not in its trusted_proxies";
const NO_HEADER: &str =
    "the connection does not start with a valid PROXY header, which proxy_protocol demands";

pub(super) fn starts_with_header(bytes: &[u8]) -> bool {
    bytes.starts_with(V1_START) || bytes.starts_with(V2_START)
}

/// Reads a header of version 1 or 2, and nothing after it. It names no client if the connection is
/// the proxy's own, such as a health check.
pub(super) async fn read_header(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<Option<SocketAddr>> {
    let mut bytes = Vec::new();
    loop {
        match ProxyHeader::parse(&bytes, ParseConfig::default()) {
            Ok((header, _)) => return Ok(header.proxied_address().map(|it| canonical(it.source))),
            Err(Error::BufferTooShort) => {}
            Err(_) => return Err(io::Error::new(ErrorKind::InvalidData, NO_HEADER)),
        }
        let mut rest = (&mut *stream).take(certainly_missing(&bytes) as u64);
        if rest.read_buf(&mut bytes).await? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
    }
}

/// How many more bytes an unfinished header has at the least.
fn certainly_missing(start: &[u8]) -> usize {
    let whole = match (start, start.first_chunk::<V2_FIXED_LEN>()) {
        (_, Some(&[b'\r', .., high, low])) => {
            V2_FIXED_LEN + usize::from(u16::from_be_bytes([high, low]))
        }
        ([b'\r', ..], _) => V2_FIXED_LEN,
        // Version 1 ends with its first line.
        ([.., b'\r'], _) => start.len() + 1,
        _ => SHORTEST_HEADER.max(start.len() + 2),
    };
    whole.saturating_sub(start.len()).max(1)
}

/// The client of a request from `peer`, given the lines of its `X-Forwarded-For`.
///
/// Each proxy appends the address that it saw. So the list is believed from its end, as far as the
/// first address that is not a trusted proxy's. What comes before that, the client wrote itself.
pub(super) fn forwarded_client<'a>(
    peer: SocketAddr,
    lines: impl DoubleEndedIterator<Item = &'a [u8]>,
    trusted: &TrustedProxies,
) -> SocketAddr {
    let hops = lines.flat_map(|line| line.split(|&byte| byte == b','));
    let (mut client, mut earlier) = (peer, hops.rev().map_while(parse_hop));
    while trusted.contains(client.ip())
        && let Some(hop) = earlier.next()
    {
        client = hop;
    }
    client
}

/// Most proxies give no port, which is then 0.
fn parse_hop(hop: &[u8]) -> Option<SocketAddr> {
    let hop = str::from_utf8(hop).ok()?.trim();
    let bare = hop.trim_matches(['[', ']']).parse::<IpAddr>();
    let address = bare.map(|ip| (ip, 0).into()).or_else(|_| hop.parse());
    address.ok().map(canonical)
}

/// Spells an IPv4 address as one, also where it came by an IPv6 socket.
pub(super) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// Reads any bytes as a PROXY header and as `X-Forwarded-For`.
#[cfg(any(test, fuzzing))]
pub(crate) fn fuzz_proxy_headers(input: &[u8]) {
    use futures_util::FutureExt;

    let mut rest = input;
    if let Some(Ok(_)) = read_header(&mut rest).now_or_never() {
        let (_, len) = ProxyHeader::parse(input, ParseConfig::default()).unwrap();
        assert_eq!(rest, &input[len..]);
    }
    let trusted = TrustedProxies::parse(["10.0.0.0/8"]).unwrap();
    let client_of = |peer| forwarded_client(peer, input.split(|&it| it == b'\n'), &trusted);
    let stranger = ([192, 0, 2, 1], 1).into();
    assert_eq!(client_of(stranger), stranger);
    let client = client_of(([10, 0, 0, 1], 1).into());
    assert_eq!(client, canonical(client));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_header_is_read_to_its_end_and_no_further_however_it_is_split() {
        let v2 = |rest: &[u8]| [V2_START, rest].concat();
        let addresses = [192, 0, 2, 1, 10, 0, 0, 1, 0, 7, 0, 9];
        let with_tlv = [&[0x21, 0x11, 0, 16], &addresses[..], &[0xEA, 0, 1, 1]].concat();
        let line = |text: &str| format!("PROXY {text}\r\n").into_bytes();
        for (header, client) in [
            (line("TCP4 192.0.2.1 10.0.0.1 7 9"), Some("192.0.2.1:7")),
            (line("TCP6 2001:db8::1 ::1 77 9"), Some("[2001:db8::1]:77")),
            (line("TCP6 ::ffff:192.0.2.1 ::1 7 9"), Some("192.0.2.1:7")),
            (line("UNKNOWN"), None),
            (v2(&with_tlv), Some("192.0.2.1:7")),
            (v2(&[0x20, 0, 0, 0]), None),
        ] {
            let wire = [&header[..], b"\x10next"].concat();
            for split in 0..wire.len() {
                let mut stream = wire[..split].chain(&wire[split..]);
                let found = read_header(&mut stream).await.unwrap();
                assert_eq!(found.map(|it| it.to_string()).as_deref(), client);
                assert_eq!(stream.read_u8().await.unwrap(), 0x10);
            }
        }
    }

    #[test]
    fn forwarded_addresses_are_believed_only_as_far_as_trusted_proxies_wrote_them() {
        let trusted = TrustedProxies::parse(["10.0.0.0/8"]).unwrap();
        for (peer, lines, client) in [
            ("10.0.0.1:5", "192.0.2.1", "192.0.2.1:0"),
            ("10.0.0.1:5", "203.0.113.9, 192.0.2.1", "192.0.2.1:0"),
            (
                "10.0.0.1:5",
                "203.0.113.9\n192.0.2.1,10.0.0.2",
                "192.0.2.1:0",
            ),
            ("10.0.0.1:5", "é, 192.0.2.1:80", "192.0.2.1:80"),
            ("10.0.0.1:5", "[2001:db8::1]", "[2001:db8::1]:0"),
            ("10.0.0.1:5", "192.0.2.1, ::ffff:10.0.0.2", "192.0.2.1:0"),
            ("10.0.0.1:5", "192.0.2.1, unknown", "10.0.0.1:5"),
            ("10.0.0.1:5", "", "10.0.0.1:5"),
            ("192.0.2.1:5", "203.0.113.9", "192.0.2.1:5"),
        ] {
            let split = lines.split('\n').map(str::as_bytes);
            let found = forwarded_client(peer.parse().unwrap(), split, &trusted);
            assert_eq!(found.to_string(), client, "{lines}");
        }
    }
}
