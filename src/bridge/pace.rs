//! When a bridge may send: pauses after failures, and `max_rate`.

const FIRST_PAUSE_MS: u64 = 100;
const LONGEST_PAUSE_MS: u64 = 10_000;

/// Pauses that double, with jitter so that a fleet does not return all at once.
pub struct Backoff {
    ceiling_ms: u64,
    rng: fastrand::Rng,
}

impl Backoff {
    pub fn new(seed: u64) -> Self {
        Self {
            ceiling_ms: FIRST_PAUSE_MS,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    #[inline]
    pub fn reset(&mut self) {
        self.ceiling_ms = FIRST_PAUSE_MS;
    }

    /// A pause that does not grow, for when the next try is to learn something else.
    pub fn short(&mut self) -> u64 {
        self.rng.u64(FIRST_PAUSE_MS / 2..=FIRST_PAUSE_MS)
    }

    pub fn longer(&mut self) -> u64 {
        let pause = self.rng.u64(self.ceiling_ms / 2..=self.ceiling_ms);
        self.ceiling_ms = (self.ceiling_ms * 2).min(LONGEST_PAUSE_MS);
        pause
    }
}

/// Spreads messages evenly, since services count them over less than a second too.
pub struct RateLimit {
    per_second: u64,
    /// The clock at which the next may go, in units of a message's share of a millisecond.
    next: u128,
}

impl RateLimit {
    /// Timers are late by about this much, which is made up for.
    const SLACK_MS: u64 = 2;

    pub fn new(per_second: u32) -> Self {
        Self {
            per_second: per_second.max(1).into(),
            next: 0,
        }
    }

    /// How many messages may go now, or else how many milliseconds to wait.
    pub fn allowance(&self, clock: u64) -> Result<usize, u64> {
        let due = self.next.div_ceil(self.per_second.into()) as u64;
        match due.saturating_sub(clock) {
            0 => Ok((self.per_second / 100).max(1) as usize),
            wait => Err(wait),
        }
    }

    pub fn spend(&mut self, clock: u64, count: usize) {
        let earliest =
            u128::from(clock.saturating_sub(Self::SLACK_MS)) * u128::from(self.per_second);
        self.next = self.next.max(earliest) + count as u128 * 1000;
    }
}
