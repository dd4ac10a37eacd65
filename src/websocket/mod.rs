//! A WebSocket as the plain byte stream that MQTT takes it for.
//!
//! General WebSocket libraries gather whole messages, which means a buffer for every connection and
//! memory reserved on a client's word. This one deframes in its caller's buffer and, while idle,
//! holds none of its own.

mod frames;

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use smallvec::SmallVec;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use frames::{BINARY, CLOSE, Deframer, End, FrameHeader, PONG};

pub(crate) const VERSION: &str = "13";
const KEY_SUFFIX: &[u8] = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
const NORMAL_CLOSURE: u16 = 1000;
const PROTOCOL_ERROR: u16 = 1002;

/// What a server answers to a client's key in the opening handshake.
pub(crate) fn proof_of(key: &[u8]) -> String {
    let text = [key, KEY_SUFFIX].concat();
    BASE64_STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, &text))
}

/// A WebSocket stream. Reading may write, to answer a ping, so one task must drive both ways.
pub(crate) struct WebSocket<S> {
    inner: S,
    deframer: Deframer,
    /// The part of a header, a control frame or a masked frame that the socket has not taken yet.
    unsent: Vec<u8>,
    /// How many bytes the current frame lacks. The caller still has them, and no other frame starts
    /// until it has written them.
    lacking: usize,
    owes_flush: bool,
    has_sent_close: bool,
}

