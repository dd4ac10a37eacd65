//! The threads that read the log for requests, and for subscribers who are too far behind for memory.

use std::time::Duration;

use super::Runtime;
use crate::log::{Error, Reader};

const RETRY_AFTER: Duration = Duration::from_secs(1);

impl Runtime {
    pub(super) fn run_reader(&self, reader: &Reader) -> Result<(), Error> {
        loop {
            let mut state = self.lock_from_thread();
            let mut read = loop {
                if state.is_stopping {
                    return Ok(());
                }
                match state.core.next_read() {
                    Some(read) => break read,
                    None => state.wait(&self.0.wake_reader, Duration::from_hours(1)),
                }
            };
            drop(state);
            match read.take_turn(reader) {
                Ok(Some(answer)) => self.lock_from_thread().core.finish_read(read, answer),
                Ok(None) => self.lock_from_thread().core.queue_read(read),
                // This is not damage, so it may pass, like a lack of descriptors.
                Err(error) => {
                    tracing::error!("a subscriber waits for a read that failed: {error}");
                    std::thread::sleep(RETRY_AFTER);
                    self.lock_from_thread().core.queue_read(read);
                }
            }
        }
    }
}
