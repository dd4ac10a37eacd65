//! Erasing what a dry run has counted, and retained messages that took no offset.

use super::*;

/// `a/raw/#` is outside history.
fn rig() -> Rig {
    Rig::with(|config| config.history.exclude = vec!["a/raw/#".into()])
}

fn next_offset(rig: &mut Rig) -> u64 {
    rig.core().view().head()
}

#[test]
fn a_retained_message_outside_history_lies_before_the_next_offset() {
    for has_history in [false, true] {
        for (edge, left) in [("to", "new"), ("from", "old")] {
            let mut rig = rig();
            if has_history {
                rig.publish(message("b", "first", 1));
            }
            rig.publish(retained("a/raw/old", "old", 1));
            let next = next_offset(&mut rig);
            rig.publish(message("b", "between", 1));
            rig.publish(retained("a/raw/new", "new", 1));
            rig.crash_for(0);
            erase(&mut rig, json!({"filter": "a/#", edge: next}));
            // From the first offset is from the earliest.
            let left = Vec::from_iter(Some(left).filter(|_| edge == "to" || next > 1));
            assert_eq!(payloads(&mut rig, "a/#"), left, "{edge} {next}");
        }
    }
}

#[test]
fn a_count_as_the_end_erases_nothing_outside_history() {
    let mut rig = rig();
    rig.publish(retained("a/raw/1", "kept", 1));
    assert_eq!(
        erase(&mut rig, json!({"filter": "a/#", "to": "last-2"})),
        [0, 0]
    );
}

#[test]
fn as_of_a_dry_run_all_that_it_counted_goes_and_nothing_later() {
    for (from, to) in [
        ("earliest", "latest"),
        ("earliest", "next"),
        ("earliest", "2999-01-01"),
        ("last-1", "latest"),
        ("5s", "latest"),
    ] {
        let mut rig = rig();
        rig.publish(message("a/shown", "counted", 1));
        rig.publish(retained("a/raw/1", "counted", 1));
        let to = to.replace("next", &next_offset(&mut rig).to_string());
        let mut fields = json!({"filter": "a/#", "from": from, "to": to, "dryRun": true});
        let mut counted = rig.request("history/erase", fields.clone());
        assert_eq!([&counted["messages"], &counted["retained"]], [1, 1]);

        // Neither the next offset nor the time tells this one from the last.
        rig.publish(retained("a/raw/2", "later", 1));
        rig.publish(message("a/shown", "later", 1));
        rig.advance(60_000);
        rig.crash_for(0);
        (fields["asOf"], fields["dryRun"]) = (counted["asOf"].take(), false.into());
        assert_eq!(erase(&mut rig, fields), [1, 1], "{from} to {to}");
        assert_eq!(payloads(&mut rig, "a/#"), ["later"]);
        assert_eq!(payloads(&mut rig, "$replay/1/a/shown"), ["later"]);
    }
}

#[test]
fn an_age_means_what_it_did_at_the_dry_run_after_a_long_downtime() {
    let mut rig = rig();
    rig.publish(message("a/1", "old", 1));
    rig.advance(20_000);
    rig.publish(message("a/1", "new", 1));
    let mut fields = json!({"filter": "a/#", "to": "10s", "dryRun": true});
    let mut counted = rig.request("history/erase", fields.clone());
    assert_eq!(counted["messages"], 1);

    rig.advance(1000);
    rig.publish(message("b", "later", 1));
    rig.crash_for(2 * 86_400_000);
    (fields["asOf"], fields["dryRun"]) = (counted["asOf"].take(), false.into());
    assert_eq!(erase(&mut rig, fields), [1, 0]);
    assert_eq!(payloads(&mut rig, "$replay/earliest/a/#"), ["new"]);
}
