"""Real daemons and gateways for the tests, each with folders of its own."""

import os
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from sandpool import Client, Unavailable

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("SANDPOOL_BUILD_DIR", SOURCE / "build"))
BACKEND = os.environ.get("SANDPOOL_TEST_BACKEND", "auto")
PROGRAMS = Path(sys.executable).parent
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sandpool"
web = httpx.Client(timeout=120, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def eventually(condition, limit=90):
    deadline = time.monotonic() + limit
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not come about"
        time.sleep(0.05)
    return value


def pixel(png, x, y):
    """For a screenshot, which has one chunk of data and no filters."""
    width = struct.unpack(">I", png[16:20])[0]
    at = y * (3 * width + 1) + 1 + 3 * x
    return zlib.decompress(png[41:-16])[at : at + 3].hex()


def cache_without_builds(folder):
    """It shares Debian's images and the snapshots, which are slow to make, but nothing that a test builds or pulls."""
    for cache in (folder, USER_CACHE):
        cache.mkdir(0o700, parents=True, exist_ok=True)
    for part in ("images", "snapshots", "sizes"):
        (USER_CACHE / part).mkdir(0o700, exist_ok=True)
        (folder / part).symlink_to(USER_CACHE / part)
    return folder


class Daemon:
    """Its guests can reach nothing but the host's loopback."""

    def __init__(
        self,
        config="[templates.default]\nwarm = 1",
        wrapper=(),
        program=BUILD / "bin/sandpoold",
        options=(),
        backend=BACKEND,
    ):
        # Without the test's configuration and wrapper, since a fault that those bring out must fail it and not skip it.
        plain = [BUILD / "bin/sandpoold", "--config", "/dev/null", "--backend", backend, "--check"]
        if (check := subprocess.run(plain, capture_output=True, text=True)).returncode == 1:
            pytest.skip(check.stderr)
        self.folder = Path(tempfile.mkdtemp(prefix="sandpool é "))
        self.socket = str(self.folder / "socket")
        file = self.folder / "config.toml"
        file.write_text(f"proxy_uids = [{os.geteuid()}]\nnetwork.ceiling = []\nnetwork.open = ['127.0.0.1']\n{config}")
        cache = cache_without_builds(self.folder / "cache")
        self.command = [*wrapper, program, "--config", file, "--backend", backend, "--cache-dir", cache, *options]
        subprocess.run([*self.command, "--prepare"], check=True)
        self.start()

    def start(self):
        with (self.folder / "log").open("a") as log:
            options = ["--socket", self.socket, "--state-dir", self.folder / "state"]
            self.process = subprocess.Popen([*self.command, *options], stderr=log)
        eventually(self.answers)

    def answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            with Client(self.socket) as client:
                return client.ping()
        except Unavailable:
            return False

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)

    def cli(self, *words):
        return subprocess.run([BUILD / "bin/sandpool", "--socket", self.socket, *words], capture_output=True, text=True)

    def count(self, field):
        with Client(self.socket) as client:
            return sum(pool[field] for pool in client.stats()["pools"])

    def __enter__(self):
        return self

    def __exit__(self, *error):
        code = self.stop()
        log = (self.folder / "log").read_text()
        shutil.rmtree(self.folder)
        assert code == 0, log


class Gateway:
    """Its tenants are ann and bob, and the internet of its sandboxes is one port of the loopback, or nothing."""

    def __init__(self, daemon, *options, port=0):
        self.daemon = daemon
        self.folder = Path(tempfile.mkdtemp(dir=daemon.folder))
        self.command = [PROGRAMS / "sandpool-gateway", "--keys", self.folder / "keys.toml"]
        self.keys = {tenant: self.manage("add", tenant).stdout.strip() for tenant in ("ann", "bob")}
        self.options = ["--socket", daemon.socket, "--internet", "none", *options]
        self.port = port
        self.start()

    def manage(self, *words):
        return subprocess.run([*self.command, "key", *words], capture_output=True, text=True)

    def start(self):
        with (self.folder / "log").open("a") as log:
            command = [*self.command, *self.options, "--port", str(self.port)]
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        self.url = self.process.stdout.readline().strip()
        assert "://127.0.0.1:" in self.url, (self.folder / "log").read_text()
        self.port = int(self.url.rpartition(":")[2])

    def stop(self):
        self.process.terminate()
        self.process.communicate(timeout=60)

    def http(self, tenant="ann"):
        headers = {"X-API-Key": self.keys[tenant]} if tenant else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def for_e2b(self):
        return dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"), self.url) | {
            "E2B_API_KEY": self.keys["ann"]
        }

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()
        assert "Traceback" not in (log := (self.folder / "log").read_text()), log


@contextmanager
def e2b_gateway(daemon, *options):
    """E2B's SDKs use it, as ann."""
    with Gateway(daemon, *options) as running, pytest.MonkeyPatch.context() as patch:
        for name, value in running.for_e2b().items():
            patch.setenv(name, value)
        yield running
