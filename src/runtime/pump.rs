//! A connection's task: it moves bytes between a stream and the core.
//!
//! It is written by hand because it is all that an idle connection costs. It reads into a buffer
//! that its thread shares, and holds memory only for a partial packet or for unsent output.

use std::cell::{Cell, RefCell};
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::coop;

use super::Runtime;
use crate::broker::{ConnectionKey, Flow};

/// The most bytes that one turn reads, and so handles under the lock.
const READ_BYTES: usize = 64 << 10;
/// How many times one turn writes before others get theirs.
const WRITES_PER_TURN: usize = 2;

thread_local! {
    static READ_BUFFER: RefCell<Box<[u8]>> = RefCell::new(vec![0; READ_BYTES].into());
    /// An output buffer that has been written. The next task to take the lock gives it back.
    static SPENT: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A client's byte stream, such as TCP, TLS or WebSocket.
pub trait Transport: AsyncRead + AsyncWrite + Unpin {
    /// Sets whether to ask the kernel before returning `Pending`, which costs a system call. It
    /// starts on. A task that has used up its tokio budget gets `Pending` either way.
    fn set_exact(&mut self, is_exact: bool);
}

pub struct Pump<S, Permit> {
    runtime: Runtime,
    key: ConnectionKey,
    stream: S,
    /// The bytes that have been read, and that the core has not taken yet.
    input: Vec<u8>,
    output: Vec<u8>,
    written: usize,
    flow: Flow,
    may_have_more: bool,
    has_read_all: bool,
    writing: Writing,
    _permit: Permit,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Writing {
    Flushed,
    /// TLS or WebSocket may be holding bytes back.
    Unflushed,
    /// Writing failed or was shut down. Reading goes on, as the client's last packets may yet come.
    Ended,
}

impl<S: Transport, Permit> Pump<S, Permit> {
    pub fn new(
        runtime: Runtime,
        key: ConnectionKey,
        stream: S,
        input: &[u8],
        permit: Permit,
    ) -> Self {
        Self {
            runtime,
            key,
            stream,
            input: input.to_vec(),
            output: Vec::new(),
            written: 0,
            // Starting paused makes the first turn offer `input` before anything is read.
            flow: Flow::Paused,
            may_have_more: true,
            has_read_all: false,
            writing: Writing::Flushed,
            _permit: permit,
        }
    }

    /// Reads all that has arrived and fits. An error ends the input just as a close does.
    fn read(&mut self, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Option<io::Error> {
        while !self.has_read_all && buffer.remaining() > 0 {
            let before = buffer.filled().len();
            match Pin::new(&mut self.stream).poll_read(context, buffer) {
                Poll::Pending => break,
                Poll::Ready(Ok(())) => self.has_read_all = buffer.filled().len() == before,
                Poll::Ready(Err(error)) => {
                    self.has_read_all = true;
                    return Some(error);
                }
            }
        }
        None
    }

    /// Gives the core what has been read, and takes its output if the last has gone. `is_drained`
    /// says that the reading went on until there was no more.
    fn exchange(
        &mut self,
        context: &Context<'_>,
        fresh: &[u8],
        is_drained: bool,
        error: Option<io::Error>,
    ) {
        let is_continued = !self.input.is_empty();
        if is_continued {
            self.input.extend_from_slice(fresh);
        }
        let input = if is_continued { &self.input } else { fresh };

        let mut state = self.runtime.lock();
        state.wakers.set(self.key, context.waker());
        let core = &mut state.core;
        let has_news = !fresh.is_empty() || self.flow == Flow::Paused;
        let taken = if has_news {
            core.receive(self.key, input)
        } else {
            0
        };
        if self.has_read_all && core.flow(self.key) == Flow::Open {
            match error.filter(|error| error.kind() == io::ErrorKind::InvalidData) {
                Some(error) => core.transport_violated(self.key, &error.to_string()),
                None => core.connection_lost(self.key),
            }
        }
        self.flow = if self.written == self.output.len() && self.writing != Writing::Unflushed {
            self.written = 0;
            core.recycle(SPENT.take());
            let flow = core.take_output(self.key, &mut self.output);
            self.may_have_more = core.may_have_more(self.key);
            flow
        } else {
            // The task is woken only once for output, even if it cannot take it yet.
            self.may_have_more = true;
            core.flow(self.key)
        };
        let is_blocked = self.writing == Writing::Unflushed;
        let is_probed = core.continue_probe(self.key, is_drained, is_blocked);
        drop(state);
        self.stream.set_exact(is_probed);

        if taken == input.len() {
            self.input = Vec::new();
        } else if is_continued {
            self.input.drain(..taken);
        } else {
            self.input = fresh[taken..].to_vec();
        }
    }

    fn write(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut stream = Pin::new(&mut self.stream);
        while self.written < self.output.len() {
            let rest = &self.output[self.written..];
            match std::task::ready!(stream.as_mut().poll_write(context, rest))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.written += count,
            }
        }
        stream.poll_flush(context)
    }

    /// Sends the output. Returns true if there was some and it has all gone, so there may be more.
    fn send(&mut self, context: &mut Context<'_>) -> bool {
        if self.output.is_empty() {
            return false;
        }
        if self.writing != Writing::Ended {
            self.writing = match self.write(context) {
                Poll::Pending => Writing::Unflushed,
                Poll::Ready(Ok(())) => Writing::Flushed,
                Poll::Ready(Err(_)) => Writing::Ended,
            };
        }
        if self.writing == Writing::Ended {
            self.written = self.output.len();
        }
        self.writing != Writing::Unflushed
    }

    /// Closes our side, and waits for the client to close its own: closing over unread input would
    /// reset the connection, and the client might never see why it was closed.
    fn finish(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if self.writing == Writing::Flushed
            && Pin::new(&mut self.stream).poll_shutdown(context).is_ready()
        {
            self.writing = Writing::Ended;
        }
        match self.has_read_all && self.writing == Writing::Ended {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    }
}

impl<S: Transport, Permit: Unpin> Future for Pump<S, Permit> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let pump = self.get_mut();
        // Whether the stream will wake this task when there is more to read.
        let mut is_listening = false;
        READ_BUFFER.with_borrow_mut(|buffer| {
            let (mut buffer, mut error) = (ReadBuf::new(buffer), None);
            if pump.flow != Flow::Paused {
                error = pump.read(context, &mut buffer);
                is_listening = buffer.remaining() > 0;
            }
            // A task that has used up its budget is told to wait, whatever the socket holds.
            let is_drained = is_listening && coop::has_budget_remaining();
            pump.exchange(context, buffer.filled(), is_drained, error);
        });
        let mut writes = 0;
        while pump.flow != Flow::Dead && pump.send(context) {
            if !pump.may_have_more {
                SPENT.set(std::mem::take(&mut pump.output));
                pump.written = 0;
                break;
            }
            writes += 1;
            if writes == WRITES_PER_TURN {
                // Unlike waking itself, this lets the runtime look for other sockets' input first.
                return pin!(tokio::task::yield_now()).poll(context);
            }
            pump.exchange(context, &[], false, None);
        }
        if !is_listening && pump.flow != Flow::Paused {
            context.waker().wake_by_ref();
        }
        match pump.flow {
            Flow::Dead => Poll::Ready(()),
            Flow::Finished => pump.finish(context),
            Flow::Open | Flow::Paused | Flow::Closing => Poll::Pending,
        }
    }
}

impl<S, Permit> Drop for Pump<S, Permit> {
    fn drop(&mut self) {
        if !self.runtime.has_failed() {
            let mut state = self.runtime.lock();
            state.wakers.remove(self.key);
            state.core.release(self.key);
            if state.has_ended && !state.core.has_connections() {
                self.runtime.0.all_closed.notify_one();
            }
        }
    }
}
