//! Tests of waking and stopping, with real threads and a simulated disk.

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::oneshot;
use tokio::task::{JoinSet, yield_now};

use super::*;
use crate::log::sim::SimDisk;
use crate::mqtt::client::{self, Incoming};
use crate::mqtt::{self, Packet, Publish, QoS, Subscribe, SubscribeOptions, Version};

impl Transport for DuplexStream {
    fn set_exact(&mut self, _: bool) {}
}

/// Turns a wake-up that never comes into a failure.
async fn soon<T>(future: impl Future<Output = T>) -> T {
    let limited = tokio::time::timeout(Duration::from_secs(30), future);
    limited.await.expect("a wake-up was lost")
}

fn open(disk: &SimDisk, sync: SyncMode) -> Runtime {
    let mut config = Config::default();
    config.storage.sync = sync;
    Runtime::open_on(disk.disk(), &config, Arc::new(Policy::open())).unwrap()
}

/// Starts a runtime whose dispatcher has no timer, since one would hide a lost wake-up.
fn start_without_timers(disk: &SimDisk) -> Runtime {
    let runtime = open(disk, SyncMode::Always);
    let dispatcher = runtime.clone();
    tokio::spawn(async move {
        while dispatcher.dispatch().is_some() {
            dispatcher.0.wake_dispatcher.notified().await;
        }
    });
    runtime
}

struct Client {
    stream: DuplexStream,
    /// This resolves when the connection's task has ended.
    task: oneshot::Receiver<()>,
}

impl Client {
    async fn connect(runtime: &Runtime, client_id: &str) -> Self {
        let ((stream, far_end), (permit, task)) = (duplex(4096), oneshot::channel());
        let connection = NewConnection {
            connect: &Connect::new(Version::V5, client_id),
            identity: Identity::Open,
            peer: ([127, 0, 0, 1], 1).into(),
            rest: &[],
        };
        runtime.connect(far_end, connection, permit);
        let mut client = Self { stream, task };
        assert_eq!(client.receive().await, "CONNACK");
        client
    }

    async fn send(&mut self, packet: Packet<'_>) {
        let mut bytes = Vec::new();
        client::encode(&mut bytes, Version::V5, &packet);
        self.stream.write_all(&bytes).await.unwrap();
    }

    /// Returns the next packet's kind, or its payload if it is a message.
    async fn receive(&mut self) -> String {
        let mut bytes = Vec::new();
        loop {
            let Ok(byte) = soon(self.stream.read_u8()).await else {
                return "closed".into();
            };
            bytes.push(byte);
            if let Some(frame) = mqtt::frame(&bytes, usize::MAX).unwrap() {
                return match Incoming::decode(frame, Version::V5).unwrap() {
                    Incoming::Publish { publish, .. } => str::from_utf8(publish.payload).unwrap(),
                    Incoming::Accepted(_) => "CONNACK",
                    Incoming::SubAck(_) => "SUBACK",
                    Incoming::Ack { .. } => "PUBACK",
                    Incoming::Disconnect { .. } => "DISCONNECT",
                    other => panic!("{other:?}"),
                }
                .into();
            }
        }
    }

    async fn subscribe(runtime: &Runtime, filter: &str) -> Self {
        let mut client = Self::connect(runtime, "subscriber").await;
        let subscribe = Subscribe {
            packet_id: 1,
            identifier: None,
            filters: vec![(filter, SubscribeOptions::from_byte(0).unwrap())],
            user_properties: Vec::new(),
        };
        client.send(Packet::Subscribe(subscribe)).await;
        assert_eq!(client.receive().await, "SUBACK");
        client
    }

    async fn publish(&mut self, qos: QoS) {
        let publish = Publish {
            topic: "t",
            qos,
            packet_id: qos as u16,
            payload: b"hello",
            ..Publish::default()
        };
        self.send(Packet::Publish(publish)).await;
    }
}

