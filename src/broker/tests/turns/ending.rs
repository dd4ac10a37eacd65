//! Sessions that have too many subscriptions to end in one turn.

use super::*;

#[test]
fn a_session_with_many_subscriptions_ends_at_once_and_is_cleared_away_in_turns() {
    alone_and_in_a_cluster(|rigs| {
        let rig = &mut rigs[0];
        let link = rig.subscriber(&durable("a"), "$share/g/t/0", 1);
        (0..MANY).for_each(|n| rig.subscribe(link, &format!("t/{n}"), 1));
        rig.disconnect(link);
        rig.publish(message("t/0", "old", 1));
        let link = rig.connect(&Connect {
            clean_start: true,
            ..durable("a")
        });
        let count = |rig: &mut Rig| rig.core().state.subscriptions();
        assert_eq!(count(rig), MANY - 16);
        rig.subscribe(link, "$share/g/t/0", 1);
        (1..MANY).for_each(|n| rig.publish(message(&format!("t/{n}"), "new", 1)));
        assert_eq!(
            (rig.payloads(link).len(), rig.core().gauges().backlog),
            (0, 0)
        );
        let listed = rig.request("session/list", json!({}));
        assert_eq!(listed["sessions"][0]["clientId"], "a");
        rig.skip(1);
        assert_eq!(rig.largest_step(count), 16);
        rig.checkpoint();
        rig.crash_for(0);
        rig.advance(10);
        assert_eq!((count(rig), rig.core().state.sessions().len()), (1, 1));
    });
}

#[test]
fn a_takeover_does_not_resume_what_is_left_of_the_session_that_it_ends() {
    alone_and_in_a_cluster(|rigs| {
        let rig = &mut rigs[0];
        let old = rig.connect(&clean("a"));
        (0..MANY).for_each(|n| rig.subscribe(old, &format!("t/{n}"), 1));
        let (link, is_present) = rig.connect_as(Identity::Open, &durable("a"));
        assert!(!is_present);
        rig.subscribe(link, "news", 1);
        rig.disconnect(link);
        rig.publish(message("news", "owed", 1));
        rig.crash_for(0);
        rig.advance(10);
        assert_eq!(rig.core().state.subscriptions(), 1);
        let link = rig.resume(&durable("a"));
        assert_eq!(rig.payloads(link), ["owed"]);
    });
}
