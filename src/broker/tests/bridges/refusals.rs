//! The retry loop: what is tried for ever, what is split, and what becomes a dead letter.

use std::cell::Cell;
use std::rc::Rc;

use super::sink::Row;
use super::{Sink, bridge_for, broker_with, history, listed, publish};
use crate::bridge::Verdict;
use crate::broker::tests::client::{Got, clean, message, retained};
use crate::broker::tests::rig::Rig;
use crate::mqtt::{Publish, Reason};
use crate::runtime::Attempt;

fn judged(
    keeps_position: bool,
    judge: impl FnMut(&[Row]) -> Result<Verdict, ()> + 'static,
) -> (Rig, Sink) {
    let bridge = bridge_for(&["t/#"]);
    let mut sink = Sink::new(&bridge, keeps_position);
    sink.judge = Box::new(judge);
    (broker_with(&bridge), sink)
}

fn refuse_poison(batch: &[Row]) -> Result<Verdict, ()> {
    Ok(
        match batch.iter().any(|it| it.payload.starts_with("poison")) {
            true => Verdict::Refused("it is poison".into()),
            false => Verdict::Accepted,
        },
    )
}

#[test]
fn a_refused_batch_is_split_until_the_poison_is_alone() {
    let (mut rig, mut sink) = judged(true, refuse_poison);
    let mut payloads = Vec::from_iter((0..200).map(|it| it.to_string()));
    (payloads[37], payloads[38]) = ("poison 1".into(), "poison 2".into());
    rig.publish_all(payloads.iter().map(|it| message("t/1", it, 1)));
    sink.settle(&mut rig);
    payloads.retain(|it| !it.starts_with("poison"));
    assert_eq!(sink.payloads(), payloads);
    assert!(sink.batches < 30, "{}", sink.batches);
    assert_eq!(
        history(&mut rig, "$dead/bridge/b/t/1"),
        ["poison 1", "poison 2"]
    );
    let listed = listed(&mut rig);
    assert_eq!(
        [&listed["sent"], &listed["dead"], &listed["pending"]],
        [198, 2, 0]
    );
}

#[test]
fn a_message_that_overtook_a_busy_one_on_its_topic_is_sent_again() {
    let (mut rig, mut sink) = judged(false, refuse_poison);
    rig.publish_all(
        [("t/1", "old"), ("t/1", "new"), ("t/2", "other")].map(|(topic, it)| message(topic, it, 1)),
    );
    sink.step(0, &mut rig);
    let sender = &mut sink.driver.on(0, &mut rig).unwrap().sender;
    while !matches!(sender.poll(rig.core(), 3), Attempt::Done(_)) {
        assert!(rig.settle());
    }
    sender.settle(1, Verdict::Busy("throttled".into()));
    sender.settle(2, Verdict::Accepted);
    sink.advance(&mut rig, 1000);
    assert_eq!(sink.payloads(), ["old", "new"]);
}

#[test]
fn a_run_is_given_nothing_once_its_rules_have_been_replaced() {
    let (mut rig, mut sink) = judged(true, refuse_poison);
    sink.settle(&mut rig);
    let run = sink.driver.on(0, &mut rig).unwrap().run;
    super::reload(&mut rig, &[bridge_for(&["t/#", "u"])]);
    publish(&mut rig, "u", &["x"]);
    assert!(rig.core().take_excerpt(run, None, 1).is_none());
    assert_eq!(listed(&mut rig)["pending"], 1);
}

#[test]
fn a_crash_at_any_step_leaves_one_dead_letter_and_loses_nothing() {
    for steps in 0..40 {
        let (mut rig, mut sink) = judged(true, refuse_poison);
        publish(&mut rig, "t/1", &["1", "poison", "2"]);
        for _ in 0..steps {
            _ = sink.step(0, &mut rig) || rig.step_writer();
        }
        rig.crash_for(0);
        sink.settle(&mut rig);
        assert_eq!(sink.payloads(), ["1", "2"], "{steps}");
        assert_eq!(history(&mut rig, "$dead/#"), ["poison"], "{steps}");
    }
}

