//! A fleet of stored users or holders of tokens: making it, its return, and what its rules cost.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Bound::{AtLeast, AtMost};
use super::messages::saturate;
use super::{Case, Scenario};
use crate::Result;
use crate::client::Client;
use crate::crowd::{Crowd, VERSION};
use crate::figures::{Figures, MEMORY, MESSAGE_RATE, MIB, Metric};
use crate::load::Shape;
use crate::mqtt::{Connect, QoS, Will, client};
use crate::server::{ADMIN, Access, Program, Server, Setup, token_for, user_name};

/// How many requests are under way at once.
const WINDOW: u64 = 256;
const WILL_TOPIC: &str = "bench/wills";
/// This is `sessions.restart_grace` and a little more.
const WILLS_DUE: Duration = Duration::from_secs(32);

const TIME: Metric = "seconds";
const BACK: Metric = "all back, s";
const WILLS: Metric = "wills";

pub fn scenarios() -> Vec<Scenario> {
    let with_rules = |setup: &mut Setup| setup.access = Access::Rules;
    let returning = |name, title, run| {
        let about = "Devices with durable sessions and wills return at once after kill -9";
        Scenario::at_two_sizes(name, title, about, (15_000, "devices"), run)
            .with_runs(1)
            .with_each(with_rules)
            .expect(BACK, AtMost(10.0))
            .expect(WILLS, AtMost(0.0))
    };
    let case = |variant, run: fn(&mut Server, Duration) -> Result<Figures>| {
        Case::new(Program::Caddis, run).variant(variant)
    };
    vec![
        Scenario::at_two_sizes(
            "users",
            "Making users",
            "One admin makes users, each with a generated password, a role and a rule of its own",
            (100_000, "users"),
            create,
        )
        .with_each(with_rules)
        .expect(TIME, AtMost(60.0))
        .expect(MEMORY, AtMost(100.0)),
        returning("return-passwords", "A fleet returns, with generated passwords", |server, count, _| {
            let passwords = make_users(server, count)?;
            come_back(server, &passwords)
        }),
        returning("return-tokens", "A fleet returns, with ES256 tokens", |server, count, _| {
            let tokens = (0..count).map(|it| token_for(&device_name(it), &device_rules()));
            come_back(server, &tokens.collect::<Result<Vec<_>>>()?)
        }),
        Scenario::new(
            "rules",
            "The cost of rules",
            "50 pairs at QoS 0, each under a rule of its own and a role of four, whose last decides",
            [
                case("with rules", |server, time| {
                    let mut admin = admin(server)?;
                    for number in 0..PAIRS.publishers {
                        admin.request("user/set", &user(&user_name(number), false))?;
                    }
                    saturate(server, PAIRS, time)
                }),
                case("without", |server, time| saturate(server, PAIRS, time)),
            ],
        )
        .with_each(with_rules)
        .expect_ratio(MESSAGE_RATE, AtLeast(0.9), 1),
    ]
}

const PAIRS: Shape = Shape {
    logs_in: true,
    topic: |n| format!("bench/device/{}", user_name(n)),
    filters: |n| vec![format!("bench/device/{}", user_name(n))],
    ..Shape::PAIRS
};

fn device_rules() -> Value {
    json!([
        {"permission": "deny", "action": "publish", "topic": "bench/device/${username}/config"},
        {"permission": "allow", "action": "subscribe", "topic": "bench/broadcast/#"},
        {"permission": "allow", "action": "publish", "topic": WILL_TOPIC},
        {"permission": "allow", "action": "all", "topic": "bench/device/${username}/#"},
    ])
}

fn user(name: &str, generates_password: bool) -> Value {
    let topic = format!("bench/site-of-{name}/#");
    let own = json!({"permission": "allow", "action": "subscribe", "topic": topic});
    json!({"name": name, "generatePassword": generates_password, "roles": ["device"], "acl": [own]})
}

/// Connects the admin, and makes the devices' role.
fn admin(server: &Server) -> Result<Client> {
    let mut admin = Client::log_in(server.ports.plain, ADMIN)?;
    admin.subscribe_to_replies()?;
    admin.request(
        "role/set",
        &json!({"name": "device", "acl": device_rules()}),
    )?;
    Ok(admin)
}

/// The password file has `user_name`'s, which cannot be given passwords.
fn device_name(number: u64) -> String {
    format!("device{number}")
}

/// Returns their passwords.
fn make_users(server: &Server, count: u64) -> Result<Vec<String>> {
    let (mut admin, mut passwords) = (admin(server)?, Vec::new());
    for number in 0..count + WINDOW {
        if number < count {
            admin.send_request("user/set", &user(&device_name(number), true))?;
        }
        if number >= WINDOW {
            let reply = admin.next_reply()?;
            passwords.push(reply["password"].as_str().ok_or("no password")?.to_owned());
        }
    }
    Ok(passwords)
}

fn create(server: &mut Server, count: u64, _: Duration) -> Result<Figures> {
    let started = Instant::now();
    make_users(server, count)?;
    Ok(vec![
        (TIME, started.elapsed().as_secs_f64()),
        (MEMORY, server.process().memory()? / MIB),
    ])
}

/// The time runs from the kill, so it includes the broker's start.
fn come_back(server: &mut Server, passwords: &[String]) -> Result<Figures> {
    let join = |server: &Server| {
        let mut crowd = Crowd::new(&server.endpoint, passwords.len(), b"")?;
        crowd.join(
            0..passwords.len(),
            Some("bench/broadcast/#"),
            |index, out| {
                let name = device_name(index as u64);
                let will = Will {
                    topic: WILL_TOPIC,
                    payload: b"gone",
                    qos: QoS::AtLeastOnce,
                    ..Will::default()
                };
                let connect = Connect {
                    user_name: Some(&name),
                    password: Some(passwords[index].as_bytes()),
                    will: Some(will),
                    clean_start: false,
                    keep_alive: 600,
                    ..Connect::new(VERSION, &name)
                };
                client::connect(out, &connect);
            },
        )?;
        Result::Ok(crowd)
    };
    let before = join(server)?;
    let killed_at = Instant::now();
    let start_time = server.crash_and_restart()?;
    drop(before);
    let _after = join(server)?;
    let back = killed_at.elapsed();
    std::thread::sleep((start_time + WILLS_DUE).saturating_sub(killed_at.elapsed()));
    let read = json!({"filter": WILL_TOPIC, "limit": 10_000});
    let page = admin(server)?.request("history/read", &read)?;
    let wills = page["messages"].as_array().ok_or("no messages")?.len();
    Ok(vec![(BACK, back.as_secs_f64()), (WILLS, wills as f64)])
}
