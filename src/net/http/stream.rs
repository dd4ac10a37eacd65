//! A client's stream as hyper is given it.
//!
//! - Writes time out. HTTP has no keepalive timer, so a client could hold a response for ever.
//! - The end of the input is reported aside. Hyper would either drop the request of a client that
//!   has closed only its own side, or never notice a client that has gone.
//! - It is never shut down, since it may go on as a WebSocket.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::watch;
use tokio::time::{Sleep, sleep};

use crate::net::stream::ClientStream;

pub(super) struct HttpStream {
    pub stream: ClientStream,
    /// Whether the client has sent all that it will.
    pub has_input_ended: watch::Sender<bool>,
    /// A read that the socket or TLS refused. Hyper forgets it between requests.
    pub violation: Option<io::Error>,
    max_wait: Duration,
    /// The timer that runs while a write makes no progress.
    stall: Option<Pin<Box<Sleep>>>,
}

impl HttpStream {
    pub(super) fn new(stream: ClientStream, max_wait: Duration) -> Self {
        Self {
            stream,
            has_input_ended: watch::Sender::new(false),
            violation: None,
            max_wait,
            stall: None,
        }
    }

    /// Whether a write has timed out.
    pub(super) fn has_given_up(&self) -> bool {
        self.stall.as_ref().is_some_and(|stall| stall.is_elapsed())
    }

    fn in_time<T>(
        &mut self,
        cx: &mut Context<'_>,
        write: impl FnOnce(Pin<&mut ClientStream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if let outcome @ Poll::Ready(_) = write(Pin::new(&mut self.stream), cx) {
            self.stall = None;
            return outcome;
        }
        let start = || Box::pin(sleep(self.max_wait));
        ready!(self.stall.get_or_insert_with(start).as_mut().poll(cx));
        Poll::Ready(Err(ErrorKind::TimedOut.into()))
    }
}

impl AsyncRead for HttpStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        match ready!(Pin::new(&mut self.stream).poll_read(cx, buffer)) {
            Ok(()) if buffer.filled().len() == before => {
                (self.has_input_ended).send_if_modified(|it| !std::mem::replace(it, true));
                Poll::Pending
            }
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                self.violation = Some(error);
                Poll::Ready(Err(ErrorKind::InvalidData.into()))
            }
            outcome => Poll::Ready(outcome),
        }
    }
}

impl AsyncWrite for HttpStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.in_time(cx, |stream, cx| stream.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.in_time(cx, |stream, cx| stream.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.in_time(cx, AsyncWrite::poll_flush)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.in_time(cx, AsyncWrite::poll_flush)
    }
}
