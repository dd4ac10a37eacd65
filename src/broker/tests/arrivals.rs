//! Timers and takeovers against clients whose bytes are unread, or who wait for the broker.

use std::sync::Arc;

use serde_json::json;

use super::client::{Got, clean, durable, message};
use super::deadlines::{NOTHING, SECOND, lasting, with_will};
use super::rig::{Link, Rig};
use super::stream::{advance_all, cluster, settle_all};
use crate::auth::{Identity, Policy};
use crate::mqtt::{AckKind, Connect, Disconnect, Packet, Reason, Version};

const ACCEPTED: Got = Got::ConnAck {
    session_present: false,
};

fn two_nodes() -> [Rig; 2] {
    let mut rigs = cluster(2, 0);
    rigs.iter_mut().for_each(|rig| rig.start().unwrap());
    settle_all(&mut rigs);
    rigs.try_into().ok().unwrap()
}

impl Rig {
    /// Leaves a message on the wills' topic, a DISCONNECT and the close unread in the socket.
    fn put_last_words(&mut self, link: Link, payload: &str) {
        self.put_publish(link, message("wills", payload, 0));
        self.put(link, &Packet::Disconnect(Disconnect::default()));
        self.socket(link).is_shut_by_client = true;
    }

    /// Has publishers wait for the disk until `holds_syncs` is cleared.
    fn fill_the_writer(&mut self) {
        let link = self.connect(&clean("heavy"));
        self.holds_syncs = true;
        let large = "x".repeat(1 << 20);
        while !self.core().is_disk_behind() {
            self.put_publish(link, message("bulk", &large, 1));
            self.settle();
        }
    }

    /// Connects a client with a will, a session of 30 s and an ephemeral key, all named `id`.
    fn connect_device(&mut self, id: &str) {
        let link = self.connect(&with_will(lasting(id, 30), 0));
        let set = json!({"key": id, "value": 1, "ephemeral": true}).to_string();
        self.put_publish(link, message("$request/kv/set", &set, 1));
        self.settle();
    }
}

#[test]
fn connections_with_one_id_are_each_read_before_the_next_takes_over() {
    let [node, _] = two_nodes();
    for mut rig in [Rig::new(), node] {
        let numbers = Vec::from_iter((0..50).map(|number| number.to_string()));
        for number in &numbers {
            let link = rig.dial(&with_will(clean("a"), 0), Identity::Open);
            rig.put_last_words(link, number);
        }
        let newest = rig.dial(&clean("a"), Identity::Open);
        assert_eq!(rig.packets(newest), [ACCEPTED]);
        assert_eq!(rig.wills(), numbers);
    }
}

#[test]
fn a_takeover_waits_for_a_connection_that_is_paused_for_the_disk() {
    let mut rig = Rig::new();
    let old = rig.connect(&with_will(clean("a"), 0));
    rig.fill_the_writer();
    rig.put_last_words(old, "last");
    rig.settle();
    let new = rig.dial(&clean("a"), Identity::Open);
    rig.advance(10 * SECOND);
    rig.holds_syncs = false;
    assert_eq!(rig.packets(new), [ACCEPTED]);
    assert_eq!(rig.wills(), ["last"]);
}

#[test]
fn a_takeover_does_not_wait_for_ever() {
    let mut rig = Rig::new();
    rig.connect(&with_will(clean("a"), 0));
    let new = rig.dial(&clean("a"), Identity::Open);
    // The old connection's driver never finds the end of its input.
    for _ in 0..20 {
        rig.skip(100);
        rig.step_timers();
    }
    assert_eq!(rig.core().stats().connected, 1);
    assert!(rig.core().state.wills().is_empty());
    assert_eq!(rig.packets(new), [ACCEPTED]);
    assert_eq!(rig.wills(), ["a"]);
}

