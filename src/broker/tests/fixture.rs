//! A node's data folder and its stream as an earlier build wrote them, which every later one must
//! read. `tests/storage/fixture.rs` does the same for a lone broker, and says how to write both.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};

use serde_json::json;

use super::bridges::{Sink, bridge_for, open, relay};
use super::client::{Got, clean, durable, message, retained};
use super::groups::{check_group, leave_group};
use super::rig::{Link, Rig};
use super::stream::{advance_all, cluster, settle_all};
use super::turns::unfinished::{check_unfinished_work, leave_unfinished_work};
use super::users::all_but_the_secret;
use crate::auth::{Identity, PasswordHash, Policy};
use crate::log::codec::{Decoder, Encode};
use crate::log::sim::SimDisk;
use crate::mqtt::{Connect, Reason, Will};

const STREAM: &str = "stream";
/// The same state is in a checkpoint, in the log after it, and in entries yet to be applied.
const NAMES: [&str; 3] = ["early", "late", "unapplied"];
const STORED_USERS: [&str; 3] = ["away", "disabled", "deleted"];
const PIECES_BYTES: usize = 20_000;
const ACL: &str = "user ann\ntopic read +/ann\nuser bob\ntopic read +/bob";

fn fixture(format: u32) -> PathBuf {
    static WRITTEN: Once = Once::new();
    let name = format!("tests/storage/format-{format}-node");
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(name);
    if format == 2 && std::env::var_os("WRITE_FIXTURE").is_some() {
        WRITTEN.call_once(|| write_fixture(&folder));
    }
    folder
}

fn user(name: &str) -> Identity {
    Identity::Certificate(name.into())
}

/// The cluster of format 2 has users, since it stores their rights.
fn configure_for_format_2(rig: &mut Rig) {
    rig.config.history.max_size = 1 << 20;
    rig.config.history.rules.push(crate::config::HistoryRule {
        topics: vec!["camera/#".into()],
        max_size: Some(1 << 20),
        max_age: None,
    });
    rig.policy = Arc::new(Policy::with_acl(ACL, &["admin"]));
    rig.identity = user("admin");
    rig.config.bridges = vec![bridge_for(&["bridged/#"])];
}

/// Leaves a bridge's backlog, and another broker's position and served bridge.
fn leave_bridges(rig: &mut Rig, name: &str) {
    let link = open(rig, &format!("{name}/edge"), name);
    relay(rig, link, &format!("bridged/{name}"), 5);
    rig.disconnect(link);
    for from in ["latest", "earliest"] {
        rig.request("bridge/seek", json!({"name": "b", "from": from}));
    }
}

/// Leaves what format 2 added: stored rights, a parked message, a seek and a step of the clock.
fn leave_what_is_owed(rigs: &mut [Rig], name: &str) {
    let topic = |leaf| format!("{name}/{leaf}");
    let [ann, bob] = ["ann", "bob"].map(|member| {
        let (link, _) = rigs[0].connect_as(user(member), &durable(&topic(member)));
        rigs[0].subscribe(link, &format!("$share/mixed/{name}/+"), 1);
        link
    });
    rigs[0].disconnect(ann);
    rigs[0].publish(message(&topic("ann"), "parked", 1));
    rigs[0].publish(message(&topic("bob"), "passes", 1));
    assert_eq!(rigs[0].payloads(bob), ["passes"]);
    rigs[0].disconnect(bob);

    let sought = topic("sought");
    let link = rigs[0].subscriber(&durable(&sought), &sought, 1);
    rigs[0].disconnect(link);
    rigs[0].publish(message(&sought, "let go", 1));
    rigs.iter_mut().for_each(|rig| rig.jump_wall(-10_000));
    advance_all(rigs, 2000);
    rigs[0].publish(message(&sought, "kept", 1));
    let seek = json!({"clientId": sought, "filter": sought, "from": "last-1"});
    rigs[0].request("session/seek", seek);
    settle_all(rigs);
}

/// Leaves a role, a user who has it and is away, a disabled admin with a password, and a tombstone.
fn leave_users(rig: &mut Rig, name: &str) {
    let [away, disabled, deleted] = STORED_USERS.map(|it| format!("{name}-{it}"));
    rig.request(
        "role/set",
        json!({"name": name, "acl": all_but_the_secret()}),
    );
    for fields in [
        json!({"name": away, "roles": [name]}),
        json!({"name": disabled, "generatePassword": true, "admin": true, "disabled": true}),
        json!({"name": deleted, "roles": [name]}),
    ] {
        rig.request("user/set", fields);
    }
    rig.request("user/delete", json!({"name": deleted}));
    let (link, _) = rig.connect_as(user(&away), &durable(&away));
    rig.subscribe(link, "t/+", 1);
    rig.disconnect(link);
}

