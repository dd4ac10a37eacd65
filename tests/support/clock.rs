//! A wall clock that a test sets for one broker, by libfaketime.

use std::fs;
use std::thread;
use std::time::Duration;

use super::{Broker, Setup};

impl Setup {
    /// The wall clock starts out right. The monotonic clock is left alone.
    pub fn with_fake_clock(self) -> Self {
        let file = self.path("clock");
        self.file("clock", "+0")
            .env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1")
            .env("FAKETIME_TIMESTAMP_FILE", file.to_str().unwrap())
            .env("FAKETIME_NO_CACHE", "1")
            .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
    }
}

impl Broker {
    /// Puts the wall clock this many days ahead of the true time.
    pub fn set_clock(&self, days: i32) {
        // The broker must never read a file that is half written.
        fs::write(self.path("clock.new"), format!("{days:+}d")).unwrap();
        fs::rename(self.path("clock.new"), self.path("clock")).unwrap();
    }

    /// Leaves the clock wrong for two seconds, in which every periodic task sees it.
    pub fn upset_clock(&self, days: i32) {
        self.set_clock(days);
        thread::sleep(Duration::from_secs(2));
        self.set_clock(0);
    }
}