impl<S> WebSocket<S> {
    pub(crate) fn inner_mut(&mut self) -> &mut S {
        &mut self.inner
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> WebSocket<S> {
    /// Wraps a server's stream, and deframes in place the `early` bytes that came with the upgrade.
    pub(crate) fn new(inner: S, early: &mut Vec<u8>) -> Self {
        let mut deframer = Deframer::default();
        let kept = deframer.deframe(early);
        early.truncate(kept);
        Self {
            inner,
            deframer,
            unsent: Vec::new(),
            lacking: 0,
            owes_flush: false,
            has_sent_close: false,
        }
    }

    /// Wraps a client's stream. What it writes leaves with the next write or flush.
    pub(crate) fn client(inner: S) -> Self {
        let mut socket = Self::new(inner, &mut Vec::new());
        socket.deframer.is_client = true;
        socket
    }

    /// Sends what is unsent, and then any pong that is owed, unless a frame is under way.
    fn poll_unsent(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            while !self.unsent.is_empty() {
                match ready!(Pin::new(&mut self.inner).poll_write(cx, &self.unsent))? {
                    0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                    sent => self.unsent = self.unsent.split_off(sent),
                }
            }
            match self.deframer.unanswered_ping.take_if(|_| self.lacking == 0) {
                Some(payload) if !self.has_sent_close => self.queue_frame(PONG, &payload),
                _ => return Poll::Ready(Ok(())),
            }
        }
    }

    fn queue_frame(&mut self, opcode: u8, payload: &[u8]) {
        let header = FrameHeader::new(opcode, payload.len() as u16);
        if self.deframer.is_client {
            header.put_masked(payload, &mut self.unsent);
        } else {
            self.unsent.extend_from_slice(header.as_bytes());
            self.unsent.extend_from_slice(payload);
        }
    }

    fn queue_close(&mut self) {
        // In the middle of a frame, the connection can only be cut.
        if !std::mem::replace(&mut self.has_sent_close, true) && self.lacking == 0 {
            let status = match self.deframer.end {
                Some(End::Violation(_)) => PROTOCOL_ERROR,
                _ => NORMAL_CLOSURE,
            };
            self.queue_frame(CLOSE, &status.to_be_bytes());
        }
    }

    /// Tries to get control frames out without waiting for the caller's next write.
    fn answer_control_frames(&mut self, cx: &mut Context<'_>) {
        self.owes_flush |= self.deframer.unanswered_ping.is_some();
        if self.owes_flush {
            // A failure shows again in the next read or write.
            self.owes_flush = Pin::new(&mut *self).poll_flush(cx).is_pending();
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for WebSocket<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let start = buffer.filled().len();
        loop {
            this.answer_control_frames(cx);
            if buffer.filled().len() > start {
                return Poll::Ready(Ok(()));
            }
            if let Some(end) = this.deframer.end {
                this.queue_close();
                let _best_effort = Pin::new(this).poll_flush(cx);
                return Poll::Ready(match end {
                    End::Closed => Ok(()),
                    End::Violation(cause) => Err(io::Error::new(io::ErrorKind::InvalidData, cause)),
                });
            }
            ready!(Pin::new(&mut this.inner).poll_read(cx, buffer))?;
            let arrived = &mut buffer.filled_mut()[start..];
            if arrived.is_empty() {
                return Poll::Ready(Ok(()));
            }
            let kept = this.deframer.deframe(arrived);
            buffer.set_filled(start + kept);
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for WebSocket<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    /// Starts a frame, or goes on with one. What it does not take must be written again.
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        if this.has_sent_close {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        if this.deframer.is_client {
            // Masking needs a copy anyway, so the frame is taken whole.
            ready!(this.poll_unsent(cx))?;
            let first = slices.iter().find(|it| !it.is_empty());
            let part = first.map_or(&[][..], |it| &it[..it.len().min(u16::MAX.into())]);
            this.queue_frame(BINARY, part);
            return Poll::Ready(Ok(part.len()));
        }
        let offered: usize = slices.iter().map(|it| it.len()).sum();
        loop {
            ready!(this.poll_unsent(cx))?;
            let new_len = u16::try_from(offered).unwrap_or(u16::MAX);
            let header = FrameHeader::new(BINARY, new_len);
            let (header, len) = match this.lacking {
                0 => (header.as_bytes(), new_len.into()),
                lacking => (&[][..], lacking),
            };
            let body = slices.iter().scan(len, |left, slice| {
                let part = &slice[..slice.len().min(*left)];
                *left -= part.len();
                Some(part)
            });
            let parts = [header].into_iter().chain(body).filter(|it| !it.is_empty());
            let frame = SmallVec::<[_; 4]>::from_iter(parts.map(IoSlice::new));
            let sent = ready!(Pin::new(&mut this.inner).poll_write_vectored(cx, &frame))?;
            let taken = sent.saturating_sub(header.len());
            this.unsent.extend_from_slice(&header[sent - taken..]);
            this.lacking = len - taken;
            if taken > 0 || sent == 0 || offered == 0 {
                return Poll::Ready(Ok(taken));
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_unsent(cx))?;
        Pin::new(&mut self.inner).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.queue_close();
        ready!(self.poll_unsent(cx))?;
        Pin::new(&mut self.inner).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::frames::tests::masked;
    use super::*;

    #[tokio::test]
    async fn frames_stay_whole_through_a_narrow_socket() {
        let (server, mut client) = duplex(3);
        let mut socket = WebSocket::new(server, &mut masked(0x89, b"hi"));
        let data = vec![7; 0xFFFF + 5];
        let send = async {
            socket.write_all(&data).await.unwrap();
            socket.shutdown().await.unwrap();
        };
        let mut wire = Vec::new();
        tokio::join!(send, client.read_to_end(&mut wire)).1.unwrap();
        let expected: [&[u8]; 6] = [
            b"\x8A\x02hi",
            b"\x82\x7E\xFF\xFF",
            &data[..0xFFFF],
            b"\x82\x05",
            &data[..5],
            b"\x88\x02\x03\xE8",
        ];
        assert!(wire == expected.concat());
    }

    #[tokio::test]
    async fn a_client_and_a_server_understand_each_other() {
        let (server, client) = duplex(1000);
        let mut server = WebSocket::new(server, &mut Vec::new());
        let mut client = WebSocket::client(client);
        let data = Vec::from_iter((0..70_000).map(|n: u32| n as u8));
        for len in [1, 125, 126, data.len()] {
            let (mut there, mut back) = (vec![0; len], vec![0; len]);
            let ask = async {
                client.write_all(&data[..len]).await?;
                client.flush().await?;
                client.read_exact(&mut back).await
            };
            let echo = async {
                server.read_exact(&mut there).await?;
                server.write_all(&there).await
            };
            tokio::try_join!(ask, echo).unwrap();
            assert!(back == data[..len]);
        }
    }

    #[tokio::test]
    async fn pings_from_a_client_that_never_reads_queue_one_pong() {
        let (server, mut client) = duplex(64);
        let mut socket = WebSocket::new(server, &mut Vec::new());
        let flood = [masked(0x89, &[0; 125]).repeat(100), masked(0x82, b"x")].concat();
        let (sent, byte) = tokio::join!(client.write_all(&flood), socket.read_u8());
        assert_eq!((sent.unwrap(), byte.unwrap()), ((), b'x'));
        assert!(socket.unsent.len() <= 127);
    }
}
