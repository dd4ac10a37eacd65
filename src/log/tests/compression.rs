//! Compressing finished segments: how much it saves, when it is done, and what damage then costs.

use super::*;

const MINUTE: Duration = Duration::from_secs(60);

impl Log {
    /// Compresses all that is due, and returns how many segments were tried and how many replaced.
    pub(super) fn compress(&mut self) -> (usize, usize) {
        let (mut tried, mut replaced) = (0, 0);
        while let Some(mut compression) = self.compactor.next_compression().unwrap() {
            compression.run();
            tried += 1;
            replaced += usize::from(self.compactor.finish_compression(compression).unwrap());
        }
        (tried, replaced)
    }

    /// Ends the segment by a restart, and lets a checkpoint and a calm minute pass.
    fn at_rest(self) -> Self {
        let mut log = self.restart(|_| {});
        log.checkpoint([]);
        log.idle(MINUTE, []);
        log
    }

    /// Commits readings, `per_record` in each millisecond, and returns the size of the messages.
    fn telemetry(&mut self, count: usize, per_record: usize) -> u64 {
        let (mut rng, mut size) = (fastrand::Rng::with_seed(1), 0);
        for i in 0..count {
            self.now += u64::from(i % per_record == 0) * rng.u64(1..400);
            let (id, temperature) = (rng.u32(..50), f64::from(rng.u32(1800..2700)) / 100.0);
            let payload = format!(
                r#"{{"ts":{},"device":"sensor-{id}","temperature":{temperature},"humidity":{},"linkquality":{},"state":"ON"}}"#,
                self.now,
                rng.u32(..100),
                rng.u8(..),
            );
            let topic = format!("site/hall/sensor-{id}");
            size += (topic.len() + payload.len()) as u64;
            self.append(message(&topic, payload.as_bytes()));
        }
        self.commit().unwrap();
        size
    }

    fn times(&self) -> Vec<Option<u64>> {
        let offsets = (1..4000).step_by(97);
        offsets.map(|it| self.reader.time_of(it).unwrap()).collect()
    }
}

fn size_of_first(log: &Log) -> u64 {
    log.disk.open("0000000001.log").unwrap().size().unwrap()
}

#[test]
fn telemetry_shrinks_sixfold_once_and_reads_as_before() {
    for per_record in [1, 100] {
        let mut log = Log::new(history_of(64 * MIB));
        let size = log.telemetry(4000, per_record);
        let mut log = log.at_rest();
        let read = |log: &Log| {
            let some = log.fetch((1..4000).step_by(331));
            (
                log.replay("#", 1),
                log.replay("+/+/sensor-7", 1),
                some,
                log.times(),
            )
        };
        let (before, time) = (read(&log), log.reader.time_of(2001).unwrap().unwrap());
        let usage = log.reader.usage().history_bytes;

        assert_eq!(log.compress(), (1, 1));
        assert!(
            size_of_first(&log) <= size / 6,
            "{} of {size}",
            size_of_first(&log)
        );
        assert!(log.reader.usage().history_bytes < usage / 4);
        assert!(read(&log) == before);
        assert_eq!(log.reader.offset_at(time, 1).unwrap(), 2001);

        let mut log = log.crash(|disk| disk.remove("0000000001.index").unwrap());
        assert!(read(&log) == before);
        log.idle(MINUTE, []);
        assert_eq!(log.compress(), (0, 0));
        assert_eq!((log.verify().messages, log.verify().damage), (4000, vec![]));
    }
}

#[test]
fn what_does_not_shrink_is_sampled_once_and_left() {
    let (mut log, mut noise) = (Log::new(history_of(64 * MIB)), [0; 16 * 1024]);
    for seed in 0..100 {
        fastrand::Rng::with_seed(seed).fill(&mut noise);
        log.append(message("camera", &noise));
    }
    let mut log = log.at_rest();
    let size = size_of_first(&log);
    assert_eq!(log.compress(), (1, 0));
    log.checkpoint([]);
    let mut log = log.at_rest();
    assert_eq!((log.compress(), size_of_first(&log)), ((0, 0), size));
}

