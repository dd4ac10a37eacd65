//! What budgets cost the disk. What they show to clients is tested on the core.

use super::*;
use crate::config::{History, HistoryRule};

pub(super) fn camera(max_size: u64) -> History {
    let rule = HistoryRule {
        topics: vec!["camera/#".into()],
        max_size: Some(max_size),
        max_age: None,
    };
    History {
        max_size: 512 * KIB,
        rules: vec![rule],
        ..History::default()
    }
}

fn with_camera(max_size: u64) -> Log {
    let mut log = Log::new(history_of(512 * KIB));
    log.budgets = Budgets::new(&camera(max_size)).into();
    log.trim();
    log
}

/// Fills a segment of 64 KiB with frames, beside one reading.
fn flood(log: &mut Log) -> (Offset, CheckpointStats) {
    let reading = log.fill("sensor", 1).start;
    for _ in 0..4 {
        let mut frame = [0; 17_000];
        fastrand::Rng::with_seed(reading).fill(&mut frame);
        log.append(message("camera/door", &frame));
    }
    log.commit().unwrap();
    (reading, log.checkpoint([]))
}

#[test]
fn a_flood_keeps_to_its_budget_and_what_stays_is_rewritten_a_few_times() {
    let (mut log, mut readings, mut rewritten) = (with_camera(256 * KIB), Vec::new(), 0);
    for _ in 0..150 {
        let (reading, stats) = flood(&mut log);
        readings.push(reading);
        rewritten += stats.segments_rewritten;
        assert!(log.reader.usage().total_bytes < 512 * KIB);
    }
    let replay = log.replay("sensor", 1);
    assert_eq!((replay.offsets(), replay.gaps), (readings, vec![]));
    let camera = log.replay("camera/#", 1);
    assert!((10..=16).contains(&camera.messages.len()) && camera.gaps.len() == 1);
    // Each segment is rewritten once, and then joined with seven others.
    assert!((140..190).contains(&rewritten), "{rewritten}");
    assert!(files_ending(&log.disk, ".log").len() < 30);
    assert_eq!(log.verify().damage, []);
}

#[test]
fn what_is_owed_outlasts_its_budget_until_it_is_acknowledged() {
    let mut log = with_camera(128 * KIB);
    let reading = log.fill("sensor", 1).start;
    let owed = log.fill("camera/door", 500);
    for _ in 0..4 {
        log.fill("camera/door", 600);
        log.checkpoint(owed.clone());
    }
    assert!(log.journal.trimmed().hides(owed.end, "camera/door"));
    assert_eq!(
        log.fetch(owed.clone()).offsets(),
        Vec::from_iter(owed.clone())
    );
    log.checkpoint([]);
    let query = Query::Offsets {
        offsets: vec![owed.start],
        max_bytes: 0,
    };
    assert!(log.reader.read(&query).unwrap().lost());
    assert_eq!(log.replay("sensor", 1).offsets(), [reading]);
}
