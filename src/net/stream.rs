//! A client's socket, with or without TLS.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::client_socket::ClientSocket;
use super::timeout::TimeLimit;
use super::tls::Secured;
use crate::runtime::Transport;
use crate::websocket::WebSocket;

/// How long a client has to read the last bytes that it is sent.
const LINGER: Duration = Duration::from_secs(1);

pub(super) enum ClientStream {
    Plain(ClientSocket),
    /// The TLS stream is boxed, so that a plain connection does not pay for its size.
    Tls(Box<Secured>),
}

/// Passes a call on, unless the client's certificate has been revoked.
macro_rules! delegate {
    ($stream:expr, $method:ident($cx:ident $(, $argument:expr)*)) => {
        match $stream.get_mut() {
            ClientStream::Plain(inner) => Pin::new(inner).$method($cx $(, $argument)*),
            ClientStream::Tls(inner) => {
                if let Some(revocation) = &inner.revocation {
                    revocation.check($cx)?;
                }
                Pin::new(&mut inner.stream).$method($cx $(, $argument)*)
            }
        }
    };
}

impl Transport for ClientStream {
    #[inline]
    fn set_exact(&mut self, is_exact: bool) {
        match self {
            Self::Plain(socket) => socket.set_exact(is_exact),
            Self::Tls(tls) => tls.stream.get_mut().0.set_exact(is_exact),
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
