//! The same scripts on Caddis and on a real Redis.

use std::time::UNIX_EPOCH;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::Scripting;
use crate::redis::Redis;
use crate::support::{Broker, Client};

const KEYS: [&str; 4] = ["a", "b", "c:1", "d é/f"];

/// Runs a list of commands, and hides what Redis leaves open: the order of a set, the seconds that
/// pass during the test, and which integer stands for a number that is too large to be one.
const COMMANDS: &str = "
local replies, sets = {}, ' SMEMBERS SPOP SRANDMEMBER SINTER SUNION SDIFF '
local units = {TTL = 1, PTTL = 1000, EXPIRETIME = 1, PEXPIRETIME = 1000}
for index, command in ipairs(cjson.decode(ARGV[1])) do
    local name, reply = command[1]:upper(), redis.pcall(unpack(command))
    if sets:find(' ' .. name .. ' ') and type(reply) == 'table' then table.sort(reply) end
    if name == 'SSCAN' and reply[2] then table.sort(reply[2]) end
    if units[name] and type(reply) == 'number' and reply > 0 then
        local seconds = reply / units[name]
        reply = name:find('TTL') and math.ceil(seconds / 1000) or (seconds - ARGV[2]) / 1000
    end
    if reply == 2^63 then reply = tostring(reply) end
    replies[index] = {type(reply), reply}
end
return replies";

/// Gives each number as a command, `..`, `cjson` and `bit` see it.
const NUMBERS: &str = "
local texts = {}
for index, text in ipairs(ARGV) do
    local number = tonumber(text)
    redis.call('SET', KEYS[1], number)
    texts[index] = {redis.call('GET', KEYS[1]), number .. '', cjson.encode(number), bit.tobit(number)}
end
return texts";

#[cfg(target_arch = "x86_64")]
const SUMS: &str = "
local sums = {}
redis.call('DEL', KEYS[1])
for index, text in ipairs(ARGV) do sums[index] = redis.call('INCRBYFLOAT', KEYS[1], text) end
return sums";

struct Both {
    redis: Redis,
    caddis: Client,
    _broker: Broker,
}

impl Both {
    fn start() -> Self {
        let broker = Broker::with_config("[storage]\nsync = \"1s\"");
        Self {
            redis: Redis::start(),
            caddis: broker.client("differential"),
            _broker: broker,
        }
    }

    #[track_caller]
    fn load(&mut self, source: &str) -> Value {
        let sha = self.caddis.load(source);
        assert_eq!(sha, self.redis.call(&["SCRIPT", "LOAD", source]));
        sha
    }

    fn clear(&mut self) {
        let sha = self.load("return redis.call('DEL', unpack(KEYS))");
        self.run("clearing", &sha, &[]);
    }

    /// Returns Redis's reply. `what` names the case.
    #[track_caller]
    fn run(&mut self, what: &str, sha: &Value, args: &[&str]) -> Value {
        let head = ["EVALSHA", sha.as_str().unwrap(), &KEYS.len().to_string()];
        let expected = self.redis.call(&[&head[..], &KEYS, args].concat());
        let fields = json!({ "sha": sha, "keys": KEYS, "args": args });
        let mut reply = self.caddis.request("script/run", fields);
        let found = match reply["error"]["code"].as_str() {
            Some("script-error") => json!({ "err": reply["error"]["message"] }),
            Some(_) => panic!("{what}: {reply}"),
            None => reply["result"].take(),
        };
        if !agree(&expected, &found) {
            let items = |list: &Value| {
                list.as_array()
                    .cloned()
                    .unwrap_or_else(|| vec![list.clone()])
            };
            let pairs = items(&expected).into_iter().zip(items(&found)).enumerate();
            let first = pairs.into_iter().find(|(_, (a, b))| !agree(a, b));
            let first =
                first.map(|(index, (a, b))| format!("item {index}: {a} in Redis, {b} here"));
            panic!(
                "{what}: {}\n{args:?}\n redis: {expected}\ncaddis: {found}",
                first.unwrap_or_default()
            );
        }
        expected
    }
}

/// An error may go on to say more than Redis's does, and names its line in another way.
fn agree(redis: &Value, caddis: &Value) -> bool {
    match (redis, caddis, redis["err"].as_str(), caddis["err"].as_str()) {
        (.., Some(redis), Some(caddis)) => caddis.starts_with(
            redis
                .rsplit_once(" script: ")
                .map_or(redis, |split| split.0),
        ),
        (Value::Array(redis), Value::Array(caddis), ..) => {
            redis.len() == caddis.len() && redis.iter().zip(caddis).all(|(a, b)| agree(a, b))
        }
        _ => redis == caddis,
    }
}

/// Makes commands from few keys and words, so that they collide.
struct Generator {
    rng: Rng,
    lifetimes: u64,
    /// A Unix time just before the test.
    start: u64,
}

impl Generator {
    fn command(&mut self) -> Vec<Value> {
        let lines = include_str!("shapes.txt")
            .lines()
            .filter(|it| !it.starts_with('#'));
        let shape = self
            .rng
            .choice(Vec::from_iter(lines.flat_map(|it| it.split(", "))))
            .unwrap();
        let mut words: Vec<_> = shape.split(' ').map(|word| self.word(word)).collect();
        // Without their count, these would pick at random.
        if self.rng.u8(..20) == 0 && !shape.contains("RAND") && !shape.contains("POP") {
            words.pop();
        }
        words
    }

