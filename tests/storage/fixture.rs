//! Data folders that earlier builds wrote, which every later one must open.
//!
//! `WRITE_FIXTURE=1 cargo test --lib --test storage format_2` writes those of format 2 again, and
//! no others. Never write that of a released format again: add one for the new format beside it.
//!
//! Nothing in them expires within a century. Wills and ephemeral keys wait for `restart_grace`,
//! which starts when the folder is opened.

use std::path::PathBuf;
use std::sync::Once;

use serde_json::{Value, json};

use super::*;

const HISTORY: &str = "[history]\nmax_size = '8MiB'\nmax_age = '36500d'\nexclude = ['bulk']";
/// The same state is in the checkpoint under the first name, and in the log under the second.
const NAMES: [&str; 2] = ["early", "late"];
const HEADER_LEN: usize = 64;
const RECORD_HEADER_LEN: usize = 32;
const ZSTD_TAG: u8 = 0x1b;

/// The folder of format 2 has users, since it stores their rights.
const USERS: [&str; 2] = ["ann", "bob"];
const ACL: &str = "topic readwrite #\nuser ann\ntopic read +/ann\nuser bob\ntopic read +/bob\n";
/// The folder of format 2 was once restored from a backup, which jumped over this offset.
const SKIPPED_OFFSET: u64 = 1_000_000;

fn fixture(format: u32) -> PathBuf {
    static WRITTEN: Once = Once::new();
    let folder =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/storage/format-{format}"));
    if format == 2 && std::env::var_os("WRITE_FIXTURE").is_some() {
        WRITTEN.call_once(|| write_fixture(&folder));
    }
    folder
}

fn config(format: u32, restart_grace: &str) -> String {
    let auth = match format {
        1 => String::new(),
        _ => format!("{AUTH}allow_anonymous = true\njwt.secret_file = 'secret'"),
    };
    format!("{HISTORY}\n[sessions]\nrestart_grace = '{restart_grace}'\n{auth}")
}

fn setup(format: u32) -> Setup {
    let setup = setup_on(&fixture(format), &config(format, "1h"));
    match format {
        1 => setup,
        _ => setup.users(&USERS, ACL),
    }
}

/// A broker without users ignores the name and the password.
fn as_user<'a>(user: &'a str, connect: Connect<'a>) -> Connect<'a> {
    Connect {
        user_name: Some(user),
        password: Some(PASSWORD.as_bytes()),
        ..connect
    }
}

fn admin(broker: &Broker) -> Client {
    broker.connect(&as_user("ops", Connect::new(V5, "asker")))
}

fn visit(broker: &Broker, user: &str, client_id: &str) -> Client {
    broker.connect(&as_user(user, durable(V5, client_id)))
}

#[track_caller]
fn ask(client: &mut Client, op: &str, fields: Value) -> Value {
    let reply = client.request(op, fields);
    assert_eq!(reply["ok"], true, "{op}: {reply}");
    reply
}

fn padding() -> String {
    "21.5,".repeat(1000)
}

fn write_fixture(folder: &Path) {
    let original = Broker::with_config(HISTORY);
    let backup = original.path("backup");
    assert_eq!(data("backup", &original.data_dir(), &[&backup]).0, 0);
    let rule = "[[history.rule]]\ntopics = ['camera']\nmax_age = '1ms'";
    let mut broker = setup_on(&backup, &format!("{}\n{rule}", config(2, "1h")))
        .users(&USERS, ACL)
        .start();
    leave_stub(&broker);
    leave_sessions(&broker, "early");
    leave_what_is_owed(&broker, "early");
    fixture_users::leave(&broker, "early");
    let _stays = leave_store(&broker, "early");
    admin(&broker).publish("compressed", padding(), 1);
    let mut bulk = broker.connect(&durable(V5, "bulk"));
    bulk.subscribe("bulk", 1);
    for _ in 0..30 {
        bulk.publish("bulk", [0; 100_000], 1);
        bulk.receive();
    }
    bulk.publish("camera", "trimmed", 1);
    bulk.disconnect();
    // Ends the last segment, so that a checkpoint can leave the bulk out of that one too.
    broker.stop();
    broker.restart();
    eventually("the bulk is compacted away", || {
        (broker.disk_usage() < 100_000).then_some(())
    });
    eventually("the early messages are compressed", || {
        let mut files = broker
            .data_dir()
            .read_dir()
            .unwrap()
            .map(|it| it.unwrap().path());
        let tag = |path| {
            fs::read(path)
                .ok()?
                .get(HEADER_LEN + RECORD_HEADER_LEN)
                .copied()
        };
        files
            .any(|it| it.extension() == Some("log".as_ref()) && tag(it) == Some(ZSTD_TAG))
            .then_some(())
    });
    leave_sessions(&broker, "late");
    leave_what_is_owed(&broker, "late");
    fixture_users::leave(&broker, "late");
    let _stays = leave_store(&broker, "late");
    broker.stop();
    if folder.exists() {
        fs::remove_dir_all(folder).unwrap();
    }
    assert_eq!(data("backup", &broker.data_dir(), &[folder]).0, 0);
    fs::remove_file(folder.join("lock")).unwrap();
}

