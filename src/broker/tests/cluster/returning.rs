//! A node that comes back far behind a busy stream, and reads it only a little faster than it grows.

use super::started;
use crate::broker::tests::client::clean;
use crate::broker::tests::rig::Rig;

const STEP_MS: u64 = 1_000;
/// How many entries the busy node writes in a step.
const WRITTEN: usize = 2;

#[derive(Clone, Copy, Debug)]
enum Absence {
    CutOff,
    Paused,
    Killed,
}

/// Lets a step pass, in which the second node applies at most `reads` entries.
fn step(rigs: &mut [Rig; 2], reads: usize) {
    rigs.iter_mut().for_each(|rig| rig.skip(STEP_MS));
    let [busy, slow] = rigs;
    for _ in 0..WRITTEN {
        busy.core().pad_stream(&[0]);
        busy.settle();
    }
    if slow.is_active() {
        (0..reads).for_each(|_| _ = slow.apply_entry());
        let mut turns = 0;
        while slow.step_timers() || slow.send_entry() || slow.step_writer() {
            turns += 1;
            assert!(turns < 100, "the node never comes to rest");
        }
    }
    busy.settle();
    let is_alive = busy.core().cluster_status().unwrap().nodes.len() == 2;
    let serves = slow.is_running() && slow.core().is_member();
    assert!(is_alive || !serves, "it serves though it was declared dead");
}

fn entries_behind([busy, slow]: &mut [Rig; 2]) -> u64 {
    busy.core().binding().unwrap().sequence - slow.core().binding().unwrap().sequence
}

#[test]
fn a_node_that_has_caught_up_serves_for_good_however_long_that_took() {
    for absence in [Absence::CutOff, Absence::Paused, Absence::Killed] {
        for (steps, reads) in [(16, 3), (20, 4), (30, 3), (45, 6), (90, 3)] {
            let case = format!("{absence:?} for {steps} s, and reading {reads} a second");
            let mut rigs = started::<2>();
            match absence {
                Absence::CutOff => rigs[1].cut_off(true),
                Absence::Paused => rigs[1].is_paused = true,
                Absence::Killed => rigs[1].kill(),
            }
            (0..steps).for_each(|_| step(&mut rigs, reads));
            match absence {
                Absence::CutOff => rigs[1].cut_off(false),
                Absence::Paused => rigs[1].is_paused = false,
                Absence::Killed => rigs[1].start().unwrap(),
            }
            let mut has_served = false;
            while entries_behind(&mut rigs) > WRITTEN as u64 {
                step(&mut rigs, reads);
                let serves = rigs[1].core().is_member();
                assert!(serves || !has_served, "{case}: it has lost touch again");
                has_served = serves;
            }
            for _ in 0..20 {
                step(&mut rigs, reads);
                assert!(rigs[1].core().is_member(), "{case}");
            }
        }
    }
}

#[test]
fn a_join_that_was_long_on_its_way_gives_no_lease_that_is_about_to_end() {
    let mut rigs = started::<2>();
    step(&mut rigs, 10);
    rigs[1].kill();
    rigs[1].start().unwrap();
    let join = rigs[1].core().next_entry().unwrap();
    (0..14).for_each(|_| step(&mut rigs, 10));
    rigs[0].stream().unwrap().borrow_mut().entries.push(join);
    assert!(rigs[1].apply_entry() && rigs[1].core().unconfirmed_count() == 0);
    assert!(!rigs[1].core().is_member());

    // The lease that the join would have given ends meanwhile, and the incarnation goes on.
    let node = rigs[1].core().binding().unwrap().sequence;
    (0..3).for_each(|_| step(&mut rigs, 0));
    rigs[1].settle();
    rigs[1].connect(&clean("welcome"));
    assert_eq!(rigs[1].core().order.role(0).node, node);
}

#[test]
fn a_node_that_stays_behind_leaves_the_first_nodes_work_to_one_that_serves() {
    let mut rigs = started::<2>();
    // The slow node is now the first by name.
    rigs.reverse();
    let firsts = |rigs: &mut [Rig; 2]| rigs.each_mut().map(|it| it.core().order.role(0).is_first);
    rigs[1].kill();
    (0..8).for_each(|_| step(&mut rigs, 0));
    rigs[1].start().unwrap();
    for _ in 0..40 {
        // It reads just as fast as the stream grows, so it is neither dead nor caught up.
        let reads = entries_behind(&mut rigs).saturating_sub(7 * WRITTEN as u64);
        step(&mut rigs, reads as usize);
        assert!(!rigs[1].core().is_member());
        assert_eq!(firsts(&mut rigs), [true, false]);
    }
    assert_eq!(rigs[0].core().cluster_status().unwrap().nodes.len(), 2);
    (0..15).for_each(|_| step(&mut rigs, 100));
    assert_eq!(firsts(&mut rigs), [false, true]);
}
