//! Loads that would hold other clients up, if the broker did each in one go.

use std::fmt::Write;
use std::thread;
use std::time::{Duration, Instant};

use super::Bound::AtMost;
use super::history::{FILLER, fill_and_restart};
use super::memory::connect_device;
use super::{Case, Scenario};
use crate::Result;
use crate::bystanders::{WORST_SYNCED, watch};
use crate::calls::{CaddisMqtt, Callers, Requests};
use crate::client::Client;
use crate::crowd::{Crowd, VERSION};
use crate::figures::{Figures, Metric, milliseconds};
use crate::load::{Load, Pace, Shape};
use crate::mqtt::{Connect, QoS, Will, client};
use crate::net::{TICK, Watchdog};
use crate::packets::{self, Session};
use crate::server::{Access, Program, SLOW_SYNC, Server, fleet_acl, user_name};

const TOPIC: &str = "fleet/command";
const PAYLOAD: &[u8] = b"a command of sixty-four bytes, as long as the payload of another";
/// About as many connections as fit in a limit of 20,000 open files.
const MOST_CONNECTIONS: usize = 19_000;
/// Of more absent sessions than this, an even sample returns to show what it was owed.
const MOST_RETURNING: usize = 20_000;

const DEVICE_WAIT: Metric = "the device waited, ms";

pub fn scenarios() -> Vec<Scenario> {
    let under_acl = |name, title, run: fn(&mut Server, usize) -> _| {
        Scenario::under_watch(name, title, ([15_000, 150_000], "sessions"), run)
            .with_each(|setup| setup.access = Access::Fleet)
    };
    // Retained messages and keys live in memory, and ten times as many need more than the cap.
    let many_retained = Case::new(Program::Caddis, |it, _| {
        retained_wildcards(it, 2000, 2_000_000)
    });
    let many_keys = Case::new(Program::Caddis, |it, _| ephemeral_keys(it, 5_000_000));
    vec![
        under_acl(
            "acl-sessions",
            "Sessions are made under an ACL of 11 patterns",
            acl_sessions,
        ),
        under_acl(
            "acl-reload",
            "An ACL of 11 patterns is reloaded",
            acl_reload,
        ),
        Scenario::under_watch(
            "abandoned-search",
            "Clients ask for the last 999,999,999 messages and leave, and a device fetches one",
            ([2, 20], "searches"),
            abandoned_search,
        )
        .expect_of_all(DEVICE_WAIT, AtMost(100.0)),
        Scenario::under_watch(
            "retained-wildcards",
            "Devices subscribe to `site/+/devN/cmd` over 200,000 retained messages",
            ([2000, MOST_CONNECTIONS], "devices"),
            |server, devices| retained_wildcards(server, devices, 200_000),
        )
        .and(many_retained.variant("2,000 over 2,000,000, no cap")),
        Scenario::under_watch(
            "absent-fan-out",
            "1,000 messages in one write, for absent sessions",
            ([20_000, 200_000], "sessions"),
            absent_fan_out,
        ),
        Scenario::under_watch(
            "ephemeral-keys",
            "The owner of many ephemeral keys leaves",
            ([500_000], "keys"),
            ephemeral_keys,
        )
        .and(many_keys.sized(5_000_000, "keys, no cap")),
        Scenario::under_watch(
            "wills",
            "Connections with wills all break at once",
            ([15_000, MOST_CONNECTIONS], "wills"),
            wills,
        ),
        Scenario::under_watch(
            "slow-disk",
            "Syncs take 2 s, and one client publishes heavily",
            ([10, 100], "MB/s"),
            slow_disk,
        )
        .with_each(|setup| setup.has_slow_disk = true),
    ]
}

/// Sessions under the fleet's ACL, of which the first 15,000 stay connected.
struct Fleet {
    devices: Crowd,
    size: usize,
}

impl Fleet {
    const CONNECTED: usize = 15_000;

    fn connect(index: usize, out: &mut Vec<u8>) {
        let (id, user) = (format!("device{index}"), user_name(index % 1000));
        packets::connect(out, VERSION, &id, Session::Durable, Some(&user));
    }

    fn new(server: &Server, size: usize) -> Result<Self> {
        let devices = Crowd::new(&server.endpoint, size, PAYLOAD)?;
        Ok(Self { devices, size })
    }

