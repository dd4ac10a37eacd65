//! A client's socket, with or without TLS.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio_rustls::server::TlsStream;

use super::tcp::Tcp;
use super::timeout::TimeLimit;
use crate::runtime::Transport;
use crate::websocket::WebSocket;

/// How long a client has to read the last bytes that it is sent.
const LINGER: Duration = Duration::from_secs(1);

pub(super) enum ClientStream {
    Plain(Tcp),
    /// The TLS stream is boxed, so that a plain connection does not pay for its size.
    Tls(Box<TlsStream<Tcp>>),
}

macro_rules! delegate {
    ($stream:expr, $method:ident($($argument:expr),*)) => {
        match $stream.get_mut() {
            ClientStream::Plain(inner) => Pin::new(inner).$method($($argument),*),
            ClientStream::Tls(inner) => Pin::new(inner).$method($($argument),*),
        }
    };
}

impl Transport for ClientStream {
    #[inline]
    fn set_exact(&mut self, is_exact: bool) {
        match self {
            Self::Plain(tcp) => tcp.set_exact(is_exact),
            Self::Tls(tls) => tls.get_mut().0.set_exact(is_exact),
        }
    }
}

impl<S: Transport> Transport for WebSocket<S> {
    fn set_exact(&mut self, is_exact: bool) {
        self.inner_mut().set_exact(is_exact);
    }
}

impl AsyncRead for ClientStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        delegate!(self, poll_read(cx, buffer))
    }
}

impl AsyncWrite for ClientStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        delegate!(self, poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        delegate!(self, poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        delegate!(self, poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        delegate!(self, poll_shutdown(cx))
    }
}

/// Sends `refusal` and waits for the client to close. Closing with input unread would send a reset,
/// which can overtake the refusal.
pub(super) async fn disconnect(mut stream: impl AsyncRead + AsyncWrite + Unpin, refusal: &[u8]) {
    let parting = async {
        stream.write_all(refusal).await?;
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    let _gone_either_way = TimeLimit::new(LINGER).run(pin!(parting)).await;
}
