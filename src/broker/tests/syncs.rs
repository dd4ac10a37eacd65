//! What waits for the disk, and what does not.

use super::client::{Got, clean, durable, message, retained, subscription, success};
use super::rig::{Link, Rig};
use crate::auth::Identity;
use crate::mqtt::AckKind::{PubAck, PubComp, PubRec, PubRel};
use crate::mqtt::{Connect, Packet, Reason, Unsubscribe};

impl Rig {
    /// What `link` gets for what was just sent, none of which may come before the sync returns.
    #[track_caller]
    fn only_after_sync(&mut self, link: Link) -> Vec<Got> {
        self.holds_syncs = true;
        self.advance(1000);
        assert_eq!(self.packets(link), []);
        self.holds_syncs = false;
        self.packets(link)
    }

    fn payloads_among_packets(&mut self, link: Link) -> Vec<String> {
        let payload = |packet| match packet {
            Got::Message(message) => Some(message.payload),
            _ => None,
        };
        self.packets(link).into_iter().filter_map(payload).collect()
    }

    /// Lets the sync that is held return, and holds the next.
    fn pass_one_sync(&mut self) {
        self.holds_syncs = false;
        self.step_writer();
        self.holds_syncs = true;
        self.settle();
    }
}

#[test]
fn no_acknowledgement_leaves_before_its_sync() {
    let mut rig = Rig::new();
    let link = rig.dial(&durable("a"), Identity::Open);
    let session_present = false;
    assert_eq!(
        rig.only_after_sync(link),
        [Got::ConnAck { session_present }]
    );

    rig.put(link, &Packet::Subscribe(subscription("s", 0)));
    let granted = Got::SubAck(vec![Reason::SUCCESS]);
    assert_eq!(rig.only_after_sync(link), [granted]);

    let id = rig.put_publish(link, message("t", "x", 1));
    assert_eq!(rig.only_after_sync(link), [success(PubAck, id)]);

    let id = rig.put_publish(link, message("t", "x", 2));
    assert_eq!(rig.only_after_sync(link), [success(PubRec, id)]);
    rig.put_ack(link, PubRel, id);
    assert_eq!(rig.only_after_sync(link), [success(PubComp, id)]);

    let (packet_id, filters) = (1, vec!["s"]);
    let unsubscribe = Unsubscribe { packet_id, filters };
    rig.put(link, &Packet::Unsubscribe(unsubscribe));
    assert_eq!(rig.only_after_sync(link), [Got::UnsubAck]);
}

#[test]
fn each_half_of_a_qos_2_delivery_waits_for_its_sync() {
    let mut rig = Rig::new();
    let link = rig.subscriber(&durable("a"), "t", 2);
    let publisher = rig.connect(&clean("p"));
    rig.put_publish(publisher, message("t", "x", 2));
    let [Got::Message(message)] = &rig.only_after_sync(link)[..] else {
        panic!("expected one message");
    };
    let id = message.packet_id;
    rig.put_ack(link, PubRec, id);
    assert_eq!(rig.only_after_sync(link), [success(PubRel, id)]);

    rig.crash_for(0);
    let link = rig.resume(&durable("a"));
    assert_eq!(rig.packets(link), [success(PubRel, id)]);
}

#[test]
fn a_group_does_not_repeat_at_qos_2_what_a_clean_member_was_sent_before_a_crash() {
    for filter in ["$share/g/t", "$share/g/$replay/earliest/t"] {
        let mut rig = Rig::new();
        let stays = rig.subscriber(&durable("stays"), filter, 2);
        rig.disconnect(stays);
        rig.publish(message("t", "x", 2));
        let passing = rig.subscriber(&clean("passing"), filter, 2);
        assert_eq!(rig.payloads_among_packets(passing), ["x"]);
        rig.crash_for(0);
        let stays = rig.resume(&durable("stays"));
        assert_eq!(rig.packets(stays), [], "{filter}");
    }
}

#[test]
fn a_replay_shows_no_offset_before_it_is_synced() {
    let mut rig = Rig::new();
    let link = rig.subscriber(&clean("a"), "$replay/latest/t", 0);
    let publisher = rig.connect(&clean("p"));
    rig.put_publish(publisher, message("t", "x", 0));
    assert_eq!(rig.only_after_sync(link).len(), 1);
}

#[test]
fn qos_0_reaches_the_disk_though_nobody_waits_for_it() {
    let mut rig = Rig::new();
    rig.publish(retained("t", "x", 0));
    rig.flush();
    rig.crash_for(0);
    assert_eq!(rig.look("t").len(), 1);
    assert_eq!(rig.look("$replay/earliest/t").len(), 1);
}