    fn gather(&mut self) -> Result<()> {
        (self.devices).leave_sessions(Self::CONNECTED..self.size, TOPIC, Self::connect)?;
        (self.devices).join(0..Self::CONNECTED, Some(TOPIC), Self::connect)
    }

    fn check_delivery(mut self, server: &Server) -> Result<()> {
        Crowd::lone(&server.endpoint, "publisher", PAYLOAD)?.announce(TOPIC, 1)?;
        self.devices.receive(0..Self::CONNECTED, 1)?;
        let absent = sample(self.size).filter(|&index| index >= Self::CONNECTED);
        collect_backlogs(&mut self.devices, absent, 1, Self::connect)
    }
}

fn sample(sessions: usize) -> impl Iterator<Item = usize> {
    (0..sessions).step_by(sessions.div_ceil(MOST_RETURNING))
}

/// These sessions return, some at a time, and each must get `count` messages.
fn collect_backlogs(
    devices: &mut Crowd,
    sessions: impl Iterator<Item = usize>,
    count: u64,
    connect: impl Fn(usize, &mut Vec<u8>),
) -> Result<()> {
    for wave in sessions.collect::<Vec<_>>().chunks(500) {
        let wave = wave.iter().copied();
        devices.join(wave.clone(), None, &connect)?;
        devices.receive(wave.clone(), count)?;
        devices.leave(wave)?;
    }
    Ok(())
}

fn acl_sessions(server: &mut Server, count: usize) -> Result<Figures> {
    let mut fleet = Fleet::new(server, count)?;
    let figures = watch(server, || fleet.gather())?;
    fleet.check_delivery(server)?;
    Ok(figures)
}

fn acl_reload(server: &mut Server, count: usize) -> Result<Figures> {
    let mut fleet = Fleet::new(server, count)?;
    fleet.gather()?;
    let mut probe = Client::connect(server.ports.plain, "probe", Session::Clean)?;
    let figures = watch(server, || {
        server.reload_acl(&fleet_acl(
            "topic write reloaded\npattern deny fleet/%u/%c/secret\n",
        ))?;
        let mut watchdog = Watchdog::new("waiting for the new ACL");
        while !probe.try_publish("reloaded")? {
            thread::sleep(TICK);
            watchdog.check(0)?;
        }
        Ok(())
    })?;
    fleet.check_delivery(server)?;
    Ok(figures)
}

fn abandoned_search(server: &mut Server, searches: usize) -> Result<Figures> {
    let connect = connect_device(Session::Durable);
    let mut device = Crowd::new(&server.endpoint, 1, PAYLOAD)?;
    device.leave_sessions(0..1, TOPIC, &connect)?;
    Crowd::lone(&server.endpoint, "publisher", PAYLOAD)?.announce(TOPIC, 1)?;
    fill_and_restart(server, FILLER, 10_000_000)?;
    let search = |number| {
        let id = format!("searcher{number}");
        let mut searcher = Client::connect(server.ports.plain, &id, Session::Clean)?;
        searcher.subscribe("$replay/last-999999999/#")?;
        Ok(searcher)
    };
    let mut wait = Duration::ZERO;
    let mut figures = watch(server, || {
        let searchers = (0..searches).map(search).collect::<Result<Vec<_>>>()?;
        // A search that has not begun would be easy to give up.
        thread::sleep(10 * TICK);
        drop(searchers);
        let started = Instant::now();
        device.join([0], None, &connect)?;
        device.receive([0], 1)?;
        wait = started.elapsed();
        Ok(())
    })?;
    figures.push((DEVICE_WAIT, milliseconds(wait)));
    Ok(figures)
}

