//! What the disk holds follows history's limits, what is owed, and what changed.

use super::*;

const SECOND: Duration = Duration::from_secs(1);
const HISTORY: u64 = 256 * KIB;

fn owed_only<'a>(topic: &'a str, payload: &'a [u8]) -> Message<'a> {
    Message {
        in_history: false,
        owed: true,
        ..message(topic, payload)
    }
}

fn flood(log: &mut Log, pinned: &[Offset]) {
    for _ in 0..60 {
        log.fill("flood", 100);
        log.idle(SECOND, pinned.iter().copied());
    }
}

#[test]
fn a_flood_stays_close_to_the_size_limit_and_a_passed_reader_is_told() {
    let mut log = Log::new(history_of(HISTORY));
    flood(&mut log, &[]);
    assert!((HISTORY * 3 / 4..HISTORY * 9 / 8).contains(&log.disk.used()));
    assert!((HISTORY * 3 / 4..=HISTORY).contains(&log.reader.usage().history_bytes));

    let (start_offset, head) = (log.journal.history_start(), log.journal.next_offset());
    let log = log.crash(|_| {});
    let replay = log.replay("#", start_offset - 1);
    assert_eq!(replay.offsets(), Vec::from_iter(start_offset..head));
    assert_eq!(replay.gaps, [start_offset]);
    assert!(log.replay("#", start_offset).gaps.is_empty());
    assert_eq!(log.reader.offset_at(0, start_offset).unwrap(), start_offset);
    assert_eq!(
        log.newest("#", usize::MAX, start_offset..head),
        Vec::from_iter(start_offset..head)
    );
}

#[test]
fn a_quiet_log_drops_old_history_and_then_rests() {
    let mut log = Log::new(history_of(HISTORY));
    let old = log.fill("t", 10);
    log.idle(4 * DAY, []);
    let new = log.fill("t", 10);
    log.idle(2 * DAY, []);
    assert_eq!(log.replay("#", 1).messages.len(), 20);
    log.idle(2 * DAY, []);
    assert_eq!(log.journal.history_start(), old.end);
    log.idle(4 * DAY, []);
    assert_eq!(log.journal.history_start(), new.end);
    assert_eq!(files_ending(&log.disk, ".log").len(), 1);

    log.idle(DAY, []);
    let written = log.disk.bytes_written();
    (0..20).for_each(|_| log.idle(DAY, []));
    assert_eq!(log.disk.bytes_written(), written);
}

#[test]
fn owed_messages_outlive_history_without_pinning_their_segments() {
    let mut log = Log::new(history_of(HISTORY));
    let owed: Vec<_> = (1..3000).step_by(20).collect();
    flood(&mut log, &owed);
    assert!(log.journal.history_start() > 3000);
    assert!(log.disk.used() < HISTORY * 9 / 8 + 300 * owed.len() as u64);

    let mut log = log.crash(|_| {});
    let fetched = log.fetch(owed.iter().copied());
    assert_eq!(fetched.offsets(), owed);
    assert!(
        fetched
            .messages
            .iter()
            .all(|(at, it)| *it == payload_of(*at))
    );
    assert_eq!(log.replay("#", 1).gaps, [log.journal.history_start()]);

    let fewer = &owed[..5];
    let stats = log.checkpoint(fewer.iter().copied());
    assert!(stats.segments_removed > 0 && stats.segments_rewritten == 1);
    let fetched = log.fetch([1, 2, 21, 101]);
    assert_eq!(fetched.offsets(), [1, 21]);
    assert_eq!(fetched.gaps, [21, 102]);
    assert_eq!(log.checkpoint(fewer.iter().copied()).segments_rewritten, 0);
}

#[test]
fn a_session_that_is_owed_a_little_of_every_segment_leaves_few_files() {
    let mut log = Log::new(history_of(64 * KIB));
    let mut owed = Vec::new();
    for _ in 0..200 {
        owed.push(log.fill("rare", 1).start);
        log.append(message("flood", &[0; 9000]));
        log.commit().unwrap();
        log.idle(SECOND, owed.clone());
    }
    assert!(files_ending(&log.disk, ".log").len() < 40);
    let log = log.crash(|_| {});
    assert_eq!(log.fetch(owed.clone()).offsets(), owed);
    assert_eq!(log.verify().damage, []);
}

#[test]
fn state_files_stay_few_when_the_list_of_segments_is_most_of_each() {
    let mut log = Log::new(history_of(8 * KIB));
    for _ in 0..600 {
        log.append(owed_only("t", &[0; 1100]));
        log.commit().unwrap();
    }
    for _ in 0..6 {
        log.checkpoint(1..=600);
    }
    assert_eq!(files_ending(&log.disk, ".state").len(), 1);
}

