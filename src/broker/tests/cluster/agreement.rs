//! Nodes whose state differs, and entries from another version.

use serde_json::json;

use super::started;
use crate::broker::order::ReplicaError;
use crate::broker::state::{Command, Context, Rules, State};
use crate::broker::tests::client::{clean, durable, retained};
use crate::broker::tests::rig::Rig;
use crate::broker::tests::stream::{advance_all, settle_all};
use crate::broker::{CallId, Core};
use crate::log::Journal;
use crate::mqtt::{Connect, Will};

/// Changes one node's state behind the stream's back, as a fault would.
fn corrupt(core: &mut Core, change: impl FnOnce(&mut State, &mut Context<'_>)) {
    let (mut journal, mut nobody) = (Journal::default(), ());
    let mut cx = Context::new(core.now, Default::default(), &mut journal, &mut nobody);
    change(&mut core.state, &mut cx);
}

fn request_on(rig: &mut Rig, op: &str, payload: serde_json::Value) {
    let (identity, payload) = (&rig.identity.clone(), payload.to_string());
    let command = Command::Call {
        call: CallId(0),
        identity,
        op,
        payload: payload.as_bytes(),
    };
    corrupt(rig.core(), |state, cx| state.apply(cx, &command));
}

/// Lets `seconds` pass, and returns the nodes that have stopped because they differ.
fn diverged(rigs: &mut [Rig], seconds: u64) -> Vec<usize> {
    let mut stopped = Vec::new();
    for _ in 0..seconds * 2 {
        for rig in rigs.iter_mut() {
            rig.skip(500);
            if rig.is_running() {
                rig.step_timers();
                while rig.send_entry() && rig.append_entry() {}
            }
        }
        for (index, rig) in rigs
            .iter_mut()
            .enumerate()
            .filter(|(_, it)| it.is_running())
        {
            if let Err(error) = rig.read_to_the_end() {
                assert!(matches!(error, ReplicaError::Diverged(_)), "{error}");
                assert!(error.to_string().contains("stops serving"));
                stopped.push(index);
                rig.kill();
            }
        }
    }
    stopped
}

#[test]
fn the_one_node_that_differs_stops_and_the_others_go_on() {
    for faulty in 0..3 {
        let mut rigs = started::<3>();
        rigs[0].subscriber(&durable("a"), "t", 1);
        rigs[1].publish(retained("t", "x", 1));
        settle_all(&mut rigs);
        assert_eq!(diverged(&mut rigs, 10), [0; 0]);

        request_on(
            &mut rigs[faulty],
            "session/delete",
            json!({"clientId": "a"}),
        );
        assert_eq!(diverged(&mut rigs, 10), [faulty]);
        rigs[(faulty + 1) % 3].request("kv/set", json!({"key": "k", "value": 1}));
    }
}

#[test]
fn a_wrong_value_is_found_though_every_count_is_right() {
    let mut rigs = started::<3>();
    for key in 0..600 {
        rigs[0].request(
            "kv/set",
            json!({"key": format!("{key:03}"), "value": "same"}),
        );
    }
    advance_all(&mut rigs, 3_000);
    for (rig, value) in rigs.iter_mut().zip(["good", "evil", "good"]) {
        request_on(rig, "kv/set", json!({"key": "599", "value": value}));
    }
    assert_eq!(diverged(&mut rigs, 15), [1]);
}

#[test]
fn of_two_nodes_that_differ_only_the_later_one_stops() {
    let mut rigs = started::<2>();
    request_on(&mut rigs[0], "kv/set", json!({"key": "k", "value": 1}));
    assert_eq!(diverged(&mut rigs, 30), [1]);
}

/// The driver can then flush all that came before.
#[test]
fn an_entry_that_cannot_be_read_to_its_end_changes_nothing() {
    const UNKNOWN: &[u8] = &[99, 0];
    const CUT_SHORT: &[u8] = &[7];
    const BAD_SETTINGS: &[u8] = &[2, 3, 1, 0xff, 0];
    const UNKNOWN_IN_PIECES: &[u8] = &[43, 3, 1, 99, 4, 0, 0, 43, 3, 1, 0, 4, 1, 0];
    for (end, is_newer) in [
        (UNKNOWN, true),
        (CUT_SHORT, false),
        (BAD_SETTINGS, false),
        (UNKNOWN_IN_PIECES, true),
    ] {
        let [mut rig] = started();
        rig.skip(2_000);
        rig.step_timers();
        let sound = rig.core().next_entry().unwrap();
        let mut entry = [&sound[..], end].concat();
        let checksum = crc32fast::hash(&entry[5..]);
        entry[1..5].copy_from_slice(&checksum.to_le_bytes());
        let sequence = rig.core().binding().unwrap().sequence + 1;
        let logged = rig.core().journal.unsealed_bytes();
        match rig.core().apply_entry(sequence, &entry) {
            Err(ReplicaError::Newer(at)) if is_newer => assert_eq!(at, sequence),
            Err(ReplicaError::Corrupt(at)) if !is_newer => assert_eq!(at, sequence),
            other => panic!("{end:?}: {other:?}"),
        }
        assert_eq!(rig.core().journal.unsealed_bytes(), logged);
        rig.core().apply_entry(sequence, &sound).unwrap();
    }
}

#[test]
fn a_node_joins_again_only_if_the_limit_falls_below_an_entry_on_its_way() {
    let [mut rig] = started();
    let is_member_after = |rig: &mut Rig, limit| {
        rig.core().follow_entry_limit(limit);
        rig.core().is_member()
    };
    rig.core().order.node().pad(&[0; 8_000]);
    assert!(is_member_after(&mut rig, 8_150));
    assert!(!is_member_after(&mut rig, 4_000));
    rig.settle();
    assert!(rig.core().is_member());

    rig.core().order.node().pad(&[0; 8_000]);
    let entries = Vec::from_iter(std::iter::from_fn(|| rig.core().next_entry()));
    assert!(entries.len() > 2 && entries.iter().all(|it| it.len() <= 4_000));
    assert!(!is_member_after(&mut rig, 2_000));
}

/// The figures are those of the released format 1, on which other nodes may have applied the same.
#[test]
fn under_settings_of_format_1_commands_do_what_they_did_then() {
    let [mut rig] = started();
    corrupt(rig.core(), |state, cx| {
        state.set_rules(
            cx,
            Rules {
                is_format_1: true,
                ..state.rules().clone()
            },
        )
    });
    let will = Will {
        topic: "wills",
        delay: 500,
        ..Will::default()
    };
    let link = rig.subscriber(
        &Connect {
            will: Some(will),
            session_expiry: 60,
            ..clean("a")
        },
        "t",
        1,
    );
    rig.subscribe(link, "$replay/earliest/t", 1);
    let consumer = rig.core().state.consumers().values().next().unwrap();
    let cursor = consumer.cursor.as_ref().unwrap();
    assert_eq!(
        (consumer.version, cursor.is_owed, cursor.is_plain),
        (1, false, false)
    );

    rig.core().stop();
    rig.settle();
    let (clock, core) = (rig.core().now().clock, rig.core());
    assert_eq!(core.state.wills()["a"].due, Some(clock + 500_000));
}
