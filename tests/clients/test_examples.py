"""Runs each program in examples/clients against the configuration that the manual names for it."""

import json
import subprocess
import sys
from urllib.parse import urlsplit

from harness import CADDIS, EXAMPLES, BrokerTest, Command

ANY_PORTS = ("--mqtt", "127.0.0.1:0", "--http", "127.0.0.1:0")


class ProgramTest(BrokerTest):
    def python(self, program: str) -> Command:
        url = urlsplit(self.environment["CADDIS_URL"])
        return [sys.executable, EXAMPLES / program, "127.0.0.1", str(url.port)]

    def check_replay(self, command: Command, topic: str, *, shows_offsets: bool) -> None:
        def publish(payload: str) -> str:
            offset = json.loads(self.finish([CADDIS, "pub", topic, payload, "--json"]))["offset"]
            return f"{offset} {topic} {payload}" if shows_offsets else f"{topic} {payload}"

        first = publish("first")
        self.finish([CADDIS, "pub", "another/topic", "left out"])
        second = publish("second")
        lines = self.start(command)
        self.assertEqual([next(lines), next(lines)], [first, second])
        self.assertEqual(publish("live"), next(lines))

    def check_request(self, command: Command, key: str) -> None:
        self.finish([CADDIS, "kv", "set", key, "41"])
        reply = json.loads(self.finish(command))
        self.assertEqual(reply, {"ok": True, "key": key, "exists": True, "version": 2, "value": 42})


class Paho(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.start_broker(*ANY_PORTS)

    def test_replay(self) -> None:
        self.check_replay(self.python("paho_replay.py"), "sensor/1/temp", shows_offsets=True)

    def test_request(self) -> None:
        self.check_request(self.python("paho_request.py"), "visits")


class WithoutHistory(ProgramTest):
    def test_a_refused_replay_ends_its_program(self) -> None:
        (self.folder / "caddis.toml").write_text('history.topics = ["another/#"]')
        self.start_broker("--config", "caddis.toml", *ANY_PORTS)
        mqtt_js: Command = ["node", EXAMPLES / "mqttjs-replay.js", self.urls["mqtt"]]
        for command in [self.python("paho_replay.py"), mqtt_js]:
            with self.assertRaises(subprocess.CalledProcessError):
                self.finish(command)


class MqttJsOverTcp(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.start_broker(*ANY_PORTS)

    def url(self) -> str:
        return self.urls["mqtt"]

    def test_replay(self) -> None:
        self.check_replay(["node", EXAMPLES / "mqttjs-replay.js", self.url()], "sensor/1/temp", shows_offsets=True)

    def test_request(self) -> None:
        self.check_request(["node", EXAMPLES / "mqttjs-request.js", self.url()], "visits")


class MqttJsOverWebSocket(MqttJsOverTcp):
    def url(self) -> str:
        return self.urls["http"].replace("http:", "ws:") + "/mqtt"


class AwsIotWithMutualTls(ProgramTest):
    """The sample ACL grants the device its topics only if the certificate gave it its name."""

    def setUp(self) -> None:
        super().setUp()
        self.finish([CADDIS, "cert", "--client", "sensor-1", "--client", "ops"])
        self.copy_sample("fleet.toml")
        self.shell("caddis passwd config/passwd ops --iterations 1 <<< secret")
        self.start_broker("--config", "config/fleet.toml")
        self.environment |= {"CADDIS_CA": "certs/ca.crt", "CADDIS_CERT": "certs/ops.crt", "CADDIS_KEY": "certs/ops.key"}

    def test_replay(self) -> None:
        self.check_replay(self.python("aws_replay.py"), "devices/sensor-1/commands/valve", shows_offsets=False)

    def test_request(self) -> None:
        self.check_request(self.python("aws_request.py"), "devices/sensor-1/boots")
