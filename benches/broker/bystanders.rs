//! Clients that take no part in a load, and show whether it holds them up.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crate::Result;
use crate::client::Client;
use crate::figures::{Figures, MIB, Metric, PEAK_MEMORY, milliseconds};
use crate::mqtt::QoS;
use crate::packets::Session;
use crate::server::Server;

pub const WORST: Metric = "worst round trip, ms";
pub const WORST_SYNCED: Metric = "at QoS 1, ms";
pub const LOAD_TIME: Metric = "the load took, s";

/// The pause between one round trip and the next.
const PAUSE: Duration = Duration::from_millis(3);
/// A broker that is idle for this long has done what the load left it to do.
const QUIET: Duration = Duration::from_millis(300);

/// Runs `load` while one pair of clients passes messages at QoS 0, and another at QoS 1.
pub fn watch(server: &Server, load: impl FnOnce() -> Result<()>) -> Result<Figures> {
    let pairs = [QoS::AtMostOnce, QoS::AtLeastOnce].map(|qos| Pair::new(server.ports.plain, qos));
    let is_over = &AtomicBool::new(false);
    thread::scope(|scope| {
        let threads = pairs.map(|pair| scope.spawn(|| pair?.worst_round_trip(is_over)));
        let started = Instant::now();
        let outcome = load();
        let load_time = started.elapsed();
        let outcome = outcome.and_then(|()| server.process().wait_until_idle(QUIET));
        is_over.store(true, Ordering::Relaxed);
        let [plain, synced] = threads.map(|it| it.join().expect("bystanders do not panic"));
        outcome?;
        Ok(vec![
            (WORST, milliseconds(plain?)),
            (WORST_SYNCED, milliseconds(synced?)),
            (PEAK_MEMORY, server.process().peak_memory()? / MIB),
            (LOAD_TIME, load_time.as_secs_f64()),
        ])
    })
}

struct Pair {
    sender: Client,
    receiver: Client,
    topic: String,
    qos: QoS,
}

impl Pair {
    fn new(port: u16, qos: QoS) -> Result<Self> {
        let level = qos as u8;
        let connect = |role| Client::connect(port, &format!("{role}{level}"), Session::Clean);
        let mut pair = Self {
            sender: connect("sender")?,
            receiver: connect("receiver")?,
            topic: format!("bystanders/{level}"),
            qos,
        };
        pair.receiver.subscribe(&pair.topic)?;
        Ok(pair)
    }

    /// A round trip lasts until the message has arrived, and at QoS 1 its acknowledgement too.
    fn worst_round_trip(mut self, is_over: &AtomicBool) -> Result<Duration> {
        let mut worst = Duration::ZERO;
        for serial in 0_u64.. {
            let (started, payload) = (Instant::now(), serial.to_le_bytes());
            self.sender.publish_at(self.qos, &self.topic, &payload)?;
            if self.receiver.receive(&self.topic)? != payload {
                return Err("a bystander got the wrong message".into());
            }
            worst = worst.max(started.elapsed());
            if is_over.load(Ordering::Relaxed) {
                break;
            }
            thread::sleep(PAUSE);
        }
        Ok(worst)
    }
}
