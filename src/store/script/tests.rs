//! Tests of the sandbox and the commit. `tests/scripts` compares scripts with a real Redis.

use std::sync::Arc;
use std::time::Duration;

use super::{STACK_SIZE, Sandbox, Script, ScriptBudget, ScriptCall, Sha, Success};
use crate::auth::{Identity, Policy, Rights};
use crate::config::Limits;
use crate::log::{Journal, Recovered};
use crate::store::{Code, Draft, Effect, Key, Now, Op, Principal, Result, Store, Txn};

/// A store, and a sandbox whose scripts all declare the keys `a` and `b`.
struct World {
    store: Store,
    journal: Journal,
    sandbox: Sandbox,
    rights: Rights,
    now: Now,
}

impl World {
    fn new() -> Self {
        Self::with(ScriptBudget {
            time: Duration::from_secs(60),
            ..ScriptBudget::default()
        })
    }

    fn with(budget: ScriptBudget) -> Self {
        Self {
            store: Store::new(&Limits::default()),
            journal: Journal::default(),
            sandbox: Sandbox::new(budget),
            rights: Rights::unrestricted(),
            now: Now::default(),
        }
    }

    fn evaluate(&mut self, source: &str) -> Result<Success> {
        let script = Script::new(source)?;
        let call = ScriptCall {
            sha: script.sha(),
            keys: vec![Some(key("a")), Some(key("b"))],
            args: vec!["x".to_owned()],
        };
        let snapshot = self
            .store
            .snapshot(call.declared_keys(), &self.rights, self.now)?;
        let rights = self.rights.clone();
        self.sandbox.run(&script, &call, snapshot, rights)
    }

    fn transact(&mut self, body: impl FnOnce(&mut Txn) -> Result<()>) -> Result<Draft> {
        let caller = Principal {
            rights: &self.rights,
            client_id: None,
            is_connected: false,
        };
        let ((), draft) = self.store.transact(self.now, caller, body)?;
        Ok(draft)
    }

    fn commit(&mut self, body: impl FnOnce(&mut Txn) -> Result<()>) -> Vec<Effect> {
        let draft = self.transact(body).unwrap();
        self.journal.begin(0);
        self.store.commit(draft, &mut self.journal)
    }

    fn refusal(&mut self, body: impl FnOnce(&mut Txn) -> Result<()>) -> Code {
        self.transact(body).err().unwrap().code
    }

    #[track_caller]
    fn run(&mut self, source: &str) -> String {
        let Success { result, plan } = self.evaluate(source).unwrap();
        let mut bytes = Vec::new();
        plan.encode(&mut bytes);
        let plan = super::Plan::decode(&mut crate::log::codec::Decoder::new(&bytes)).unwrap();
        self.commit(|txn| txn.apply_plan(&plan));
        result.unwrap()
    }

    #[track_caller]
    fn fails(&mut self, source: &str, wanted: &str) {
        let error = self.evaluate(source).unwrap_err();
        assert!(error.message.contains(wanted), "{source}: {error}");
    }

    fn entry(&self, name: &str) -> String {
        String::from_utf8(self.store.entry(&key(name)).to_json()).unwrap()
    }

    fn restart(&mut self) {
        self.store = Store::new(&Limits::default());
        for entry in self.journal.seal().unwrap().entries() {
            if let Recovered::Row { table, key, value } = entry {
                self.store.restore(table, key, value).unwrap();
            }
        }
    }
}

fn key(name: &str) -> Key {
    Key::plain(name).unwrap()
}

