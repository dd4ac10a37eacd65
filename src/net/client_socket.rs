//! A TCP or Unix socket that can say for certain that it is empty or full.
//!
//! Tokio makes no system call until its reactor has reported a socket ready. After a stall, timers
//! can fire before that, and bytes that have long been waiting would look like silence.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use socket2::{SockRef, Socket};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio::task::coop;

use super::proxy;
use crate::runtime::Transport;

pub(super) struct ClientSocket {
    stream: SocketStream,
    is_exact: bool,
    /// Whether the next bytes start the client's own protocol. If they are a PROXY header instead,
    /// the read fails and says so, whichever protocol that is.
    pub is_at_start: bool,
}

pub(super) enum SocketStream {
    Tcp(TcpStream),
    Unix(UnixStream),
}

macro_rules! delegate {
    ($socket:expr, $method:ident($($argument:expr),*)) => {
        match &mut $socket.stream {
            SocketStream::Tcp(inner) => Pin::new(inner).$method($($argument),*),
            SocketStream::Unix(inner) => Pin::new(inner).$method($($argument),*),
        }
    };
}

impl ClientSocket {
    pub(super) fn new(stream: SocketStream) -> Self {
        Self {
            stream,
            is_exact: true,
            is_at_start: true,
        }
    }

    /// Makes the system call after a `Pending` from tokio, which will wake the task.
    #[cold]
    fn ask_kernel<T>(
        &self,
        cx: &mut Context<'_>,
        call: impl FnOnce(&Socket) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        // Without the budget, a flood could keep this task running for ever.
        let budget = ready!(coop::poll_proceed(cx));
        let socket = match &self.stream {
            SocketStream::Tcp(stream) => SockRef::from(stream),
            SocketStream::Unix(stream) => SockRef::from(stream),
        };
        match call(&socket) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Poll::Pending,
            outcome => {
                budget.made_progress();
                Poll::Ready(outcome)
            }
        }
    }
}

impl Transport for ClientSocket {
    #[inline]
    fn set_exact(&mut self, is_exact: bool) {
        self.is_exact = is_exact;
    }
}

impl AsyncRead for ClientSocket {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let polled = match delegate!(self, poll_read(cx, buffer)) {
            Poll::Pending if self.is_exact => self.ask_kernel(cx, |mut socket| {
                // Peeking first spares zeroing the buffer when there is nothing.
                socket.peek(&mut [MaybeUninit::uninit()])?;
                let count = socket.read(buffer.initialize_unfilled())?;
                buffer.advance(count);
                Ok(())
            }),
            polled => polled,
        };
        if self.is_at_start && polled.is_ready() {
            self.is_at_start = false;
            if proxy::starts_with_header(&buffer.filled()[before..]) {
                buffer.set_filled(before);
                let mistake = io::Error::new(ErrorKind::InvalidData, proxy::UNEXPECTED_HEADER);
                return Poll::Ready(Err(mistake));
            }
        }
        polled
    }
}

impl AsyncWrite for ClientSocket {
    #[inline]
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        match delegate!(self, poll_write(cx, bytes)) {
            Poll::Pending if self.is_exact => self.ask_kernel(cx, |socket| socket.send(bytes)),
            polled => polled,
        }
    }

    #[inline]
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match delegate!(self, poll_write_vectored(cx, slices)) {
            Poll::Pending if self.is_exact => {
                self.ask_kernel(cx, |socket| socket.send_vectored(slices))
            }
            polled => polled,
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        delegate!(self, poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        delegate!(self, poll_shutdown(cx))
    }
}
