//! The size and the deadline of a batch, for targets that send one and then wait for its answer.
//!
//! Only the deadline can tell a half-open link from a slow one. So batches start small, and grow only
//! while they are answered well within it.

use std::time::Duration;

use super::Parcel;

/// How long a peer may take to answer, unless the bridge's URL says otherwise.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
const FIRST_LEN: usize = 16;
/// A single message cannot be made smaller, so it gets a further second for each this many bytes.
const SLOWEST_BYTES_PER_SECOND: usize = 16 << 10;

pub struct BatchSize {
    len: usize,
    max_len: usize,
    timeout: Duration,
}

impl BatchSize {
    pub fn new(max_len: usize, timeout: Duration) -> Self {
        Self {
            len: FIRST_LEN,
            max_len,
            timeout,
        }
    }

    /// The most messages in the next batch.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn deadline(&self, parcels: &[Parcel]) -> Duration {
        let sizes = parcels
            .iter()
            .flat_map(Parcel::iter)
            .map(|it| it.payload.len());
        let seconds = sizes.max().unwrap_or(0) / SLOWEST_BYTES_PER_SECOND;
        self.timeout
            .saturating_add(Duration::from_secs(seconds as u64))
    }

    /// Notes that a batch of this many messages was accepted.
    pub fn accepted(&mut self, len: usize, took: Duration) {
        if took < self.timeout / 8 {
            self.len = self.len.max(2 * len).min(self.max_len);
        } else if took > self.timeout / 4 {
            self.len = len.div_ceil(2);
        }
    }

    /// Notes that a batch of this many messages was not.
    pub fn failed(&mut self, len: usize) {
        self.len = len.div_ceil(2);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_grow_as_far_as_the_link_carries_them_in_time() {
        for (messages_per_second, expected) in [(1.0, 4), (100.0, 256), (1e6, 1000)] {
            let mut size = BatchSize::new(1000, ANSWER_TIMEOUT);
            for _ in 0..20 {
                let took = Duration::from_secs_f64(size.len() as f64 / messages_per_second);
                assert!(took < ANSWER_TIMEOUT);
                size.accepted(size.len(), took);
            }
            assert_eq!(size.len(), expected);
        }
    }
}
