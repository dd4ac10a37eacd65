"""Runs each program in examples/clients against a broker of its own on 127.0.0.1."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import unittest
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

ROOT = Path(__file__).resolve().parents[2]
CADDIS = Path(os.environ.get("CADDIS_BINARY", ROOT / "target/debug/caddis")).resolve()
EXAMPLES = ROOT / "examples/clients"
PATIENCE_SECONDS = 30

OPEN = """
listener = [{ protocol = "mqtt", bind = "127.0.0.1:0" }, { protocol = "http", bind = "127.0.0.1:0" }]
"""
FLEET = """
auth = { acl_file = "fleet.acl", admins = ["ops"] }

[[listener]]
protocol = "mqtt"
bind = "127.0.0.1:0"
tls = { cert = "certs/server.crt", key = "certs/server.key", client_ca = "certs/ca.crt" }
"""

Command = list[str | Path]


class BrokerTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        # Nothing is inherited, so no proxy or AWS setting can lead a client elsewhere.
        self.environment = {"PATH": os.environ["PATH"], "CADDIS_LOG__LEVEL": "warn"}
        self.urls: dict[str, str] = {}

    def start(self, command: Command) -> Iterator[str]:
        """Starts a program that ends with the test, and returns its lines of output."""
        process = self.enterContext(
            subprocess.Popen(command, cwd=self.folder, env=self.environment, stdout=subprocess.PIPE, text=True)
        )
        self.addCleanup(process.kill)
        watchdog = threading.Timer(PATIENCE_SECONDS, process.kill)
        self.addCleanup(watchdog.cancel)
        watchdog.start()
        assert process.stdout
        return (line.rstrip("\n") for line in process.stdout)

    def finish(self, command: Command) -> str:
        return subprocess.check_output(
            command, cwd=self.folder, env=self.environment, text=True, timeout=PATIENCE_SECONDS
        )

    def start_broker(self, config: str) -> None:
        (self.folder / "caddis.toml").write_text(config)
        for line in self.start([CADDIS, "--config", "caddis.toml"]):
            if line.startswith("try:"):
                break
            url = line.removeprefix("listening on ")
            self.urls[urlsplit(url).scheme] = url
        self.environment["CADDIS_URL"] = next(iter(self.urls.values()))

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


class Paho(BrokerTest):
    def setUp(self) -> None:
        super().setUp()
        self.start_broker(OPEN)

    def test_replay(self) -> None:
        self.check_replay(self.python("paho_replay.py"), "sensor/1/temp", shows_offsets=True)

    def test_request(self) -> None:
        self.check_request(self.python("paho_request.py"), "visits")


class MqttJsOverTcp(BrokerTest):
    def setUp(self) -> None:
        super().setUp()
        self.start_broker(OPEN)

    def url(self) -> str:
        return self.urls["mqtt"]

    def test_replay(self) -> None:
        self.check_replay(["node", EXAMPLES / "mqttjs-replay.js", self.url()], "sensor/1/temp", shows_offsets=True)

    def test_request(self) -> None:
        self.check_request(["node", EXAMPLES / "mqttjs-request.js", self.url()], "visits")


class MqttJsOverWebSocket(MqttJsOverTcp):
    def url(self) -> str:
        return self.urls["http"].replace("http:", "ws:") + "/mqtt"


class AwsIotWithMutualTls(BrokerTest):
    """The sample ACL grants the device its topics only if the certificate gave it its name."""

    def setUp(self) -> None:
        super().setUp()
        self.finish([CADDIS, "cert", "--client", "sensor-1", "--client", "ops"])
        shutil.copy(ROOT / "config/fleet.acl", self.folder)
        self.start_broker(FLEET)
        self.environment |= {"CADDIS_CA": "certs/ca.crt", "CADDIS_CERT": "certs/ops.crt", "CADDIS_KEY": "certs/ops.key"}

    def test_replay(self) -> None:
        self.check_replay(self.python("aws_replay.py"), "devices/sensor-1/commands/valve", shows_offsets=False)

    def test_request(self) -> None:
        self.check_request(self.python("aws_request.py"), "devices/sensor-1/boots")
