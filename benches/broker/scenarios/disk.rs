//! What messages cost the disk: its speed, its room and its wear.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::thread;
use std::time::{Duration, Instant};

use super::Bound::{AtLeast, AtMost};
use super::messages::{compared, saturate};
use super::{Case, Scenario};
use crate::Result;
use crate::client::Client;
use crate::figures::{Figures, MIB, Metric};
use crate::load::Shape;
use crate::mqtt::QoS;
use crate::net::Watchdog;
use crate::packets::Session;
use crate::payloads::Content;
use crate::server::{Program, Server};
use crate::telemetry::Telemetry;

const PAYLOAD_SPEED: Metric = "MB/s of payload";
const RAW_SPEED: Metric = "MB/s of dd";
const DISK_SHARE: Metric = "% of dd";
const SHRINKAGE: Metric = "times smaller";
const MESSAGES_SIZE: Metric = "topics and payloads, MiB";
const SEGMENTS_SIZE: Metric = "segments and indexes, MiB";
const WRITTEN_EACH: Metric = "bytes a message";
const WRITTEN_A_SECOND: Metric = "bytes a second";
const DEVICE_EACH: Metric = "whole disk, bytes a message";
const DEVICE_A_SECOND: Metric = "whole disk, bytes a second";

pub fn scenarios() -> Vec<Scenario> {
    let random = |name, title, about, size| {
        compared(name, title, about, move |server, time| {
            beside_dd(server, size, time)
        })
        .expect(DISK_SHARE, AtLeast(85.0))
    };
    let batches = |readings, variant| {
        Case::new(Program::Caddis, move |server, _| compress(server, readings)).variant(variant)
    };
    let trickle = |qos, variant| {
        Case::new(Program::Caddis, move |server, time| wear(server, qos, time)).variant(variant)
    };
    let wear = Scenario::new(
        "wear",
        "Wear on the disk",
        "Five messages of 64 bytes a second, for ten seconds",
        [
            trickle(Some(QoS::AtMostOnce), "QoS 0"),
            trickle(Some(QoS::AtLeastOnce), "QoS 1"),
            trickle(None, "no messages"),
        ],
    );
    vec![
        random(
            "random-1k",
            "QoS 0, 1 KiB of random bytes",
            "50 pairs at QoS 0, with payloads that cannot be compressed",
            1 << 10,
        ),
        random(
            "random-64k",
            "QoS 0, 64 KiB of random bytes",
            "50 pairs at QoS 0, with payloads that cannot be compressed, 4 in flight each",
            64 << 10,
        ),
        Scenario::new(
            "compression",
            "The size of history",
            "Two million JSON readings from 10,000 devices, once their segments are finished",
            [
                batches(1, "a reading a message"),
                batches(9, "nine readings a message"),
            ],
        )
        .in_section("compression")
        .with_runs(1)
        .expect_of_all(SHRINKAGE, AtLeast(6.0)),
        Scenario {
            time: Duration::from_secs(10),
            has_rivals: false,
            ..wear.with_runs(1).expect(WRITTEN_EACH, AtMost(2000.0))
        },
    ]
}

fn beside_dd(server: &mut Server, size: usize, time: Duration) -> Result<Figures> {
    let raw_speed = (server.is_caddis()).then(|| server.raw_disk_speed());
    let mut figures = saturate(server, Shape::PAIRS.random(size), time)?;
    let speed = figures[0].1 * size as f64;
    figures.push((PAYLOAD_SPEED, speed / 1e6));
    if let Some(raw_speed) = raw_speed.transpose()? {
        figures.push((RAW_SPEED, raw_speed / 1e6));
        figures.push((DISK_SHARE, 100.0 * speed / raw_speed));
    }
    Ok(figures)
}

fn compress(server: &mut Server, readings: u64) -> Result<Figures> {
    let mut telemetry = Telemetry::new(server, readings)?;
    telemetry.publish(2_000_000 / readings)?;

    // Messages of zeros end the segment that has the last readings, and take next to no room.
    let mut client = Client::connect(server.ports.plain, "padder", Session::Clean)?;
    let newest = || -> Result<_> {
        let segment = server.files("log")?.pop().ok_or("there is no segment")?;
        Ok(segment.metadata()?.ino())
    };
    let (last, zeros) = (newest()?, vec![0; 256 << 10]);
    let mut watchdog = Watchdog::new("ending a segment");
    while newest()? == last {
        client.publish("padding", &zeros)?;
        watchdog.check(0)?;
    }
    server.settle()?;

    let mut finished = server.files("log")?;
    finished.pop();
    finished.extend(server.files("index")?);
    let size = |file: &File| Ok(file.metadata()?.len() as f64);
    let stored = finished.iter().map(size).sum::<Result<f64>>()?;
    Ok(vec![
        (SHRINKAGE, telemetry.bytes as f64 / stored),
        (MESSAGES_SIZE, telemetry.bytes as f64 / MIB),
        (SEGMENTS_SIZE, stored / MIB),
    ])
}

/// With no QoS, the client stays connected and sends nothing after the warm-up.
fn wear(server: &mut Server, qos: Option<QoS>, time: Duration) -> Result<Figures> {
    const INTERVAL: Duration = Duration::from_millis(200);
    /// Long enough for the writes of the start, and of the last message before a rest, to end.
    const WARM_UP: Duration = Duration::from_millis(2500);
    let mut client = Client::connect(server.ports.plain, "sensor", Session::Clean)?;
    let mut payloads = Content::Json.source().chunks(64);
    client.publish("sensor/1", b"hello")?;
    let mut trickle = |time: Duration| -> Result<f64> {
        let (started, count) = (Instant::now(), time.div_duration_f64(INTERVAL).ceil());
        for (step, payload) in (1..=count as u32).zip(&mut payloads) {
            if let Some(qos) = qos {
                client.publish_at(qos, "sensor/1", payload)?;
            }
            thread::sleep((INTERVAL * step).saturating_sub(started.elapsed()));
        }
        Ok(count)
    };
    server.flush_file_system()?;
    trickle(WARM_UP)?;
    let written = || -> Result<_> {
        Ok((
            server.process().bytes_written()?,
            server.disk_bytes_written(),
        ))
    };
    let before = written()?;
    let messages = trickle(time)?;
    let after = written()?;
    let own = Some(after.0 - before.0);
    let whole = after.1.zip(before.1).map(|(after, before)| after - before);
    let (messages, seconds) = (qos.map(|_| messages), Some(time.as_secs_f64()));
    let figures = [
        (WRITTEN_EACH, own, messages),
        (WRITTEN_A_SECOND, own, seconds),
        (DEVICE_EACH, whole, messages),
        (DEVICE_A_SECOND, whole, seconds),
    ];
    let divide = |(metric, bytes, by): (_, Option<f64>, Option<f64>)| Some((metric, bytes? / by?));
    Ok(figures.into_iter().filter_map(divide).collect())
}
