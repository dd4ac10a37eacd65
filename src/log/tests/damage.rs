//! A test for each row of the decision table in `docs/storage.md`.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use super::*;
use crate::log::format::{VERSION, preamble, u64_at};
use crate::log::recover::RESERVED_OFFSETS;

const FIRST: &str = "0000000001.log";
const SECOND: &str = "0000000002.log";
const HISTORY: u64 = 256 * KIB;

#[derive(Clone, Default)]
struct Lines(Arc<Mutex<Vec<u8>>>);

impl io::Write for Lines {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs `run`, and also returns what it logged.
fn logged<T>(run: impl FnOnce() -> T) -> (T, String) {
    // With only one subscriber, tracing caches its verdict for threads that have none.
    let _other = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    let lines = Lines::default();
    let writer = lines.clone();
    let subscriber = tracing_subscriber::fmt().with_writer(move || writer.clone());
    let result = tracing::subscriber::with_default(subscriber.finish(), run);
    (result, String::from_utf8(lines.0.lock().clone()).unwrap())
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    let has_all = |line: &str| parts.iter().all(|part| line.contains(part));
    assert!(text.lines().any(has_all), "no line has {parts:?}:\n{text}");
}

fn find(bytes: &[u8], part: &[u8]) -> usize {
    bytes.windows(part.len()).position(|it| it == part).unwrap()
}

fn flip(disk: &SimDisk, name: &str, part: &[u8]) {
    disk.edit(name, |bytes| {
        let at = find(bytes, part);
        bytes[at] ^= 0x40;
    });
}

/// Makes a log of 1,000 messages in four segments.
fn filled() -> Log {
    let mut log = Log::new(history_of(HISTORY));
    log.fill("t", 1000);
    assert_eq!(files_ending(&log.disk, ".log").len(), 4);
    log
}

fn all_but(end: Offset, lost: Range<Offset>) -> Vec<Offset> {
    (1..end).filter(|it| !lost.contains(it)).collect()
}

fn refusal(disk: &SimDisk) -> String {
    let before = disk.files();
    let error = Log::open(disk, history_of(HISTORY), START_MS).err();
    assert!(disk.files() == before, "the folder was changed");
    error.unwrap().to_string()
}

#[test]
fn a_torn_or_zeroed_tail_is_cut_off_and_its_offsets_are_not_reused() {
    let tears: [fn(&mut Vec<u8>, usize); 3] = [
        |bytes, at| bytes.truncate(at),
        |bytes, at| bytes[at..].fill(0),
        |bytes, at| bytes[at..].fill(0xa5),
    ];
    for tear in tears {
        let mut log = Log::new(history_of(HISTORY));
        log.fill("t", 30);
        let tear = |bytes: &mut Vec<u8>| {
            let at = find(bytes, &payload_of(25));
            tear(bytes, at);
        };
        let (mut log, said) = logged(|| log.crash(|disk| disk.edit(FIRST, tear)));
        assert_says(&said, &["WARN", FIRST, "unfinished write", ".damaged"]);
        assert_eq!(log.fill("t", 1).start, 21 + RESERVED_OFFSETS);
        let replay = log.replay("#", 1);
        assert_eq!((replay.messages.len(), replay.gaps), (21, vec![]));
        assert_eq!(log.verify().damage, []);
    }
}

#[test]
fn zeros_after_the_last_record_are_cut_off_in_silence() {
    let (log, said) = logged(|| filled().crash(|_| {}));
    assert_eq!(said, "");
    assert_eq!(log.replay("#", 1).messages.len(), 1000);
}

#[test]
fn a_payload_that_imitates_records_is_never_taken_for_them() {
    let mut log = Log::new(history_of(HISTORY));
    log.put("forged", b"yes");
    log.commit().unwrap();
    log.journal.delete(TABLE, b"forged");
    log.commit().unwrap();
    let copy = [b"start", &log.disk.files()[FIRST][..118]].concat();
    log.append(message("t", &copy));
    let log = log.restart(|disk| flip(disk, FIRST, b"start"));
    assert_eq!(log.rows, Rows::new());
}

#[test]
fn a_damaged_record_is_set_aside_and_the_rest_is_served() {
    for (name, offset) in [(FIRST, 55), ("0000000004.log", 985)] {
        let (log, said) = logged(|| filled().crash(|disk| flip(disk, name, &payload_of(offset))));
        let lost = offset - 4..offset + 6;
        let loss = format!("offsets {} to {} are lost", lost.start, lost.end - 1);
        assert_says(&said, &["ERROR", name, &loss]);
        let copies = files_ending(&log.disk, ".damaged");
        assert_eq!(copies.len(), 1);
        find(&log.disk.files()[&copies[0]], &payload_of(offset + 1));

        let replay = log.replay("t", 1);
        assert_eq!(replay.offsets(), all_but(1001, lost.clone()));
        assert_eq!(replay.gaps, [lost.end]);
        assert_eq!(log.replay("other", 1).gaps.len(), 1);
        assert_says(&log.verify().damage[0].to_string(), &[name, &loss]);
    }
}

#[test]
fn damage_to_the_last_commit_is_told_from_a_tear_once_its_sync_is_recorded() {
    let mut log = Log::new(history_of(HISTORY));
    log.fill("t", 20);
    log.writer.record_sync().unwrap();
    log.writer.sync().unwrap();
    let (log, said) = logged(|| log.crash(|disk| flip(disk, FIRST, &payload_of(20))));
    assert_says(&said, &["ERROR", FIRST, "offsets 11 to 20 are lost"]);
    assert_eq!(log.replay("#", 1).gaps.len(), 1);
}

#[test]
fn damage_that_appears_while_running_is_reported_once_by_the_read_that_meets_it() {
    let mut log = filled();
    log.checkpoint([]);
    let log = log.restart(|_| {});
    flip(&log.disk, FIRST, &payload_of(55));
    let ((replay, fetched), said) = logged(|| (log.replay("#", 1), log.fetch([5, 55, 65])));
    assert_eq!(said.lines().count(), 1);
    assert_says(&said, &[FIRST, "offsets 51 to 60 are lost", ".damaged"]);
    assert_eq!(replay.offsets(), all_but(1001, 51..61));
    assert_eq!((fetched.offsets(), fetched.gaps), (vec![5, 65], vec![65]));
}

#[test]
fn a_segment_that_is_missing_empty_zeroed_or_short_is_a_gap() {
    let faults: [fn(&SimDisk); 4] = [
        |disk| disk.remove(SECOND).unwrap(),
        |disk| disk.edit(SECOND, Vec::clear),
        |disk| disk.edit(SECOND, |bytes| bytes.fill(0)),
        |disk| disk.edit(SECOND, |bytes| bytes.truncate(64)),
    ];
    for (fault, is_checkpointed) in faults.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let mut log = filled();
        if is_checkpointed {
            log.checkpoint([]);
        }
        let (mut log, said) = logged(|| log.restart(fault));
        assert_says(&said, &["ERROR", SECOND, "321", "lost"]);
        log.checkpoint([]);
        let replay = log.restart(|_| {}).replay("t", 1);
        assert_eq!(replay.offsets(), all_but(1001, 321..641));
        assert_eq!(replay.gaps, [641]);
    }
}

