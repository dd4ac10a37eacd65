//! The `$SYS/broker/` topics, named and spelt as Mosquitto's are, so that its tools work.

use std::collections::HashMap;
use std::time::Duration;

use super::{ProcessMemory, Reading};

pub const INTERVAL: Duration = Duration::from_secs(10);
const LOAD_MINUTES: [u8; 3] = [1, 5, 15];

#[derive(Default)]
pub struct SysTopics {
    generation: u64,
    uptime: Duration,
    loads: HashMap<&'static str, Load>,
    published: HashMap<String, String>,
}

impl SysTopics {
    /// The topics whose payloads have changed since the last reading, with those payloads.
    pub fn update(&mut self, reading: &Reading) -> Vec<(String, String)> {
        if std::mem::replace(&mut self.generation, reading.generation) != reading.generation {
            self.loads.clear();
            self.published.clear();
        }
        let mut values = totals(reading);
        values.extend(self.loads(reading));
        (values.into_iter())
            .map(|(name, payload)| (format!("$SYS/broker/{name}"), payload))
            .filter(|(topic, payload)| {
                self.published
                    .insert(topic.clone(), payload.clone())
                    .as_ref()
                    != Some(payload)
            })
            .collect()
    }

    fn loads(&mut self, Reading { stats, uptime, .. }: &Reading) -> Vec<(String, String)> {
        let elapsed = *uptime - std::mem::replace(&mut self.uptime, *uptime);
        let mut values = Vec::new();
        for (name, total) in [
            ("messages/received", stats.messages_received),
            ("messages/sent", stats.messages_sent),
            ("publish/received", stats.messages_received),
            ("publish/sent", stats.messages_sent),
            ("publish/dropped", stats.dropped.iter().sum()),
            ("bytes/received", stats.bytes_received),
            ("bytes/sent", stats.bytes_sent),
            ("connections", stats.connects),
        ] {
            let load = self.loads.entry(name).or_default();
            load.advance(total, elapsed);
            let averages = LOAD_MINUTES.iter().zip(load.averages);
            values.extend(averages.map(|(minutes, average)| {
                (format!("load/{name}/{minutes}min"), format!("{average:.2}"))
            }));
        }
        values
    }
}

fn totals(
    Reading {
        stats,
        gauges,
        disk,
        uptime,
        ..
    }: &Reading,
) -> Vec<(String, String)> {
    let mut numbers = vec![
        ("clients/connected", stats.connected as u64),
        (
            "clients/disconnected",
            gauges.sessions.saturating_sub(stats.connected) as u64,
        ),
        ("clients/maximum", stats.most_connected as u64),
        ("clients/total", gauges.sessions as u64),
        ("subscriptions/count", stats.subscriptions as u64),
        ("retained messages/count", gauges.retained as u64),
        ("messages/received", stats.messages_received),
        ("messages/sent", stats.messages_sent),
        ("publish/messages/received", stats.messages_received),
        ("publish/messages/sent", stats.messages_sent),
        ("publish/messages/dropped", stats.dropped.iter().sum()),
        ("bytes/received", stats.bytes_received),
        ("bytes/sent", stats.bytes_sent),
        (
            "store/messages/count",
            gauges.retained as u64 + gauges.backlog,
        ),
        ("store/messages/bytes", disk.total_bytes),
    ];
    if let Some(ProcessMemory { current, peak }) = ProcessMemory::read() {
        numbers.extend([("heap/current", current), ("heap/maximum", peak)]);
    }
    let texts = [
        // MQTT Explorer cannot show a version that starts with a digit.
        (
            "version",
            format!("caddis version {}", env!("CARGO_PKG_VERSION")),
        ),
        ("uptime", format!("{} seconds", uptime.as_secs())),
    ];
    let numbers = numbers
        .into_iter()
        .map(|(name, number)| (name, number.to_string()));
    texts
        .into_iter()
        .chain(numbers)
        .map(|(name, payload)| (name.to_owned(), payload))
        .collect()
}

/// A count's increase a minute, as exponential moving averages over each of [`LOAD_MINUTES`].
#[derive(Default)]
struct Load {
    total: u64,
    averages: [f64; 3],
}

impl Load {
    fn advance(&mut self, total: u64, elapsed: Duration) {
        if elapsed.is_zero() {
            return;
        }
        let minutes = elapsed.as_secs_f64() / 60.0;
        let rate = (total - std::mem::replace(&mut self.total, total)) as f64 / minutes;
        for (average, window) in self.averages.iter_mut().zip(LOAD_MINUTES) {
            *average = rate + (*average - rate) * (-minutes / f64::from(window)).exp();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_load_is_a_rate_a_minute_that_each_window_approaches_at_its_own_pace() {
        let mut load = Load::default();
        load.advance(0, Duration::ZERO);
        for step in 1..=30 {
            load.advance(step * 100, INTERVAL);
        }
        // At 600 a minute for five minutes, each average is 600 × (1 − e^(−5 / window)).
        assert_eq!(load.averages.map(f64::round), [596.0, 379.0, 170.0]);
        load.advance(3000, Duration::from_secs(86_400));
        assert_eq!(load.averages.map(f64::round), [0.0; 3]);
    }
}
