//! A reading in the OpenMetrics text format. Every label's values are a fixed set, or names that an admin chose.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

use super::{ProcessMemory, Reading};
use crate::broker::stats::{BridgeReport, DeadSource, DropCause};
use crate::broker::{ClusterStatus, NodeStatus};
use crate::cluster::StreamHealth;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn encode(reading: &Reading) -> String {
    let mut registry = Registry::default();
    let own = registry.sub_registry_with_prefix("caddis");
    register_counters(own, reading);
    register_gauges(own, reading);
    register_groups(own, reading);
    if let Some(cluster) = &reading.cluster {
        register_cluster(
            own.sub_registry_with_prefix("cluster"),
            cluster,
            reading.stream,
        );
    }
    if !reading.gauges.bridges.is_empty() {
        register_bridges(
            own.sub_registry_with_prefix("bridge"),
            &reading.gauges.bridges,
        );
    }
    own.register(
        "sync_duration_seconds",
        "How long each sync of the log took",
        reading.syncs.clone(),
    );
    own.register(
        "build",
        "The running release",
        Info::new([("version", env!("CARGO_PKG_VERSION"))]),
    );
    if let Some(memory) = ProcessMemory::read() {
        registry.register(
            "process_resident_memory_bytes",
            "Resident memory",
            ConstGauge::new(memory.current),
        );
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .expect("writing to a string cannot fail");
    text
}

fn register_counters(registry: &mut Registry, reading: &Reading) {
    let Reading {
        stats, activity, ..
    } = reading;
    for (name, help, count) in [
        (
            "messages_received",
            "Messages that clients published",
            stats.messages_received,
        ),
        (
            "messages_sent",
            "Messages delivered to clients",
            stats.messages_sent,
        ),
        (
            "messages_refused",
            "Published messages that were refused",
            stats.refused,
        ),
        (
            "received_bytes",
            "Bytes of MQTT received",
            stats.bytes_received,
        ),
        (
            "log_lines_dropped",
            "Lines of the log that standard error had no room for",
            crate::logging::dropped_lines(),
        ),
        ("sent_bytes", "Bytes of MQTT sent", stats.bytes_sent),
        ("connects", "MQTT connections accepted", stats.connects),
        ("checkpoints", "Checkpoints written", activity.checkpoints),
        (
            "compactions",
            "Log segments rewritten to keep only what is owed",
            activity.compactions,
        ),
    ] {
        registry.register(name, help, ConstCounter::new(count));
    }
    let busy = ConstCounter::new(activity.busy.as_secs_f64());
    registry.register(
        "core_busy_seconds",
        "Time spent under the core's lock",
        busy,
    );

    let drops = Family::<_, Counter>::default();
    for cause in DropCause::ALL {
        drops
            .get_or_create(&[("cause", cause.label())])
            .inc_by(stats.dropped[cause as usize]);
    }
    registry.register("messages_dropped", "Messages dropped, by cause", drops);

    let dead_letters = Family::<_, Counter>::default();
    for source in DeadSource::ALL {
        dead_letters
            .get_or_create(&[("source", source.label())])
            .inc_by(stats.dead_letters[source as usize]);
    }
    registry.register(
        "dead_letters",
        "Messages that a group or a bridge has given up on",
        dead_letters,
    );

    let requests = Family::<_, Counter>::default();
    for (&(op, outcome), &count) in &stats.requests {
        requests
            .get_or_create(&[("op", op), ("outcome", outcome)])
            .inc_by(count);
    }
    registry.register(
        "requests",
        "Requests answered, over MQTT and HTTP",
        requests,
    );
}

fn register_groups(registry: &mut Registry, reading: &Reading) {
    let lags = Family::<_, Gauge<u64, AtomicU64>>::default();
    for ([group, filter], lag_ms) in reading.gauges.group_lags_ms.iter().cloned() {
        (lags.get_or_create(&[("group", group), ("filter", filter)])).set(lag_ms.div_ceil(1000));
    }
    registry.register(
        "group_lag_seconds",
        "The age of the oldest message that a standing group has yet to acknowledge",
        lags,
    );
}

fn register_cluster(registry: &mut Registry, cluster: &ClusterStatus, stream: StreamHealth) {
    let faults = Family::<_, Gauge>::default();
    for (cause, is_present) in [
        ("unreachable", stream.is_unreachable),
        ("full", stream.is_full),
        ("damaged", stream.is_damaged),
    ] {
        faults
            .get_or_create(&[("cause", cause)])
            .set(is_present.into());
    }
    registry.register(
        "stream_fault",
        "1 while NATS fails this node in this way",
        faults,
    );
    for (name, help, value) in [
        (
            "member",
            "1 while this node serves clients",
            cluster.is_member.into(),
        ),
        (
            "settings_differ",
            "1 while this node's files differ from the cluster's settings, which it serves by",
            cluster.has_other_settings.into(),
        ),
        (
            "restore_bytes",
            "What this node has yet to download of a snapshot",
            stream.bytes_to_restore,
        ),
        (
            "catch_up_entries",
            "What this node has yet to apply of the stream before it joins",
            stream.entries_to_catch_up,
        ),
        ("nodes", "Nodes that are alive", cluster.nodes.len() as u64),
        (
            "sequence",
            "The last entry of the stream that this node has applied",
            cluster.sequence,
        ),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
    let mut by_node = |name, help, value: fn(&NodeStatus) -> f64| {
        let family = Family::<_, Gauge<f64, AtomicU64>>::default();
        for node in &cluster.nodes {
            (family.get_or_create(&[("node", node.name.to_string())])).set(value(node));
        }
        registry.register(name, help, family);
    };
    by_node("node_self", "1 for the node that answers", |node| {
        node.is_self.into()
    });
    by_node(
        "node_connections",
        "A node's connected MQTT clients",
        |node| node.clients as f64,
    );
    by_node(
        "node_lag_entries",
        "How many entries a node was behind when it wrote its last",
        |node| node.lag as f64,
    );
    by_node(
        "node_silence_seconds",
        "Time since a node's last entry",
        |node| node.silent_ms as f64 / 1000.0,
    );
}

fn register_bridges(registry: &mut Registry, bridges: &[BridgeReport]) {
    let label = |bridge: &BridgeReport| [("bridge", bridge.name.to_string())];
    let mut gauge = |name, help, value: fn(&BridgeReport) -> u64| {
        let family = Family::<_, Gauge<u64, AtomicU64>>::default();
        for bridge in bridges {
            family.get_or_create(&label(bridge)).set(value(bridge));
        }
        registry.register(name, help, family);
    };
    gauge(
        "configured",
        "0 for a bridge that has left the configuration",
        |it| it.is_configured.into(),
    );
    gauge(
        "connected",
        "1 while a bridge is connected to its peer",
        |it| it.status.is_connected.into(),
    );
    gauge(
        "pending_messages",
        "Messages that a bridge has yet to send",
        |it| it.pending,
    );
    gauge("lag_seconds", "The age of the oldest of those", |it| {
        it.lag_ms.div_ceil(1000)
    });
    let mut counter = |name, help, value: fn(&BridgeReport) -> u64| {
        let family = Family::<_, Counter>::default();
        for bridge in bridges {
            family.get_or_create(&label(bridge)).inc_by(value(bridge));
        }
        registry.register(name, help, family);
    };
    counter(
        "messages_sent",
        "Messages that a bridge's peer has taken",
        |it| it.counts.sent,
    );
    counter(
        "messages_received",
        "Messages that a bridge has fetched and stored",
        |it| it.counts.received,
    );
    counter(
        "dead_letters",
        "Messages that a bridge has given up on",
        |it| it.counts.dead,
    );
}

fn register_gauges(registry: &mut Registry, reading: &Reading) {
    let Reading {
        stats,
        gauges,
        disk,
        ..
    } = reading;
    for (name, help, value) in [
        (
            "connections",
            "Connected MQTT clients",
            stats.connected as u64,
        ),
        (
            "sessions",
            "Sessions, connected or not",
            gauges.sessions as u64,
        ),
        (
            "subscriptions",
            "Subscriptions of all sessions",
            stats.subscriptions as u64,
        ),
        (
            "retained_messages",
            "Retained messages",
            gauges.retained as u64,
        ),
        (
            "keys",
            "Keys, service instances and rooms",
            gauges.keys as u64,
        ),
        (
            "waits",
            "Requests that wait for a change",
            gauges.waits as u64,
        ),
        (
            "backlog_messages",
            "QoS 1 and 2 messages owed to sessions and groups",
            gauges.backlog,
        ),
        (
            "max_lag_seconds",
            "The age of the oldest message that a subscriber has yet to acknowledge",
            gauges.max_lag_ms.div_ceil(1000),
        ),
        (
            "throttled_subscribers",
            "Subscribers whose messages are refused because room is short",
            gauges.throttled as u64,
        ),
        (
            "buffered_bytes",
            "What counts towards limits.max_buffered",
            gauges.buffered as u64,
        ),
        (
            "session_memory_bytes",
            "What counts towards limits.max_session_memory",
            gauges.session_memory as u64,
        ),
        (
            "history_bytes",
            "What counts towards history.max_size",
            disk.history_bytes,
        ),
        (
            "storage_bytes",
            "What counts towards storage.max_size",
            disk.total_bytes,
        ),
        (
            "storage_full",
            "1 while writes are refused for lack of space",
            gauges.is_storage_full.into(),
        ),
        (
            "uptime_seconds",
            "Time since the start",
            reading.uptime.as_secs(),
        ),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
}