#[test]
fn backlogs_outside_history_evict_nothing_and_are_freed_once_acknowledged() {
    let mut log = Log::new(history_of(HISTORY));
    let (mut history, mut owed) = (Vec::new(), Vec::new());
    for _ in 0..100 {
        history.extend(log.fill("kept", 1));
        owed.push(log.append(owed_only("excluded", &[0; 8000])));
        log.idle(SECOND, owed.clone());
    }
    assert_eq!(log.fetch(owed.clone()).offsets(), owed);
    log.put("acknowledged", b"all");
    log.commit().unwrap();
    log.idle(10 * SECOND, []);
    assert!(log.disk.used() < HISTORY / 2);
    let replay = log.crash(|_| {}).replay("#", 1);
    assert_eq!((replay.offsets(), replay.gaps), (history, vec![]));
}

#[test]
fn many_small_owed_messages_do_not_pin_a_few_large_ones() {
    let mut log = Log::new(history_of(HISTORY));
    let mut owed = Vec::new();
    for _ in 0..50 {
        owed.extend(log.fill("stalled", 5));
        log.append(owed_only("consumed", &[0; 20_000]));
        log.idle(SECOND, owed.clone());
    }
    assert!(log.disk.used() < HISTORY, "{}", log.disk.used());
}

#[test]
fn history_yields_to_max_size_before_anything_is_refused_and_what_is_owed_stays() {
    let mut log = Log::new(Options {
        max_size: Some(HISTORY),
        ..history_of(1024 * MIB)
    });
    for _ in 0..100 {
        log.fill("t", 100);
        assert_eq!(log.writer.space(), Space::Enough);
        log.idle(SECOND, []);
    }
    assert!(log.reader.usage().history_bytes > HISTORY / 2);

    let (mut owed, mut spaces) = (Vec::new(), Vec::new());
    while spaces.last() != Some(&Space::Full) {
        owed.push(log.append(owed_only("t", &[0; 2000])));
        log.commit().unwrap();
        log.idle(SECOND, owed.clone());
        spaces.push(log.writer.space());
    }
    spaces.dedup();
    assert_eq!(spaces, [Space::Enough, Space::Tight, Space::Full]);
    assert!((HISTORY..HISTORY * 9 / 8).contains(&log.disk.used()));
    assert_eq!(log.reader.usage().history_bytes, 0);
    assert_eq!(log.fetch(owed.clone()).offsets(), owed);

    log.put("acknowledged", b"all");
    log.commit().unwrap();
    log.idle(SECOND, []);
    assert_eq!(log.writer.space(), Space::Enough);
}

#[test]
fn a_disk_smaller_than_a_segment_recovers_once_its_backlog_is_acknowledged() {
    let disk = SimDisk::new(1);
    disk.set_capacity(4 * MIB);
    let mut log = Log::open(&disk, history_of(1024 * MIB), START_MS).unwrap();
    let mut owed = Vec::new();
    while log.writer.space() == Space::Enough {
        owed.push(log.append(owed_only("t", &[0; 50_000])));
        log.commit().unwrap();
        log.idle(SECOND, owed.clone());
    }
    assert!(owed.len() > 50);
    log.put("acknowledged", b"all");
    log.commit().unwrap();
    log.idle(SECOND, []);
    assert_eq!(log.writer.space(), Space::Enough);
}

#[test]
fn deleting_rows_makes_room_under_max_size() {
    let mut log = Log::new(Options {
        max_size: Some(HISTORY),
        ..history_of(HISTORY)
    });
    (0..30).for_each(|key| log.put(&key.to_string(), &[0; 10_000]));
    log.checkpoint([]);
    assert_eq!(log.writer.space(), Space::Full);
    (0..20).for_each(|key| log.journal.delete(TABLE, key.to_string().as_bytes()));
    log.commit().unwrap();
    log.idle(SECOND, []);
    assert_eq!(log.writer.space(), Space::Enough);
    assert_eq!(log.crash(|_| {}).rows.len(), 10);
}

#[test]
fn a_checkpoint_costs_what_changed_and_a_start_replays_only_what_followed() {
    let mut log = Log::new(history_of(8 * MIB));
    (0..10_000).for_each(|key| log.put(&format!("{key:05}"), &[0; 200]));
    log.fill("t", 10);
    let whole = log.checkpoint([]).state_bytes_written;
    let mut written = 0;
    for round in 0..40 {
        (0..10).for_each(|key| log.put(&format!("{:05}", round * 10 + key), &[1; 200]));
        written += log.checkpoint([]).state_bytes_written;
        assert!(files_ending(&log.disk, ".state").len() <= 4);
    }
    assert!(written < whole / 3, "{written} of {whole}");

    let later = log.fill("t", 3);
    let log = log.crash(|_| {});
    assert_eq!(log.replayed, Vec::from_iter(later));
    assert_eq!(log.rows.len(), 10_000);
    let changed = log.rows.values().take_while(|value| value[0] == 1);
    assert_eq!(changed.count(), 400);
}
