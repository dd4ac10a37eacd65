//! Commands that are larger than an entry.

use std::sync::Arc;

use super::started;
use crate::auth::{Identity, Policy};
use crate::broker::tests::client::{clean, retained};
use crate::broker::tests::rig::Rig;
use crate::broker::tests::stream::{MAX_ENTRY_BYTES, advance_all, settle_all};

fn large() -> String {
    (0..8000).map(|it| format!("{it} ")).collect()
}

/// Has the first node send only so many pieces of a retained message, and the second apply them.
fn interrupted_after(pieces: usize) -> [Rig; 2] {
    let mut rigs = started();
    let link = rigs[0].connect(&clean("camera"));
    settle_all(&mut rigs);
    let [a, b] = &mut rigs;
    a.put_publish(link, retained("t", &large(), 1));
    while a.step_connection(|_| 0) {}
    for _ in 0..pieces {
        assert!(a.send_entry() && a.append_entry() && a.apply_entry() && b.apply_entry());
    }
    assert_eq!(b.core().state.retained().count, 0);
    rigs
}

#[test]
fn a_node_may_restart_between_any_two_pieces() {
    for pieces in 1..=large().len() / MAX_ENTRY_BYTES {
        for has_checkpoint in [false, true] {
            let mut rigs = interrupted_after(pieces);
            rigs[1].cut_off(true);
            match has_checkpoint {
                true => rigs[1].checkpoint(),
                false => rigs[1].flush(),
            }
            rigs[1].kill();
            rigs[1].start().unwrap();
            rigs[1].cut_off(false);
            advance_all(&mut rigs, 3_000);
            for rig in &mut rigs {
                assert!(rig.look("t").iter().map(|it| &it.payload).eq([&large()]));
            }
            let stream = rigs[0].stream().unwrap();
            assert!((stream.borrow().entries.iter()).all(|it| it.len() <= MAX_ENTRY_BYTES));
        }
    }
}

#[test]
fn the_pieces_of_a_node_that_dies_are_no_part_of_its_next_command() {
    let mut rigs = interrupted_after(2);
    rigs[0].kill();
    rigs[0].start().unwrap();
    settle_all(&mut rigs);
    assert_eq!(rigs[1].look("t").len(), 0);
    rigs[0].publish(retained("t", &large(), 1));
    settle_all(&mut rigs);
    assert!(rigs[1].look("t")[0].payload == large());
}

#[test]
fn a_node_that_brings_a_large_acl_serves_nobody_until_that_is_in_force() {
    let mut rigs = started::<1>();
    let [rig] = &mut rigs;
    let acl = String::from_iter((0..3000).map(|it| format!("pattern devices/{it}\n")));
    rig.policy = Arc::new(Policy::with_acl(&acl, &[]));
    rig.kill();
    rig.start().unwrap();
    let mut entries = 0;
    while !rig.core().is_member() {
        assert!(rig.step_engine());
        entries = rig.stream().unwrap().borrow().entries.len();
    }
    let policy = rig.core().state.rules().policy.clone();
    let rights = policy
        .rights(&Identity::Password("ann".into()), None)
        .unwrap();
    assert!(entries > 5 && rights.may_read("devices/2999") && !rights.may_read("other"));
}
