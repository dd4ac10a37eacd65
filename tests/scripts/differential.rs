//! The same scripts on Caddis and on a real Redis.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::Scripting;
use crate::redis::Redis;
use crate::support::{Broker, Client};

const KEYS: [&str; 4] = ["a", "b", "c:1", "d é/f"];

/// Runs a list of commands, and hides what Redis leaves open: the order of a set, the seconds that
/// pass during the test, and which integer stands for a number that is too large to be one.
const COMMANDS: &str = "
    local replies = {}
    for index, command in ipairs(cjson.decode(ARGV[1])) do
        local name, reply = command[1]:upper(), redis.pcall(unpack(command))
        if name == 'SMEMBERS' and not reply.err then table.sort(reply) end
        if name == 'TTL' and type(reply) == 'number' and reply > 0 then
            reply = math.ceil(reply / 100)
        end
        if reply == 2^63 then reply = tostring(reply) end
        replies[index] = {type(reply), reply}
    end
    return replies";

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
        let agree = agree(&expected, &found);
        assert!(
            agree,
            "{what} {args:?}\n redis: {expected}\ncaddis: {found}"
        );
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
}

impl Generator {
    /// `k` is a key, `w` any word, `t` seconds and `m` milliseconds. Other words stand as they are.
    const SHAPES: &str = "GET k, SET k w, SET k w NX, set k w xx, SET k w EX t, SET k w PX m NX, \
        SET k w XX ex t, SET k w NX XX, SET k w EX t PX m, SET k w EX, SET k w w, INCR k, DECR k, \
        INCRBY k w, DEL k, DEL k k, EXISTS k, EXISTS k k k, EXPIRE k t, EXPIRE k t NX, \
        EXPIRE k t XX, EXPIRE k t GT, EXPIRE k t lt, EXPIRE k t XX LT, EXPIRE k t NX GT, \
        EXPIRE k t GT LT, EXPIRE k t w, TTL k, ttl k, HGET k w, HMGET k w w w, HGETALL k, \
        HSET k w w, hset k w w w w, HSET k w w w, HMSET k w w w w, HMSET k w w w, HSETNX k w w, \
        HDEL k w, HDEL k w w w w w, HEXISTS k w, HINCRBY k w w, HINCRBY k 1 w, SADD k w, \
        SADD k w w w, SREM k w, SREM k w w w w w, SISMEMBER k w, SCARD k, SMEMBERS k, PUBLISH k w";

    fn command(&mut self) -> Vec<Value> {
        let shapes: Vec<_> = Self::SHAPES.split(", ").collect();
        let shape = self.rng.choice(shapes).unwrap().split(' ');
        let mut words: Vec<_> = shape.map(|word| self.word(word)).collect();
        if self.rng.u8(..20) == 0 {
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
                "é\"\n\u{0}",
                "setSize",
                i64::MAX.to_string(),
                i64::MIN.to_string(),
                "9223372036854775808"
            ]),
            "t" | "m" if self.rng.u8(..6) == 0 => json!([0, -5, "x", 1.5, i64::MAX.to_string()]),
            "t" | "m" => {
                // All far off and far apart, so that no outcome depends on the test's pace.
                self.lifetimes += 1;
                let seconds = (self.rng.u64(1..1000) * 10_000 + self.lifetimes) * 100;
                json!([seconds * if kind == "m" { 1000 } else { 1 }])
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
    for seed in 0..3 {
        let mut generator = Generator {
            rng: Rng::with_seed(seed),
            lifetimes: 0,
        };
        for step in 0..100 {
            let count = generator.rng.usize(1..60);
            let commands: Value = (0..count).map(|_| generator.command()).collect();
            let what = format!("seed {seed}, step {step}");
            let outcome = both.run(&what, &sha, &[&commands.to_string()]);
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
