use std::collections::BTreeMap;

use super::*;
use crate::mqtt::QoS;

fn drain(mut backlog: Backlog) -> VecDeque<(Offset, DeliveryOptions)> {
    std::iter::from_fn(|| {
        let (offset, options) = backlog.front()?;
        let entry = (offset, options.clone());
        backlog.pop();
        Some(entry)
    })
    .collect()
}

#[test]
fn behaves_as_a_plain_queue_also_across_storage() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut backlog, mut model) = (Backlog::default(), VecDeque::new());
        let mut stored = BTreeMap::new();
        let mut store = |backlog: &mut Backlog| {
            backlog.store(|id, chunk| match chunk {
                Some(chunk) => drop(stored.insert(id, chunk.to_vec())),
                None => drop(stored.remove(&id)),
            });
        };
        let (mut offset, pops) = (0_u64, rng.u8(10..60));
        for _ in 0..3000 {
            match rng.u8(..100) {
                0 => store(&mut backlog),
                1 => {
                    let mut ends =
                        [(); 4].map(|()| offset.saturating_sub(rng.u64(..1 << (seed % 20))) + 1);
                    ends.sort_unstable();
                    let ranges = [ends[0]..ends[1], ends[2]..ends[3]];
                    backlog.remove(&ranges);
                    model.retain(|(offset, _)| !ranges.iter().any(|it| it.contains(offset)));
                }
                roll if roll < pops => {
                    let front = backlog.front().map(|(at, options)| (at, options.clone()));
                    assert_eq!(front, model.pop_front(), "seed {seed}");
                    backlog.pop();
                }
                _ => {
                    offset += if rng.bool() { 1 } else { rng.u64(1..500) };
                    let options = DeliveryOptions {
                        qos: QoS::AtLeastOnce,
                        retain: rng.u8(..10) == 0,
                        ids: (0..rng.u32(..40) / 12).collect(),
                    };
                    backlog.push(offset, 1, &options);
                    model.push_back((offset, options));
                }
            }
            assert_eq!(backlog.len(), model.len() as u64, "seed {seed}");
        }
        let offsets = model.iter().map(|(offset, _)| *offset);
        assert!(backlog.ranges().flatten().eq(offsets), "seed {seed}");

        let later = model
            .iter()
            .map(|(offset, _)| *offset)
            .filter(|&it| it >= offset / 2);
        assert!(backlog.offsets_from(offset / 2).eq(later), "seed {seed}");
        for end in [0, offset, rng.u64(..=offset), rng.u64(offset / 2..=offset)] {
            let last = model.iter().map(|it| it.0).rfind(|&it| it <= end);
            assert_eq!(backlog.last_through(end), last, "seed {seed}");
        }
        store(&mut backlog);
        assert!(backlog.stored_chunks().eq(stored.keys().copied()));
        let mut restored = Backlog::default();
        restored.discard_below(model.front().map_or(offset + 1, |(offset, _)| *offset));
        for (id, chunk) in stored.range(MEAN_SIZE + 1..) {
            restored.restore(*id, chunk).unwrap();
        }
        assert_eq!(drain(restored), model, "seed {seed}");
        assert_eq!(drain(backlog), model, "seed {seed}");
    }
}

#[test]
fn consecutive_offsets_take_a_few_bytes() {
    let mut backlog = Backlog::default();
    for offset in 1..=100_000 {
        backlog.push(offset, 1, &DeliveryOptions::default());
    }
    let mut bytes = 0;
    backlog.store(|_, chunk| bytes += chunk.unwrap().len());
    assert_eq!(bytes, 4 + 1, "one run, and the mean size");
}

#[test]
fn offsets_can_be_put_in_anywhere_also_across_storage() {
    for seed in 0..8 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut backlog, mut model) = (Backlog::default(), std::collections::BTreeSet::new());
        let (mut stored, mut head) = (BTreeMap::new(), 1);
        for _ in 0..20 {
            for _ in 0..rng.u32(..600) {
                head += rng.u64(..4);
                backlog.push(head, 1, &DeliveryOptions::default());
                model.insert(head);
                head += 1;
            }
            let (mut ranges, mut next) = (Vec::new(), rng.u64(1..=head));
            while ranges.len() < seed as usize * 150 && next + 3 < head {
                ranges.push(next..next + rng.u64(1..3));
                next += rng.u64(3..9);
            }
            backlog.insert(&ranges, 0);
            model.extend(ranges.into_iter().flatten());
            if rng.bool() {
                let next = rng.u64(..=head);
                backlog.discard_below(next);
                model = model.split_off(&next);
            }
            assert!(
                backlog.ranges().flatten().eq(model.iter().copied()),
                "seed {seed}"
            );
            assert_eq!(backlog.len(), model.len() as u64, "seed {seed}");
            if rng.bool() {
                backlog.store(|id, chunk| match chunk {
                    Some(chunk) => drop(stored.insert(id, chunk.to_vec())),
                    None => drop(stored.remove(&id)),
                });
                let mut restored = Backlog::default();
                restored.discard_below(backlog.start(head));
                for (id, chunk) in stored.range(MEAN_SIZE + 1..) {
                    restored.restore(*id, chunk).unwrap();
                }
                assert!(
                    restored.ranges().flatten().eq(model.iter().copied()),
                    "seed {seed}"
                );
            }
        }
    }
}