/// Leaves a backlog with the stub of an erased message.
fn leave_stub(broker: &Broker) {
    let mut client = broker.connect(&durable(V5, "stub"));
    client.subscribe("stub/+", 1);
    client.disconnect();
    let mut ops = admin(broker);
    ops.publish("stub/erased", "erased", 1);
    ops.publish("stub/kept", "kept", 1);
    ask(&mut ops, "history/erase", json!({"filter": "stub/erased"}));
    broker.wait_for_log(&["gone from the data folder"]);
}

/// Leaves what format 2 added: stored rights, a parked message and a sought subscription.
fn leave_what_is_owed(broker: &Broker, name: &str) {
    let topic = |leaf| format!("{name}/{leaf}");
    let mut ops = admin(broker);
    let [ann, mut bob] = USERS.map(|user| {
        let mut member = visit(broker, user, &topic(user));
        member.subscribe(&format!("$share/mixed/{name}/+"), 1);
        member
    });
    ann.disconnect();
    ops.publish(&topic("ann"), "parked", 1);
    ops.publish(&topic("bob"), "passes", 1);
    bob.expect(["passes"]);
    bob.disconnect();

    let mut limited = visit(broker, "ann", &topic("limited"));
    limited.subscribe(&topic("+"), 1);
    limited.disconnect();

    let sought = topic("sought");
    let mut client = broker.connect(&durable(V5, &sought));
    client.subscribe(&sought, 1);
    client.disconnect();
    ops.publish_all(&sought, ["let go", "kept"], 1);
    let seek = json!({ "clientId": sought, "filter": sought, "from": "last-1" });
    ask(&mut ops, "session/seek", seek);
}

fn leave_sessions(broker: &Broker, name: &str) {
    let topic = |leaf| format!("{name}/{leaf}");
    let mut publisher = broker.client("publisher");
    let mut client = broker.connect(&durable(V5, name));
    client.subscribe(&topic("news"), 2);
    let mut readers = readers(name).map(|(client_id, filter)| {
        let mut reader = broker.connect(&durable(V5, &client_id));
        reader.subscribe(&filter, 1);
        reader
    });
    publisher.publish(&topic("news"), "read", 2);
    publisher.publish(&topic("news"), "in flight", 2);

    let released = client.receive_unacked();
    client.receive_unacked();
    client.send_ack(AckKind::PubRec, released.packet_id);
    client.expect_ack(AckKind::PubRel, released.packet_id);
    send_without_release(&mut client, &topic("once"));
    client.disconnect();
    readers.iter_mut().for_each(|it| _ = it.expect(["read"]));
    readers.into_iter().for_each(Client::disconnect);

    publisher.publish(&topic("news"), "queued", 1);
    let mut properties = Vec::new();
    mqtt::properties::put_user_property(&mut properties, "unit", "metre");
    publisher.publish_with(Publish {
        retain: true,
        expiry: Some(u32::MAX),
        properties: properties.into(),
        ..message(&topic("status"), "retained", 1)
    });
}

