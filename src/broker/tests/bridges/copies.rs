//! A sender that goes back to a plain copy of its folder, and so uses offsets again that its peer has seen.

use std::collections::BTreeMap;

use serde_json::json;

use super::simulation::Sites;
use super::{Sink, bridge_for, broker_with, listed, publish};
use crate::broker::tests::rig::{Logged, Rig};
use crate::broker::tests::stream::settle_all;
use crate::log::sim::SimDisk;

/// What `cp` or a snapshot of the machine keeps. Nothing in it says that it is a copy.
struct PlainCopy {
    files: BTreeMap<String, Vec<u8>>,
    history: BTreeMap<u64, Logged>,
    /// The length of a cluster's stream, whose machines go back too.
    entries: usize,
}

impl PlainCopy {
    fn of(rig: &Rig) -> Self {
        Self {
            files: rig.disk.files(),
            history: rig.history.clone(),
            entries: rig.stream().map_or(0, |it| it.borrow().entries.len()),
        }
    }

    fn put_back(self, rig: &mut Rig) {
        rig.kill();
        (rig.disk, rig.history) = (SimDisk::new(0), self.history);
        for (name, bytes) in self.files {
            let file = rig.disk.disk().create(&name).unwrap();
            file.write_at(&bytes, 0).unwrap();
        }
        if let Some(stream) = rig.stream() {
            let newer = stream.borrow().entries.len() - self.entries;
            stream.borrow_mut().lose_tail(newer);
        }
        rig.start().unwrap();
    }
}

/// A broker whose bridge has connected once, and its peer.
fn connected() -> (Rig, Sink) {
    let bridge = bridge_for(&["t"]);
    let (mut rig, mut sink) = (broker_with(&bridge), Sink::new(&bridge, true));
    sink.settle(&mut rig);
    (rig, sink)
}

#[test]
fn what_either_end_of_a_link_accepts_after_going_back_to_a_copy_crosses() {
    for (seed, site, count) in [
        (0, 0, 1),
        (0, 1, 1),
        (0, 0, 9),
        (0, 1, 9),
        (6, 0, 9),
        (6, 1, 9),
    ] {
        let (mut sites, topic) = (Sites::new(seed), format!("{site}/t"));
        sites.run(3);
        publish(&mut sites.rigs[site][0], &topic, &["pending"]);
        settle_all(&mut sites.rigs[site]);
        let copies = Vec::from_iter(sites.rigs[site].iter().map(PlainCopy::of));
        publish(&mut sites.rigs[site][0], &topic, &["old"; 3]);
        sites.run(1);

        for (copy, rig) in copies.into_iter().zip(&mut sites.rigs[site]) {
            copy.put_back(rig);
        }
        settle_all(&mut sites.rigs[site]);
        let new = &["1", "2", "3", "4", "5", "6", "7", "8", "9"][..count];
        publish(&mut sites.rigs[site][0], &topic, new);
        sites.run(5);
        let arrived = sites.stored(1 - site, &topic).into_iter();
        assert_eq!(
            Vec::from_iter(arrived.map(|it| str::from_utf8(it).unwrap())),
            [&["pending", "old", "old", "old", "pending"], new].concat(),
            "{seed} {site}"
        );
    }
}

#[test]
fn a_message_at_a_used_offset_is_told_by_its_time_or_by_its_content() {
    // A machine with no battery for its clock starts at the same time again.
    for (later_ms, topic, payload) in [(1, "t", "old"), (0, "t", "new"), (0, "other", "old")] {
        let (mut rig, mut sink) = connected();
        let copy = PlainCopy::of(&rig);
        rig.crash_for(0);
        publish(&mut rig, "t", &["old"; 2]);
        sink.settle(&mut rig);

        rig.wall += later_ms;
        copy.put_back(&mut rig);
        publish(&mut rig, "t", &["old"]);
        publish(&mut rig, topic, &[payload]);
        sink.settle(&mut rig);
        let expected = ["old", "old", "old", payload];
        assert_eq!(
            sink.payloads(),
            expected[..if topic == "t" { 4 } else { 3 }]
        );
        let [old, new] = [0, 2].map(|row| sink.rows[row].bookmark);
        assert_eq!(new.position.index, old.position.index);
        assert_eq!(new.fingerprint.time(), old.fingerprint.time() + later_ms);
    }
}

#[test]
fn a_backup_of_a_copy_that_has_gone_its_own_way_skips_nothing() {
    let (mut rig, mut sink) = connected();
    let copy = PlainCopy::of(&rig);
    publish(&mut rig, "t", &["old"; 3]);
    sink.advance(&mut rig, 100);
    copy.put_back(&mut rig);
    publish(&mut rig, "t", &["new"]);

    let mut restored = Rig::stopped(1);
    restored.restore_from(&rig, 1);
    (restored.config, restored.starts, restored.wall) = (rig.config.clone(), 10, rig.wall);
    restored.start().unwrap();
    sink.settle(&mut restored);
    assert_eq!(sink.payloads(), ["old", "old", "old", "new"]);
}

#[test]
fn a_crash_repeats_nothing_though_the_peers_last_message_has_been_erased() {
    let bridge = bridge_for(&["t/+"]);
    let (mut rig, mut sink) = (broker_with(&bridge), Sink::new(&bridge, true));
    publish(&mut rig, "t/kept", &["1"]);
    publish(&mut rig, "t/erased", &["2"]);
    while sink.rows.is_empty() {
        assert!(sink.step(0, &mut rig) || rig.settle());
    }
    rig.request("history/erase", json!({"filter": "t/erased"}));
    (0..2).for_each(|_| rig.checkpoint());
    rig.jump_wall(-60_000);
    rig.crash_for(0);
    assert_eq!(listed(&mut rig)["pending"], 2);
    sink.settle(&mut rig);
    assert_eq!(sink.payloads(), ["1", "2"]);
    assert_eq!(listed(&mut rig)["pending"], 0);
}