/// Cuts the power, restarts, and replays the message, which only a reader thread can now fetch.
async fn assert_message_survives(disk: &SimDisk) {
    disk.power_cycle();
    let runtime = start_without_timers(disk);
    let bytes_read = disk.bytes_read();
    let mut subscriber = Client::subscribe(&runtime, "$replay/earliest/t").await;
    assert_eq!(subscriber.receive().await, "hello");
    assert!(disk.bytes_read() > bytes_read);
    drop(subscriber);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn output_wakes_its_task() {
    let runtime = start_without_timers(&SimDisk::new(0));
    let mut subscriber = Client::subscribe(&runtime, "t").await;
    let mut publisher = Client::connect(&runtime, "publisher").await;
    publisher.publish(QoS::AtMostOnce).await;
    assert_eq!(subscriber.receive().await, "hello");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_due_timer_wakes_a_task() {
    let runtime = open(&SimDisk::new(0), SyncMode::Always);
    runtime.start_tasks();
    let mut subscriber = Client::subscribe(&runtime, "$kv/k").await;
    let set = br#"{"key": "k", "value": 1, "expire": 0.05}"#;
    soon(runtime.request(&Identity::Open, "kv/set", set)).await;
    assert_ne!(subscriber.receive().await, "");
    assert_eq!(subscriber.receive().await, "");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_commit_wakes_the_publisher_and_a_finished_read_the_subscriber() {
    let disk = SimDisk::new(0);
    let runtime = start_without_timers(&disk);
    let mut publisher = Client::connect(&runtime, "publisher").await;
    publisher.publish(QoS::AtLeastOnce).await;
    assert_eq!(publisher.receive().await, "PUBACK");
    // The disk stops here, so that the final sync cannot be what saves the message.
    disk.crash_after(0);
    runtime.shutdown().await.unwrap_err();
    assert_message_survives(&disk).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_wake_up_is_lost_between_racing_tasks_and_threads() {
    let runtime = start_without_timers(&SimDisk::new(0));
    let mut publishers = JoinSet::new();
    for client_id in ["a", "b", "c"] {
        let mut publisher = Client::connect(&runtime, client_id).await;
        publishers.spawn(async move {
            for _ in 0..500 {
                publisher.publish(QoS::AtLeastOnce).await;
                assert_eq!(publisher.receive().await, "PUBACK");
            }
        });
    }
    // A writer that woke only on its own timer would need 100 seconds.
    soon(publishers.join_all()).await;
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn stopping_syncs_and_ends_every_thread_and_task_and_can_be_repeated() {
    let disk = SimDisk::new(0);
    let runtime = open(&disk, SyncMode::Every(Duration::from_hours(1)));
    runtime.start_tasks();
    let mut client = Client::connect(&runtime, "publisher").await;
    client.publish(QoS::AtLeastOnce).await;
    assert_eq!(client.receive().await, "PUBACK");
    soon(runtime.shutdown()).await.unwrap();
    assert_eq!(client.receive().await, "DISCONNECT");
    soon(client.task).await.unwrap_err();
    soon(runtime.shutdown()).await.unwrap();
    assert!(!runtime.is_healthy() && runtime.reader().is_none());
    // Each thread and task holds a clone of the runtime for as long as it runs.
    let all_have_ended = async {
        while Arc::strong_count(&runtime.0) > 1 {
            yield_now().await;
        }
    };
    soon(all_have_ended).await;
    assert_message_survives(&disk).await;
}

#[tokio::test]
async fn a_failed_sync_stops_the_broker_and_acknowledges_nothing() {
    let disk = SimDisk::new(0);
    let runtime = start_without_timers(&disk);
    let mut client = Client::connect(&runtime, "publisher").await;
    disk.fail_next_sync();
    client.publish(QoS::AtLeastOnce).await;
    let cause = soon(runtime.failed()).await;
    assert!(!runtime.is_healthy());
    assert_eq!(soon(runtime.shutdown()).await, Err(cause));
    let last = client.receive().await;
    assert!(last == "DISCONNECT" || last == "closed", "{last}");
}