/// The client ids and filters of a shared subscription, a consumer group and a replay.
fn readers(name: &str) -> [(String, String); 3] {
    [
        ("sharer", "$share/s/"),
        ("member", "$share/g/$replay/earliest/"),
        ("reader", "$replay/earliest/"),
    ]
    .map(|(id, prefix)| (format!("{name}/{id}"), format!("{prefix}{name}/news")))
}

fn send_without_release(client: &mut Client, topic: &str) {
    let packet_id = 1000;
    client.send(&Packet::Publish(Publish {
        packet_id,
        ..message(topic, "once", 2)
    }));
    client.expect_ack(AckKind::PubRec, packet_id);
}

/// Returns the client that has a will and owns the service, which is to stay connected.
fn leave_store(broker: &Broker, name: &str) -> Client {
    let will = Will {
        topic: &format!("{name}/will"),
        payload: b"gone",
        ..Will::default()
    };
    let mut server = broker.connect(&Connect {
        will: Some(will),
        ..as_user("ops", Connect::new(V5, &format!("{name}-server")))
    });
    let source = format!(
        "redis.call('SADD', KEYS[1], ARGV[1]) return {{'{name}', redis.call('SMEMBERS', KEYS[1])}}"
    );
    let sha = ask(&mut server, "script/load", json!({ "source": source }))["sha"].take();
    let room = json!({ "id": name, "serial": "s1", "service": name });
    let first = ask(&mut server, "kv/set", json!({ "key": name, "value": 1 }))["version"].take();
    for (op, fields) in [
        (
            "kv/set",
            json!({ "key": name, "value": { "script": sha, "first": first } }),
        ),
        (
            "script/run",
            json!({ "sha": sha, "keys": [format!("{name}/set")], "args": ["a"] }),
        ),
        (
            "service/register",
            json!({ "service": name, "instance": "one", "meta": 7 }),
        ),
        ("room/create", room),
        ("room/activate", json!({ "id": name, "serial": "s1" })),
    ] {
        ask(&mut server, op, fields);
    }
    server
}

fn check_sessions(broker: &Broker, name: &str) {
    let topic = |leaf| format!("{name}/{leaf}");
    let mut client = broker.connect(&durable(V5, name));
    client.expect_ack(AckKind::PubRel, 1);
    let owed = client.expect(["in flight", "queued"]);
    assert_eq!(
        (owed[0].packet_id, owed[0].dup, owed[1].dup),
        (2, true, false)
    );
    send_without_release(&mut client, &topic("once"));
    assert_eq!(texts(&history(broker, &topic("once"))), ["once"]);
    for (client_id, _) in readers(name) {
        broker
            .connect(&durable(V5, &client_id))
            .expect(["in flight", "queued"]);
    }

    client.subscribe(&topic("status"), 0);
    let status = client.expect(["retained"]).remove(0);
    assert!(status.retain && status.expiry.is_some());
    assert_eq!(status.user_properties(), [("unit", "metre")]);
    let news = history(broker, &topic("news"));
    assert_eq!(texts(&news), ["read", "in flight", "queued"]);
}

fn check_store(broker: &Broker, name: &str) {
    let client = &mut admin(broker);
    let entry = ask(client, "kv/get", json!({ "key": name }));
    // Versions start at 1 in the folder of format 1, which was never restored.
    let first = entry["value"]["first"].as_u64().unwrap_or(1);
    assert_eq!(entry["version"], first + 1);
    let (sha, set) = (&entry["value"]["script"], format!("{name}/set"));
    let scripts = ask(client, "script/list", json!({}))["scripts"].take();
    assert!(scripts.as_array().unwrap().contains(sha));
    assert_eq!(
        ask(client, "kv/get", json!({ "key": set }))["value"],
        json!({ "setSize": 1 })
    );
    if cfg!(feature = "scripts") {
        let run = ask(
            client,
            "script/run",
            json!({ "sha": sha, "keys": [set], "args": ["b"] }),
        );
        assert_eq!(run["result"], json!([name, ["a", "b"]]));
    }

    let instances = ask(client, "service/list", json!({ "service": name }))["instances"].take();
    assert_eq!(
        instances,
        json!([{ "service": name, "instance": "one", "meta": 7 }])
    );
    let room = ask(client, "room/get", json!({ "id": name }))["room"].take();
    assert_eq!(
        [&room["serial"], &room["server"], &room["state"]],
        ["s1", "one", "active"]
    );
}

