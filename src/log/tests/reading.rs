//! Queries give the same answers from memory and from disk, at a cost that follows the answer.

use super::*;
use crate::mqtt::topic;

#[test]
fn every_field_of_a_message_comes_back() {
    let mut log = Log::new(history_of(8 * MIB));
    let mut sent = Message {
        qos: 2,
        retain: true,
        owed: true,
        expires_at: Some(u64::MAX),
        origin: 300,
        properties: b"\x01\x01",
        ..message("é/", b"\0payload")
    };
    (sent.offset, sent.time) = (log.append(sent), START_MS);
    assert_eq!(log.read(&scan("#", 1, 1)).unwrap().peek(), Some(sent));
    let log = log.restart(|_| {});
    assert!(log.journal.read(&scan("#", 1, 1)).is_none());
    assert_eq!(log.read(&scan("#", 1, 1)).unwrap().peek(), Some(sent));
}

#[test]
fn tickets_count_batches_and_times_never_go_backwards() {
    let mut log = Log::new(history_of(8 * MIB));
    assert_eq!(log.journal.ticket(), Ticket::default());
    assert!(log.journal.seal().is_none());
    log.append(message("t", b""));
    assert_eq!(log.journal.ticket(), Ticket(1));
    log.commit().unwrap();
    assert_eq!(log.journal.ticket(), Ticket(1));
    assert_eq!(log.journal.checkpoint().ticket(), Ticket(2));

    log.now -= 1000;
    let mut log = log.restart(|_| {});
    assert_eq!(log.append(message("t", b"")), 2);
    assert_eq!(log.journal.time(), START_MS);
}

#[test]
fn the_journal_keeps_a_bounded_tail_and_bounds_the_work_of_a_read() {
    let mut log = Log::new(history_of(64 * MIB));
    for _ in 0..400 {
        log.append(message("big", &[0; 10_000]));
        log.write().unwrap();
    }
    assert!(log.journal.read(&scan("#", 1, 1)).is_none());
    let found = log.journal.read(&scan("other", 300, 1)).unwrap();
    assert!(found.peek().is_none() && (301..350).contains(&found.next()));
    assert_eq!(log.replay("#", 1).offsets(), Vec::from_iter(1..=400));
}

#[test]
fn a_message_larger_than_every_limit_is_read_whole() {
    let mut log = Log::new(history_of(MIB));
    let payload = vec![7; 3 * MIB as usize];
    log.append(message("t", &payload));
    log.commit().unwrap();
    log.checkpoint([]);
    let log = log.restart(|_| {});
    assert!(log.replay("t", 1).messages == [(1, payload)].into());
}

fn random_levels(rng: &mut fastrand::Rng, words: &[&str]) -> String {
    let depth = [1, 2, 3, 3, 10][rng.usize(..5)];
    let levels = (0..depth).map(|_| words[rng.usize(..words.len())]);
    levels.collect::<Vec<_>>().join("/")
}

