//! Tests of the log through its public parts, on the simulated disk.

mod budgets;
mod compression;
mod damage;
mod power;
mod reading;
mod retention;
mod snapshots;
mod writing;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use super::codec::Malformed;
use super::disk::Disk;
use super::error::Result;
use super::sim::SimDisk;
use super::*;

const KIB: u64 = 1024;
const START_MS: u64 = 1_700_000_000_000;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const TABLE: u8 = 7;

type Rows = BTreeMap<Vec<u8>, Vec<u8>>;

fn history_of(history_max_size: u64) -> Options {
    Options {
        history_max_size,
        history_max_age: 7 * DAY,
        is_refilled: false,
        max_size: None,
    }
}

fn message<'a>(topic: &'a str, payload: &'a [u8]) -> Message<'a> {
    Message {
        topic,
        payload,
        qos: 1,
        in_history: true,
        ..Message::default()
    }
}

fn scan(filter: &str, from: Offset, max_messages: usize) -> Query {
    Query::Scan {
        filter: filter.into(),
        from,
        is_owed: false,
        max_messages,
        max_bytes: 64 * 1024,
    }
}

/// What a subscriber gets, and before which offsets it is told of a gap.
#[derive(Debug, Default, PartialEq)]
struct Replay {
    messages: BTreeMap<Offset, Vec<u8>>,
    gaps: Vec<Offset>,
}

impl Replay {
    fn add(&mut self, mut found: Found) {
        if found.lost() {
            self.gaps
                .push(found.peek().map_or(found.next(), |it| it.offset));
        }
        while let Some(message) = found.peek() {
            assert!(self.messages.keys().next_back() < Some(&message.offset));
            self.messages.insert(message.offset, message.payload.into());
            found.advance();
        }
    }

    fn offsets(&self) -> Vec<Offset> {
        self.messages.keys().copied().collect()
    }
}

/// An open log, driven as the broker's threads would drive it.
struct Log {
    disk: SimDisk,
    options: Options,
    budgets: std::sync::Arc<Budgets>,
    now: u64,
    journal: Journal,
    writer: Writer,
    flusher: writer::Flusher,
    reader: Reader,
    compactor: Compactor,
    /// The rows that recovery returned.
    rows: Rows,
    replayed: Vec<Offset>,
}

impl Log {
    fn new(options: Options) -> Self {
        Self::open(&SimDisk::new(1), options, START_MS).unwrap()
    }

    fn open(disk: &SimDisk, options: Options, now: u64) -> Result<Self> {
        let (mut rows, mut replayed) = (Rows::new(), Vec::new());
        let mut opened = open(disk.disk(), options, now, |recovered| {
            match recovered {
                Recovered::Message(message) => replayed.push(message.offset),
                Recovered::Row { key, value, .. } => match value {
                    Some(value) => drop(rows.insert(key.into(), value.into())),
                    None => drop(rows.remove(key)),
                },
            }
            Ok(())
        })?;
        opened.writer.bypass_cache();
        Ok(Self {
            flusher: opened.writer.flusher(),
            disk: disk.clone(),
            options,
            budgets: options.budgets().into(),
            now,
            journal: opened.journal,
            writer: opened.writer,
            reader: opened.reader,
            compactor: opened.compactor,
            rows,
            replayed,
        })
    }

    /// Cuts the power, lets `meddle` change the disk, and starts again.
    fn crash(self, meddle: impl FnOnce(&SimDisk)) -> Self {
        self.disk.power_cycle();
        meddle(&self.disk);
        Self::open(&self.disk, self.options, self.now).unwrap()
    }

    /// Stops cleanly, lets `meddle` change the disk, and starts again.
    fn restart(mut self, meddle: impl FnOnce(&SimDisk)) -> Self {
        self.commit().unwrap();
        self.writer.close().unwrap();
        self.disk.power_cycle();
        meddle(&self.disk);
        Self::open(&self.disk, self.options, self.now).unwrap()
    }

    fn append(&mut self, message: Message) -> Offset {
        self.journal.begin(self.now);
        self.journal.append(&message)
    }

