//! A real Mosquitto as the peer.

use std::fs;
use std::net::SocketAddr;

use tempfile::TempDir;

use crate::fetching::check_an_edge_without_room;
use crate::ledger::Ledger;
use crate::proxy::{Direction, Proxy};
use crate::support::*;
use crate::{await_status, bridge_to, status};

struct Mosquitto {
    address: SocketAddr,
    _process: Peer,
    _folder: TempDir,
}

impl Mosquitto {
    /// It keeps nothing on disk, so a new one has lost every session.
    fn start(more: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let process = Peer::start("mosquitto", " running", |command, port| {
            let config = format!(
                "listener {port} 127.0.0.1\nallow_anonymous true\nuser root\n\
                 set_tcp_nodelay true\nmax_queued_messages 0\n{more}\n"
            );
            fs::write(folder.path().join("m.conf"), config).unwrap();
            command.args(["-c", "m.conf"]).current_dir(&folder);
        });
        Self {
            address: ([127, 0, 0, 1], process.port).into(),
            _process: process,
            _folder: folder,
        }
    }

    fn client(&self, client_id: &str) -> Client {
        let mut client = Client::dial(self.address);
        client.connect(&Connect::new(V5, client_id));
        client
    }

    fn subscriber(&self, filter: &str) -> Client {
        let mut client = self.client("subscriber");
        client.subscribe(filter, 1);
        client
    }
}

fn keep_a_ledger(version: &str) {
    let mut peer = Mosquitto::start("");
    let proxy = Proxy::to(peer.address);
    let keys = format!(
        "version = '{version}'\nkeepalive = 1\n\
         out = [{{ filter = 'sensor/#', remote_prefix = 'site/' }}]\n\
         in = [{{ filter = '#', remote_prefix = 'site/cmd/', local_prefix = 'cmd/' }}]"
    );
    let mut edge = Broker::with_config(&bridge_to(&proxy.url("mqtt"), &keys));
    let (mut up, mut down) = (Ledger::on("sensor/1"), Ledger::on("site/cmd/1"));
    let mut subscriber = peer.subscriber("site/sensor/1");
    await_status(&edge, "connected", true);

    for fault in ["cut", "half-open", "kill the edge"] {
        println!("{fault}");
        let direction = if fault == "cut" {
            Direction::Down
        } else {
            Direction::Up
        };
        proxy.lose(direction);
        up.write(&mut edge.client("sensor"), 100);
        down.write_at(&mut peer.client("operator"), 50, 1);
        proxy.await_loss();
        proxy.turn_away();
        match fault {
            "cut" => proxy.cut(),
            "half-open" => proxy.lose(Direction::Down),
            _ => edge.restart(),
        }
        up.write(&mut edge.client("sensor"), 100);
        down.write_at(&mut peer.client("operator"), 50, 1);
        proxy.lead_to(peer.address);
        await_status(&edge, "pending", 0);
    }

    // What Mosquitto holds dies with it, so both ends catch up first.
    let mut found = up.read(&mut subscriber);
    down.assert_at_least_once(&down.replay(&edge, "cmd/1"));
    proxy.turn_away();
    proxy.lose(Direction::Up);
    up.write(&mut edge.client("sensor"), 100);
    peer = Mosquitto::start("");
    let mut subscriber = peer.subscriber("site/sensor/1");
    proxy.lead_to(peer.address);
    found.extend(up.read(&mut subscriber));
    up.assert_at_least_once(&found);
    down.write_at(&mut peer.client("operator"), 50, 1);
    down.assert_at_least_once(&down.replay(&edge, "cmd/1"));
}

#[test]
#[ignore = "needs mosquitto"]
fn each_message_crosses_at_least_once_in_mqtt_5() {
    keep_a_ledger("5");
}

#[test]
#[ignore = "needs mosquitto"]
fn each_message_crosses_at_least_once_in_mqtt_3() {
    keep_a_ledger("3.1.1");
}

#[test]
#[ignore = "needs mosquitto"]
fn there_is_no_echo_and_retained_messages_do_not_come_again() {
    for version in ["5", "3.1.1", "3.1"] {
        let peer = Mosquitto::start("");
        let proxy = Proxy::to(peer.address);
        let mut operator = peer.client("operator");
        operator.retain("t/limit", "10");
        let edge = Broker::start();
        let mut device = edge.client("device");
        device.subscribe("t/#", 1);
        let rules = "out = [{ filter = 't/up' }]\nin = [{ filter = 't/#' }]";
        let keys = format!("version = '{version}'\nclient_id = 'edge'\n{rules}");
        edge.set_config(&bridge_to(&proxy.url("mqtt"), &keys));
        edge.reload();
        device.expect(["10"]);

        operator.subscribe("t/up", 1);
        operator.retain("t/mode", "eco");
        device.expect(["eco"]);
        // This is acknowledged after those, so nothing is left to repeat when the link is cut.
        device.publish("t/up", "first", 1);
        operator.expect(["first"]);
        await_status(&edge, "pending", 0);
        if version == "3.1" {
            // It cannot say that it has kept the session.
            continue;
        }
        device.retain("t/limit", "20");
        proxy.cut_and_mend();
        device.publish("t/up", "second", 1);
        while operator.receive().text() != "second" {}
        operator.publish("t/last", "last", 1);
        device.expect(["first", "20", "second", "last"]);

        let mut late = edge.client("late");
        late.subscribe("t/#", 1);
        late.expect(["20", "eco"]);
    }
}

#[test]
#[ignore = "needs mosquitto"]
fn the_limits_in_its_connack_are_obeyed() {
    let limits = "max_qos 0\nretain_available false\nmax_packet_size 500\nmax_keepalive 10";
    let peer = Mosquitto::start(limits);
    let proxy = Proxy::to(peer.address);
    let edge = Broker::with_config(&bridge_to(&proxy.url("mqtt"), "out = [{ filter = '#' }]"));
    let mut subscriber = peer.client("subscriber");
    subscriber.subscribe("t", 0);
    let mut sensor = edge.client("sensor");
    sensor.retain("t", "retained");
    sensor.publish("t", bulky(0, 500), 1);
    sensor.publish("t", "last", 2);
    subscriber.expect(["retained", "last"]);
    await_status(&edge, "dead", 1);
    assert_eq!(proxy.connections(), 1, "{}", status(&edge));
}

#[test]
#[ignore = "needs mosquitto"]
fn an_edge_without_room_goes_on_sending_and_gets_the_rest_later() {
    for version in ["5", "3.1.1"] {
        let peer = Mosquitto::start("");
        let (url, keys) = (
            format!("mqtt://{}", peer.address),
            format!("version = '{version}'"),
        );
        check_an_edge_without_room(&url, &keys, peer.client("operator"));
    }
}
