//! The order of syncs and acknowledgements, seen by having `strace` delay or fail `fdatasync`.

use std::time::Instant;

use crate::support::mqtt::{Subscribe, Unsubscribe};
use crate::*;

const DELAY: Duration = Duration::from_secs(1);

fn tampered(config: &str, injection: &str) -> Broker {
    let strace = "strace -D -f --seccomp-bpf -o syncs.txt -e trace=fdatasync";
    Setup::new(config)
        .under(&format!("{strace} -e inject=fdatasync:{injection}"))
        .start()
}

fn on_slow_disk(config: &str) -> Broker {
    tampered(config, &format!("delay_exit={}", DELAY.as_micros()))
}

#[test]
#[ignore = "needs strace"]
fn every_promise_waits_for_its_sync() {
    let broker = on_slow_disk("");
    let subscribe = Packet::Subscribe(Subscribe {
        packet_id: 1,
        filters: vec![("unused", qos(1).into())],
        ..Subscribe::default()
    });
    let unsubscribe = Packet::Unsubscribe(Unsubscribe {
        packet_id: 2,
        filters: vec!["unused"],
    });
    let publish = |level| {
        Packet::Publish(Publish {
            packet_id: 3,
            ..message("t", "x", level)
        })
    };
    let release = Packet::PubRel(mqtt::Ack {
        packet_id: 3,
        reason: Reason::SUCCESS,
    });
    let conversations = [
        vec![subscribe, unsubscribe],
        vec![publish(1)],
        vec![publish(2), release],
    ];
    thread::scope(|scope| {
        for (index, packets) in conversations.iter().enumerate() {
            let broker = &broker;
            scope.spawn(move || {
                let start = Instant::now();
                let mut client = broker.connect(&durable(V5, &index.to_string()));
                assert!(start.elapsed() >= DELAY, "CONNACK came early");
                for packet in packets {
                    let start = Instant::now();
                    client.send(packet);
                    let reply = client.reply();
                    assert!(start.elapsed() >= DELAY, "{reply:?} came early");
                }
            });
        }
    });
}

#[test]
#[ignore = "needs strace"]
fn a_slow_disk_holds_up_neither_qos_0_nor_pingresp() {
    let broker = on_slow_disk("");
    let mut client = subscriber(&broker, "c", "fast", 0);
    send_publish(&mut client, 1, false, message("slow", "x", 1));
    send_publish(&mut client, 0, false, message("fast", "x", 0));
    client.send(&Packet::PingReq);
    let replies = [(); 3].map(|()| client.read().unwrap());
    assert!(
        matches!(replies[2], Reply::Ack(AckKind::PubAck, 1, _)),
        "{replies:?}"
    );
}

#[test]
#[ignore = "needs strace"]
fn after_a_failed_sync_nothing_more_is_acknowledged() {
    // Only one sync fails, so a broker that tried again would seem to succeed.
    const FAILING: usize = 20;
    let mut broker = tampered("", &format!("error=EIO:when={FAILING}"));
    let mut client = broker.client("c");
    let mut acknowledged = 0;
    loop {
        send_publish(
            &mut client,
            1,
            false,
            message("t", &acknowledged.to_string(), 1),
        );
        match client.try_reply() {
            Some(Reply::Ack(_, _, answer)) if !answer.reason.is_failure() => acknowledged += 1,
            _ => break,
        }
        assert!(acknowledged < FAILING);
    }
    assert!(!broker.wait().success());
    broker.wait_for_log(&["Input/output error"]);

    broker.restart();
    subscriber(&broker, "reader", "$replay/earliest/t", 1).expect(numbers(0..acknowledged));
}

#[test]
#[ignore = "needs strace"]
fn a_system_without_fallocate_stores_messages_all_the_same() {
    let strace = "strace -D -f --seccomp-bpf -o calls.txt -e trace=fallocate";
    let setup = Setup::new("").under(&format!("{strace} -e inject=fallocate:error=ENOSYS"));
    let mut broker = setup.start();
    broker.client("publisher").retain("a", "kept");
    eventually("fallocate has failed", || {
        let calls = std::fs::read_to_string(broker.path("calls.txt")).ok()?;
        calls.contains("ENOSYS").then_some(())
    });
    broker.restart();
    let mut client = broker.client("subscriber");
    client.subscribe("a", 1);
    client.expect(["kept"]);
}