/// Its clients stay connected, with messages in flight.
fn leave_state(rigs: &mut [Rig], name: &str) {
    leave_what_is_owed(rigs, name);
    leave_bridges(&mut rigs[0], name);
    leave_users(&mut rigs[0], name);
    leave_group(&mut rigs[0], name);
    let topic = |leaf| format!("{name}/{leaf}");
    rigs[0].subscriber(&durable(name), &topic("news"), 2);
    let group = format!("$share/g/$replay/earliest/{name}/news");
    rigs[1].subscriber(&durable(&topic("member")), &group, 1);
    let will = Will {
        topic: &topic("will"),
        payload: b"gone",
        retain: true,
        ..Will::default()
    };
    rigs[1].connect(&Connect {
        will: Some(will),
        ..clean(&topic("testator"))
    });
    rigs[1].publish(message(&topic("news"), "in flight", 2));
    rigs[1].publish(retained(&topic("status"), "retained", 1));
    rigs[1].request("kv/set", json!({"key": name, "value": 7}));
    advance_all(rigs, 1000);
}

/// Leaves the start of a command that is larger than an entry on the first node's disk.
fn leave_pieces(rigs: &mut [Rig], publisher: Link) {
    let [reader, writer] = rigs else {
        unreachable!()
    };
    writer.put_publish(publisher, retained("pieces", &"p".repeat(PIECES_BYTES), 1));
    while writer.step_connection(|_| 0) {}
    for _ in 0..2 {
        assert!(writer.send_entry() && writer.append_entry() && reader.apply_entry());
    }
    reader.core().delivery.sync_soon();
    while reader.step_writer() {}
}

fn write_fixture(folder: &Path) {
    let mut rigs = cluster(2, 0);
    for rig in &mut rigs {
        configure_for_format_2(rig);
        rig.start().unwrap();
    }
    settle_all(&mut rigs);
    leave_state(&mut rigs, "early");
    rigs[0].checkpoint();
    leave_state(&mut rigs, "late");
    let camera = rigs[1].connect(&clean("camera"));
    leave_unfinished_work(&mut rigs);
    leave_pieces(&mut rigs, camera);
    let mut copy = Rig::stopped(0);
    copy.restore_from(&rigs[0], 0);
    settle_all(&mut rigs);
    leave_state(&mut rigs, "unapplied");

    let (mut files, mut stream) = (copy.disk.files(), Vec::new());
    for entry in &rigs[0].stream().unwrap().borrow().entries {
        stream.put_bytes(entry);
    }
    files.insert(STREAM.into(), stream);
    if folder.exists() {
        fs::remove_dir_all(folder).unwrap();
    }
    fs::create_dir(folder).unwrap();
    for (name, bytes) in files {
        fs::write(folder.join(name), bytes).unwrap();
    }
}

/// A node on the fixture, a minute later. It has yet to be started.
fn open_fixture(format: u32) -> Rig {
    let mut rig = cluster(1, 0).remove(0);
    if format == 2 {
        configure_for_format_2(&mut rig);
    }
    rig.wall += 60_000;
    rig.disk = SimDisk::new(0);
    for file in fixture(format).read_dir().unwrap().map(Result::unwrap) {
        let (name, bytes) = (file.file_name(), fs::read(file.path()).unwrap());
        if name != STREAM {
            let copy = rig.disk.disk().create(name.to_str().unwrap()).unwrap();
            copy.write_at(&bytes, 0).unwrap();
            continue;
        }
        let (stream, mut input) = (rig.stream().unwrap(), Decoder::new(&bytes));
        while !input.is_empty() {
            let entry = input.bytes().unwrap().to_vec();
            stream.borrow_mut().entries.push(entry.into());
        }
    }
    rig
}

fn check_node(format: u32) -> Rig {
    let mut rig = open_fixture(format);
    rig.start().unwrap();
    // The other node is declared dead after 18 s, and its clients' grace runs from then.
    rig.advance(50_000);
    for name in NAMES {
        let topic = |leaf| format!("{name}/{leaf}");
        let link = rig.resume(&durable(name));
        let resent = rig
            .messages(link)
            .into_iter()
            .map(|it| (it.payload, it.dup));
        assert_eq!(
            Vec::from_iter(resent),
            [("in flight".into(), true)],
            "{name}"
        );
        let link = rig.resume(&durable(&topic("member")));
        assert_eq!(rig.payloads(link), ["in flight"]);
        let retained = rig.look(&topic("#")).into_iter().map(|it| it.payload);
        assert!(retained.eq(["retained", "gone"]), "{name}");
        assert_eq!(rig.request("kv/get", json!({"key": name}))["value"], 7);
    }
    rig
}

#[test]
fn a_nodes_folder_and_stream_of_format_1_are_read() {
    check_node(1);
}

