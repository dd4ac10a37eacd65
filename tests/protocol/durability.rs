//! What was acknowledged survives `kill -9`, with its deadlines.

use std::time::Instant;

use crate::support::mqtt::{Subscribe, SubscribeOptions};
use crate::*;

/// Everything that the broker has handled is on disk once a later write is acknowledged.
fn settle(broker: &Broker) {
    broker.client("settler").publish("settled", "", 1);
}

/// Runs a test across each kind of restart: a clean one, a crash that leaves the state in the log,
/// and a crash that leaves it in a checkpoint.
fn across_restarts(config: &str, test: impl Fn(Broker, fn(&mut Broker)) + Sync) {
    let config = format!("history.max_size = \"8MiB\"\n{config}");
    thread::scope(|scope| {
        for (name, restart) in [
            ("SIGTERM", stop_and_start as fn(&mut Broker)),
            ("SIGKILL", Broker::restart),
            ("SIGKILL after a checkpoint", checkpoint_and_crash),
        ] {
            let (config, test) = (&config, &test);
            let run = move || test(Broker::with_config(config), restart);
            let thread = thread::Builder::new().name(name.into());
            thread.spawn_scoped(scope, run).unwrap();
        }
    });
}

fn stop_and_start(broker: &mut Broker) {
    broker.stop();
    broker.restart();
}

fn checkpoint_and_crash(broker: &mut Broker) {
    let checkpoints = || {
        let metrics = broker.http().get("/metrics").body;
        let mut lines = metrics.lines();
        let count = lines.find_map(|line| line.strip_prefix("caddis_checkpoints_total "));
        count.unwrap().to_owned()
    };
    let before = checkpoints();
    // More than two segments, on a topic that `#` does not match.
    broker
        .client("filler")
        .retain("$filler", bulky(0, 2_200_000));
    eventually("a checkpoint is written", || {
        (checkpoints() != before).then_some(())
    });
    broker.restart();
}

#[test]
fn sessions_keep_their_subscriptions_and_options() {
    across_restarts("", |mut broker, restart| {
        let mut client = broker.connect(&durable(V5, "c"));
        let options = SubscribeOptions {
            no_local: true,
            retain_as_published: true,
            ..qos(1).into()
        };
        client.exchange_subscribe(Subscribe {
            identifier: Some(9),
            filters: vec![("kept/+", options), ("dropped", options)],
            ..Subscribe::default()
        });
        client.unsubscribe("dropped");
        let _bare = broker.connect(&durable(V311, "bare"));
        let _clean = subscriber(&broker, "clean", "kept/+", 1);
        subscribe_and_leave(&broker, "discarded", "kept/+", 1);
        let _discarding = broker.client("discarded");
        restart(&mut broker);

        let mut publisher = broker.client("publisher");
        publisher.publish("dropped", "x", 1);
        publisher.retain("kept/1", "before the return");
        let mut client = resume(&broker, "c");
        client.publish("kept/1", "own", 1);
        let received = client.drain();
        assert_eq!(texts(&received), ["before the return"]);
        assert!(received[0].retain && received[0].subscription_ids == [9]);

        resume(&broker, "bare");
        for id in ["clean", "discarded"] {
            assert!(
                !broker.connect(&durable(V5, id)).accepted.session_present,
                "{id}"
            );
        }
    });
}

#[test]
fn a_backlog_survives_with_or_without_history() {
    for config in ["", "history.topics = []", "storage.sync = \"1s\""] {
        across_restarts(config, |mut broker, restart| {
            subscribe_and_leave(&broker, "c", "t", 1);
            for batch in [0..700, 700..1_400] {
                broker
                    .client("publisher")
                    .publish_all("t", numbers(batch), 1);
                restart(&mut broker);
            }
            let mut client = resume(&broker, "c");
            client.expect(numbers(0..1_400));
            client.expect_silence();
        });
    }
}

#[test]
fn a_clean_stop_repeats_only_what_was_unacknowledged() {
    let mut broker = Broker::start();
    let mut client = broker.connect(&durable(V5, "c"));
    client.subscribe("t", 1);
    broker
        .client("publisher")
        .publish_all("t", numbers(0..100), 1);
    for number in 0..100 {
        let message = client.receive_unacked();
        if number != 10 && number != 70 {
            client.acknowledge(&message);
        }
    }
    client.ping();
    broker.stop();
    client.expect_disconnect(Reason::SERVER_SHUTTING_DOWN);
    broker.restart();
    assert_eq!(texts(&resume(&broker, "c").drain()), ["10", "70"]);
}

#[test]
fn a_qos_2_publish_is_taken_once() {
    across_restarts("", |mut broker, restart| {
        subscribe_and_leave(&broker, "watcher", "t", 2);
        let mut publisher = broker.connect(&durable(V5, "publisher"));
        for dup in [false, true] {
            send_publish(&mut publisher, 7, dup, message("t", "once", 2));
            publisher.expect_ack(AckKind::PubRec, 7);
            restart(&mut broker);
            publisher = resume(&broker, "publisher");
        }
        publisher.send_ack(AckKind::PubRel, 7);
        publisher.expect_ack(AckKind::PubComp, 7);
        restart(&mut broker);

        let mut publisher = resume(&broker, "publisher");
        send_publish(&mut publisher, 7, false, message("t", "same id", 2));
        publisher.expect_ack(AckKind::PubRec, 7);
        assert_eq!(
            texts(&resume(&broker, "watcher").drain()),
            ["once", "same id"]
        );
    });
}

