//! A bound on how fast refused clients can fill the log.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::warn;

const LINES_A_SECOND: u32 = 100;

pub(super) struct Throttle(Mutex<ThrottleWindow>);

struct ThrottleWindow {
    start: Instant,
    lines: u32,
}

impl Throttle {
    pub(super) fn new() -> Self {
        let start = Instant::now();
        Self(Mutex::new(ThrottleWindow { start, lines: 0 }))
    }

    /// Whether to write one more line. The next line that is written says how many were not.
    pub(super) fn allows_line(&self) -> bool {
        let mut window = self.0.lock();
        if window.start.elapsed() >= Duration::from_secs(1) {
            if let count @ 1.. = window.lines.saturating_sub(LINES_A_SECOND) {
                warn!(count, "more clients were refused than could be logged");
            }
            (window.start, window.lines) = (Instant::now(), 0);
        }
        window.lines = window.lines.saturating_add(1);
        window.lines <= LINES_A_SECOND
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_short_until_the_next_second() {
        let throttle = Throttle::new();
        throttle.0.lock().start += Duration::from_hours(1);
        assert_eq!((0..1000).filter(|_| throttle.allows_line()).count(), 100);
        throttle.0.lock().start = Instant::now() - Duration::from_secs(1);
        assert!(throttle.allows_line());
    }
}
