//! A node's data folder and its stream as an earlier build wrote them, which every later one must
//! read. `tests/storage/fixture.rs` does the same for a lone broker, and says how to write both.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::client::{clean, durable, message, retained};
use super::rig::Rig;
use super::stream::{advance_all, cluster, settle_all};
use crate::log::codec::{Decoder, Encode};
use crate::log::sim::SimDisk;
use crate::mqtt::{Connect, Will};

const STREAM: &str = "stream";

fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/storage/format-1-node")
}

/// Its clients stay connected, with messages in flight.
fn leave_state(rigs: &mut [Rig], name: &str) {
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

/// Puts the same state in a checkpoint, in the log after it, and in entries yet to be applied.
fn write_fixture() {
    let mut rigs = cluster(2, 0);
    for rig in &mut rigs {
        rig.config.history.max_size = 1 << 20;
        rig.start().unwrap();
    }
    settle_all(&mut rigs);
    leave_state(&mut rigs, "early");
    rigs[0].checkpoint();
    leave_state(&mut rigs, "late");
    let mut copy = Rig::stopped(0);
    copy.restore_from(&rigs[0], 0);
    leave_state(&mut rigs, "unapplied");

    let (mut files, mut stream) = (copy.disk.files(), Vec::new());
    for entry in &rigs[0].stream().unwrap().borrow().entries {
        stream.put_bytes(entry);
    }
    files.insert(STREAM.into(), stream);
    fs::create_dir(fixture()).unwrap();
    for (name, bytes) in files {
        fs::write(fixture().join(name), bytes).unwrap();
    }
}

fn open_fixture(rig: &mut Rig) {
    rig.disk = SimDisk::new(0);
    for file in fixture().read_dir().unwrap().map(Result::unwrap) {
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
}

#[test]
fn a_nodes_folder_and_stream_of_format_1_are_read() {
    if std::env::var_os("WRITE_FIXTURE").is_some() && !fixture().exists() {
        write_fixture();
    }
    let mut rig = cluster(1, 0).remove(0);
    open_fixture(&mut rig);
    rig.wall += 60_000;
    rig.start().unwrap();
    // The other node is declared dead after 18 s, and its clients' grace runs from then.
    rig.advance(50_000);
    for name in ["early", "late", "unapplied"] {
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
}

#[test]
fn the_first_upgraded_node_adds_only_what_settings_of_format_1_lacked() {
    let mut rig = cluster(1, 0).remove(0);
    open_fixture(&mut rig);
    rig.wall += 60_000;
    rig.config.apply_settings = false;
    rig.config.history.max_size = 5 << 30;
    rig.config.history.exclude = vec!["#".into()];
    rig.config.limits.max_payload_size = Some(1);
    rig.start().unwrap();
    let limits = |rig: &mut Rig| {
        let core = rig.core();
        (core.session_rules.max_backlog, core.limits.max_payload_size)
    };
    assert_eq!(limits(&mut rig), (Some(1_000_000), None));
    rig.advance(1000);
    assert_eq!(limits(&mut rig), (None, None));
    let history = &rig.core().history;
    assert_eq!((history.max_size, history.exclude.len()), (5 << 30, 0));
    assert!(rig.core().cluster_status().unwrap().has_other_settings);
}

#[test]
fn a_nodes_folder_of_format_1_is_detached() {
    let mut rig = cluster(1, 0).remove(0);
    open_fixture(&mut rig);
    (rig.seat, rig.wall) = (None, rig.wall + 60_000);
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