#[test]
fn during_a_flood_only_segments_that_have_lasted_are_compressed() {
    let mut log = Log::new(history_of(64 * MIB)).at_rest();
    // LZ4 cannot shrink random digits on their way in, and zstd can.
    let mut rng = fastrand::Rng::with_seed(1);
    let digits = Vec::from_iter((0..100_000).map(|_| rng.u8(b'0'..=b'9')));
    for _ in 0..100 {
        log.append(message("flood", &digits));
    }
    log.commit().unwrap();
    log.checkpoint([]);
    assert_eq!(log.compress(), (0, 0));
    log.idle(MINUTE, []);
    assert_eq!(log.compress(), (1, 1));
}

#[test]
fn a_compression_gives_way_to_the_removal_of_its_segment() {
    let mut log = Log::new(history_of(64 * MIB));
    log.telemetry(500, 1);
    let mut log = log.at_rest();
    let mut compression = log.compactor.next_compression().unwrap().unwrap();
    compression.run();
    log.trim_to(400);
    log.idle(8 * DAY, [5]);
    assert!(files_ending(&log.disk, ".tmp").is_empty());
    assert!(!log.compactor.finish_compression(compression).unwrap());
    assert_eq!(log.fetch([4, 5]).offsets(), [5]);
}

#[test]
fn rows_after_an_earlier_checkpoint_survive_the_loss_of_the_newest_state_file() {
    let mut log = Log::new(history_of(64 * MIB));
    log.telemetry(2000, 1);
    log.put("large", &[0; 100_000]);
    log.checkpoint([]);
    log.put("later", b"kept");
    let mut log = log.at_rest();
    log.compress();
    let log = log.restart(|disk| {
        let names = disk.files().into_keys();
        let states = Vec::from_iter(names.filter(|it| it.ends_with(".state")));
        assert_eq!(states.len(), 2);
        disk.remove(&states[1]).unwrap();
    });
    assert_eq!(log.rows.len(), 2);
}

#[test]
fn damage_costs_one_block_and_is_reported_as_a_gap() {
    let mut log = Log::new(history_of(64 * MIB));
    log.telemetry(2000, 1);
    let mut log = log.at_rest();
    let whole = log.replay("#", 1);
    log.compress();
    log.checkpoint([]);
    let middle = size_of_first(&log) / 2;
    let log = log.restart(|disk| {
        let file = disk.open("0000000001.log").unwrap();
        file.write_at(b"damage", middle).unwrap();
    });
    let replay = log.replay("#", 1);
    assert!((1..300).contains(&(2000 - replay.messages.len())));
    assert!(
        replay
            .messages
            .iter()
            .all(|(offset, it)| whole.messages[offset] == *it)
    );
    assert!(matches!(replay.gaps[..], [after] if !replay.messages.contains_key(&(after - 1))));
    assert_eq!(log.verify().damage.len(), 1);
    assert_eq!(files_ending(&log.disk, ".damaged").len(), 1);
}

#[test]
fn rows_are_recovered_from_a_compressed_segment_if_the_state_is_lost() {
    let mut log = Log::new(history_of(64 * MIB));
    log.put("key", b"value");
    log.telemetry(500, 1);
    let mut log = log.at_rest();
    assert_eq!(log.compress(), (1, 1));
    let log = log.restart(|disk| {
        (files_ending(disk, ".state").iter()).for_each(|it| disk.remove(it).unwrap());
    });
    assert_eq!(log.rows[&b"key"[..]], b"value");
}

#[test]
fn a_segment_that_cannot_be_read_is_left_and_stops_nothing() {
    let mut log = Log::new(history_of(64 * MIB));
    log.telemetry(500, 1);
    let mut log = log.at_rest();
    log.disk.fail_reads("0000000001.log");
    assert_eq!([log.compress(), log.compress()], [(1, 0), (0, 0)]);
    log.budgets = Budgets::new(&super::budgets::camera(MIB)).into();
    log.idle(8 * DAY, []);
    assert_eq!(log.journal.history_start(), 501);
}