#[test]
fn an_old_connection_on_another_node_is_read_first_though_the_new_node_has_not_heard_of_it() {
    for is_behind in [false, true] {
        let [mut a, mut b] = two_nodes();
        let old = a.connect(&with_will(clean("c"), 0));
        if !is_behind {
            b.settle();
        }
        a.put_last_words(old, "last");
        let new = b.dial(&clean("c"), Identity::Open);
        // The old node follows the stream, and is slow to get round to its sockets.
        while b.settle() | a.step_engine() {}
        let mut rigs = [a, b];
        settle_all(&mut rigs);
        assert_eq!(rigs[1].packets(new), [ACCEPTED]);
        assert_eq!(rigs[1].wills(), ["last"]);
    }
}

#[test]
fn a_node_that_dies_while_it_reads_the_old_connection_does_not_keep_the_new_one_out() {
    for (restarts, wait) in [(false, 8 * SECOND), (true, SECOND)] {
        let [mut a, mut b] = two_nodes();
        a.connect(&with_will(clean("c"), 0));
        b.settle();
        let new = b.dial(&clean("c"), Identity::Open);
        while b.settle() | a.step_engine() {}
        match restarts {
            true => a.crash_for(0),
            false => a.kill(),
        }
        b.advance(wait);
        assert_eq!(b.packets(new), [ACCEPTED]);
        assert_eq!(b.wills(), NOTHING);
    }
}

#[test]
fn a_ping_that_waited_through_a_stall_counts_and_silence_does_not() {
    let mut rig = Rig::new();
    let [pinger, _] = ["pinger", "silent"].map(|id| {
        rig.connect(&Connect {
            keep_alive: 2,
            ..with_will(clean(id), 0)
        })
    });
    rig.put(pinger, &Packet::PingReq);
    rig.skip(60 * SECOND);
    assert_eq!(rig.packets(pinger), [Got::PingResp]);
    assert_eq!(rig.wills(), ["silent"]);
}

#[test]
fn keepalive_starts_when_the_connack_leaves() {
    let mut rig = Rig::new();
    rig.holds_syncs = true;
    let connect = Connect {
        keep_alive: 2,
        ..with_will(clean("a"), 0)
    };
    let link = rig.dial(&connect, Identity::Open);
    rig.advance(20 * SECOND);
    rig.holds_syncs = false;
    rig.advance(3 * SECOND);
    assert_eq!(rig.packets(link), [ACCEPTED]);
    rig.advance(1);
    assert_eq!(rig.wills(), ["a"]);
}

#[test]
fn a_closing_connection_lingers_for_as_long_as_its_acknowledgements_wait_for_the_disk() {
    let mut rig = Rig::new();
    let link = rig.connect(&clean("a"));
    rig.holds_syncs = true;
    rig.put_publish(link, message("t", "x", 1));
    rig.disconnect(link);
    rig.advance(20 * SECOND);
    rig.holds_syncs = false;
    assert!(matches!(rig.packets(link)[..], [Got::Ack(..)]));
    assert!(rig.socket(link).is_shut_by_broker);
}

#[test]
fn a_client_whose_connect_waited_through_a_stall_keeps_its_will_session_and_keys() {
    let mut rig = Rig::new();
    rig.connect_device("returns");
    rig.connect_device("gone");
    rig.crash_for(0);
    rig.core().pulse();
    rig.skip(60 * SECOND);
    rig.core().pulse();
    rig.resume(&durable("returns"));
    rig.advance(SECOND);
    assert_eq!(rig.wills(), ["gone"]);
    assert_eq!(rig.core().gauges().keys, 1);
}

#[test]
fn the_grace_lasts_while_a_login_waits_or_is_to_be_tried_again() {
    let mut rig = Rig::new();
    for id in ["waits", "retries", "gone"] {
        rig.connect_device(id);
    }
    rig.crash_for(0);
    rig.core().await_retry("retries", None);
    for _ in 0..120 {
        rig.core().await_login("waits", None);
        rig.advance(SECOND);
    }
    rig.resume(&durable("waits"));
    rig.resume(&durable("retries"));
    rig.advance(3600 * SECOND);
    assert_eq!(rig.wills(), ["gone"]);
    assert_eq!(rig.core().gauges().keys, 2);
}