#[test]
fn losing_the_newest_segment_reuses_no_offset() {
    let faults: [fn(&SimDisk); 2] = [
        |disk| disk.remove(SECOND).unwrap(),
        |disk| disk.edit(SECOND, Vec::clear),
    ];
    for fault in faults {
        let mut log = Log::new(history_of(HISTORY));
        log.fill("t", 10);
        let mut log = log.crash(|_| {});
        let seen = log.fill("t", 10);
        let (log, said) = logged(|| log.restart(fault));
        assert_says(&said, &["ERROR", SECOND, "lost"]);
        assert!(log.journal.next_offset() > seen.end + RESERVED_OFFSETS);
        let replay = log.replay("#", 1);
        assert_eq!((replay.messages.len(), replay.gaps.len()), (10, 1));
    }
}

#[test]
fn a_damaged_header_or_format_file_loses_nothing() {
    let mut log = filled();
    log.put("key", b"value");
    log.checkpoint([]);
    let state = files_ending(&log.disk, ".state").remove(0);
    let names = ["format", FIRST, "0000000004.log", &state];
    // This damages the version, which must not pass for a newer one.
    let meddle = |disk: &SimDisk| names.iter().for_each(|it| disk.edit(it, |it| it[8] = 9));
    let (log, said) = logged(|| log.restart(meddle));
    (names.iter()).for_each(|name| assert_says(&said, &["WARN", name, "header"]));
    assert_eq!(log.replay("#", 1).offsets(), all_but(1001, 0..0));
    assert_eq!((log.rows.len(), log.journal.next_offset()), (1, 1001));
}