    fn word(&mut self, kind: &str) -> Value {
        let choices = match kind {
            "k" => json!(KEYS),
            "w" if self.rng.bool() => json!(["1", 1, "x", "", -7]),
            "w" => json!([
                "0",
                "-0",
                "01",
                "+1",
                " 1",
                "1.5",
                0.1,
                1e17,
                "e\"\n\u{0}",
                "setSize",
                i64::MAX.to_string(),
                i64::MIN.to_string(),
                "9223372036854775808"
            ]),
            "n" => json!([-100, -3, -2, -1, 0, 1, 1, 2, 2, 3, 30, "x"]),
            "f" => json!([
                0.1, -0.1, "10.5", "5.0e3", ".5", "-0", 1e-9, 1000, "inf", "nan", " 1"
            ]),
            "g" => json!([
                "*", "**", "?", "*1*", "[0-9]", "[^1x]*", "-?", "*\\.5", "[9-0]*7", "[", ""
            ]),
            "t" | "m" if self.rng.u8(..6) == 0 => json!([0, -5, "x", 1.5, i64::MAX.to_string()]),
            "T" | "M" if self.rng.u8(..6) == 0 => json!([0, -5, "x", 1]),
            "t" | "m" | "T" | "M" => {
                // All far off and far apart, so that no outcome depends on the test's pace.
                self.lifetimes += 1;
                let since = if matches!(kind, "T" | "M") {
                    self.start
                } else {
                    0
                };
                let seconds = since + (self.rng.u64(1..100) * 10_000 + self.lifetimes) * 1000;
                json!([seconds * if matches!(kind, "m" | "M") { 1000 } else { 1 }])
            }
            literal => json!([literal]),
        };
        self.rng
            .choice(choices.as_array().unwrap())
            .unwrap()
            .clone()
    }
}

#[test]
#[ignore = "needs redis-server"]
fn random_commands_get_the_same_replies() {
    let mut both = Both::start();
    let sha = both.load(COMMANDS);
    let (mut replies, mut errors) = (0, 0);
    let start = UNIX_EPOCH.elapsed().unwrap().as_secs() - 1;
    for seed in 0..4 {
        let mut generator = Generator {
            rng: Rng::with_seed(seed),
            lifetimes: 0,
            start,
        };
        for step in 0..100 {
            let count = generator.rng.usize(1..60);
            let commands: Value = (0..count).map(|_| generator.command()).collect();
            let what = format!("seed {seed}, step {step}");
            let outcome = both.run(&what, &sha, &[&commands.to_string(), &start.to_string()]);
            for reply in outcome.as_array().unwrap() {
                replies += 1;
                errors += usize::from(reply[1].get("err").is_some());
            }
        }
        both.clear();
    }
    assert!(
        errors * 5 > replies && errors * 5 < replies * 3,
        "{errors} of {replies}"
    );
}

#[test]
#[ignore = "needs redis-server"]
fn whole_scripts_give_the_same_results() {
    let mut both = Both::start();
    for source in include_str!("cases.txt").split("\n\n") {
        let sha = both.load(source);
        // Twice, since many scripts take another way once their keys exist.
        for _ in 0..2 {
            both.run(
                source,
                &sha,
                &["7", "text", r#"{"n":[1,2.5,null],"s":"\u00e9"}"#],
            );
        }
        both.clear();
    }
}

#[test]
#[ignore = "needs redis-server"]
fn every_mix_of_line_ends_makes_the_same_lines() {
    let mut both = Both::start();
    for bits in 0..16 {
        let ends = String::from_iter((0..4).map(|at| ['\n', '\r'][bits >> at & 1]));
        let source = format!("return {{[[a{ends}é]], pcall(function() error('line') end)}}");
        let sha = both.load(&source);
        both.run(&source, &sha, &[]);
    }
}

#[test]
#[ignore = "needs redis-server"]
fn the_room_scripts_give_the_same_results() {
    let mut both = Both::start();
    let create = both.load(include_str!("../../examples/room-scripts/create.lua"));
    let activate = both.load(include_str!("../../examples/room-scripts/activate.lua"));
    let delete = both.load(include_str!("../../examples/room-scripts/delete.lua"));
    let mut rng = Rng::with_seed(1);
    for _ in 0..60 {
        let sha = rng.choice([&create, &activate, &delete]).unwrap();
        let serial = rng.choice(["s1", "s2"]).unwrap();
        let state = rng.choice(["creating", "active"]).unwrap();
        both.run("room", sha, &["1004", serial, state]);
    }
}

#[test]
#[ignore = "needs redis-server"]
fn numbers_become_the_same_text() {
    let mut both = Both::start();
    let sha = both.load(NUMBERS);
    let mut rng = Rng::with_seed(1);
    let number = |index: i32| match index % 4 {
        0 => f64::from_bits(rng.u64(..f64::INFINITY.to_bits())),
        1 => rng.f64() * 10_f64.powi(rng.i32(-10..25)),
        2 => f64::from(rng.i32(-100_000..100_000)) / 10_f64.powi(rng.i32(-20..12)),
        _ => f64::from_bits(rng.u64(..2047) << 52),
    };
    let texts = Vec::from_iter((0..6000).map(number).map(|it| format!("{it:e}")));
    for part in texts.chunks(50) {
        both.run(
            "numbers",
            &sha,
            &Vec::from_iter(part.iter().map(String::as_str)),
        );
    }
}

/// Elsewhere Redis has another `long double`, and so other sums.
#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs redis-server"]
fn floats_add_up_to_the_same_text() {
    let mut both = Both::start();
    let sha = both.load(SUMS);
    let mut rng = Rng::with_seed(1);
    for largest in (-18..=12).cycle().take(100) {
        let mut number = |_| {
            let most = 10_i64.pow(rng.u32(1..8));
            format!("{}e{}", rng.i64(-most..most), largest - rng.i32(0..18))
        };
        let texts = Vec::from_iter((0..50).map(&mut number));
        both.run(
            "sums",
            &sha,
            &Vec::from_iter(texts.iter().map(String::as_str)),
        );
    }
}