#[test]
fn a_guesser_puts_a_will_off_by_ten_minutes_at_most_whichever_nodes_it_asks() {
    let mut rigs = two_nodes();
    rigs[0].connect_device("a");
    rigs[0].crash_for(0);
    settle_all(&mut rigs);
    for turn in 0..63 {
        assert!(rigs[1].has_session("a"), "at turn {turn}");
        rigs[turn / 20 % 2].core().await_retry("a", None);
        advance_all(&mut rigs, 10 * SECOND);
    }
    for rig in &mut rigs {
        assert!(!rig.has_session("a"));
        assert_eq!(rig.core().gauges().keys, 0);
    }
    assert_eq!(rigs[1].wills(), ["a"]);
}

#[test]
fn a_wrong_password_or_another_users_name_earns_no_more_time() {
    let mut rig = Rig::stopped(0);
    rig.policy = Arc::new(Policy::with_acl("", &["ann"]));
    rig.start().unwrap();
    let ann = || Identity::Certificate("ann".into());
    for id in ["guessed", "misnamed"] {
        rig.connect_as(ann(), &with_will(clean(id), 0));
    }
    rig.crash_for(0);
    rig.advance(29 * SECOND);
    rig.core().await_login("guessed", Some("ann"));
    rig.core().forfeit_allowance("guessed");
    rig.core().await_retry("guessed", Some("ann"));
    rig.core().await_retry("misnamed", Some("bob"));
    rig.advance(10 * SECOND);
    rig.flush();
    let wills = rig.history.values().map(|it| &it.payload[..]);
    assert!(wills.eq([&b"misnamed"[..], b"guessed"]));
}

#[test]
fn a_disconnect_that_raises_the_session_expiry_gives_the_will_its_whole_delay() {
    for crashes in [false, true] {
        let mut rig = Rig::new();
        let link = rig.connect(&with_will(lasting("a", 1), 60));
        let disconnect = Disconnect {
            reason: Reason::DISCONNECT_WITH_WILL_MESSAGE,
            session_expiry: Some(120),
        };
        rig.put(link, &Packet::Disconnect(disconnect));
        rig.advance(SECOND);
        if crashes {
            rig.crash_for(0);
        }
        rig.advance(59 * SECOND - 1);
        assert_eq!(rig.wills(), NOTHING);
        rig.advance(1);
        assert_eq!(rig.wills(), ["a"]);
    }
}

#[test]
fn after_a_restart_the_session_expiry_still_cuts_a_wills_delay_short() {
    let mut rig = Rig::new();
    rig.connect(&with_will(clean("clean"), 3600));
    rig.connect(&with_will(lasting("brief", 40), 3600));
    rig.crash_for(0);
    rig.advance(30 * SECOND);
    assert_eq!(rig.wills(), ["clean"]);
    rig.advance(10 * SECOND);
    assert_eq!(rig.wills(), ["clean", "brief"]);
}

#[test]
fn max_inflight_is_the_window_unless_the_client_asks_for_less() {
    for (version, max_inflight, asked, window) in [
        (Version::V311, 3, u16::MAX, 3),
        (Version::V5, 3, 100, 3),
        (Version::V5, 1000, 2, 2),
        (Version::V311, u16::MAX, u16::MAX, u16::MAX),
    ] {
        let mut rig = Rig::with(|config| config.sessions.max_inflight = max_inflight);
        let connect = Connect {
            receive_maximum: asked,
            ..Connect::new(version, "a")
        };
        let link = rig.subscriber(&connect, "t", 1);
        let publisher = rig.connect(&clean("publisher"));
        for _ in 0..u32::from(window) + 2 {
            rig.put_publish(publisher, message("t", "", 1));
        }
        assert_eq!(rig.packets(link).len(), usize::from(window));
        rig.put_ack(link, AckKind::PubAck, 1);
        assert!(matches!(&rig.packets(link)[..], [Got::Message(_)]));
    }
}
