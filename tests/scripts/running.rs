//! A script is one transaction on the store that every other request uses.

use serde_json::{Value, json};

use crate::support::{Broker, Reason, Setup, message};
use crate::{Scripting, assert_error};

#[path = "../../examples/room-scripts/race.rs"]
mod race;

#[test]
fn writes_show_in_keys_waits_and_topics() {
    let broker = Broker::start();
    let (mut client, mut waiter) = (broker.client("client"), broker.client("waiter"));
    waiter.subscribe("$kv/#", 1);
    waiter.subscribe("news", 1);
    waiter.send_request("kv/get", json!({ "key": "room", "waitVersion": 0 }));

    let source = "redis.call('HSET', KEYS[1], 'z', 1) redis.call('HSET', KEYS[1], 'a', 2)
                  redis.call('SADD', KEYS[2], 'x', 'y') redis.call('PUBLISH', 'news', 'made')";
    assert_eq!(client.eval(source, &["room", "all"]), Value::Null);
    let entry = waiter.response();
    assert_eq!(entry["value"].to_string(), r#"{"z":"1","a":"2"}"#);
    assert_eq!(entry["version"], 1);
    assert_eq!(
        waiter.receive_on("$kv/all").json()["value"],
        json!({ "setSize": 2 })
    );
    assert_eq!(waiter.receive_on("news").text(), "made");

    client.request("kv/merge", json!({ "key": "room", "value": { "b": "3" } }));
    assert_eq!(
        client.eval("return redis.call('HGET', KEYS[1], 'b')", &["room"]),
        "3"
    );
}

#[test]
fn a_sets_members_go_with_its_key() {
    let broker = Broker::start();
    let mut client = broker.client("client");
    let fill = "return redis.call('SADD', KEYS[1], 'x', 'y')";
    client.eval(fill, &["set"]);
    let listed = client.request("kv/list", json!({}));
    assert_eq!(listed["entries"].as_array().unwrap().len(), 1);

    client.request("kv/delete", json!({ "key": "set" }));
    assert_eq!(client.eval(fill, &["set"]), 2);

    client.eval("redis.call('EXPIRE', KEYS[1], 1)", &["set"]);
    let expired = client.request("kv/get", json!({ "key": "set", "waitVersion": 4 }));
    assert_eq!(expired["exists"], false);
    assert_eq!(client.eval(fill, &["set"]), 2);

    client.request("kv/set", json!({ "key": "set", "value": { "setSize": 2 } }));
    assert_error(
        &client.try_eval(fill, &["set"], &[]),
        "script-error",
        "WRONGTYPE",
    );
}

#[test]
fn an_ephemeral_key_stays_so_until_it_is_set_afresh() {
    let broker = Broker::start();
    let mut client = broker.client("owner");
    client.request(
        "kv/set",
        json!({ "key": "k", "value": "1", "ephemeral": true }),
    );
    for (command, owner) in [
        ("'INCR', 'k'", json!("owner")),
        ("'SET', 'k', 1", Value::Null),
    ] {
        client.eval(&format!("redis.call({command})"), &["k"]);
        assert_eq!(
            client.request("kv/get", json!({ "key": "k" }))["owner"],
            owner
        );
    }
}

#[test]
fn a_script_that_fails_changes_nothing() {
    let broker = Broker::with_config("[limits]\nmax_keys = 2");
    let mut client = broker.client("client");
    client.subscribe("#", 1);
    let writes =
        "redis.call('SET', 'a', 1) redis.call('SADD', 'b', 1) redis.call('PUBLISH', 't', 1)";
    for (ending, code, part) in [
        ("error('late')", "script-error", "user_script:1: late"),
        ("redis.call('INCR', 'b')", "script-error", "WRONGTYPE"),
        ("redis.call('LPUSH', 'c', 1)", "script-error", "LPUSH"),
        ("redis.call('GET', 'other')", "script-error", "\"other\""),
        (
            "pcall(string.rep, 'x', 1e9)",
            "script-error",
            "memory budget",
        ),
        ("return ('x'):rep(5e6)", "script-error", "result budget"),
        (
            "redis.call('SET', 'a', ('x'):rep(9e6))",
            "script-error",
            "write budget",
        ),
        (
            "redis.call('SET', 'a', ('x'):rep(2e6))",
            "too-large",
            "1 MiB",
        ),
        ("redis.call('SET', 'c', 1)", "limit", "max_keys"),
    ] {
        let reply = client.try_eval(&format!("{writes} {ending}"), &["a", "b", "c"], &[]);
        assert_error(&reply, code, part);
    }
    assert_eq!(client.request("kv/list", json!({}))["entries"], json!([]));
    assert_eq!(client.eval("return redis.call('SCARD', 'b')", &["b"]), 0);
    client.expect_silence();
}

#[test]
fn an_error_that_is_returned_commits_what_came_before_it() {
    let broker = Broker::start();
    let mut client = broker.client("client");
    let source = "redis.call('INCR', KEYS[1]) return redis.error_reply('WRONG guess')";
    let error = json!({"code": "script-error", "message": "WRONG guess", "committed": true});
    assert_eq!(client.try_eval(source, &["tries"], &[])["error"], error);
    let run = json!({"sha": client.load(source), "keys": ["tries"]});
    assert_eq!(
        broker.http().request("script/run", run.clone())["error"],
        error
    );
    let answer = client.try_publish(message("$request/script/run", &run.to_string(), 1));
    assert_eq!(answer.reason, Reason::IMPLEMENTATION_SPECIFIC_ERROR);
    assert_eq!(
        client.request("kv/get", json!({"key": "tries"}))["value"],
        "3"
    );
    assert_eq!(
        client.try_eval("error('raised')", &[], &[])["error"]["committed"],
        Value::Null
    );
}

#[test]
fn what_only_redis_can_do_cannot_be_caught() {
    let broker = Broker::start();
    let mut client = broker.client("client");
    for (attempt, part) in [
        (
            "redis.pcall('HEXPIRE', 'a', 10)",
            r#""HEXPIRE" is not supported, on user_script:1"#,
        ),
        ("redis.pcall('GET', 'other')", r#""other" is not declared"#),
        ("redis.pcall('GET', KEYS[2])", "empty"),
        ("redis.pcall('SET', 'a', '\\255')", "not UTF-8"),
        ("redis.pcall('SET', 'a', 1, 'IFDEQ', 1)", "IFDEQ"),
        ("redis.pcall('EXPIRE', 'a', 1e10)", "100 years"),
        ("redis.pcall('INCRBYFLOAT', 'a', 1e300)", "1e+300"),
        ("redis.pcall('PUBLISH', 'a/#', 1)", "a/#"),
        ("redis.pcall('SETRANGE', 'a', 1e8, 'x')", "write budget"),
        (
            "redis.call('SET', 'a', ('x'):rep(1e4)) redis.pcall('LCS', 'a', 'a')",
            "memory budget",
        ),
        ("return cmsgpack", "cmsgpack"),
        ("return os", "os is not"),
        ("return loadstring", "loadstring"),
        ("return redis.REDIS_VERSION", "REDIS_VERSION"),
        ("setmetatable({}, {__len = type})", "__len"),
        ("string.find('g', '%g')", "%g in a pattern"),
        ("string.gsub('a', 'a\\0b', '')", "zero byte"),
        ("string.format('%d%%%s', 1, 'a\\0b')", "zero byte"),
        ("string.format('%c', 0)", "zero byte"),
        ("table.insert({1}, 0, 'x')", "before position 1"),
        ("local function f(...) return arg end f()", "arg is not"),
        (
            "local function f(n) return n == 0 or f(n - 1) end f(1e5)",
            "stack overflow",
        ),
    ] {
        let source = format!("redis.call('SET', 'a', 1) pcall(function() {attempt} end)");
        assert_error(
            &client.try_eval(&source, &["a", ""], &[]),
            "script-error",
            part,
        );
    }
    assert_eq!(
        client.eval("return {KEYS, redis.call('EXISTS', 'a')}", &["a", ""]),
        json!([["a", ""], 0])
    );
}

#[test]
fn lines_may_end_in_any_way() {
    let broker = Broker::start();
    let mut client = broker.client("client");
    for end in ["\n", "\r\n", "\r"] {
        let source = "#!lua flags=no-writes\n-- A comment.\nreturn [[\na\nb]]".replace('\n', end);
        assert_eq!(client.eval(&source, &[]), json!("a\nb"));
    }
}

#[test]
fn loading_names_the_commands_that_a_run_would_fail_on() {
    let broker = Broker::start();
    let mut client = broker.client("client");
    let source = "if ARGV[1] then redis.call('zadd', 'z', 1, 1) redis.call('LPOP', 'l') end \
        return redis.call('TIME')";
    let loaded = client.request("script/load", json!({ "source": source }));
    assert_eq!(loaded["unsupported"], json!(["LPOP", "ZADD"]));
    assert_eq!(client.try_eval(source, &[], &[])["ok"], true);
}

#[test]
fn bad_requests_name_their_fault() {
    let broker = Broker::start();
    let mut client = broker.client("client");
    let reply = client.request(
        "script/load",
        json!({ "source": "local a\nlocal b\nreturn +" }),
    );
    assert_error(&reply, "script-error", "user_script:3:");
    assert_eq!(
        client.request("script/list", json!({}))["scripts"],
        json!([])
    );

    let sha = client.load("return ARGV");
    for (fields, code, part) in [
        (json!({ "sha": "0".repeat(40) }), "not-found", "0000"),
        (json!({ "sha": "beef" }), "not-found", "beef"),
        (json!({}), "bad-request", "sha"),
        (
            json!({ "sha": sha, "keys": ["a", "b/#"] }),
            "bad-request",
            "keys[1]",
        ),
        (
            json!({ "sha": sha, "keys": ["$rooms/1"] }),
            "bad-request",
            "keys[0]",
        ),
        (
            json!({ "sha": sha, "args": [{}] }),
            "bad-request",
            "args[0]",
        ),
        (json!({ "sha": sha, "argv": [] }), "bad-request", "argv"),
        (
            json!({ "sha": sha, "keys": vec!["k"; 10_001] }),
            "too-large",
            "keys",
        ),
    ] {
        assert_error(&client.request("script/run", fields), code, part);
    }
    let reply = client.request("script/run", json!({ "sha": sha, "args": [7, 1.5, ""] }));
    assert_eq!(reply["result"], json!(["7", "1.5", ""]));
}

#[test]
fn without_a_reply_topic_the_acknowledgement_gives_the_outcome() {
    let broker = Broker::start();
    let mut client = broker.client("client");
    let sha = client.load("redis.call('INCRBY', 'n', ARGV[1])");
    let requests = ["1", "x", "2"].map(|by| json!({ "sha": sha, "keys": ["n"], "args": [by] }));
    let requests = requests.map(|request| request.to_string());
    for level in [1, 2] {
        let messages = requests
            .iter()
            .map(|it| message("$request/script/run", it, level));
        let answers = client.try_publish_all(messages);
        let failed: Vec<_> = answers.iter().map(|it| it.reason.is_failure()).collect();
        assert_eq!(failed, [false, true, false]);
        assert_eq!(answers[1].reason, Reason::IMPLEMENTATION_SPECIFIC_ERROR);
    }
    assert_eq!(
        client.request("kv/get", json!({ "key": "n" }))["value"],
        "6"
    );
}

#[test]
fn anyone_may_run_a_script_but_only_with_their_own_rights() {
    let acl = "topic readwrite $kv/mine\ntopic read $kv/shared\n";
    let config = "[auth]\nallow_anonymous = true\nacl_file = \"acl\"";
    let mut broker = Setup::new("").file("acl", acl).start();
    let sha = broker
        .client("admin")
        .load("redis.call('INCR', KEYS[1]) return redis.pcall(ARGV[1], KEYS[2])");
    broker.set_config(config);
    broker.restart();

    let http = broker.http();
    let run = |command: &str, key: &str| {
        let fields = json!({ "sha": sha, "keys": ["mine", key], "args": [command] });
        http.request("script/run", fields)
    };
    assert_error(&run("DEL", "shared"), "forbidden", "$kv/shared");
    assert_error(&run("GET", "secret"), "forbidden", "$kv/secret");
    assert_eq!(run("EXISTS", "shared")["result"], 0);
    assert_eq!(
        http.request("kv/get", json!({ "key": "mine" }))["value"],
        "1"
    );
    for (op, fields) in [
        ("script/load", json!({ "source": "return 1" })),
        ("script/list", json!({})),
        ("script/delete", json!({ "sha": sha })),
    ] {
        assert_error(&http.request(op, fields), "forbidden", "admin");
    }
}

#[test]
fn the_example_has_one_winner_among_twenty() {
    let broker = Broker::start();
    let mut out = Vec::new();
    race::run("127.0.0.1", broker.address("mqtt").port(), &mut out).unwrap();
    let out = String::from_utf8(out).unwrap();
    let story = "19 gates were given that room\n\
                 activate with a loser's serial: 0\n\
                 activate with the winner's serial: 1\n\
                 delete if still creating: 0\n\
                 delete if active: 1\n";
    assert!(
        out.starts_with("1 gate created") && out.ends_with(story),
        "{out}"
    );
}
