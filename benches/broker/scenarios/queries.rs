//! Asking history questions, exporting it and erasing from it.

use std::fs::File;
use std::io::BufRead;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Bound::{AtLeast, AtMost};
use super::history::median_time;
use super::messages::saturate;
use super::{Case, Scenario};
use crate::Result;
use crate::bystanders::{self, watch};
use crate::client::Client;
use crate::figures::{DISK, Figures, MESSAGE_RATE, MIB, Metric, PEAK_MEMORY};
use crate::load::Shape;
use crate::net::{TICK, Watchdog, http};
use crate::packets::Session;
use crate::payloads::Reading;
use crate::server::{Program, Server, Setup};
use crate::telemetry::{BUSY_DEVICE, DEVICES, Telemetry, device_of, is_message, topic_of};

const STATE: Metric = "state, ms";
const SERIES: Metric = "series, ms";
const EXPORT: Metric = "export, rows/s";
const EXPORT_MEMORY: Metric = "peak memory in the export, MiB";
const ERASED: Metric = "bytes gone in, s";
const REPLIED: Metric = "reply in, s";

/// Each query is timed this often.
const SAMPLES: usize = 3;
const PATIENCE: Duration = Duration::from_secs(600);

pub fn scenarios() -> Vec<Scenario> {
    type Run = fn(&mut Server, u64) -> Result<Figures>;
    let scenario = |name, title, about, run: Run, sizes: &[u64], unit| {
        let case = |&size| {
            Case::new(Program::Caddis, move |server, _| run(server, size)).sized(size, unit)
        };
        Scenario::new(
            name,
            title,
            about,
            sizes.iter().map(case).collect::<Vec<_>>(),
        )
        .with_each(|setup| setup.history_size = Some(16 << 10))
        .with_runs(1)
    };
    let queries = |name, sizes| {
        let about = "The state of 10,000 topics, a series of the one that has 12% of all \
                     readings, and an export of everything as CSV";
        scenario(name, "Querying history", about, query, sizes, "messages").in_section("queries")
    };
    let erasure = |name, sizes| {
        let about = "One of 10,000 devices is erased from JSON readings, while bystanders go on";
        scenario(name, "Erasing a device", about, erase, sizes, "MiB")
            .in_section("erase")
            .expect_of_all(bystanders::WORST, AtMost(100.0))
    };
    vec![
        queries("queries", &[5_000_000, 500_000])
            .expect(STATE, AtMost(300.0))
            .expect(SERIES, AtMost(1000.0))
            .expect(EXPORT, AtLeast(500_000.0)),
        queries("queries-large", &[50_000_000]).long(),
        erasure("erase", &[1 << 10, 100]).expect(ERASED, AtMost(60.0)),
        erasure("erase-large", &[10 << 10]).long(),
        budgets(
            "budgets",
            "The cost of budgets",
            "50 pairs at QoS 0, a quarter of them under each of three rules and the rest under none",
            50,
        ),
        budgets(
            "budgets-large",
            "The cost of budgets, at ten times the size",
            "500 pairs at QoS 0, a quarter of them under each of three rules and the rest under none",
            500,
        ),
    ]
}

fn budgets(name: &'static str, title: &'static str, about: &'static str, pairs: usize) -> Scenario {
    let shape = Shape {
        publishers: pairs,
        topics: pairs,
        topic: |n| format!("bench/{}/{n}", n % 4),
        subscribers: pairs,
        filters: |n| vec![format!("bench/{}/{n}", n % 4)],
        ..Shape::PAIRS
    };
    let case = |budgets, variant| {
        let case = Case::new(Program::Caddis, move |it, time| saturate(it, shape, time));
        case.variant(variant).with(Setup {
            budgets,
            ..Setup::USUAL
        })
    };
    let cases = [
        case(&["bench/1/#", "bench/2/#", "bench/3/#"], "three rules"),
        case(&[], "none"),
    ];
    Scenario::new(name, title, about, cases).expect_ratio(MESSAGE_RATE, AtLeast(0.9), 1)
}

fn connect(server: &Server) -> Result<Client> {
    let mut client = Client::connect(server.ports.plain, "analyst", Session::Clean)?;
    client.set_patience(PATIENCE)?;
    client.subscribe_to_replies()?;
    Ok(client)
}

fn list<'a>(reply: &'a Value, field: &str) -> &'a [Value] {
    reply[field].as_array().map_or(&[], Vec::as_slice)
}

fn query(server: &mut Server, messages: u64) -> Result<Figures> {
    // The state is asked for at a moment after which every device has reported again.
    let past = messages - 2 * DEVICES;
    let mut telemetry = Telemetry::new(server, 1)?;
    telemetry.publish(past)?;
    let moment = connect(server)?.request("history/info", &json!({}))?["next"].take();
    telemetry.publish(messages - past)?;
    server.settle()?;
    // The peaks of memory are then the queries' own.
    server.crash_and_restart()?;
    server.settle()?;

    let started = Instant::now();
    export(server, messages)?;
    let export_rate = messages as f64 / started.elapsed().as_secs_f64();
    let export_memory = server.process().peak_memory()?;

    let mut client = connect(server)?;
    let (mut state, mut series) = (Vec::new(), Value::Null);
    let state_time = median_time(SAMPLES, |_| {
        state = read_state(&mut client, &moment)?;
        Ok(())
    })?;
    check_state(&state, past)?;
    let series_time = median_time(SAMPLES, |_| {
        let filter = topic_of(BUSY_DEVICE);
        let fields = json!({ "filter": filter, "from": "earliest", "field": "temperature" });
        series = client.request("history/series", &fields)?;
        Ok(())
    })?;
    check_series(&series, messages)?;
    Ok(vec![
        (STATE, state_time),
        (SERIES, series_time),
        (EXPORT, export_rate),
        (EXPORT_MEMORY, export_memory / MIB),
        (PEAK_MEMORY, server.process().peak_memory()? / MIB),
        (DISK, server.disk_usage()? / MIB),
    ])
}