    /// Commits messages of about 100 bytes, ten to a record, whose payloads start with their offset.
    fn fill(&mut self, topic: &str, count: usize) -> Range<Offset> {
        let first = self.journal.next_offset();
        for i in 1..=count {
            let payload = payload_of(self.journal.next_offset());
            self.append(message(topic, &payload));
            if i % 10 == 0 || i == count {
                self.commit().unwrap();
            }
        }
        first..self.journal.next_offset()
    }

    fn put(&mut self, key: &str, value: &[u8]) {
        self.journal.begin(self.now);
        self.journal.put(TABLE, key.as_bytes(), value);
    }

    fn write(&mut self) -> Result<()> {
        if let Some(mut batch) = self.journal.seal() {
            self.writer.write(&mut batch)?;
            self.journal.written(batch);
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        self.write()?;
        self.writer.sync()
    }

    /// Trims as the broker does, but with no row, so that a start remembers only where history starts.
    fn trim(&mut self) {
        self.journal.begin(self.now);
        let retention = Retention::new(&self.budgets, |ms| self.now.saturating_sub(ms));
        let trims = self
            .compactor
            .next_trims(self.now, &retention)
            .ok()
            .flatten();
        if let Some(new) = trims.and_then(|it| self.journal.trimmed().with(&self.budgets, &it)) {
            self.journal.set_trimmed(new);
        }
        if let Some(trim) = self.compactor.next_yield() {
            self.trim_to(trim.start_offset);
        }
    }

    fn trim_to(&mut self, start_offset: Offset) {
        let time = self.now;
        if let Some(new) = self
            .journal
            .trimmed()
            .with_all(Trim { start_offset, time }, true)
        {
            self.journal.set_trimmed(new);
        }
    }

    fn checkpoint(&mut self, pinned: impl IntoIterator<Item = Offset>) -> CheckpointStats {
        self.trim();
        let mut checkpoint = self.journal.checkpoint();
        pinned.into_iter().for_each(|it| checkpoint.pin(it..it + 1));
        self.commit().unwrap();
        self.compactor.checkpoint(checkpoint).unwrap()
    }

    /// Lets time pass, and does the background work that the log asks for.
    fn idle(&mut self, duration: Duration, pinned: impl IntoIterator<Item = Offset>) {
        self.now += duration.as_millis() as u64;
        self.writer.tick(self.now).unwrap();
        self.trim();
        if self.compactor.checkpoint_due() {
            self.checkpoint(pinned);
        }
    }

    fn read(&self, query: &Query) -> Result<Found> {
        (self.journal.read(query)).map_or_else(|| self.reader.read(query), Ok)
    }

    fn replay(&self, filter: &str, mut from: Offset) -> Replay {
        let mut replay = Replay::default();
        while from < self.journal.next_offset() {
            let found = self.read(&scan(filter, from, 100)).unwrap();
            assert!(found.next() > from, "no progress at {from}");
            from = found.next();
            replay.add(found);
        }
        replay
    }

    fn fetch(&self, offsets: impl IntoIterator<Item = Offset>) -> Replay {
        let (mut replay, mut offsets) = (Replay::default(), Vec::from_iter(offsets));
        while let Some(&first) = offsets.first() {
            let query = Query::Offsets {
                offsets: offsets.clone(),
                max_bytes: 4096,
            };
            let found = self.read(&query).unwrap();
            assert!(found.next() > first, "no progress at {first}");
            offsets.retain(|&offset| offset >= found.next());
            replay.add(found);
        }
        replay
    }

    fn verify(&self) -> Verification {
        let snapshot = Snapshot::take(self.disk.disk()).unwrap();
        snapshot.verify(|_| {}).unwrap()
    }
}

fn payload_of(offset: Offset) -> Vec<u8> {
    format!("{offset:.<96}").into_bytes()
}

fn files_ending(disk: &SimDisk, suffix: &str) -> Vec<String> {
    let mut names = disk.list().unwrap();
    names.retain(|name| name.ends_with(suffix));
    names
}
