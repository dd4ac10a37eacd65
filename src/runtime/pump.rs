//! A connection's task: it moves bytes between a stream and the core.
//!
//! It is written by hand because it is all that an idle connection costs. It reads into a buffer
//! that its thread shares, and holds memory only for a partial packet or for unsent output.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::coop;

use super::Runtime;
use super::pacer::{Place, WAKE_COST};
use crate::broker::{BufferSlot, ConnectionKey, Flow, Input, Packets, SendBuffer};
use crate::mqtt;

/// The most bytes that one turn reads, and so handles under the lock.
const READ_BYTES: usize = 64 << 10;
/// How many times one turn writes before others get theirs.
const WRITES_PER_TURN: usize = 2;
/// The most bytes, and the most pieces, in one of those writes.
const WRITE_BYTES: usize = 256 << 10;
const WRITE_PIECES: usize = 256;

thread_local! {
    static READ_BUFFER: RefCell<Box<[u8]>> = RefCell::new(vec![0; READ_BYTES].into());
    /// An output buffer that has been written. The next task to take the lock gives it back.
    static SPENT: Cell<BufferSlot> = const { Cell::new(None) };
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
    input: Input,
    output: BufferSlot,
    /// How much of the output the core was last told is left.
    noted_unsent: usize,
    /// Its place among those that have much to write.
    place: Option<Place>,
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
        input: Input,
        permit: Permit,
    ) -> Self {
        Self {
            runtime,
            key,
            stream,
            input,
            output: None,
            noted_unsent: 0,
            place: None,
            // Starting paused makes the first turn offer `input` before anything is read.
            flow: Flow::Paused,
            may_have_more: true,
            has_read_all: false,
            writing: Writing::Flushed,
            _permit: permit,
        }
    }

    fn unsent(&self) -> usize {
        self.output.as_ref().map_or(0, |it| it.len())
    }

    /// Whether the task may write `bytes` now. If not, it will be woken.
    fn may_write(&mut self, context: &Context<'_>, bytes: usize) -> bool {
        let pacer = &self.runtime.0.write_pacer;
        self.place = match self.place {
            Some(place) => Some(place).filter(|&it| !pacer.is_served(it)),
            None => pacer.admit(context.waker(), bytes).err(),
        };
        self.place.is_none()
    }

    /// Puts off a subscription, or the end of the connection, while a crowd has the same to do. Both
    /// are costly, and come by the thousand when a network fails or returns. Any wake ends the wait.
    fn defers(&mut self, context: &Context<'_>, fresh: &[u8], has_just_ended: bool) -> bool {
        let is_costly = match fresh {
            [] => has_just_ended,
            _ => !self.has_read_all && mqtt::starts_with_subscribe(fresh),
        };
        let defers =
            is_costly && (self.runtime.0.turn_pacer.admit(context.waker(), WAKE_COST)).is_err();
        if defers && !fresh.is_empty() {
            self.input.offer(fresh, |_| {});
            self.flow = Flow::Paused;
        }
        defers
    }

    /// Reads all that has arrived and fits. An error ends the input just as a close does, and is returned
    /// if the client broke the rules of TLS or WebSocket.
    fn read(&mut self, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Option<io::Error> {
        while !self.has_read_all && buffer.remaining() > 0 {
            let before = buffer.filled().len();
            match Pin::new(&mut self.stream).poll_read(context, buffer) {
                Poll::Pending => break,
                Poll::Ready(Ok(())) => self.has_read_all = buffer.filled().len() == before,
                Poll::Ready(Err(error)) => {
                    self.has_read_all = true;
                    return Some(error).filter(|it| it.kind() == io::ErrorKind::InvalidData);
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
        violation: Option<io::Error>,
    ) {
        let (key, is_blocked) = (self.key, self.writing == Writing::Unflushed);
        let has_news = !fresh.is_empty() || self.flow.is_paused();
        let has_sent_all = self.unsent() == 0 && !is_blocked;
        let mut password_job = None;
        let mut exchange = |packets: Option<&mut Packets<'_>>| {
            let mut state = self.runtime.lock();
            state.wakers.set(key, context.waker());
            let core = &mut state.core;
            if let Some(packets) = packets {
                core.receive(key, packets);
            }
            if self.has_read_all && core.flow(key) == Flow::Open {
                match &violation {
                    Some(error) => core.transport_violated(key, &error.to_string()),
                    None => core.connection_lost(key),
                }
            }
            if has_sent_all {
                core.recycle(SPENT.take());
                (self.flow, self.noted_unsent) = (core.take_output(key, &mut self.output), 0);
                self.may_have_more = core.may_have_more(key);
            } else {
                // The task is woken only once for output, even if it cannot take it yet.
                (self.flow, self.may_have_more) = (core.flow(key), true);
            }
            if self.flow == Flow::Paused {
                password_job = core.take_password_job(key);
            }
            core.continue_probe(key, is_drained, is_blocked)
        };
        let is_probed = match has_news {
            true => self.input.offer(fresh, |packets| exchange(Some(packets))),
            false => exchange(None),
        };
        self.stream.set_exact(is_probed);
        if let Some(job) = password_job {
            self.runtime.spawn_password_job(key, job);
        }
    }

    /// Writes up to `WRITE_BYTES`, and flushes if that was all.
    fn write(
        &mut self,
        context: &mut Context<'_>,
        output: &mut SendBuffer,
    ) -> Poll<io::Result<()>> {
        let (mut stream, mut left) = (Pin::new(&mut self.stream), WRITE_BYTES);
        while !output.is_empty() {
            let first = output.pieces().next().unwrap_or_default();
            let count = if left == 0 {
                return Poll::Ready(Ok(()));
            } else if first.len() == output.len() || first.len() >= left {
                ready!(
                    stream
                        .as_mut()
                        .poll_write(context, &first[..first.len().min(left)])
                )?
            } else {
                let mut slices = [IoSlice::new(&[]); WRITE_PIECES];
                ready!(
                    stream
                        .as_mut()
                        .poll_write_vectored(context, output.slices(&mut slices, left))
                )?
            };
            if count == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            output.advance(count);
            left -= count;
        }
        stream.poll_flush(context)
    }

    /// Sends output. Returns true if there was some and the socket has taken all that it was offered.
    fn send(&mut self, context: &mut Context<'_>) -> bool {
        let unsent = self.unsent();
        if unsent > WAKE_COST && !self.may_write(context, unsent.min(WRITE_BYTES)) {
            return false;
        }
        let Some(mut output) = self.output.take() else {
            return false;
        };
        if self.writing != Writing::Ended {
            self.writing = match self.write(context, &mut output) {
                Poll::Pending => Writing::Unflushed,
                Poll::Ready(Ok(())) => Writing::Flushed,
                Poll::Ready(Err(_)) => Writing::Ended,
            };
        }
        if self.writing == Writing::Ended {
            output.clear();
        }
        self.output = Some(output);
        self.writing != Writing::Unflushed
    }

    /// Tells the core how a client that does not keep up is getting on.
    fn note_unsent(&mut self) {
        let is_behind = self.writing == Writing::Unflushed || self.noted_unsent > 0;
        if is_behind && self.unsent() != self.noted_unsent {
            (self.noted_unsent, self.may_have_more) = (self.unsent(), true);
            (self.runtime.lock().core).note_unsent(self.key, self.noted_unsent);
        }
    }

    /// Closes our side, and waits for the client to close its own: closing over unread input would
    /// reset the connection, and the client might never see why it was closed.
    fn finish(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if self.writing == Writing::Flushed
            && self.unsent() == 0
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
        // This is whether the stream will wake the task when there is more to read.
        let is_listening = ready!(READ_BUFFER.with_borrow_mut(|buffer| {
            let limit = pump.input.read_limit(READ_BYTES);
            let (mut buffer, had_read_all) =
                (ReadBuf::new(&mut buffer[..limit]), pump.has_read_all);
            let is_reading = !pump.flow.is_paused();
            let violation = is_reading
                .then(|| pump.read(context, &mut buffer))
                .flatten();
            let has_just_ended = pump.has_read_all && !had_read_all && violation.is_none();
            if pump.defers(context, buffer.filled(), has_just_ended) {
                return Poll::Pending;
            }
            let is_listening = is_reading && buffer.remaining() > 0;
            // A task that has used up its budget is told to wait, whatever the socket holds.
            let is_drained = is_listening && coop::has_budget_remaining();
            pump.exchange(context, buffer.filled(), is_drained, violation);
            Poll::Ready(is_listening)
        }));
        let mut writes = 0;
        while writes < WRITES_PER_TURN && pump.flow != Flow::Dead && pump.send(context) {
            let has_sent_all = pump.unsent() == 0;
            if has_sent_all && !pump.may_have_more {
                SPENT.set(pump.output.take());
                break;
            }
            writes += 1;
            if has_sent_all && writes < WRITES_PER_TURN && pump.flow != Flow::Yielding {
                pump.exchange(context, &[], false, None);
            }
        }
        pump.note_unsent();
        let has_more_input =
            pump.flow == Flow::Yielding || !is_listening && pump.flow != Flow::Paused;
        let flow = pump.flow;
        match flow {
            Flow::Dead => Poll::Ready(()),
            Flow::Finished if pump.finish(context).is_ready() => Poll::Ready(()),
            // Unlike waking itself, this lets the runtime look for other sockets' input first.
            _ if has_more_input || writes == WRITES_PER_TURN => {
                pin!(tokio::task::yield_now()).poll(context)
            }
            _ => Poll::Pending,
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
