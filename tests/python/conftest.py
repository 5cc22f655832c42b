import os

import pytest

from harness import Daemon, Gateway, eventually
from sandpool import Client, Sandbox
from typescript import Project

# Whatever a test forgets, nothing may go to E2B's cloud, through a proxy, or to the user's own daemon.
for name in [name for name in os.environ if name.startswith("E2B_") or name.lower().endswith("_proxy")]:
    del os.environ[name]
os.environ.update(dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"), "http://127.0.0.1:1"))
os.environ["SANDPOOL_SOCKET"] = "/dev/null"


def pytest_sessionfinish(session, exitstatus):
    if exitstatus == 0 and session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped"):
        session.exitstatus = 77


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as running:
        yield running
        eventually(lambda: running.count("leased") == 0)


@pytest.fixture
def client(daemon):
    with Client(daemon.socket) as connected:
        yield connected


@pytest.fixture(scope="module")
def box(daemon):
    """For the tests that leave it usable."""
    with Client(daemon.socket) as connected, Sandbox(client=connected) as acquired:
        yield acquired


@pytest.fixture(scope="module")
def gateway(daemon):
    with Gateway(daemon) as running:
        yield running


@pytest.fixture(scope="session")
def typescript(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("typescript"))
