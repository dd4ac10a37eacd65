//! Loads that would take a broker's memory, if it gave each client all that it asked for.

use std::time::{Duration, Instant};

use super::Bound::AtMost;
use super::{CAPPED, Case, Scenario};
use crate::bystanders::watch;
use crate::crowd::{Crowd, VERSION};
use crate::figures::{Figures, Metric, PEAK_MEMORY};
use crate::mqtt::QoS;
use crate::mqtt::encode::OutgoingPublish;
use crate::net::{Endpoint, TICK, Watchdog};
use crate::packets::{self, Session};
use crate::payloads::Content;
use crate::server::{Listener, Program, Server, Setup};
use crate::{Result, bystanders};

const TOPIC: &str = "fleet/firmware";
/// With its topic, this just fits the default `limits.max_packet_size`.
const LARGEST: usize = (16 << 20) - 64;
/// How long slow clients read nothing.
const DELAY: Duration = Duration::from_millis(500);

const GRANTED: Metric = "filters granted";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::under_watch(
            "large-fan-out",
            "A 1 MiB message to slow subscribers",
            ([1000, 10_000], "subscribers"),
            |server, count| fan_out(server, count, 1 << 20),
        ),
        Scenario::under_watch(
            "large-backlog",
            "A 4 MiB message is queued, and its devices return at once",
            ([400, 4000], "devices"),
            large_backlog,
        ),
        Scenario::under_watch(
            "unfinished",
            "All but a byte of a 16 MiB packet",
            ([40, 400], "connections"),
            unfinished,
        ),
        Scenario::under_watch(
            "deep-filters",
            "One client subscribes to filters of 256 levels",
            ([20_000, 200_000], "filters"),
            deep_filters,
        ),
        firmware("firmware", "Firmware over TCP", Listener::Tcp),
        firmware("firmware-tls", "Firmware over TLS", Listener::Tls),
        firmware(
            "firmware-websocket",
            "Firmware over WebSocket",
            Listener::WebSocket,
        ),
    ]
}

fn firmware(name: &'static str, title: &'static str, listener: Listener) -> Scenario {
    let case = |program, count, memory_cap| {
        let setup = Setup {
            listener,
            memory_cap,
            ..CAPPED
        };
        let case = Case::new(program, move |server, _| fan_out(server, count, LARGEST));
        case.sized(count as u64, "subscribers").with(setup)
    };
    // Mosquitto takes a copy for each subscriber, so a thousand would need 16 GiB.
    let cases = [
        case(Program::Caddis, 1000, CAPPED.memory_cap),
        case(Program::Caddis, 100, CAPPED.memory_cap),
        case(Program::Mosquitto, 100, None),
    ];
    let about = "A 16 MiB message to subscribers who are slow to read it";
    Scenario::new(name, title, about, cases)
        .in_section("firmware")
        .with_runs(1)
        .expect(PEAK_MEMORY, AtMost(300.0))
        .expect(bystanders::WORST, AtMost(100.0))
}

pub fn connect_device(session: Session) -> impl Fn(usize, &mut Vec<u8>) {
    move |index, out| packets::connect(out, VERSION, &format!("device{index}"), session, None)
}

fn slow_links(server: &Server) -> Endpoint {
    Endpoint {
        is_narrow: true,
        ..server.endpoint.clone()
    }
}

fn image(size: usize) -> &'static [u8] {
    &Content::Random.source()[..size]
}

fn fan_out(server: &mut Server, count: usize, size: usize) -> Result<Figures> {
    let mut devices = Crowd::new(&slow_links(server), count, image(size))?;
    devices.join(0..count, Some(TOPIC), connect_device(Session::Clean))?;
    let mut publisher = Crowd::lone(&server.plain_endpoint(), "publisher", image(size))?;
    watch(server, || {
        publisher.announce(TOPIC, 1)?;
        std::thread::sleep(DELAY);
        devices.receive(0..count, 1)
    })
}