#[test]
fn values_are_stored_as_json() {
    let mut world = World::new();
    world.run("redis.call('HSET', 'a', 'z', 1, 'y', 'two') redis.call('INCRBY', 'b', 5)");
    let hash = r#"{"key":"a","exists":true,"version":1,"value":{"z":"1","y":"two"}}"#;
    assert_eq!(world.entry("a"), hash);
    assert!(world.entry("b").ends_with(r#""value":"5"}"#));
    world.run("redis.call('DEL', 'a') redis.call('SADD', 'a', 1, 2, 3)");
    let set = r#"{"key":"a","exists":true,"version":2,"value":{"setSize":3}}"#;
    assert_eq!(world.entry("a"), set);
}

#[test]
fn sets_and_scripts_survive_a_restart() {
    let mut world = World::new();
    let (kept, deleted) = (Script::new("return 1"), Script::new("return 2"));
    let (kept, deleted) = (kept.unwrap(), deleted.unwrap());
    world.journal.begin(0);
    world.store.load_script(&kept, &mut world.journal).unwrap();
    world
        .store
        .load_script(&deleted, &mut world.journal)
        .unwrap();
    assert!(world.store.delete_script(deleted.sha(), &mut world.journal));
    world.run("redis.call('SADD', 'a', 1, 2, 3) redis.call('SADD', 'b', 'old')");
    world.run("redis.call('SREM', 'a', 2) redis.call('DEL', 'b') redis.call('SADD', 'b', 'new')");

    world.restart();
    assert_eq!(world.store.script_shas().collect::<Vec<_>>(), [kept.sha()]);
    let both = world.run("return {redis.call('SMEMBERS', 'a'), redis.call('SMEMBERS', 'b')}");
    assert_eq!(both, r#"[["1","3"],["new"]]"#);
}

#[test]
fn a_large_set_is_changed_in_place_and_by_one_row() {
    let mut world = World::new();
    world.run("for i = 1, 2000 do redis.call('SADD', 'a', i) end");
    let address = |world: &World| world.store.members.of(&key("a")).map(Arc::as_ptr);
    let before = address(&world);
    world.journal = Journal::default();
    assert_eq!(world.run("return redis.call('SADD', 'a', 'new', 7)"), "1");
    assert_eq!(address(&world), before);
    assert_eq!(
        world.journal.seal().unwrap().entries().len(),
        2,
        "the key and the member"
    );
}

const FILL: &str = "for i = 1, 20000 do redis.call('SADD', 'a', i) end";

#[test]
fn a_large_set_goes_in_small_records_even_across_a_restart() {
    let mut world = World::new();
    world.run(FILL);
    let logged = world.journal.unsealed_bytes();
    world.run("redis.call('DEL', 'a') redis.call('SADD', 'a', 9999)");
    assert!(world.journal.unsealed_bytes() - logged < logged / 2);

    let usage = world.store.usage();
    world.restart();
    assert_eq!(world.store.usage(), usage);
    let mut deleted_rows = Vec::new();
    while world.store.next_deadline().is_some() {
        world.store.expire(world.now, &mut world.journal);
        deleted_rows.push(world.journal.seal().unwrap().entries().len());
    }
    assert!(deleted_rows.len() > 1, "{deleted_rows:?}");
    assert_eq!(
        world.run("return redis.call('SMEMBERS', 'a')"),
        r#"["9999"]"#
    );
}

#[test]
fn sets_wait_to_grow_while_too_much_is_left_to_sweep() {
    let mut world = World::new();
    world.run(FILL);
    world.run("redis.call('DEL', 'a')");
    world.store.limit.bytes = 1000;
    let add = "redis.call('SADD', 'b', 1)";
    let plan = world.evaluate(add).unwrap().plan;
    assert_eq!(world.refusal(|txn| txn.apply_plan(&plan)), Code::Limit);
    while world.store.members.dropped_bytes() > 0 {
        world.store.expire(world.now, &mut world.journal);
    }
    world.run(add);
}

#[test]
fn a_write_that_fails_neither_copies_nor_rebuilds_a_set() {
    let mut world = World::new();
    world.run("redis.call('SADD', 'a', 1, 2, 3)");
    let (set, usage) = (
        world.store.members.of(&key("a")).cloned().unwrap(),
        world.store.usage(),
    );
    let plans = ["'SET', 'a', 1", "'DEL', 'a'"]
        .map(|words| world.evaluate(&format!("redis.call({words})")).unwrap());
    let policy = Policy::with_acl("topic read t", &[]);
    let nobody = policy.rights(&Identity::Anonymous, None).unwrap();
    for (rights, code) in [
        (Rights::unrestricted(), Code::Conflict),
        (nobody, Code::Forbidden),
    ] {
        world.rights = rights;
        for Success { plan, .. } in &plans {
            let refusal = world.refusal(|txn| {
                txn.apply_plan(plan)?;
                Err(Code::Conflict.because("a later step fails"))
            });
            assert_eq!((refusal, world.store.usage()), (code, usage));
            let kept = world.store.members.of(&key("a")).unwrap();
            assert!(Arc::ptr_eq(kept, &set) && world.store.next_deadline().is_none());
        }
    }
}

#[test]
fn a_plan_is_stale_only_if_it_depends_on_what_changed() {
    let mut world = World::new();
    let plans = [
        ("redis.call('INCR', 'a')", true),
        (
            "redis.call('PUBLISH', 't', redis.call('EXISTS', 'a'))",
            true,
        ),
        ("redis.call('SET', 'a', 1, 'NX')", true),
        ("redis.call('SET', 'a', 1) redis.call('INCR', 'a')", false),
        ("redis.call('INCR', 'b')", false),
        ("return redis.call('GET', 'a')", false),
    ]
    .map(|(source, is_stale)| (source, world.evaluate(source).unwrap().plan, is_stale));
    let add = Op::Add {
        key: key("a"),
        by: 1,
    };
    world.commit(|txn| txn.run(&add).map(drop));
    for (source, plan, is_stale) in plans {
        assert_eq!(plan.is_stale(&world.store), is_stale, "{source}");
    }
    world.fails("return redis.call('GET', 'a')", "WRONGTYPE");
}

#[test]
fn deadlines_outlast_edits_but_not_the_key() {
    let mut world = World::new();
    world.run("redis.call('SET', 'a', 1, 'EX', 10)");
    world.now = world.now.after(4000);
    assert_eq!(
        world.run("redis.call('INCR', 'a') return redis.call('TTL', 'a')"),
        "6"
    );
    assert_eq!(world.store.next_deadline(), Some(10_000));
    world.run("redis.call('DEL', 'a')");
    assert_eq!(
        world.run("redis.call('INCR', 'a') return redis.call('TTL', 'a')"),
        "-1"
    );
}

#[test]
fn the_callers_rights_apply_and_cannot_be_caught() {
    let mut world = World::new();
    let policy = Policy::with_acl("topic read $kv/a\ntopic write $kv/b\ntopic write t", &[]);
    world.rights = policy.rights(&Identity::Anonymous, Some("id")).unwrap();
    world.run("redis.call('GET', 'a') redis.call('SET', 'b', 1) redis.call('PUBLISH', 't', 1)");
    for refused in [
        "'DEL', 'a'",
        "'GET', 'b'",
        "'INCR', 'b'",
        "'PUBLISH', 'u', 1",
    ] {
        let error = world.evaluate(&format!("pcall(redis.pcall, {refused})"));
        assert_eq!(error.unwrap_err().code, Code::Forbidden, "{refused}");
    }
    world.rights = Rights::unrestricted();
    world.fails("redis.call('PUBLISH', '$kv/a', 1)", "no right");
    world.fails("redis.call('PUBLISH', '$request/kv/get', 1)", "no right");
}

#[test]
fn a_key_that_may_not_be_read_is_not_copied_nor_claimed_unless_it_may_be_written() {
    let mut world = World::new();
    world.run("redis.call('SET', 'a', 'secret') redis.call('SADD', 'b', 'secret')");
    let policy = Policy::with_acl("topic write $kv/b", &[]);
    world.rights = policy.rights(&Identity::Anonymous, None).unwrap();
    let keys = [key("a"), key("b")];
    let snapshot = world.store.snapshot(&keys, &world.rights, world.now);
    for stored in snapshot.unwrap().keys {
        assert!(stored.members.is_none() && stored.value.unwrap().is_empty());
    }
    let delete = "return redis.call('DEL', 'b')";
    assert!(world.evaluate(delete).unwrap().plan.keys().eq(&keys[1..]));
    assert_eq!([world.run(delete), world.run(delete)], ["1", "0"]);
    world.fails("redis.pcall('GET', 'a')", "no right");
}

#[test]
fn errors_name_their_cause_and_line() {
    let mut world = World::new();
    world.fails(
        "\nredis.call('ZADD', 'a')",
        r#""ZADD" is not supported, on user_script:2"#,
    );

    world.fails("return '\\255'", "not UTF-8");
    world.fails("local t = {} t[1] = t return t", "64 levels");
    world.fails("error({1})", "ERR table");
    world.fails("error(setmetatable({}, {__tostring = error}))", "");
    world.fails(
        "#!lua flags=no-writes\r\nreturn +",
        "syntax error at user_script:2:",
    );
    world.fails("\n\rreturn 1, - 0.0", "user_script:2: the literal -0");
    assert_eq!(
        world.run("return {1 -0, (1)-0, -0.5, '-0'}"),
        r#"[1,1,0,"-0"]"#
    );
    world.fails("\x06\x03\x00bytecode", "syntax error");
    assert_eq!(world.run("\u{feff}return ARGV[1]\r\n"), r#""x""#);
}

#[test]
fn nothing_outside_is_reachable() {
    let mut world = World::new();
    let absent = "io require dofile getfenv setfenv debug buffer newproxy print package host";
    for name in absent.split_whitespace() {
        world.fails(&format!("return {name}"), "nonexistent global variable");
    }
    assert_eq!(world.run("return {(''):len(), ('').split}"), "[0]");
}

#[test]
fn nothing_is_left_for_the_next_run() {
    let mut world = World::new();
    for attempt in [
        "left = 1",
        "rawset(_G, 'left', 1)",
        "redis.call = nil",
        "cjson.left = 1",
        "table.insert(math, 1)",
        "getmetatable('').__index = {}",
        "getmetatable('').__index.rep = nil",
        "getmetatable(_G).__index = nil",
        "setmetatable(_G, nil)",
        "setmetatable(string, {})",
    ] {
        world.fails(attempt, "readonly");
    }
    for _ in 0..2 {
        assert_eq!(world.run("table.insert(ARGV, 1) return #ARGV"), "2");
    }
    let draws =
        [(); 3].map(|()| world.run("local n = math.random(1e9) math.randomseed(1) return n"));
    assert_ne!(draws[1], draws[2]);
}

#[test]
fn no_runaway_escapes_the_time_budget() {
    let mut world = World::with(ScriptBudget {
        time: Duration::from_millis(20),
        ..ScriptBudget::default()
    });
    for runaway in [
        "while true do end",
        "while true do pcall(function() while true do end end) end",
        "local function f() while true do end end while true do xpcall(f, f) end",
        "pcall(function() while true do end end) return 1",
        "return string.find(('a'):rep(100), ('a*'):rep(20) .. 'b')",
        "return ('a'):rep(4e6):find(('a'):rep(2e6) .. 'b', 1, true)",
        "local t, s = {}, ('a'):rep(4e6) t[1], t[2] = s .. 1, s .. 2
         for i = 3, 1e4 do t[i] = t[i % 2 + 1] end table.sort(t)",
        "local t = {} for i = 1, 60 do t = {t, t} end return cjson.encode(t)",
        "error(setmetatable({}, {__tostring = function() while true do end end}))",
    ] {
        world.fails(runaway, "time budget");
    }
    // This one overflows the stack, which no handler can catch either.
    World::with(ScriptBudget {
        time: Duration::from_secs(60),
        ..ScriptBudget::default()
    })
    .fails(
        "local function f() while true do xpcall(f, f) end end f()",
        "stack overflow",
    );
}

#[test]
fn pcall_escapes_no_other_budget() {
    let mut world = World::with(ScriptBudget {
        time: Duration::from_secs(60),
        memory: 2 << 20,
        written: 1000,
        messages: 2,
        result: 1000,
    });
    for (body, budget) in [
        ("string.rep('x', 1e8)", "memory budget"),
        ("local t = {} while true do t = {t} end", "memory budget"),
        (
            "cjson.decode('[' .. ('{},'):rep(1e5) .. '1]')",
            "memory budget",
        ),
        (
            "local s = ('x'):rep(5e5) cjson.encode({s, s, s, s, s})",
            "memory budget",
        ),
        (
            "while true do redis.pcall('SADD', 'a', '') end",
            "write budget",
        ),
        (
            "while true do redis.pcall('PUBLISH', 't', '') end",
            "2 published messages",
        ),
    ] {
        world.fails(&format!("pcall(function() {body} end) return 1"), budget);
        world.fails(
            &format!("xpcall(function() {body} end, type) return 1"),
            budget,
        );
        world.fails(body, budget);
        assert_eq!(world.run("return 1"), "1");
    }
    world.fails("return ('x'):rep(1000)", "result budget");
    world.fails(
        "local t = {} for i = 1, 60 do t = {t, t} end return t",
        "result budget",
    );
}

#[test]
fn deep_recursion_is_an_error_and_not_a_crash() {
    let test = || {
        let mut world = World::new();
        world.fails(
            "local function f() return 1 + f() end f()",
            "stack overflow",
        );
        world.fails(
            "local function f() ('x'):gsub('x', f) end f()",
            "stack overflow",
        );
        world.fails("cjson.decode(('['):rep(1e5))", "too many nested");
        world.fails("local t = {} t.t = t cjson.encode(t)", "excessive nesting");
        for nested in [
            "(",
            "{",
            "-  ",
            "1 + ",
            "function() return ",
            "f(",
            "a.b[",
            "'' .. ",
        ] {
            world.fails(&format!("return {}", nested.repeat(20_000)), "syntax error");
        }
    };
    let thread = std::thread::Builder::new().stack_size(STACK_SIZE);
    thread.spawn(test).unwrap().join().unwrap();
}

#[test]
fn a_sha_is_the_one_that_redis_computes() {
    let sha = Script::new("return 1").unwrap().sha();
    assert_eq!(sha.to_string(), "e0e1f9fabfc9d4800c877a703b823ac0578ff8db");
    assert_eq!(sha.to_string().to_uppercase().parse(), Ok(sha));
    assert_eq!("e0e1".parse::<Sha>(), Err(()));
}

#[test]
fn a_merge_cannot_empty_a_set() {
    let mut world = World::new();
    world.run("redis.call('SADD', 'a', 1, 2)");
    world.commit(|txn| {
        let merge = Op::Merge {
            key: key("a"),
            patch: crate::store::Json::NULL,
            if_version: None,
        };
        assert!(txn.run(&merge).is_err_and(|it| it.code == Code::Conflict));
        Ok(())
    });
    assert_eq!(world.run("return redis.call('SCARD', 'a')"), "2");
}
