//! A long run, in which memory and disk should stay flat.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use super::Bound::AtMost;
use super::{Case, Scenario};
use crate::Result;
use crate::client::Client;
use crate::figures::{DISK, Figures, MEMORY, MIB, Metric};
use crate::load::{Load, Pace, Shape};
use crate::packets::Session;
use crate::server::{Program, Server, Setup};

const MESSAGES_PER_SECOND: u64 = 20_000;
const VISIT_INTERVAL: Duration = Duration::from_millis(5);
const SAMPLES_PER_QUARTER: u32 = 150;

const MEMORY_TREND: Metric = "memory, last quarter to second";
const DISK_TREND: Metric = "disk, last quarter to second";
const VISITS: Metric = "visits";

pub fn scenarios() -> Vec<Scenario> {
    let setup = Setup {
        history_size: Some(64),
        ..Setup::USUAL
    };
    let scenario = Scenario::new(
        "churn",
        "A long run",
        "Ten minutes of 20,000 durable messages and 200 new clients a second, in 64 MiB of history",
        [Case::new(Program::Caddis, churn).with(setup)],
    );
    vec![Scenario {
        time: Duration::from_secs(600),
        ..scenario
            .long()
            .expect(MEMORY_TREND, AtMost(1.1))
            .expect(DISK_TREND, AtMost(1.1))
    }]
}

fn churn(server: &mut Server, time: Duration) -> Result<Figures> {
    let (port, is_over) = (server.ports.plain, AtomicBool::new(false));
    thread::scope(|scope| {
        let visitors = scope.spawn(|| visit(port, &is_over));
        let figures = sample_under_load(server, time);
        is_over.store(true, Ordering::Relaxed);
        let visits = visitors.join().expect("visitors do not panic")?;
        Ok([figures?, vec![(VISITS, visits.into())]].concat())
    })
}

/// Compares peaks. The first quarter is left out, as history and caches fill during it.
fn sample_under_load(server: &Server, time: Duration) -> Result<Figures> {
    let mut load = Load::connected(Shape::PAIRS.durable(), server)?;
    let mut pace = Pace::new(MESSAGES_PER_SECOND, 10);
    let (mut memory, mut disk) = ([0.0_f64; 4], [0.0_f64; 4]);
    let mut next_sample = Instant::now();
    for quarter in 0..4 {
        for _ in 0..SAMPLES_PER_QUARTER {
            next_sample += time / (4 * SAMPLES_PER_QUARTER);
            while Instant::now() < next_sample {
                load.keep_pace(&mut pace)?;
                load.poll(pace.until_next())?;
            }
            memory[quarter] = memory[quarter].max(server.process().memory()?);
            disk[quarter] = disk[quarter].max(server.disk_usage()?);
        }
    }
    load.drain()?;
    Ok(vec![
        (MEMORY, memory[3] / MIB),
        (MEMORY_TREND, memory[3] / memory[1]),
        (DISK, disk[3] / MIB),
        (DISK_TREND, disk[3] / disk[1]),
    ])
}

/// Clients that never return, each with its own id and topic. Half leave a session that is owed
/// messages until it expires, and half of each kind leave without a word.
fn visit(port: u16, is_over: &AtomicBool) -> Result<u32> {
    let (started, mut visits) = (Instant::now(), 0_u32);
    while !is_over.load(Ordering::Relaxed) {
        let session = [Session::Clean, Session::Expiring { seconds: 2 }][visits as usize % 2];
        let mut client = Client::connect(port, &format!("visitor{visits}"), session)?;
        let topic = format!("visitors/{visits}");
        client.subscribe(&topic)?;
        client.publish(&topic, b"hello")?;
        client.receive(&topic)?;
        client.publish(&format!("visitors/{}", visits.wrapping_sub(1)), b"goodbye")?;
        if visits % 4 < 2 {
            client.leave()?;
        }
        visits += 1;
        thread::sleep((VISIT_INTERVAL * visits).saturating_sub(started.elapsed()));
    }
    Ok(visits)
}
