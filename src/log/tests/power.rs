//! Random work on a disk that loses power, fills up and fails syncs, checked against a model.
//!
//! `LOG_SEEDS=0..20000` runs other seeds.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::*;
use crate::log::sim::Skip;

const TOPICS: [&str; 4] = ["a", "a/b", "a/c", "d/b"];
const LIVES: usize = 5;
const SERIAL: &[u8] = b"serial";

/// The state after a command. Each command also stores its serial number as a row, which tells
/// which of them recovery came back with.
#[derive(Clone, Default)]
struct State {
    rows: Rows,
    /// How many of the model's messages exist at this point.
    messages: usize,
    owed: BTreeSet<Offset>,
}

struct Sent {
    offset: Offset,
    topic: &'static str,
    in_history: bool,
    payload: Vec<u8>,
}

struct Model {
    rng: fastrand::Rng,
    messages: Vec<Sent>,
    /// The states from the last that was acknowledged to the newest.
    states: Vec<State>,
    /// How many of `states` the files have, which outlive `kill -9`.
    written: usize,
    serial: u64,
    /// No offset below this may be handed out again.
    offsets_seen: Offset,
    highest_start: Offset,
}

impl Model {
    fn command(&mut self, log: &mut Log) {
        let rng = &mut self.rng;
        let mut state = self.states.last().unwrap().clone();
        log.now += [0, 0, 0, 1, 700][rng.usize(..5)];
        log.journal.begin(log.now);
        self.serial += 1;
        for _ in 0..rng.usize(..4) {
            let mut payload = self.serial.to_string().into_bytes();
            let longest = [20, 20, 200, 2000][rng.usize(..4)];
            payload.resize(payload.len() + rng.usize(..longest), rng.u8(..2));
            let (topic, owed) = (TOPICS[rng.usize(..TOPICS.len())], rng.u8(..4) == 0);
            let in_history = !owed || rng.bool();
            let offset = log.journal.append(&Message {
                in_history,
                owed,
                ..message(topic, &payload)
            });
            assert!(offset >= self.offsets_seen, "offset {offset} is reused");
            self.offsets_seen = offset + 1;
            state.owed.extend(owed.then_some(offset));
            self.messages.push(Sent {
                offset,
                topic,
                in_history,
                payload,
            });
        }
        state.messages = self.messages.len();
        if rng.u8(..6) == 0 {
            // Some messages are never acknowledged, and leave small segments to be joined.
            state
                .owed
                .retain(|offset| offset % 8 == 0 || rng.u8(..3) > 0);
        }
        let key = vec![rng.u8(..24)];
        if rng.u8(..4) == 0 {
            log.journal.delete(TABLE, &key);
            state.rows.remove(&key);
        } else if rng.bool() {
            // Large values make state files that are too big to merge at once.
            let value = vec![self.serial as u8; if rng.u8(..6) == 0 { 9000 } else { 9 }];
            log.journal.put(TABLE, &key, &value);
            state.rows.insert(key, value);
        }
        let serial = self.serial.to_le_bytes();
        log.journal.put(TABLE, SERIAL, &serial);
        state.rows.insert(SERIAL.into(), serial.into());
        self.states.push(state);
    }

    /// Runs a step of the writer, and makes some room each time that it finds the disk full.
    fn retry(
        &mut self,
        log: &mut Log,
        mut step: impl FnMut(&mut Writer) -> Result<()>,
    ) -> Result<()> {
        while let Err(error) = step(&mut log.writer) {
            if !error.is_full() {
                return Err(error);
            }
            log.writer.tick(log.now)?;
            log.disk
                .set_capacity(log.disk.used() + self.rng.u64(..8000));
        }
        Ok(())
    }

    fn spool(&mut self, log: &mut Log) -> Result<()> {
        if let Some(mut batch) = log.journal.seal() {
            self.retry(log, |writer| writer.spool(&mut batch))?;
            log.journal.written(batch);
        }
        Ok(())
    }

    /// Checks that readers find the newest messages, however much of them the file has.
    fn read_back(&mut self, log: &mut Log) -> Result<()> {
        self.spool(log)?;
        let start_offset = log.journal.history_start();
        let newest = self.messages.iter().rev().take(3);
        for sent in newest.filter(|it| it.in_history && it.offset >= start_offset) {
            let (offsets, max_bytes) = (vec![sent.offset], 0);
            let found = log.reader.read(&Query::Offsets { offsets, max_bytes })?;
            assert_eq!(found.peek().map(|it| it.payload), Some(&sent.payload[..]));
        }
        Ok(())
    }

    fn write(&mut self, log: &mut Log) -> Result<()> {
        self.spool(log)?;
        self.retry(log, Writer::flush)?;
        self.written = self.states.len();
        Ok(())
    }

    fn commit(&mut self, log: &mut Log) -> Result<()> {
        self.spool(log)?;
        self.retry(log, Writer::sync)?;
        self.states.drain(..self.states.len() - 1);
        self.written = 1;
        Ok(())
    }

    fn checkpoint(&mut self, log: &mut Log) -> Result<()> {
        log.trim();
        self.highest_start = self.highest_start.max(log.journal.history_start());
        let mut checkpoint = log.journal.checkpoint();
        for &offset in &self.states.last().unwrap().owed {
            checkpoint.pin(offset..offset + 1);
        }
        // The core goes on while the compactor works.
        (0..self.rng.usize(..3)).for_each(|_| self.command(log));
        self.commit(log)?;
        (0..self.rng.usize(..3)).for_each(|_| self.command(log));
        self.write(log)?;
        match log.compactor.checkpoint(checkpoint) {
            Err(error) if !error.is_full() => Err(error),
            _ => Ok(()),
        }
    }

