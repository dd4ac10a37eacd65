"""Follows the recipes of the clients page that share a broker with an ACL."""

import json
import queue
from typing import Literal

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from harness import CADDIS, EXAMPLES, PATIENCE_SECONDS, ROOT, BrokerTest, blocks

PASSWORD = "secret"


class RecipeTest(BrokerTest):
    def setUp(self) -> None:
        super().setUp()
        self.copy_sample("network.toml", 'acl_file = "home.acl"\n')
        (self.folder / "config/home.acl").write_text(blocks("Under an ACL", "acl")[0])
        add_users, start = blocks("Under an ACL", "sh")[0].splitlines()
        self.shell(add_users.replace("$user", f"$user --iterations 1 <<< {PASSWORD}"))
        self.start_broker(*start.split()[1:])
        self.environment["CADDIS_PASSWORD"] = PASSWORD

    def admin(self, *arguments: str) -> str:
        return self.finish([CADDIS, *arguments, "-u", "ops"])


class NodeRed(RecipeTest):
    def start_node_red(self) -> None:
        flow = json.loads((EXAMPLES / "node-red-flow.json").read_text())
        [broker] = [node for node in flow if node["type"] == "mqtt-broker"]
        broker.update(broker="127.0.0.1", port=self.port("mqtt"))
        (self.folder / "flows.json").write_text(json.dumps(flow))
        login = {broker["id"]: {"user": "node-red", "password": PASSWORD}}
        (self.folder / "flows_cred.json").write_text(json.dumps(login))
        # With neither root it opens no port, and with no telemetry it calls nobody.
        settings = {"httpAdminRoot": False, "httpNodeRoot": False, "credentialSecret": False}
        text = json.dumps(settings | {"telemetry": {"enabled": False}})
        (self.folder / "settings.js").write_text(f"module.exports = {text};")
        program = ROOT / "tests/clients/node_modules/node-red/red.js"
        lines = self.start(["node", program, "--userDir", self.folder, "flows.json"])
        self.assertTrue(any("Connected to broker" in line for line in lines))

    def test_the_flow_counts_orders_from_before_and_after_its_start(self) -> None:
        set_group, order = blocks("Node-RED", "sh")[:2]
        self.admin("pub", "orders/earlier", '{"item":"milk","amount":5}')
        self.shell(set_group)
        self.admin("pub", "orders/while-down", '{"item":"milk","amount":1}')
        self.start_node_red()
        self.assertEqual(self.shell(order).split()[-1], "2")
        self.assertEqual(self.admin("kv", "get", "orders/milk").split()[-1], "6")


class MqttExplorer(RecipeTest):
    def explore(self, user: str, transport: Literal["tcp", "websockets"]) -> Client:
        """Connects and subscribes as MQTT Explorer does, which takes any refusal for an error."""
        self.messages: queue.Queue[MQTTMessage] = queue.Queue()
        granted: queue.Queue[list[ReasonCode]] = queue.Queue()
        client = Client(CallbackAPIVersion.VERSION2, f"mqtt-explorer-{user}", transport=transport)
        client.username_pw_set(user, PASSWORD)
        client.ws_set_options("/ws")
        client.on_message = lambda _client, _userdata, message: self.messages.put(message)
        client.on_subscribe = lambda _client, _userdata, _id, reasons, _properties: granted.put(reasons)
        client.connect("127.0.0.1", self.port("mqtt" if transport == "tcp" else "http"))
        client.loop_start()
        self.addCleanup(client.loop_stop)
        self.addCleanup(client.disconnect)
        for topic_filter in ["#", "$SYS/#"]:
            client.subscribe(topic_filter)
            self.assertFalse(granted.get(timeout=PATIENCE_SECONDS)[0].is_failure)
        return client

    def next_on(self, prefix: str) -> MQTTMessage:
        while not (message := self.messages.get(timeout=PATIENCE_SECONDS)).topic.startswith(prefix):
            pass
        return message

    def check_browsing_and_deleting(self, transport: Literal["tcp", "websockets"]) -> None:
        self.admin("pub", "--retain", "hall/light", "on")
        client = self.explore("explorer", transport)
        self.assertEqual(self.next_on("hall/").payload, b"on")
        self.assertFalse(self.next_on("$SYS/broker/version").payload[:1].isdigit())
        client.publish("hall/light", b"", retain=True)
        self.assertEqual(self.next_on("hall/").payload, b"")
        self.assertNotIn("hall/light", self.admin("retained", "list", "#"))

    def test_over_tcp(self) -> None:
        self.check_browsing_and_deleting("tcp")

    def test_over_websocket(self) -> None:
        self.check_browsing_and_deleting("websockets")

    def test_a_user_with_narrow_rights_sees_only_its_own(self) -> None:
        self.explore("node-red", "tcp")
        self.admin("pub", "hall/light", "on")
        self.admin("pub", "orders/1", "tea")
        self.assertEqual(self.next_on("").topic, "orders/1")


class MosquittoAsABridge(RecipeTest):
    def test_readings_go_up_and_commands_come_down(self) -> None:
        bridge = blocks("Mosquitto, as a bridge", "mosquitto")[0]
        bridge = bridge.replace("localhost:1883", f"127.0.0.1:{self.port('mqtt')}").replace("PASSWORD", PASSWORD)
        socket = self.folder / "mosquitto.socket"
        site = f"user root\nlistener 0 {socket}\nallow_anonymous true\nlog_type error\n"
        (self.folder / "mosquitto.conf").write_text(site + bridge)
        self.admin("pub", "--retain", "shed/cmd/door", "lock")
        state = self.start([CADDIS, "sub", "-u", "ops", "$SYS/broker/connection/shed/state"])
        self.start(["mosquitto", "-c", "mosquitto.conf"])
        self.assertEqual(next(state).split()[-1], "1")

        self.assertEqual(self.shell(f"mosquitto_sub --unix {socket} -t cmd/# -v -C 1"), "cmd/door lock\n")
        self.shell(f"mosquitto_pub --unix {socket} -q 1 -t sensor/temp -m 7")
        readings = self.start([CADDIS, "sub", "-u", "ops", "$replay/earliest/shed/sensor/#"])
        self.assertEqual(next(readings).split()[-1], "7")
