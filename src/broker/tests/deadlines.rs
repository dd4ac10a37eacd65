//! Keepalive, wills and expiry, through jumps of the wall clock, restarts and downtime.

use super::client::{Got, clean, durable, message, retained};
use super::rig::Rig;
use crate::auth::Identity;
use crate::mqtt::{Connect, Packet, Publish, QoS, Reason, Will};

pub const SECOND: u64 = 1000;
const DAY: u64 = 24 * 3600 * SECOND;
pub const NOTHING: [&str; 0] = [];

pub fn with_will(connect: Connect<'_>, delay: u32) -> Connect<'_> {
    let will = Will {
        topic: "wills",
        payload: connect.client_id.as_bytes(),
        qos: QoS::AtLeastOnce,
        delay,
        ..Will::default()
    };
    Connect {
        will: Some(will),
        ..connect
    }
}

pub fn lasting(client_id: &str, session_expiry: u32) -> Connect<'_> {
    Connect {
        session_expiry,
        ..durable(client_id)
    }
}

fn expiring(publish: Publish<'_>, seconds: u32) -> Publish<'_> {
    Publish {
        expiry: Some(seconds),
        ..publish
    }
}

impl Rig {
    /// Every will that was ever published.
    pub fn wills(&mut self) -> Vec<String> {
        let messages = self.look("$replay/earliest/wills").into_iter();
        messages.map(|message| message.payload).collect()
    }

    /// Looks without connecting, which would start the session's expiry again.
    pub fn has_session(&mut self, client_id: &str) -> bool {
        self.core().state.clients().contains_key(client_id)
    }
}

#[test]
fn a_client_is_let_go_one_and_a_half_keepalives_after_it_was_last_heard() {
    let mut rig = Rig::new();
    let link = rig.connect(&Connect {
        keep_alive: 10,
        ..with_will(clean("a"), 0)
    });
    rig.advance(14 * SECOND);
    rig.put(link, &Packet::PingReq);
    rig.advance(15 * SECOND);
    assert_eq!(rig.packets(link), [Got::PingResp]);
    rig.advance(1);
    let farewell = Got::Disconnect(Reason::KEEP_ALIVE_TIMEOUT);
    assert_eq!(rig.packets(link), [farewell]);
    assert!(rig.socket(link).is_shut_by_broker);
    assert_eq!(rig.wills(), ["a"]);
}

#[test]
fn a_keepalive_of_zero_never_runs_out() {
    let mut rig = Rig::new();
    let link = rig.connect(&clean("a"));
    rig.advance(400 * DAY);
    rig.put(link, &Packet::PingReq);
    assert_eq!(rig.packets(link), [Got::PingResp]);
}

#[test]
fn a_jump_of_the_wall_clock_moves_no_deadline_even_across_a_restart() {
    for jump in [DAY.cast_signed(), -DAY.cast_signed()] {
        let mut rig = Rig::new();
        let present = rig.connect(&Connect {
            keep_alive: 10,
            ..clean("present")
        });
        let away = rig.connect(&lasting("away", 60));
        rig.disconnect(away);
        rig.jump_wall(jump);
        rig.advance(10 * SECOND);
        assert_eq!(rig.packets(present), []);

        rig.crash_for(0);
        rig.advance(49 * SECOND);
        assert!(rig.has_session("away"), "after a jump of {jump}");
        rig.advance(2 * SECOND);
        assert!(!rig.has_session("away"), "after a jump of {jump}");
    }
}

#[test]
fn a_will_waits_for_its_delay_or_the_end_of_the_session() {
    let mut rig = Rig::new();
    for (client_id, expiry, delay) in [("delay", 100, 20), ("expiry", 10, 100)] {
        let link = rig.connect(&with_will(lasting(client_id, expiry), delay));
        rig.lose(link);
    }
    rig.advance(10 * SECOND - 1);
    assert_eq!(rig.wills(), NOTHING);
    rig.advance(10 * SECOND);
    assert_eq!(rig.wills(), ["expiry"]);
    rig.advance(1);
    assert_eq!(rig.wills(), ["expiry", "delay"]);
}

#[test]
fn resuming_within_the_delay_cancels_a_will_and_a_clean_start_publishes_it() {
    let mut rig = Rig::new();
    for client_id in ["resumes", "starts-over"] {
        let link = rig.connect(&with_will(durable(client_id), 20));
        rig.lose(link);
    }
    rig.crash_for(19 * SECOND);
    rig.resume(&durable("resumes"));
    rig.connect(&clean("starts-over"));
    assert_eq!(rig.wills(), ["starts-over"]);
    rig.advance(DAY);
    assert_eq!(rig.wills(), ["starts-over"]);
}

#[test]
fn a_will_delay_runs_on_through_downtime() {
    let mut rig = Rig::new();
    for (client_id, delay) in [("short", 5), ("long", 20)] {
        let link = rig.connect(&with_will(durable(client_id), delay));
        rig.lose(link);
    }
    rig.crash_for(15 * SECOND);
    assert_eq!(rig.wills(), ["short"]);
    rig.advance(5 * SECOND);
    assert_eq!(rig.wills(), ["short", "long"]);
}

#[test]
fn after_a_restart_only_those_who_miss_the_grace_have_their_wills_published_and_once() {
    for end in [Rig::stop, Rig::kill, Rig::cut_power] {
        let mut rig = Rig::new();
        for connect in [clean("returns"), clean("gone"), durable("gone-too")] {
            rig.connect(&with_will(connect, 0));
        }
        let polite = rig.connect(&with_will(clean("polite"), 0));
        rig.disconnect(polite);
        end(&mut rig);
        rig.wall += DAY;
        rig.start().unwrap();

        rig.advance(30 * SECOND - 1);
        rig.connect(&clean("returns"));
        assert_eq!(rig.wills(), NOTHING);
        rig.advance(1);
        assert_eq!(rig.wills(), ["gone", "gone-too"]);
        rig.crash_for(0);
        rig.advance(DAY);
        assert_eq!(rig.wills(), ["gone", "gone-too"]);
    }
}

#[test]
fn a_session_expires_on_time_whatever_restarts_come_between() {
    let mut rig = Rig::new();
    for (client_id, expiry) in [("short", 30), ("long", 100), ("lasting", u32::MAX)] {
        let link = rig.connect(&lasting(client_id, expiry));
        rig.disconnect(link);
    }
    rig.advance(10 * SECOND);
    rig.crash_for(40 * SECOND);
    assert!(!rig.has_session("short"));
    rig.checkpoint();
    rig.crash_for(40 * SECOND);
    rig.advance(10 * SECOND - 1);
    assert!(rig.has_session("long"));
    rig.advance(1);
    assert!(!rig.connect_as(Identity::Open, &durable("long")).1);
    rig.crash_for(200 * 365 * DAY);
    rig.resume(&durable("lasting"));
}

#[test]
fn the_expiry_of_a_session_that_was_connected_starts_with_the_restart() {
    let mut rig = Rig::new();
    rig.connect(&lasting("a", 60));
    rig.crash_for(DAY);
    rig.advance(30 * SECOND);
    rig.crash_for(30 * SECOND - 1);
    assert!(rig.has_session("a"));
    rig.advance(1);
    assert!(!rig.has_session("a"));
}

#[test]
fn a_message_ages_through_downtime_in_a_backlog_a_group_and_history() {
    for filter in ["t", "$share/g/t", "$replay/earliest/t"] {
        let mut rig = Rig::new();
        let link = rig.subscriber(&durable("a"), filter, 1);
        rig.disconnect(link);
        rig.publish(expiring(message("t", "short", 1), 30));
        rig.publish(expiring(message("t", "long", 1), 100));
        rig.advance(10 * SECOND);
        rig.crash_for(20 * SECOND);
        let link = rig.resume(&durable("a"));
        let messages = rig.messages(link).into_iter();
        let left: Vec<_> = messages.map(|it| (it.payload, it.expiry)).collect();
        assert_eq!(left, [("long".into(), Some(70))], "{filter}");
    }
}

#[test]
fn a_retained_message_is_reclaimed_when_it_expires_though_nobody_asks() {
    let mut rig = Rig::new();
    rig.publish(expiring(retained("t/short", "x", 1), 10));
    rig.publish(expiring(retained("t/long", "x", 1), 100));
    rig.publish(expiring(retained("t/replaced", "x", 1), 10));
    rig.publish(retained("t/replaced", "y", 1));
    rig.checkpoint();
    rig.crash_for(60 * SECOND);
    let expiries = rig.look("t/#").into_iter().map(|it| it.expiry);
    assert!(expiries.eq([Some(40), None]));
    rig.advance(40 * SECOND);
    assert_eq!(rig.core().gauges().retained, 1);
}

#[test]
fn a_replay_from_a_time_starts_there_even_if_that_is_yet_to_come() {
    let mut rig = Rig::new();
    let early = rig.subscriber(&clean("a"), "$replay/2027-01-01T00:02:00Z/t", 1);
    for minute in ["0", "1", "2", "3"] {
        rig.publish(message("t", minute, 1));
        rig.advance(60 * SECOND);
    }
    assert_eq!(rig.payloads(early), ["2", "3"]);
    rig.crash_for(60 * SECOND);
    let late = rig.subscriber(&clean("a"), "$replay/4m/t", 1);
    assert_eq!(rig.payloads(late), ["1", "2", "3"]);
}
