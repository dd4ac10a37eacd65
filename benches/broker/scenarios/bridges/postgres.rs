//! A bridge that works off a backlog into PostgreSQL, beside that server's own COPY.

#[path = "../../../../tests/bridges/database.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod database;

use std::time::{Duration, Instant};

use serde_json::json;

use crate::Result;
use crate::client::Client;
use crate::figures::{Figures, Meter, Metric};
use crate::net::Watchdog;
use crate::packets::Session;
use crate::scenarios::Bound::AtLeast;
use crate::scenarios::{Case, Scenario};
use crate::server::{Program, Server};
use crate::telemetry::Telemetry;
use database::{DATABASE_PASSWORD, Database};

const ROW_RATE: Metric = "rows/s";
const COPY_RATE: Metric = "COPY rows/s";
const SHARE_OF_COPY: Metric = "share of COPY";
/// The backlog has this many messages for each second that a run is to take.
const MESSAGES_PER_SECOND: f64 = 500_000.0;

/// There is none unless PostgreSQL is installed.
pub fn scenario() -> Option<Scenario> {
    let scenario = Scenario::new(
        "bridge-postgres",
        "A bridge to PostgreSQL",
        "A backlog of 500,000 JSON readings, and then the same rows by psql's binary COPY into an \
         empty table of the same server",
        [Case::new(Program::Caddis, |server, time| {
            work_off(server, time)
        })],
    );
    let scenario = scenario.with_runs(3).expect(SHARE_OF_COPY, AtLeast(0.5));
    database::programs().map(|_| scenario)
}

fn work_off(server: &Server, time: Duration) -> Result<Figures> {
    let mut database = Database::start();
    database.kill();
    let edge = server.start_another(&format!(
        "[[bridge]]\nname = 'link'\nurl = 'postgres://caddis:{DATABASE_PASSWORD}@{}/postgres'\n\
         out = [{{ filter = 'site/#' }}]\n",
        database.address
    ))?;
    let count = (MESSAGES_PER_SECOND * time.as_secs_f64()) as u64;
    Telemetry::new(&edge, 1)?.publish(count)?;
    let mut admin = Client::connect(edge.ports.plain, "admin", Session::Clean)?;
    admin.subscribe_to_replies()?;
    let mut await_pending = |is_reached: &dyn Fn(u64) -> bool| -> Result<u64> {
        let mut watchdog =
            Watchdog::with_patience("working off the backlog", Duration::from_mins(2));
        loop {
            let pending =
                admin.request("bridge/list", &json!({}))?["bridges"][0]["pending"].as_u64();
            let pending = pending.ok_or("the bridge is not listed")?;
            if is_reached(pending) {
                return Ok(pending);
            }
            watchdog.check(pending)?;
            std::thread::sleep(Duration::from_millis(5));
        }
    };

    // The clock starts at the first commit, so that the bridge's back-off does not count.
    database.restart();
    let left = await_pending(&|pending| pending < count)?;
    let meter = Meter::start(edge.process())?;
    await_pending(&|pending| pending == 0)?;
    let mut figures = meter.rate(ROW_RATE, left)?;
    if database.query("SELECT count(json) FROM messages") != [count.to_string()] {
        return Err("the table does not have each message once".into());
    }

    database.query("CREATE TABLE copied (LIKE messages); CHECKPOINT;\n\\copy messages TO 'rows' (FORMAT binary)");
    let started = Instant::now();
    database.query("\\copy copied FROM 'rows' (FORMAT binary)");
    let copy_rate = count as f64 / started.elapsed().as_secs_f64();
    let share = figures[0].1 / copy_rate;
    figures.splice(1..1, [(COPY_RATE, copy_rate), (SHARE_OF_COPY, share)]);
    Ok(figures)
}