fn check_folder(format: u32) {
    assert_eq!(data("verify", &fixture(format), &[]).0, 0);
    let mut broker = setup(format).start();
    for name in NAMES {
        check_sessions(&broker, name);
        check_store(&broker, name);
    }

    // The servers do not return, so their wills go out, and their services and rooms go.
    broker.set_config(&config(format, "0s"));
    broker.restart();
    for name in NAMES {
        assert_eq!(texts(&history(&broker, &format!("{name}/will"))), ["gone"]);
    }
    let rooms = ask(&mut admin(&broker), "room/list", json!({}));
    assert_eq!(rooms["rooms"], json!([]));
}

#[test]
fn a_folder_of_format_1_is_opened() {
    check_folder(1);
}

#[test]
fn a_folder_of_format_2_is_opened() {
    check_folder(2);
}

#[test]
fn the_users_of_format_2_are_read() {
    let broker = setup(2).start();
    NAMES
        .iter()
        .for_each(|name| fixture_users::check(&broker, name));
}

#[test]
fn what_format_2_added_is_read() {
    // Ann is missing from the password file, so only her stored rights say what she is owed.
    let setup = setup_on(&fixture(2), &config(2, "1h"));
    let mut broker = setup.users(&["bob"], ACL).start();
    let mut ops = admin(&broker);
    for name in NAMES {
        ops.publish(&format!("{name}/secret"), "not hers", 1);
        ops.publish(&format!("{name}/ann"), "hers", 1);
    }
    let read = json!({ "filter": "early/news", "from": SKIPPED_OFFSET });
    assert_eq!(ask(&mut ops, "history/read", read)["gap"], true);
    broker.connect(&durable(V5, "stub")).expect(["kept"]);
    assert!(!broker.log().contains("damaged"));
    let [trimmed, kept] = ["camera", "compressed"].map(|it| {
        ask(
            &mut ops,
            "history/read",
            json!({ "filter": it, "from": "36500d" }),
        )
    });
    assert_eq!([&trimmed["gap"], &kept["gap"]], [true, false]);
    assert_eq!(kept["messages"][0]["payload"], padding());
    broker.stop();

    let setup = setup_on(&broker.data_dir(), &config(2, "1h"));
    let acl = "topic readwrite #\nuser ann\ntopic read #";
    let broker = setup.users(&USERS, acl).start();
    for name in NAMES {
        let topic = |leaf| format!("{name}/{leaf}");
        visit(&broker, "ann", &topic("limited")).expect(["hers"]);
        visit(&broker, "ann", &topic("ann")).expect(["parked", "hers"]);
        let mut sought = broker.connect(&durable(V5, &topic("sought")));
        sought.expect(["kept"]);
        sought.expect_silence();
    }
}

#[test]
fn the_broker_starts_and_serves_whichever_record_of_format_1_is_lost() {
    lose_each_record(1);
}

#[test]
fn the_broker_starts_and_serves_whichever_record_of_format_2_is_lost() {
    lose_each_record(2);
}

fn lose_each_record(format: u32) {
    for entry in fixture(format).read_dir().unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if name.ends_with(".index") {
            continue;
        }
        let sound = fs::read(entry.path()).unwrap();
        let mut record = HEADER_LEN;
        while let Some(len) = sound.get(record + 8..record + 12) {
            let setup = setup(format);
            let mut damaged = sound.clone();
            damaged[record] ^= 1;
            let broker = setup.file(&format!("caddis-data/{name}"), damaged).start();
            for client_id in ["early", "early/member", "late", "late/member"] {
                let mut client = broker.connect(&durable(V5, client_id));
                client.send(&Packet::PingReq);
                while client.reply() != Reply::PingResp {}
            }
            assert_ne!(
                history(&broker, "early/news").len() + history(&broker, "late/news").len(),
                0
            );
            broker.wait_for_log(&[&name]);
            record += RECORD_HEADER_LEN + u32::from_le_bytes(len.try_into().unwrap()) as usize;
        }
    }
}