#[test]
fn a_missing_or_damaged_index_is_rebuilt() {
    const INDEX: &str = "0000000002.index";
    let faults: [fn(&SimDisk); 4] = [
        |disk| disk.remove(INDEX).unwrap(),
        |disk| disk.edit(INDEX, Vec::clear),
        |disk| disk.edit(INDEX, |bytes| bytes[70] ^= 1),
        |disk| {
            disk.edit(INDEX, |bytes| {
                // The slices end where the header's last field says that the topics start.
                let slices_end = u64_at(bytes, 48) as usize;
                bytes[slices_end - 1] ^= 1;
            })
        },
    ];
    for fault in faults {
        let mut log = filled();
        log.checkpoint([]);
        let sound = log.disk.files()[INDEX].clone();
        let log = log.restart(fault);
        let is_there = log.disk.files().contains_key(INDEX);
        assert_eq!(log.verify().damage.len(), usize::from(is_there));
        assert_eq!(log.replay("t", 1).offsets(), all_but(1001, 0..0));
        assert_eq!(log.disk.files()[INDEX], sound);
    }
}

#[test]
fn a_damaged_table_of_topics_is_found_by_a_check() {
    let mut log = filled();
    log.checkpoint([]);
    let flip_last = |bytes: &mut Vec<u8>| *bytes.last_mut().unwrap() ^= 1;
    let log = log.restart(|disk| disk.edit("0000000002.index", flip_last));
    assert_eq!(log.verify().damage.len(), 1);
}

#[test]
fn damaged_rows_are_reported_and_the_next_checkpoint_leaves_the_file_behind() {
    let faults: [fn(&SimDisk, &str); 3] = [
        |disk, name| flip(disk, name, b"key 0500"),
        |disk, name| disk.edit(name, |bytes| bytes[..512].fill(0)),
        |disk, name| disk.edit(name, |bytes| bytes.truncate(bytes.len() - 2000)),
    ];
    for fault in faults {
        let mut log = Log::new(history_of(8 * MIB));
        (0..1000).for_each(|key| log.put(&format!("key {key:04}"), &[1; 100]));
        log.checkpoint([]);
        let state = files_ending(&log.disk, ".state").remove(0);
        let (mut log, said) = logged(|| log.crash(|disk| fault(disk, &state)));
        assert_says(&said, &["ERROR", &state, "keys are lost", ".damaged"]);
        let rows = log.rows.clone();
        assert!((800..1000).contains(&rows.len()));
        assert!(rows.values().all(|value| *value == [1; 100]));

        log.idle(Duration::from_secs(10), []);
        let (log, said) = logged(|| log.restart(|_| {}));
        assert_eq!((log.rows, said), (rows, String::new()));
    }
}

/// Makes a log with two state files, of which the older has "old" and the newer "new".
fn with_two_checkpoints() -> (Log, Vec<String>) {
    let mut log = Log::new(history_of(8 * MIB));
    log.put("old", &[1; 50_000]);
    log.checkpoint([]);
    log.put("new", b"");
    log.checkpoint([]);
    let names = files_ending(&log.disk, ".state");
    assert_eq!(names.len(), 2);
    (log, names)
}

#[test]
fn an_unusable_newest_checkpoint_is_made_up_for_by_the_log() {
    let (log, names) = with_two_checkpoints();
    let (log, said) = logged(|| log.crash(|disk| disk.edit(&names[1], |bytes| bytes.fill(0))));
    assert_says(&said, &["ERROR", &names[1], ".damaged"]);
    assert_eq!(log.rows.len(), 2);
}

#[test]
fn a_missing_older_checkpoint_is_reported() {
    let (log, names) = with_two_checkpoints();
    let (mut log, said) = logged(|| log.crash(|disk| disk.remove(&names[0]).unwrap()));
    assert_says(&said, &["ERROR", &names[0], "missing", "lost"]);
    assert_eq!(Vec::from_iter(log.rows.keys()), [b"new"]);
    log.checkpoint([]);
    assert_eq!(log.verify().damage, []);
}

#[test]
fn a_missing_only_checkpoint_is_reported_once_the_log_no_longer_has_its_rows() {
    let mut log = Log::new(history_of(HISTORY));
    log.fill("t", 20);
    log.put("key", &[0; 40_000]);
    assert_eq!(log.checkpoint([]).segments_rewritten, 1);
    let state = files_ending(&log.disk, ".state").remove(0);
    let (log, said) = logged(|| log.crash(|disk| disk.remove(&state).unwrap()));
    assert_says(&said, &["ERROR", &state, "missing"]);
    assert_eq!(log.replay("#", 1).messages.len(), 20);
}

