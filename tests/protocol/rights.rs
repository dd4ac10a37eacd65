//! What sessions and groups are owed when users have different rights, or lose them for a while.

use std::fs;

use crate::*;

fn broker_with(acl: &str) -> Broker {
    Setup::new(AUTH).users(&["ann", "bob"], acl).start()
}

fn join_and_leave(broker: &Broker, user: &str, filter: &str) {
    let mut client = broker.log_in(user);
    client.subscribe(filter, 1);
    client.disconnect();
}

/// A reload, unlike another restart, leaves what recovery made of the wrong file.
fn put_back(broker: &Broker, name: &str, content: impl AsRef<[u8]>) {
    fs::write(broker.path("new"), content).unwrap();
    fs::rename(broker.path("new"), broker.path(name)).unwrap();
    broker.reload();
    broker.wait_for_log(&["reloaded", name]);
}

#[test]
fn a_restart_with_the_wrong_password_file_loses_nothing() {
    for filter in ["t", "$share/g/t", "$replay/latest/t"] {
        let mut broker = broker_with("user ann\ntopic read t");
        join_and_leave(&broker, "ann", filter);
        broker.log_in("ops").publish_all("t", numbers(0..100), 1);

        let right = fs::read_to_string(broker.path("passwd")).unwrap();
        let only_ops = right.lines().find(|it| it.starts_with("ops:")).unwrap();
        broker.kill();
        fs::write(broker.path("passwd"), only_ops).unwrap();
        broker.restart();
        broker.log_in("ops").publish("t", "100", 1);
        put_back(&broker, "passwd", right);

        broker.log_in("ops").publish("t", "101", 1);
        broker.log_in("ann").expect(numbers(0..102));
    }
}

#[test]
fn a_restart_with_the_wrong_acl_loses_nothing_that_was_queued() {
    for filter in [
        "t",
        "$share/g/t",
        "$replay/latest/t",
        "$share/g/$replay/latest/t",
    ] {
        let mut broker = broker_with("user ann\ntopic read t");
        join_and_leave(&broker, "ann", filter);
        broker.log_in("ops").publish_all("t", numbers(0..10), 1);
        let right = fs::read(broker.path("acl")).unwrap();
        broker.kill();
        fs::write(broker.path("acl"), "user bob\ntopic read t").unwrap();
        broker.restart();
        put_back(&broker, "acl", right);
        broker.log_in("ops").publish("t", "10", 1);
        broker.log_in("ann").expect(numbers(0..11));
    }
}

#[test]
fn a_right_that_is_missing_at_delivery_is_counted() {
    let mut broker = broker_with("user ann\ntopic read t");
    join_and_leave(&broker, "ann", "t");
    broker.log_in("ops").publish_all("t", numbers(0..3), 1);
    broker.stop();
    fs::write(broker.path("acl"), "pattern readwrite $marker/#").unwrap();
    broker.restart();
    broker.log_in("ann").expect_silence();
    let dropped = broker.metric("caddis_messages_dropped_total{cause=\"forbidden\"}");
    assert_eq!(dropped, 3.0);
}

#[test]
fn a_message_that_only_an_absent_member_may_read_holds_up_no_other() {
    for filter in ["$share/g/#", "$share/g/$replay/latest/#"] {
        let mut broker = broker_with("user ann\ntopic read a\nuser bob\ntopic read b");
        join_and_leave(&broker, "ann", filter);
        let mut bob = broker.log_in("bob");
        bob.subscribe(filter, 1);
        let mut ops = broker.log_in("ops");
        for number in numbers(0..5) {
            ops.publish("a", format!("a{number}"), 1);
            ops.publish("b", number, 1);
        }
        bob.expect(numbers(0..5));
        bob.disconnect();
        broker.restart();
        let for_ann = numbers(0..5).map(|number| format!("a{number}"));
        broker.log_in("ann").expect(for_ann);
    }
}

#[test]
fn a_user_who_may_not_read_a_groups_topics_cannot_start_it() {
    const GROUP: &str = "$share/billing/$replay/earliest/orders/#";
    for first in [GROUP, "$share/billing/$replay/latest/orders/#"] {
        let broker = broker_with("user ann\ntopic read orders/#");
        let mut ops = broker.log_in("ops");
        ops.publish_all("orders/1", numbers(0..5), 1);
        let mut bob = broker.log_in("bob");
        bob.try_subscribe(first, 1);
        bob.expect_silence();
        let mut ann = broker.log_in("ann");
        ann.subscribe(GROUP, 1);
        ops.publish("orders/1", "5", 1);
        ann.expect(numbers(0..6));
    }
}

#[test]
fn a_member_who_may_read_nothing_does_not_move_the_cursor_once_it_is_alone() {
    const GROUP: &str = "$share/billing/$replay/earliest/orders/#";
    let broker = broker_with("user ann\ntopic read orders/#");
    let mut ann = broker.log_in("ann");
    ann.subscribe(GROUP, 1);
    let mut bob = broker.log_in("bob");
    bob.try_subscribe(GROUP, 1);
    ann.unsubscribe(GROUP);
    let mut ops = broker.log_in("ops");
    ops.publish_all("orders/1", numbers(0..5), 1);
    bob.expect_silence();
    ann.subscribe(GROUP, 1);
    ops.publish("orders/1", "5", 1);
    ann.expect(numbers(0..6));
}

#[test]
fn presence_is_granted_only_by_a_rule_that_spells_it_out() {
    for (rule, is_granted) in [
        ("$SYS/#", false),
        ("$SYS/+/+", false),
        ("$SYS/clients/#", true),
    ] {
        let setup = Setup::new(&format!("{AUTH}allow_anonymous = true"));
        let acl = format!("topic read {rule}\ntopic read $SYS/broker/version");
        let broker = setup.users(&["ann"], &acl).start();
        let _before = broker.log_in("ann");
        let mut stranger = subscriber(&broker, "stranger", "$SYS/#", 0);
        stranger.receive_on("$SYS/broker/version");
        broker.log_in("ops").disconnect();
        let seen = stranger.drain();
        for topic in ["$SYS/clients/ann", "$SYS/clients/ops"] {
            let is_seen = seen.iter().any(|it| it.topic == topic);
            assert_eq!(is_seen, is_granted, "{topic} by {rule}");
        }
    }
}
