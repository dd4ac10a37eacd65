//! What reaches the disk, how, and at what cost.

use super::*;

/// One disk without direct I/O, and one for each size of sector.
fn logs() -> impl Iterator<Item = Log> {
    (0..3).map(|seed| Log::open(&SimDisk::new(seed), history_of(8 * MIB), START_MS).unwrap())
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

fn text() -> Vec<u8> {
    br#"{"temperature":21.5,"state":"ON"}"#.repeat(30)
}

impl Log {
    /// Spools one batch of equal messages, and returns by how much the log has grown.
    fn spool(&mut self, payload: &[u8], count: usize) -> u64 {
        let before = self.reader.usage().total_bytes;
        (0..count).for_each(|_| _ = self.append(message("t", payload)));
        let mut batch = self.journal.seal().unwrap();
        self.writer.spool(&mut batch).unwrap();
        self.journal.written(batch);
        self.reader.usage().total_bytes - before
    }

    /// The payloads that a reader finds without the journal.
    fn stored(&self) -> Vec<Vec<u8>> {
        let (mut replay, mut from) = (Replay::default(), 1);
        while let found = self.reader.read(&scan("#", from, 100)).unwrap()
            && found.peek().is_some()
        {
            from = found.next();
            replay.add(found);
        }
        assert_eq!(replay.gaps, [0; 0]);
        replay.messages.into_values().collect()
    }
}

#[test]
fn readers_find_records_that_are_partly_in_the_file_and_partly_in_the_spool() {
    for mut log in logs() {
        let payloads = [10, 5000, 70_000, 600_000, 1, 4096].map(noise);
        for (count, payload) in (1..).zip(&payloads) {
            log.spool(payload, 1);
            assert!(log.stored() == payloads[..count]);
            log.writer.flush_behind();
            log.flusher.step().unwrap();
            assert!(log.stored() == payloads[..count]);
        }
        let in_file = log.disk.files()["0000000001.log"].len();
        assert!((5000..600_000).contains(&in_file), "{in_file}");
        log.writer.sync().unwrap();
        assert!(log.crash(|_| {}).stored() == payloads);
    }
}

#[test]
fn a_page_that_was_cached_before_a_direct_write_is_not_taken_for_damage() {
    for then_rolls in [false, true] {
        let mut log = Log::new(history_of(8 * MIB));
        log.fill("t", 10);
        log.disk.freeze_cache("0000000001.log");
        log.fill("t", 10);
        if then_rolls {
            log.writer.tick(log.now + DAY.as_millis() as u64).unwrap();
        }
        assert_eq!(log.stored().len(), 20);
    }
}

#[test]
fn a_start_does_not_take_such_a_page_for_a_torn_write() {
    let mut log = Log::new(history_of(8 * MIB));
    log.fill("t", 10);
    log.disk.freeze_cache("0000000001.log");
    log.fill("t", 10);
    log.disk.restart_process();
    let log = Log::open(&log.disk, log.options, log.now).unwrap();
    assert_eq!(log.stored().len(), 20);
}

#[test]
fn a_stream_is_synced_as_it_goes() {
    let payload = noise(MIB as usize);
    for seed in 0..3 {
        let mut log = Log::open(&SimDisk::new(seed), history_of(1024 * MIB), START_MS).unwrap();
        for _ in 0..9 {
            log.spool(&payload, 1);
            log.writer.flush().unwrap();
        }
        assert!(log.crash(|_| {}).replayed.len() >= 8);
    }
}

#[test]
fn only_zeros_follow_the_last_record_though_buffers_are_used_again() {
    for mut log in logs() {
        for len in [20_000, 3000, 100] {
            log.spool(&vec![0xff; len], 1);
            log.writer.sync().unwrap();
            let end = log.reader.usage().total_bytes as usize;
            let file = &log.disk.files()["0000000001.log"];
            assert!(file[end..].iter().all(|&byte| byte == 0));
        }
    }
}

#[test]
fn a_small_commit_writes_about_one_sector_and_an_idle_log_nothing() {
    for (mut log, sector) in logs().zip([0, 512, 4096]) {
        let before = log.disk.bytes_written();
        for second in 0..100 {
            for _ in 0..5 {
                log.spool(&[1; 64], 1);
                log.writer.sync().unwrap();
            }
            log.writer.tick(START_MS + second * 1000).unwrap();
        }
        let each = (log.disk.bytes_written() - before) / 500;
        assert!(each < sector + 300, "{each} bytes with sectors of {sector}");

        let mut idle = || {
            log.writer.record_sync().unwrap();
            log.writer.sync().unwrap();
            log.idle(Duration::from_secs(1), []);
            log.disk.bytes_written()
        };
        assert_eq!(idle(), idle());
    }
}

#[test]
fn records_are_compressed_only_while_the_disk_is_behind() {
    for mut log in logs() {
        let is_plain = |stored: u64, count: usize| stored > (count * text().len()) as u64;
        assert!(is_plain(log.spool(&text(), 260), 260));
        // Nothing has been written, so a whole chunk now waits.
        assert!(log.spool(&text(), 200) < 20_000);
        log.writer.sync().unwrap();
        assert!(is_plain(log.spool(&text(), 100), 100));
        log.writer.sync().unwrap();
        assert!(log.crash(|_| {}).stored() == vec![text(); 560]);
    }
}

#[test]
fn large_commits_are_compressed_while_their_syncs_are_slow() {
    let mut log = Log::new(history_of(1024 * MIB));
    let mut commit = |count, sync_us| {
        let stored = log.spool(&text(), count);
        log.writer.sync().unwrap();
        log.writer.note_sync_time(Duration::from_micros(sync_us));
        stored < (count * text().len()) as u64 / 2
    };
    let (slow, fast) = (30_000, 10);
    let commits = [(300, slow), (300, fast), (300, slow), (30, slow)];
    let compressed = commits.map(|(count, sync_us)| commit(count, sync_us));
    assert_eq!(compressed, [false, true, false, false]);
}

#[test]
fn compression_resumes_after_records_that_did_not_shrink() {
    let mut log = Log::new(history_of(1024 * MIB));
    assert!(log.spool(&noise(20_000), 150) > 3_000_000);
    assert!(log.spool(&text(), 3000) < 1_500_000);
}

#[test]
fn a_segment_of_compressed_records_ends_at_four_times_its_size() {
    let mut log = Log::new(history_of(8 * MIB));
    log.spool(&[0; 20_000], 250);
    assert_eq!(files_ending(&log.disk, ".log").len(), 2);
}