#[test]
fn no_damage_to_any_file_stops_a_start_or_yields_a_wrong_message() {
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut log = Log::new(history_of(32 * KIB));
        for round in 0..6 {
            log.fill("t", 70);
            log.put("key", &[round]);
            log.checkpoint([3, 90]);
        }
        let seen = log.fill("t", 70);
        let mut log = log.restart(|disk| {
            let names = disk.list().unwrap();
            for _ in 0..rng.usize(1..4) {
                disk.edit(&names[rng.usize(..names.len())], |bytes| {
                    let (start, end) = (rng.usize(..=bytes.len()), rng.usize(..=bytes.len()));
                    match rng.u8(..3) {
                        0 => bytes.truncate(start / 2),
                        1 => bytes[..end].fill(0),
                        _ => rng.fill(&mut bytes[start.min(end)..end]),
                    }
                });
            }
        });
        assert!(log.fill("t", 1).start >= seen.end, "seed {seed}");
        for replay in [log.replay("t", 1), log.fetch([3, 90])] {
            let is_right = |(at, it): (&Offset, &Vec<u8>)| *it == payload_of(*at);
            assert!(replay.messages.iter().all(is_right), "seed {seed}");
        }
        log.checkpoint([3, 90]);
        log.crash(|_| {}).replay("#", 1);
    }
}

#[test]
fn a_newer_format_is_refused_untouched() {
    for name in ["format", SECOND] {
        let disk = filled().disk;
        let newer = preamble(VERSION + 1);
        disk.edit(name, |bytes| bytes[..newer.len()].copy_from_slice(&newer));
        assert_says(&refusal(&disk), &[name, "format 2", "run the newer"]);
    }
}

#[test]
fn files_of_two_folders_are_refused_untouched() {
    let (disk, other) = (filled().disk, SimDisk::new(2));
    Log::open(&other, history_of(HISTORY), START_MS).unwrap();
    disk.edit(FIRST, |bytes| *bytes = other.files()[FIRST].clone());
    assert_says(&refusal(&disk), &[FIRST, "different data folders"]);
}

#[test]
fn a_read_error_is_never_taken_for_damage() {
    let log = filled();
    log.disk.fail_reads(SECOND);
    assert!(log.reader.read(&scan("#", 400, 1)).is_err());
    assert_says(&refusal(&log.disk), &[SECOND, "a bad sector", "ddrescue"]);
}

#[test]
fn a_row_that_its_owner_cannot_read_stops_the_start() {
    let opened = open(filled().disk.disk(), history_of(HISTORY), 0, |_| {
        Err(Malformed)
    });
    assert_says(&opened.err().unwrap().to_string(), &[FIRST, "cannot read"]);
}

#[test]
fn a_nearly_full_disk_is_full_until_there_is_room() {
    let mut log = filled();
    assert_eq!(log.writer.space(), Space::Enough);
    log.disk.set_capacity(log.disk.used() + 10 * KIB);
    log.writer.tick(log.now).unwrap();
    // Writes wait for history to make room, but not for ever.
    for _ in 0..5 {
        assert_eq!(log.writer.space(), Space::Reclaiming);
        log.writer.tick(log.now).unwrap();
    }
    assert_eq!(log.writer.space(), Space::Full);
    log.put("acknowledgements", b"go on");
    log.checkpoint([]);
    log.disk.set_capacity(MIB);
    assert_eq!(log.writer.space(), Space::Enough);
}

#[test]
fn a_disk_that_fills_at_once_spends_the_reserve_and_then_takes_retries() {
    let mut log = filled();
    log.disk.set_capacity(log.disk.used());
    log.fill("t", 80);
    assert_eq!(log.writer.space(), Space::Reclaiming);

    for _ in 0..100 {
        log.append(message("t", &[1; 1000]));
    }
    let mut batch = log.journal.seal().unwrap();
    for _ in 0..2 {
        assert!(log.writer.write(&mut batch).unwrap_err().is_full());
        log.disk.set_capacity(log.disk.used() + 20 * KIB);
    }
    log.disk.set_capacity(MIB);
    log.writer.write(&mut batch).unwrap();
    log.writer.sync().unwrap();
    assert_eq!(log.writer.space(), Space::Enough);
    assert_eq!(log.crash(|_| {}).replayed, all_but(1181, 0..0));
}

#[test]
fn after_a_failed_sync_nothing_more_succeeds() {
    let mut log = filled();
    log.disk.fail_next_sync();
    log.put("key", b"value");
    let error = log.commit().unwrap_err();
    assert!(!error.is_full());
    assert_says(&error.to_string(), &["0000000004.log", "check the disk"]);
    assert!(log.writer.sync().is_err());
    log.put("key", b"value");
    assert!(log.write().is_err());

    // The next start sees pages that never reached the disk, and must not build on them.
    log.disk.restart_process();
    let log = Log::open(&log.disk, log.options, log.now).unwrap();
    assert_eq!(log.rows.len(), 1);
    assert_eq!(log.crash(|_| {}).rows.len(), 1);
}
