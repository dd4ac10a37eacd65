//! A cluster whose stream loses entries that nodes have applied, and then grows again.
//!
//! No promise to clients survives that, so there is no ledger. What must hold is that no node reads
//! on from a past that the stream has lost, which `Rig::apply_entry` asserts, and that such nodes
//! neither stop the others nor change their state.

use fastrand::Rng;
use serde_json::json;

use crate::auth::Identity;
use crate::broker::tests::client::{clean, message};
use crate::broker::tests::for_each_seed;
use crate::broker::tests::rig::Rig;
use crate::broker::tests::stream::{advance_all, cluster};

const STEPS: usize = 6000;
const NODES: usize = 3;

/// Returns how many nodes stopped for their past, and how many entries of such nodes were discarded.
fn run(seed: u64) -> (u64, u64) {
    let mut rng = Rng::with_seed(seed);
    let mut rigs = cluster(NODES as u64 + 1, seed);
    let founder = rigs.pop().unwrap();
    let stream = founder.stream().unwrap();
    rigs.iter_mut().for_each(|rig| rig.start().unwrap());
    let mut stops = 0;
    for step in 0..STEPS {
        let node = rng.usize(..NODES);
        let [rig, other] = rigs.get_disjoint_mut([node, (node + 1) % NODES]).unwrap();
        match rng.u16(..1000) {
            0..3 => stream.borrow_mut().lose_tail(rng.usize(1..30)),
            3..6 => rig.cut_off(true),
            6..16 => rig.cut_off(false),
            16..19 => {
                rig.cut_power();
                rig.start().unwrap();
            }
            19..80 => {
                // Each client writes the one key, and does not wait to hear.
                let link = rig.dial(&clean(&format!("client-{step}")), Identity::Open);
                let set = json!({"key": "lock", "value": step}).to_string();
                rig.put_publish(link, message("$request/kv/set", &set, 0));
            }
            80..200 => _ = rig.step_connection(|count| rng.usize(..count)),
            200..300 => _ = rig.step_writer(),
            300..330 => {
                rigs.iter_mut().for_each(|rig| rig.skip(100));
                rigs[node].step_timers();
            }
            _ => {
                rig.step_engine_at_random(&mut rng);
                if rig.has_lost_its_past() {
                    stops += 1;
                    // The other node's snapshot may be of a lost past too.
                    replace_folder(rig, if rng.bool() { other } else { &founder }, seed);
                }
            }
        }
    }

    rigs.iter_mut().for_each(|rig| rig.cut_off(false));
    // A node that is ahead of the stream stops as well, once it has waited for a while.
    for rig in rigs
        .iter_mut()
        .filter_map(|rig| (!rig.is_in_step()).then_some(rig))
    {
        replace_folder(rig, &founder, seed);
    }
    advance_all(&mut rigs, 20_000);
    let set = rigs[0].request("kv/set", json!({"key": "lock", "value": "last"}));
    for rig in &mut rigs {
        let got = rig.request("kv/get", json!({"key": "lock"}));
        assert_eq!(
            (&got["value"], &got["version"]),
            (&json!("last"), &set["version"])
        );
    }
    (stops, stream.borrow().discarded)
}

fn replace_folder(rig: &mut Rig, source: &Rig, seed: u64) {
    rig.kill();
    rig.restore_from(source, seed);
    rig.start().unwrap();
}

#[test]
fn no_node_serves_on_a_past_that_the_stream_has_lost() {
    const USUAL_SEEDS: u64 = 12;
    let (mut stops, mut discarded) = (0, 0);
    let runs = for_each_seed(USUAL_SEEDS, |seed| {
        let counts = run(seed);
        (stops, discarded) = (stops + counts.0, discarded + counts.1);
    });
    println!("{runs} seeds: {stops} nodes stopped, and {discarded} entries were discarded");
    assert!((stops > 0 && discarded > 0) || runs < USUAL_SEEDS as usize);
}
