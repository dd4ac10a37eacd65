//! The lines on their way to standard error, and the thread that writes them.
//!
//! Lines are logged under the core's lock, and a write to a pipe or a terminal can block for ever.
//! So only this thread writes, and a line that finds the queue full is dropped and counted.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Once;
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tracing::error;

use crate::logging::{count_dropped_line, dropped_lines};

/// The queue is full once it holds this many bytes, which is several thousand lines.
const MAX_BYTES: usize = 1 << 20;

/// The room beyond that for the messages that say why the process ends.
const RESERVE_BYTES: usize = 256 << 10;

/// The longest that a flush waits for a reader.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

struct Queue {
    lines: VecDeque<Vec<u8>>,
    bytes: usize,
    /// Whether the queue has filled. It then takes no line until it is empty, so that the log has
    /// one gap, with the count of dropped lines in its place.
    has_overflowed: bool,
    /// Whether the thread has anything left to do.
    is_busy: bool,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    lines: VecDeque::new(),
    bytes: 0,
    has_overflowed: false,
    is_busy: false,
});
static HAS_LINES: Condvar = Condvar::new();
static IS_IDLE: Condvar = Condvar::new();

impl Queue {
    fn push(&mut self, line: &[u8]) {
        self.lines.push_back(line.to_vec());
        self.bytes += line.len();
        self.is_busy = true;
        HAS_LINES.notify_one();
    }
}

/// Starts the thread, unless it is running.
pub fn start() {
    static START: Once = Once::new();
    START.call_once(|| {
        let thread = thread::Builder::new().name("caddis-stderr".to_owned());
        let started = thread.spawn(write_lines);
        started.expect("cannot start the thread that writes the log");
    });
}

/// Queues each write as one line. The subscriber writes a whole event at a time.
pub struct QueueWriter;

impl Write for QueueWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = QUEUE.lock();
        queue.has_overflowed |= queue.bytes >= MAX_BYTES;
        match queue.has_overflowed {
            true => count_dropped_line(),
            false => queue.push(line),
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Queues a line even where ordinary ones are being dropped.
pub fn push_urgent(line: &str) {
    let mut queue = QUEUE.lock();
    match queue.bytes < MAX_BYTES + RESERVE_BYTES {
        true => queue.push(line.as_bytes()),
        false => count_dropped_line(),
    }
}

/// Waits until every line is written, or [`FLUSH_TIMEOUT`] has passed.
pub fn flush() {
    IS_IDLE.wait_while_for(&mut QUEUE.lock(), |queue| queue.is_busy, FLUSH_TIMEOUT);
}

fn write_lines() {
    let mut reported = 0;
    loop {
        let is_written = io::stderr().write_all(&next_line()).is_ok();
        if !is_written {
            count_dropped_line();
        }
        let mut queue = QUEUE.lock();
        if !queue.lines.is_empty() {
            continue;
        }
        queue.has_overflowed = false;
        let dropped = dropped_lines();
        drop(queue);
        // After a failed write the report would fail too, and call for another without end.
        if is_written && dropped > reported {
            let lines = dropped - reported;
            error!(lines, "dropped log lines that standard error did not take");
            reported = dropped;
        }
    }
}

fn next_line() -> Vec<u8> {
    let mut queue = QUEUE.lock();
    loop {
        if let Some(line) = queue.lines.pop_front() {
            queue.bytes -= line.len();
            return line;
        }
        queue.is_busy = false;
        IS_IDLE.notify_all();
        HAS_LINES.wait(&mut queue);
    }
}