#[test]
fn a_slow_disk_holds_up_neither_live_messages_nor_pings_nor_clean_clients() {
    let mut rig = Rig::new();
    let link = rig.subscriber(&durable("a"), "t", 1);
    rig.holds_syncs = true;
    rig.put_publish(link, message("other", "waits", 1));
    let publisher = rig.connect(&clean("p"));
    rig.subscribe(publisher, "unrelated", 1);
    rig.put_publish(publisher, message("t", "0", 0));
    rig.put_publish(publisher, message("t", "1", 1));
    assert_eq!(rig.payloads(link), ["0", "1"]);
    rig.put(link, &Packet::PingReq);
    assert_eq!(rig.packets(link), [Got::PingResp]);
}

#[test]
fn qos_0_that_waited_for_retained_messages_does_not_then_wait_for_the_disk() {
    let mut rig = Rig::new();
    rig.publish_all([retained("t/1", "1", 1), retained("t/2", "2", 1)]);
    rig.holds_syncs = true;
    let slow = Connect {
        receive_maximum: 1,
        ..clean("a")
    };
    let link = rig.subscriber(&slow, "t/#", 1);
    rig.publish(message("t/3", "live", 0));
    assert_eq!(rig.payloads(link), ["1", "2", "live"]);
}

#[test]
fn qos_0_that_waited_for_a_suback_does_not_go_on_waiting_behind_pubacks() {
    let mut rig = Rig::new();
    let link = rig.connect(&durable("a"));
    rig.holds_syncs = true;
    rig.put(link, &Packet::Subscribe(subscription("t", 0)));
    rig.settle();
    rig.put_publish(link, message("other", "x", 1));
    rig.put_publish(link, message("t", "first", 0));
    assert_eq!(rig.packets(link), []);
    rig.pass_one_sync();
    rig.put_publish(link, message("t", "second", 0));
    assert_eq!(rig.payloads_among_packets(link), ["first", "second"]);
}

#[test]
fn a_publisher_waits_for_a_disk_that_is_far_behind_and_does_not_time_out() {
    let mut rig = Rig::new();
    let link = rig.connect(&Connect {
        keep_alive: 1,
        ..clean("a")
    });
    rig.holds_syncs = true;
    let large = "x".repeat(1 << 20);
    for _ in 0..12 {
        rig.put_publish(link, message("t", &large, 1));
        rig.settle();
    }
    assert_eq!(rig.core().stats().messages_received, 9);
    rig.advance(10_000);
    rig.holds_syncs = false;
    let acknowledgements: Vec<_> = (1..=12).map(|id| success(PubAck, id)).collect();
    assert_eq!(rig.packets(link), acknowledgements);
}

#[test]
fn after_a_failed_sync_nothing_is_acknowledged_and_what_was_is_kept() {
    let mut rig = Rig::new();
    rig.publish(message("t", "kept", 1));
    let link = rig.connect(&clean("a"));
    rig.disk.fail_next_sync();
    for payload in ["fails", "follows"] {
        rig.put_publish(link, message("t", payload, 1));
        rig.advance(1000);
        assert_eq!(rig.packets(link), []);
    }
    assert!(rig.failure.is_some());

    // The system still shows what it failed to write, and a later sync would not write it.
    rig.kill();
    rig.start().unwrap();
    rig.publish(message("t", "later", 1));
    let before = rig.look("$replay/earliest/t");
    rig.crash_for(0);
    let link = rig.subscriber(&clean("a"), "$replay/earliest/t", 1);
    assert_eq!(rig.messages(link), before);
    let payloads: Vec<_> = before.iter().map(|it| it.payload.as_str()).collect();
    assert_eq!(payloads, ["kept", "fails", "later"]);
}

#[test]
fn a_qos_2_message_of_a_group_that_has_gone_waits_for_no_sync() {
    let mut rig = Rig::new();
    let founder = rig.subscriber(&durable("founder"), "$share/g/t", 2);
    let member = Connect {
        receive_maximum: 1,
        ..clean("member")
    };
    let link = rig.subscriber(&member, "$share/g/t", 2);
    let unsubscribe = || {
        Packet::Unsubscribe(Unsubscribe {
            packet_id: 1,
            filters: vec!["$share/g/t"],
        })
    };
    rig.put(founder, &unsubscribe());
    rig.subscribe(link, "u", 1);
    rig.publish_all([message("u", "first", 1), message("t", "assigned", 2)]);
    rig.put(link, &unsubscribe());
    rig.flush();
    assert!(rig.core().state.consumers().is_empty());
    let [Got::Message(first), _] = &rig.packets(link)[..] else {
        panic!("the window holds one message")
    };
    rig.put_ack(link, PubAck, first.packet_id);
    assert_eq!(rig.payloads(link), ["assigned"]);
}