    /// Takes the next step of a compression, so that anything may come between two of them.
    fn compress(log: &mut Log, under_way: &mut Option<(Compression, bool)>) -> Result<()> {
        match under_way.take() {
            None => {
                log.now += 1000;
                log.writer.tick(log.now)?;
                *under_way = log.compactor.next_compression()?.map(|it| (it, false));
            }
            Some((mut compression, false)) => {
                compression.run();
                *under_way = Some((compression, true));
            }
            Some((compression, true)) => _ = log.compactor.finish_compression(compression)?,
        }
        Ok(())
    }

    fn live(&mut self, mut log: Log) -> Result<()> {
        let mut compression = None;
        for _ in 0..self.rng.usize(..120) {
            match self.rng.u8(..100) {
                0..46 => self.command(&mut log),
                46..56 => Self::compress(&mut log, &mut compression)?,
                56..62 => self.read_back(&mut log)?,
                62..65 => log.flusher.step()?,
                65..67 => self.retry(&mut log, Writer::record_sync)?,
                67..72 => self.write(&mut log)?,
                72..85 => self.commit(&mut log)?,
                85..93 => self.checkpoint(&mut log)?,
                93..96 => log.writer.tick(log.now)?,
                96 => (log.disk).set_capacity(log.disk.used() + self.rng.u64(..3000)),
                97 => log.disk.set_capacity(u64::MAX),
                98 if self.rng.u8(..3) == 0 => log.disk.fail_next_sync(),
                _ => drop(log.writer.space()),
            }
        }
        if self.rng.bool() {
            self.commit(&mut log)?;
            log.writer.close()?;
        }
        Ok(())
    }

    /// Checks that the log holds exactly the commands up to one that was not yet lost for good.
    fn check(&mut self, log: &Log, oldest_allowed: usize) {
        let serial = |state: &State| state.rows.get(SERIAL) == log.rows.get(SERIAL);
        let state = self.states[oldest_allowed..].iter().find(|it| serial(it));
        let state = state.expect("an acknowledged command is lost").clone();
        assert!(log.rows == state.rows, "the rows are those of no command");
        self.messages.truncate(state.messages);

        let start_offset = log.journal.history_start();
        assert!(start_offset <= self.highest_start);
        for (filter, topics) in [("#", &TOPICS[..]), ("+/b", &["a/b", "d/b"][..])] {
            let expected = self.expect(|sent| {
                sent.in_history && sent.offset >= start_offset && topics.contains(&sent.topic)
            });
            assert!(
                log.replay(filter, start_offset) == expected,
                "{filter} differs"
            );
        }
        let expected = self.expect(|sent| state.owed.contains(&sent.offset));
        assert!(log.fetch(state.owed.iter().copied()) == expected);
        let report = log.verify();
        assert_eq!(report.damage, [], "a crash passes for damage");
        (self.states, self.written) = (vec![state], 1);
    }

    fn expect(&self, is_wanted: impl Fn(&Sent) -> bool) -> Replay {
        let wanted = self.messages.iter().filter(|sent| is_wanted(sent));
        Replay {
            messages: wanted.map(|it| (it.offset, it.payload.clone())).collect(),
            gaps: Vec::new(),
        }
    }
}

fn simulate(seed: u64, skip: Option<Skip>) {
    let disk = SimDisk::new(seed);
    disk.skip(skip);
    let mut model = Model {
        rng: fastrand::Rng::with_seed(!seed),
        messages: Vec::new(),
        states: vec![State::default()],
        written: 1,
        serial: 0,
        offsets_seen: 1,
        highest_start: 1,
    };
    let options = Options {
        history_max_age: Duration::from_secs(model.rng.u64(5..100)),
        is_refilled: false,
        ..history_of([8, 32, 256][model.rng.usize(..3)] * KIB)
    };
    let mut now = START_MS;
    for _ in 0..LIVES {
        now += 20_000;
        let mut oldest_allowed = model.written - 1;
        let log = loop {
            disk.set_capacity(u64::MAX);
            if model.rng.u8(..3) == 0 {
                disk.restart_process();
            } else {
                disk.power_cycle();
                oldest_allowed = 0;
            }
            if model.rng.u8(..3) == 0 {
                disk.crash_after(model.rng.u64(..25));
            }
            match Log::open(&disk, options, now) {
                Ok(log) if !disk.has_crashed() => break log,
                Err(Error::SyncFailed { .. } | Error::Stopped(_)) => {}
                Err(error) => assert!(disk.has_crashed(), "{error}"),
                Ok(_) => {}
            }
        };
        disk.crash_after(u64::MAX);
        model.check(&log, oldest_allowed);
        disk.crash_after(model.rng.u64(..250));
        match model.live(log) {
            Ok(()) | Err(Error::SyncFailed { .. } | Error::Stopped(_) | Error::Full { .. }) => {}
            Err(error) => assert!(disk.has_crashed(), "{error}"),
        }
    }
}

fn fails(seed: u64, skip: Option<Skip>) -> bool {
    catch_unwind(AssertUnwindSafe(|| simulate(seed, skip))).is_err()
}

#[test]
fn no_crash_loses_what_was_synced_splits_a_command_or_reuses_an_offset() {
    let seeds = std::env::var("LOG_SEEDS").unwrap_or("0..100".into());
    let (first, end) = seeds.split_once("..").expect("LOG_SEEDS is FIRST..END");
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        assert!(!fails(seed, None), "LOG_SEEDS={seed}..{}", seed + 1);
    }
}

#[test]
fn the_simulation_notices_a_missing_sync() {
    for skip in [Skip::FileSyncs, Skip::FolderSyncs] {
        assert!((0..20).any(|seed| fails(seed, Some(skip))), "{skip:?}");
    }
}