/// Each device has ten retained messages, and subscribes to one of them.
fn retained_wildcards(server: &mut Server, count: usize, retained: u64) -> Result<Figures> {
    let mut publisher = Crowd::lone(&server.endpoint, "publisher", PAYLOAD)?;
    publisher.publish(0..retained, true, |serial, topic, payload| {
        let device = serial / 10;
        let written = match serial % 10 {
            0 => write!(topic, "site/{}/dev{device}/cmd", device % 100),
            sensor => write!(topic, "site/{}/dev{device}/sensor{sensor}", device % 100),
        };
        written.expect("a string takes every write");
        payload.extend_from_slice(PAYLOAD);
    })?;
    let mut devices = Crowd::new(&server.endpoint, count, PAYLOAD)?;
    devices.join(0..count, None, connect_device(Session::Clean))?;
    watch(server, || {
        for index in 0..count {
            devices.subscribe(index, &[format!("site/+/dev{index}/cmd")]);
        }
        devices.receive(0..count, 1)
    })
}

fn absent_fan_out(server: &mut Server, count: usize) -> Result<Figures> {
    const MESSAGES: u64 = 1000;
    let connect = connect_device(Session::Durable);
    let mut devices = Crowd::new(&server.endpoint, count, PAYLOAD)?;
    devices.leave_sessions(0..count, TOPIC, &connect)?;
    let mut publisher = Crowd::lone(&server.endpoint, "publisher", PAYLOAD)?;
    let figures = watch(server, || publisher.announce(TOPIC, MESSAGES))?;
    collect_backlogs(&mut devices, sample(count), MESSAGES, connect)?;
    Ok(figures)
}

fn ephemeral_keys(server: &mut Server, count: usize) -> Result<Figures> {
    const KEYS: &str = "caddis_keys";
    let mut owner = Callers::<CaddisMqtt>::connect(server, "owner", 1)?;
    owner.pipeline(count as u64, 2000, |caddis, number, out| {
        let fields = format!(r#"{{"key":"leases/{number}","value":1,"ephemeral":true}}"#);
        caddis.request("kv/set", &fields, out);
    })?;
    let wait_for_keys = |goal: usize| {
        let mut watchdog = Watchdog::new("counting keys");
        loop {
            match server.metric(KEYS)? as usize {
                keys if keys == goal => return Ok(()),
                keys => watchdog.check(keys as u64)?,
            }
            thread::sleep(5 * TICK);
        }
    };
    wait_for_keys(count)?;
    watch(server, || {
        drop(owner);
        wait_for_keys(0)
    })
}

fn wills(server: &mut Server, count: usize) -> Result<Figures> {
    let mut monitor = Crowd::lone(&server.endpoint, "monitor", PAYLOAD)?;
    monitor.subscribe(0, &["status/+"]);
    monitor.wait_for_answers(0)?;
    let mut devices = Crowd::new(&server.endpoint, count, PAYLOAD)?;
    devices.join(0..count, None, |index, out| {
        let (id, topic) = (format!("device{index}"), format!("status/{index}"));
        let will = Will {
            topic: &topic,
            payload: PAYLOAD,
            qos: QoS::AtLeastOnce,
            retain: true,
            ..Will::default()
        };
        let connect = Connect {
            will: Some(will),
            clean_start: true,
            keep_alive: 600,
            ..Connect::new(VERSION, &id)
        };
        client::connect(out, &connect);
    })?;
    watch(server, || {
        drop(devices);
        monitor.receive([0], count as u64)
    })
}

fn slow_disk(server: &mut Server, megabytes: usize) -> Result<Figures> {
    const PAYLOAD_SIZE: usize = 10_000;
    let shape = Shape {
        // The publisher does not wait for acknowledgements, short of 300 MB.
        unacknowledged: 30_000,
        ..Shape::fan_out(1).at(QoS::AtLeastOnce).random(PAYLOAD_SIZE)
    };
    let mut load = Load::connected(shape, server)?;
    let figures = watch(server, || {
        server.set_disk_slow(true)?;
        let per_second = megabytes * 1_000_000 / PAYLOAD_SIZE;
        let (started, mut pace) = (Instant::now(), Pace::new(per_second as u64, 10));
        while started.elapsed() < 3 * SLOW_SYNC + Duration::from_secs(1) {
            load.keep_pace(&mut pace)?;
            load.poll(pace.until_next())?;
        }
        server.set_disk_slow(false)?;
        load.drain()
    })?;
    let is_short = |&(metric, worst): &_| metric == WORST_SYNCED && worst < milliseconds(SLOW_SYNC);
    if figures.iter().any(is_short) {
        return Err("no acknowledgement waited for a slow sync".into());
    }
    Ok(figures)
}