#[test]
fn a_qos_2_delivery_resumes_where_it_was() {
    for filter in [
        "t",
        "$replay/earliest/t",
        "$share/g/t",
        "$share/g/$replay/earliest/t",
    ] {
        across_restarts("", |mut broker, restart| {
            let mut client = broker.connect(&durable(V5, "c"));
            client.subscribe(filter, 2);
            broker
                .client("publisher")
                .publish_all("t", ["received", "sent"], 2);
            let [received, sent] = [(); 2].map(|()| client.receive_unacked());
            client.send_ack(AckKind::PubRec, received.packet_id);
            client.expect_ack(AckKind::PubRel, received.packet_id);
            restart(&mut broker);

            let mut client = resume(&broker, "c");
            client.expect_ack(AckKind::PubRel, received.packet_id);
            client.send_ack(AckKind::PubComp, received.packet_id);
            assert_eq!(client.receive(), Message { dup: true, ..sent }, "{filter}");
            client.publish("t", "next", 2);
            client.expect(["next"]);
        });
    }
}

#[test]
fn retained_messages_survive_and_deleted_ones_stay_deleted() {
    across_restarts("history.topics = []", |mut broker, restart| {
        let mut publisher = broker.client("publisher");
        for topic in ["kept", "replaced", "deleted"] {
            publisher.retain(topic, topic);
        }
        restart(&mut broker);
        let mut publisher = broker.client("publisher");
        publisher.retain("replaced", "new");
        publisher.retain("deleted", "");
        restart(&mut broker);

        let received = subscriber(&broker, "c", "#", 1).drain();
        let mut found = texts(&received);
        found.sort_unstable();
        assert_eq!(found, ["kept", "new"]);
    });
}

#[test]
fn a_qos_0_message_reaches_the_disk_within_a_second() {
    let mut broker = Broker::start();
    let mut publisher = broker.client("publisher");
    publisher.publish("t", "unacknowledged", 0);
    outlive(1);
    broker.restart();
    subscriber(&broker, "c", "$replay/earliest/t", 0).expect(["unacknowledged"]);
}

#[test]
fn time_passes_for_deadlines_while_the_broker_is_down() {
    let mut broker = Broker::start();
    subscribe_and_leave(&broker, "watcher", "#", 1);
    let mut publisher = broker.client("publisher");
    for (name, seconds) in [("brief", 1), ("long", 600)] {
        publisher.publish_with(Publish {
            retain: true,
            expiry: Some(seconds),
            ..message(name, name, 1)
        });
        let expiring = Connect {
            session_expiry: seconds,
            ..durable(V5, name)
        };
        broker.connect(&expiring).disconnect();
    }
    settle(&broker);
    broker.kill();
    outlive(1);
    broker.restart();

    assert!(
        !broker
            .connect(&durable(V5, "brief"))
            .accepted
            .session_present
    );
    resume(&broker, "long");
    let owed = resume(&broker, "watcher").receive();
    let retained = subscriber(&broker, "late", "#", 1).drain();
    assert_eq!(retained.len(), 1);
    for message in [&owed, &retained[0]] {
        assert_eq!(message.text(), "long");
        assert!(
            matches!(message.expiry, Some(500..600)),
            "{:?}",
            message.expiry
        );
    }
}

#[test]
fn a_delayed_will_keeps_its_deadline() {
    across_restarts("", |mut broker, restart| {
        subscribe_and_leave(&broker, "watcher", "gone", 1);
        let start = Instant::now();
        leave_with_will(broker.connect(&with_will(V5, "soon", 2)));
        leave_with_will(broker.connect(&with_will(V5, "much later", 3_600)));
        settle(&broker);
        restart(&mut broker);

        let mut watcher = resume(&broker, "watcher");
        watcher.expect(["soon"]);
        // Downtime is measured on another clock, in whole milliseconds.
        assert!(start.elapsed() >= Duration::from_millis(1_900));
        watcher.expect_silence();
    });
}

#[test]
fn only_clients_that_do_not_return_have_their_wills_published_and_only_once() {
    across_restarts("sessions.restart_grace = \"2s\"", |mut broker, restart| {
        subscribe_and_leave(&broker, "watcher", "gone", 1);
        let _returns = broker.connect(&with_will(V311, "returns", 0));
        let _absent = broker.connect(&Connect {
            clean_start: true,
            ..with_will(V311, "absent", 0)
        });
        broker.connect(&with_will(V5, "polite", 0)).disconnect();
        settle(&broker);
        restart(&mut broker);

        let _returned = resume(&broker, "returns");
        let mut watcher = resume(&broker, "watcher");
        watcher.expect(["absent"]);
        watcher.expect_silence();

        broker.set_config("sessions.restart_grace = \"100ms\"");
        let _last = broker.connect(&with_will(V5, "last", 0));
        restart(&mut broker);
        let mut history = subscriber(&broker, "reader", "$replay/earliest/gone", 1);
        history.expect(["absent", "last"]);
        history.publish("gone", "end", 1);
        history.expect(["end"]);
    });
}

#[test]
fn statistics_are_not_stored_for_a_durable_session() {
    across_restarts("", |mut broker, restart| {
        let mut client = broker.connect(&durable(V311, "c"));
        client.subscribe("$SYS/#", 1);
        assert_eq!(client.receive_on("$SYS/broker/version").qos, 0);
        client.disconnect();
        broker.client("passer-by").disconnect();
        restart(&mut broker);

        assert_eq!(session(&broker, "c")["backlog"], 0);
        let mut client = resume(&broker, "c");
        let _newcomer = broker.client("newcomer");
        client.receive_on("$SYS/clients/newcomer");
    });
}

#[test]
fn a_data_folder_serves_one_broker_at_a_time() {
    let broker = Broker::start();
    let refusal = broker.refusal();
    assert!(refusal.contains("caddis-data"), "{refusal}");
    settle(&broker);
}