#[test]
fn a_forbidden_topic_is_given_up_after_five_tries_while_others_pass() {
    for answer in [Ok(Verdict::Forbidden("no".into())), Err(())] {
        let tries = Rc::new(Cell::new(0));
        let counter = tries.clone();
        let (mut rig, mut sink) = judged(false, move |batch| {
            counter.set(counter.get() + usize::from(batch.len() == 1 && batch[0].payload == "a"));
            match batch.iter().any(|it| it.topic.starts_with("t/no")) {
                true => answer.clone(),
                false => Ok(Verdict::Accepted),
            }
        });
        let sent = [
            ("t/no/1", "a"),
            ("t/no/2", "b"),
            ("t/no/1", "c"),
            ("t/ok", "1"),
            ("t/no/1", "d"),
        ];
        rig.publish_all(sent.map(|(topic, payload)| message(topic, payload, 1)));
        sink.advance(&mut rig, 10_000);
        // Four came before the probe, and count for nothing.
        assert_eq!((sink.payloads(), tries.get()), (vec!["1"], 4 + 5));
        assert_eq!(history(&mut rig, "$dead/#"), ["a", "b", "c", "d"]);
    }
}

#[test]
fn a_peer_that_takes_nothing_is_tried_for_ever_and_ever_more_slowly() {
    for answer in [
        Ok(Verdict::Forbidden("no".into())),
        Ok(Verdict::Busy("full".into())),
        Err(()),
    ] {
        let is_mended = Rc::new(Cell::new(false));
        let mended = is_mended.clone();
        let (mut rig, mut sink) = judged(false, move |_| match mended.get() {
            true => Ok(Verdict::Accepted),
            false => answer.clone(),
        });
        rig.publish_all(
            [("t/1", "1"), ("t/2", "2"), ("t/1", "3")].map(|(topic, it)| message(topic, it, 1)),
        );
        sink.advance(&mut rig, 300_000);
        assert!((25..130).contains(&sink.batches), "{}", sink.batches);
        assert!(listed(&mut rig)["error"].is_string());
        is_mended.set(true);
        sink.advance(&mut rig, 11_000);
        assert_eq!(sink.counts(), [("1", 1), ("2", 1), ("3", 1)].into());
        let listed = listed(&mut rig);
        assert!(listed["dead"] == 0 && listed["error"].is_null());
    }
}

#[test]
fn a_bridge_drains_a_full_disk_past_a_poison_message() {
    let (mut rig, mut sink) = judged(true, refuse_poison);
    rig.config.storage.max_size = Some(2 << 20);
    rig.config.history.max_size = 256 << 10;
    rig.crash_for(0);
    let (link, large) = (rig.connect(&clean("device")), "x".repeat(8000));
    let offer = |rig: &mut Rig, publish: Publish<'_>| {
        rig.put_publish(link, publish);
        loop {
            if let [Got::Ack(_, _, reason)] = rig.packets(link)[..] {
                return reason;
            }
            rig.take_census();
            rig.checkpoint();
            rig.flush();
        }
    };
    assert_eq!(
        offer(&mut rig, message("t/1", "poison", 1)),
        Reason::SUCCESS
    );
    let stored = (0..1000)
        .take_while(|_| offer(&mut rig, message("t/1", &large, 1)) == Reason::SUCCESS)
        .count();
    assert!((100..1000).contains(&stored), "{stored}");
    // The bridge is the largest holder, so only what it would be owed is refused at first.
    assert_eq!(rig.core().gauges().throttled, 1);
    assert_eq!(offer(&mut rig, message("other", "x", 1)), Reason::SUCCESS);
    let mut others = (0..1000).map(|n| format!("retained/{n}"));
    others.find(|it| offer(&mut rig, retained(it, &large, 1)) != Reason::SUCCESS);
    assert!(rig.core().gauges().is_storage_full);

    sink.settle(&mut rig);
    assert_eq!(
        (sink.rows.len(), listed(&mut rig)["dead"].take()),
        (stored, 1.into())
    );
    for _ in 0..4 {
        rig.checkpoint();
        rig.flush();
        rig.take_census();
    }
    assert_eq!(offer(&mut rig, message("t/1", &large, 1)), Reason::SUCCESS);
    assert_eq!(history(&mut rig, "$dead/#"), ["poison"]);
}