#[test]
fn a_nodes_folder_and_stream_of_format_2_are_read() {
    let mut rig = check_node(2);
    let parked = rig
        .core()
        .state
        .consumers()
        .values()
        .map(|consumer| consumer.parked.len());
    assert_eq!(parked.sum::<usize>(), NAMES.len());
    assert!(rig.look("pieces")[0].payload == "p".repeat(PIECES_BYTES));
    for name in NAMES {
        let topic = |leaf| format!("{name}/{leaf}");
        let (ann, _) = rig.connect_as(user("ann"), &durable(&topic("ann")));
        assert_eq!(rig.payloads(ann), ["parked"], "{name}");
        let link = rig.resume(&durable(&topic("sought")));
        assert_eq!(rig.payloads(link), ["kept"], "{name}");
        check_group(&mut rig, name);

        // The wall clock went back by 10 s between these two, which were 2 s apart.
        let page = rig.request("history/read", json!({"filter": topic("sought")}));
        let [before, after] = [0, 1].map(|index| {
            let time = page["messages"][index]["time"].as_str().unwrap();
            time.parse::<jiff::Timestamp>().unwrap().as_millisecond()
        });
        assert_eq!(before - after, 8000, "{name}");
    }
}

#[test]
fn the_bridges_of_format_2_are_read() {
    let mut rig = check_node(2);
    for name in NAMES {
        let link = open(&mut rig, &format!("{name}/edge"), name);
        relay(&mut rig, link, "bridged/repeated", 5);
    }
    let mut sink = Sink::new(&rig.config.bridges[0], true);
    sink.advance(&mut rig, 1000);
    let topics = NAMES.map(|name| format!("bridged/{name}"));
    assert!(sink.rows.iter().map(|it| &it.topic).eq(&topics));
}

#[test]
fn the_users_roles_and_tombstones_of_format_2_are_read() {
    let mut rig = check_node(2);
    rig.publish_all(["t/secret", "t/open"].map(|it| message(it, it, 1)));
    for name in NAMES {
        let [away, disabled, deleted] = STORED_USERS.map(|it| format!("{name}-{it}"));
        let (link, _) = rig.connect_as(user(&away), &durable(&away));
        assert_eq!(rig.payloads(link), ["t/open"], "{name}");
        let refusal = rig.refusal_of("role/delete", json!({"name": name}));
        assert!(refusal.starts_with("conflict: 1 user has"), "{refusal}");

        let admin = rig.core().stored_user(&disabled).unwrap();
        let hash = admin.password.as_ref().unwrap().parse::<PasswordHash>();
        assert!(admin.is_admin && hash.is_ok(), "{name}");
        let tombstones = rig.listed_users(json!({"deleted": true, "search": name}));
        assert_eq!(tombstones, [&*deleted]);
        for name in [disabled, deleted] {
            let link = rig.dial(&clean(&name), user(&name));
            assert_eq!(rig.packets(link), [Got::Refused(Reason::NOT_AUTHORIZED)]);
        }
    }
}

#[test]
fn a_node_finishes_the_sweeps_and_the_review_that_format_2_stored() {
    check_unfinished_work(open_fixture(2));
}

#[test]
fn the_first_upgraded_node_adds_only_what_settings_of_format_1_lacked() {
    let mut rig = open_fixture(1);
    rig.config.apply_settings = false;
    rig.config.history.max_size = 5 << 30;
    rig.config.history.exclude = vec!["#".into()];
    rig.config.limits.max_payload_size = Some(1);
    rig.start().unwrap();
    let limits = |rig: &mut Rig| {
        let core = rig.core();
        (
            core.state.rules().sessions.max_backlog,
            core.state.rules().limits.max_payload_size,
        )
    };
    assert_eq!(limits(&mut rig), (Some(1_000_000), None));
    rig.advance(1000);
    assert_eq!(limits(&mut rig), (None, None));
    let history = &rig.core().state.rules().history;
    assert_eq!((history.max_size, history.exclude.len()), (5 << 30, 0));
    assert!(rig.core().cluster_status().unwrap().has_other_settings);
}

#[test]
fn a_nodes_folder_of_format_1_is_detached() {
    check_detached(1);
}

#[test]
fn a_nodes_folder_of_format_2_is_detached() {
    check_detached(2);
}

fn check_detached(format: u32) {
    let mut rig = open_fixture(format);
    rig.seat = None;
    assert!(
        crate::cluster::detach(rig.disk.disk(), rig.wall)
            .unwrap()
            .is_some()
    );
    rig.start().unwrap();
    for name in ["early", "late"] {
        for client_id in [name.to_owned(), format!("{name}/member")] {
            let link = rig.resume(&durable(&client_id));
            assert_eq!(rig.payloads(link), ["in flight"], "{client_id}");
        }
    }
}
