//! A TCP socket that can say for certain that it is empty or full.
//!
//! Tokio makes no system call until its reactor has reported a socket ready. After a stall, timers
//! can fire before that, and bytes that have long been waiting would look like silence.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use socket2::{SockRef, Socket};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::coop;

use crate::runtime::Transport;

pub(super) struct Tcp {
    stream: TcpStream,
    is_exact: bool,
}

impl Tcp {
    pub(super) fn new(stream: TcpStream) -> Self {
        let is_exact = true;
        Self { stream, is_exact }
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
        match call(&SockRef::from(&self.stream)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Poll::Pending,
            outcome => {
                budget.made_progress();
                Poll::Ready(outcome)
            }
        }
    }
}

impl Transport for Tcp {
    #[inline]
    fn set_exact(&mut self, is_exact: bool) {
        self.is_exact = is_exact;
    }
}

impl AsyncRead for Tcp {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.stream).poll_read(cx, buffer) {
            Poll::Pending if self.is_exact => self.ask_kernel(cx, |mut socket| {
                // Peeking first spares zeroing the buffer when there is nothing.
                socket.peek(&mut [MaybeUninit::uninit()])?;
                let count = socket.read(buffer.initialize_unfilled())?;
                buffer.advance(count);
                Ok(())
            }),
            polled => polled,
        }
    }
}

impl AsyncWrite for Tcp {
    #[inline]
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        match Pin::new(&mut self.stream).poll_write(cx, bytes) {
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
        match Pin::new(&mut self.stream).poll_write_vectored(cx, slices) {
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
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