fn large_backlog(server: &mut Server, count: usize) -> Result<Figures> {
    let (payload, connect) = (image(4 << 20), connect_device(Session::Durable));
    let mut devices = Crowd::new(&slow_links(server), count, payload)?;
    devices.leave_sessions(0..count, TOPIC, &connect)?;
    Crowd::lone(&server.endpoint, "publisher", payload)?.announce(TOPIC, 1)?;
    server.crash_and_restart()?;
    watch(server, || {
        for index in 0..count {
            devices.sockets.open(index)?;
            devices.send(index, |out| connect(index, out));
        }
        devices.sockets.flush()?;
        std::thread::sleep(DELAY);
        devices.receive(0..count, 1)
    })
}

/// In the end a few connections send their last byte, and the others hang up.
fn unfinished(server: &mut Server, count: usize) -> Result<Figures> {
    const FINISHERS: usize = 4;
    let publish = OutgoingPublish {
        topic: TOPIC,
        qos: QoS::AtLeastOnce,
        packet_id: 1,
        payload: image(LARGEST),
        ..OutgoingPublish::default()
    };
    let mut packet = Vec::new();
    publish.encode(VERSION, &mut packet);
    let (start, last_byte) = packet.split_at(packet.len() - 1);

    let mut subscriber = Crowd::lone(&server.endpoint, "subscriber", publish.payload)?;
    subscriber.subscribe(0, &[TOPIC]);
    subscriber.wait_for_answers(0)?;
    let mut senders = Crowd::new(&slow_links(server), count, publish.payload)?;
    senders.join(0..count, None, connect_device(Session::Clean))?;
    watch(server, || {
        let (mut unsent, mut moved) = (vec![start; count], Instant::now());
        while moved.elapsed() < DELAY {
            if feed(&mut senders, &mut unsent)? {
                moved = Instant::now();
            }
        }
        (FINISHERS..count).for_each(|index| senders.sockets.close(index));
        unsent.truncate(FINISHERS);
        let mut watchdog = Watchdog::new("finishing packets");
        let mut is_finished = [false; FINISHERS];
        while is_finished.contains(&false) {
            feed(&mut senders, &mut unsent)?;
            subscriber.poll(Duration::ZERO)?;
            for index in (0..FINISHERS).filter(|&index| unsent[index].is_empty()) {
                if !std::mem::replace(&mut is_finished[index], true) {
                    senders.send(index, |out| out.extend_from_slice(last_byte));
                }
            }
            watchdog.check(unsent.iter().map(|rest| rest.len() as u64).sum())?;
        }
        senders.wait_for_answers(0)?;
        subscriber.receive([0], FINISHERS as u64)
    })
}

/// Gives each sender that has written all it had some more. Returns whether any had.
fn feed(senders: &mut Crowd, unsent: &mut [&[u8]]) -> Result<bool> {
    let mut has_moved = false;
    for (index, rest) in unsent.iter_mut().enumerate() {
        if !rest.is_empty() && senders.sockets.is_flushed(index) {
            let part;
            (part, *rest) = rest.split_at(rest.len().min(64 << 10));
            senders.sockets.output(index).extend_from_slice(part);
            has_moved = true;
        }
    }
    senders.poll(if has_moved { Duration::ZERO } else { TICK })?;
    Ok(has_moved)
}

/// The broker may refuse filters. It refuses the last ones, so the others must get their messages.
fn deep_filters(server: &mut Server, count: usize) -> Result<Figures> {
    /// This many make a SUBSCRIBE of 10 MB.
    const IN_A_PACKET: usize = 20_000;
    let filter = |number| format!("{number}{}", "/a".repeat(255));
    let filters: Vec<_> = (0..count).map(filter).collect();
    let mut client = Crowd::lone(&server.endpoint, "subscriber", b"deep")?;
    let mut figures = watch(server, || {
        for filters in filters.chunks(IN_A_PACKET) {
            client.subscribe(0, filters);
            client.wait_for_answers(0)?;
        }
        let granted = client.granted();
        client.publish(0..granted, false, |serial, topic, payload| {
            topic.push_str(&filters[serial as usize]);
            payload.extend_from_slice(b"deep");
        })?;
        client.receive([0], granted)?;
        client.leave([0])
    })?;
    figures.push((GRANTED, client.granted() as f64));
    Ok(figures)
}
