"""A broker of a test's own on 127.0.0.1, and the programs that talk to it."""

import os
import re
import shutil
import subprocess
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

Command = list[str | Path]


def blocks(heading: str, language: str) -> list[str]:
    """The fenced blocks of the clients page, from a heading on."""
    _, section = (ROOT / "docs/how-to/clients.md").read_text().split(f"# {heading}\n")
    return re.findall(rf"^```{language}\n(.*?)^```", section, re.DOTALL | re.MULTILINE)


class BrokerTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        # Nothing is inherited, so no proxy or AWS setting can lead a client elsewhere.
        self.environment = {"PATH": f"{CADDIS.parent}:{os.environ['PATH']}", "CADDIS_LOG__LEVEL": "warn"}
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

    def shell(self, commands: str) -> str:
        return self.finish(["bash", "-euc", commands])

    def copy_sample(self, name: str, added: str = "") -> None:
        """Copies the samples, and moves the listeners of one to free ports on loopback."""
        shutil.copytree(ROOT / "config", self.folder / "config", ignore=shutil.ignore_patterns("passwd"))
        sample = self.folder / "config" / name
        sample.write_text(re.sub(r"0\.0\.0\.0:\d+", "127.0.0.1:0", sample.read_text()) + added)

    def start_broker(self, *arguments: str) -> None:
        for line in self.start([CADDIS, *arguments]):
            if line.startswith("try:"):
                break
            url = line.removeprefix("listening on ")
            self.urls.setdefault(urlsplit(url).scheme, url)
        self.environment["CADDIS_URL"] = next(iter(self.urls.values()))

    def port(self, scheme: str) -> int:
        port = urlsplit(self.urls[scheme]).port
        assert port
        return port