#[test]
fn look_ups_agree_with_a_plain_list() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut log = Log::new(history_of(MIB));
    let mut history = Vec::new();
    for i in 1..=3000 {
        let topic = random_levels(&mut rng, &["a", "b", "$c", "a-longer-level", ""]);
        let payload = vec![
            0;
            if rng.u8(..) == 0 {
                30_000
            } else {
                rng.usize(..200)
            }
        ];
        let in_history = rng.u8(..10) > 0 && !topic.is_empty();
        log.now += u64::from(rng.u8(..20) == 0) * 10;
        let offset = log.append(Message {
            in_history,
            ..message(&topic, &payload)
        });
        history.extend(in_history.then_some((offset, log.now, topic)));
        match i {
            1000 => log = log.restart(|_| {}),
            2000 => log = log.crash(|_| {}),
            _ => {}
        }
        if rng.u8(..30) == 0 || i == 1999 {
            log.commit().unwrap();
        }
        if i == 2000 && in_history {
            history.pop();
        }
    }
    log.commit().unwrap();
    let head = log.journal.next_offset();

    for _ in 0..60 {
        let (pick, _, topic) = &history[rng.usize(..history.len())];
        let mut levels: Vec<_> = topic.split('/').collect();
        levels
            .iter_mut()
            .filter(|_| rng.u8(..4) == 0)
            .for_each(|it| *it = "+");
        if rng.bool() {
            levels.truncate(rng.usize(..=levels.len()));
            levels.push("#");
        }
        let filter = levels.join("/");
        let matching = history.iter().filter(|it| topic::matches(&filter, &it.2));
        let matching: Vec<_> = matching.map(|it| it.0).collect();
        let (older, newer) = matching.split_at(matching.partition_point(|it| it < pick));

        let replay = log.replay(&filter, *pick);
        assert_eq!((replay.offsets(), replay.gaps), (newer.into(), vec![]));
        assert_eq!(log.fetch(older.iter().copied()).offsets(), older);

        let count = rng.usize(..60);

        let found = log.newest(&filter, count, 1..*pick);
        assert_eq!(
            found,
            older[older.len().saturating_sub(count)..],
            "{count} of {filter}"
        );

        let time = rng.u64(START_MS - 20..log.now + 20);
        let found = log.reader.offset_at(time, 1).unwrap();
        assert!(found <= head);
        assert!(history.iter().all(|it| (it.0 >= found) == (it.1 >= time)));
    }
}

/// The bytes read from disk by look-ups for 20 messages among `count` whose topics never repeat,
/// and by the start before them.
fn costs(count: u64) -> Vec<u64> {
    let mut log = Log::new(history_of(4 * MIB));
    for i in 0..count {
        let device = if i % (count / 20) == 0 { count } else { i };
        let device = if device == count {
            "rare".into()
        } else {
            i.to_string()
        };
        log.now += u64::from(i % 200 == 0);
        log.append(message(&format!("site/{device}/temp"), &[0; 40]));
    }
    log.checkpoint([]);
    // A start also reads the segment that the checkpoint is in, however full that happens to be.
    let mut log = log.restart(|_| {});
    log.checkpoint([]);
    let disk = log.disk.clone();
    let mut readings = vec![disk.bytes_read()];
    let log = log.restart(|_| {});
    readings.push(disk.bytes_read());
    for filter in ["site/rare/temp", "site/rare/#", "+/rare/+"] {
        assert_eq!(log.replay(filter, 1).messages.len(), 20);
        readings.push(disk.bytes_read());
    }
    let head = log.journal.next_offset();
    assert_eq!(log.newest("site/rare/temp", 20, 1..head)[0], 1);
    readings.push(disk.bytes_read());
    assert_eq!(log.reader.offset_at(START_MS + 11, 1).unwrap(), 2001);
    readings.push(disk.bytes_read());
    readings.array_windows().map(|[a, b]| b - a).collect()
}

#[test]
fn look_ups_and_starts_read_about_as_much_of_a_larger_log() {
    let (small, large) = (costs(12_000), costs(60_000));
    let is_flat = small.iter().zip(&large).all(|(a, b)| *b <= a * 3 / 2 + KIB);
    assert!(is_flat, "{small:?} {large:?}");
}

/// Gathers offsets until it has enough.
struct Newest(Vec<Offset>, usize);

impl BackwardVisitor for Newest {
    fn visit(&mut self, visited: Visited<'_>) {
        if let Visited::Message(message) = visited {
            self.0.push(message.offset);
        }
    }

    fn go_on_below(&mut self, reached: Offset) -> Offset {
        if self.0.len() < self.1 { reached } else { 0 }
    }
}

impl Log {
    /// The offsets of the newest `count` messages that match.
    pub(super) fn newest(
        &self,
        filter: &str,
        count: usize,
        mut unseen: Range<Offset>,
    ) -> Vec<Offset> {
        let mut newest = Newest(Vec::new(), count);
        while !unseen.is_empty() {
            (self
                .reader
                .visit_back(filter, &mut unseen, &mut self.reader.turn(), &mut newest))
            .unwrap();
        }
        newest.0.sort_unstable();
        newest.0.split_off(newest.0.len().saturating_sub(count))
    }
}
