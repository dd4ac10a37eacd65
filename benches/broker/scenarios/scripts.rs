//! Lua transactions, beside Redis.

use std::time::Duration;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

use super::Bound::AtLeast;
use super::keys::CONNECTIONS;
use super::{Case, Scenario};
use crate::Result;
use crate::calls::{CaddisMqtt, Callers, Redis, RunsScripts};
use crate::figures::{Figures, Metric};
use crate::server::{Program, Server};

const RUN_RATE: Metric = "runs/s";

const CREATE_ROOM: &str = "\
if redis.call('SADD', KEYS[1], ARGV[1]) == 1 then
  redis.call('HSET', KEYS[2], 'serial', ARGV[2], 'server', ARGV[3], 'state', 'creating')
end
return redis.call('HGETALL', KEYS[2])";

const ADD_MEMBER: &str = "return redis.call('SADD', KEYS[1], ARGV[1])";

/// Leaves the set as large as it was.
const VISIT_SET: &str = "\
redis.call('SADD', KEYS[1], ARGV[1])
assert(redis.call('SISMEMBER', KEYS[1], '0') == 1)
return redis.call('SREM', KEYS[1], ARGV[1])";

pub fn scenarios() -> Vec<Scenario> {
    if !cfg!(feature = "scripts") {
        return Vec::new();
    }
    let set_of = |members| move |server: &mut Server, time| visit_set(server, members, time);
    vec![
        Scenario::new(
            "scripts",
            "Running scripts",
            "64 connections create rooms by a script that adds to one shared set and fills a hash",
            [
                Case::new(Program::Caddis, create_rooms::<CaddisMqtt>),
                Case::new(Program::Redis, create_rooms::<Redis>),
            ],
        )
        .expect_ratio(RUN_RATE, AtLeast(0.5), 1),
        Scenario::new(
            "script-sets",
            "Scripts on a large set",
            "64 connections run SADD, SISMEMBER and SREM on one set",
            [
                Case::new(Program::Caddis, set_of(100_000)).variant("100,000 members"),
                Case::new(Program::Caddis, set_of(10)).variant("10 members"),
            ],
        )
        .expect_ratio(RUN_RATE, AtLeast(0.8), 1),
    ]
}

/// Loads a script and returns its SHA.
fn load<P: RunsScripts>(callers: &mut Callers<P>, source: &str) -> Result<String> {
    callers.send(0, |store, out| store.load(source, out));
    callers.wait(0)?;
    let sha = digest(&SHA1_FOR_LEGACY_USE_ONLY, source.as_bytes());
    let digits = sha.as_ref().iter().map(|byte| format!("{byte:02x}"));
    Ok(digits.collect())
}

fn create_rooms<P: RunsScripts>(server: &mut Server, time: Duration) -> Result<Figures> {
    let mut callers = Callers::<P>::connect(server, "gate", CONNECTIONS)?;
    let sha = load(&mut callers, CREATE_ROOM)?;
    callers.saturate(time, RUN_RATE, |store, n, out| {
        let keys = ["guilds", &format!("guild:{n}")];
        store.run(&sha, &keys, &[&n.to_string(), "gr012231", "2"], out);
    })
}

fn visit_set(server: &mut Server, members: u64, time: Duration) -> Result<Figures> {
    let mut callers = Callers::<CaddisMqtt>::connect(server, "gate", CONNECTIONS)?;
    let add = load(&mut callers, ADD_MEMBER)?;
    callers.pipeline(members, 4, |store, n, out| {
        store.run(&add, &["set"], &[&n.to_string()], out);
    })?;
    let visit = load(&mut callers, VISIT_SET)?;
    callers.saturate(time, RUN_RATE, |store, n, out| {
        store.run(&visit, &["set"], &[&format!("visitor{n}")], out);
    })
}
