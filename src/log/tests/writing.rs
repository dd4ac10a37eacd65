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