/// Counts the rows, and compares one in a thousand with what was published.
fn export(server: &Server, messages: u64) -> Result<()> {
    let mut body = http::stream(server.ports.http, "/v1/history?filter=%23&format=csv")?;
    let (mut line, mut rows) = (String::new(), 0);
    body.read_line(&mut line)?;
    loop {
        line.clear();
        if body.read_line(&mut line)? == 0 {
            break;
        }
        if rows % 1000 == 999 {
            let (device, mut payload) = (device_of(rows), Vec::new());
            Reading(rows).write(device, &mut payload);
            let quoted = String::from_utf8(payload)?.replace('"', "\"\"");
            if !(line.trim_end()).ends_with(&format!(",{},\"{quoted}\"", topic_of(device))) {
                return Err(format!("row {rows} of the export is {line:?}").into());
            }
        }
        rows += 1;
    }
    if rows != messages {
        return Err(format!("the export has {rows} of {messages} rows").into());
    }
    Ok(())
}

fn read_state(client: &mut Client, moment: &Value) -> Result<Vec<Value>> {
    let mut state = Vec::<Value>::new();
    loop {
        let after = state.last().map(|message| &message["topic"]);
        let fields = json!({ "filter": "site/#", "at": moment, "after": after, "limit": DEVICES });
        let mut reply = client.request("history/state", &fields)?;
        state.append(
            reply["messages"]
                .as_array_mut()
                .ok_or("a state has no messages")?,
        );
        if reply["more"] != true {
            return Ok(state);
        }
    }
}

/// `past` is how many messages had been published at that moment.
fn check_state(state: &[Value], past: u64) -> Result<()> {
    let serials = past - 2 * DEVICES..past;
    let newest = serials.map(|serial| (topic_of(device_of(serial)), serial));
    let newest: std::collections::BTreeMap<_, _> = newest.collect();
    let mut pairs = state.iter().zip(newest.values());
    if state.len() == newest.len() && pairs.all(|(message, &serial)| is_message(message, serial)) {
        return Ok(());
    }
    Err(format!("the state is wrong, and has {} topics", state.len()).into())
}

fn check_series(reply: &Value, messages: u64) -> Result<()> {
    let (mut count, mut sum) = (0.0, 0.0);
    for serial in (0..messages).filter(|&serial| device_of(serial) == BUSY_DEVICE) {
        count += 1.0;
        sum += Reading(serial).temperature() as f64 / 100.0;
    }
    for point in list(&reply["series"][0], "points") {
        let number = |field| point[field].as_f64().ok_or("a point lacks a number");
        count -= number("count")?;
        sum -= number("count")? * number("mean")?;
    }
    if count == 0.0 && sum.abs() < 1.0 {
        return Ok(());
    }
    Err(format!("the series is off by {count} readings, and by {sum} in their sum").into())
}

fn erase(server: &mut Server, mebibytes: u64) -> Result<Figures> {
    const DEVICE: u64 = 1234;
    let mut telemetry = Telemetry::new(server, 1)?;
    while telemetry.bytes < mebibytes << 20 {
        telemetry.publish(10 * DEVICES)?;
    }
    // The open segment, however short, should have one of its messages too.
    let mut upcoming = (telemetry.published..).map(device_of);
    let others = upcoming.position(|device| device == DEVICE);
    telemetry.publish(others.expect("every device has its turn") as u64 + 1)?;
    server.settle()?;
    let count_of = |device| {
        let serials = 0..telemetry.published;
        serials.filter(|&it| device_of(it) == device).count()
    };
    let (count, disk) = (count_of(DEVICE), server.disk_usage()?);

    // The device has messages in every segment, so its bytes are gone once those files are.
    let mut segments = server.files("log")?;
    let mut client = connect(server)?;
    let mut times = Figures::new();
    let mut figures = watch(server, || {
        let started = Instant::now();
        let reply = client.request("history/erase", &json!({ "filter": topic_of(DEVICE) }))?;
        let replied = started.elapsed();
        if reply["messages"] != count {
            return Err(format!("{count} messages should be erased, but: {reply}").into());
        }
        let mut watchdog = Watchdog::with_patience("erasing", PATIENCE / 5);
        while !segments.is_empty() {
            std::thread::sleep(5 * TICK);
            segments.retain(has_name);
            watchdog.check(segments.len() as u64)?;
        }
        times = vec![
            (ERASED, started.elapsed().as_secs_f64()),
            (REPLIED, replied.as_secs_f64()),
        ];
        Ok(())
    })?;
    for (device, expected) in [(DEVICE, 0), (DEVICE + 1, count_of(DEVICE + 1))] {
        if count_messages(&mut client, device)? != expected {
            return Err(format!("device {device} should be left with {expected} messages").into());
        }
    }
    figures.retain(|&(metric, _)| metric != bystanders::LOAD_TIME);
    Ok([times, figures, vec![(DISK, disk / MIB)]].concat())
}

fn has_name(file: &File) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.nlink() > 0)
}

fn count_messages(client: &mut Client, device: u64) -> Result<usize> {
    let (mut count, mut from) = (0, json!("earliest"));
    loop {
        let fields = json!({ "filter": topic_of(device), "from": from });
        let mut reply = client.request("history/read", &fields)?;
        count += list(&reply, "messages").len();
        if reply["more"] != true {
            return Ok(count);
        }
        from = reply["next"].take();
    }
}
