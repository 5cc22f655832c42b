import os
import tempfile

import pytest

from harness import Daemon, eventually
from registry import Registry, busybox
from sandpool import Client

# No framework may report to its makers, find a key for a model, or write to the user's own folders.
_OF_SERVICES = ("OPENAI_", "ANTHROPIC_", "LANGSMITH_", "LANGCHAIN_", "INSPECT_", "HARBOR_", "HF_", "OTEL_")
for name in [name for name in os.environ if name.startswith(_OF_SERVICES) or name.lower().endswith("_proxy")]:
    del os.environ[name]
_NOWHERE = "http://127.0.0.1:1"
_DATA = tempfile.TemporaryDirectory()
os.environ.update(
    HARBOR_TELEMETRY="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    LANGSMITH_ENDPOINT=_NOWHERE,
    LANGSMITH_TRACING="false",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    OPENAI_BASE_URL=_NOWHERE,
    SANDPOOL_SOCKET="/dev/null",
    XDG_DATA_HOME=_DATA.name,
    XDG_STATE_HOME=_DATA.name,
    # Whatever these switches miss goes to a closed port.
    http_proxy=_NOWHERE,
    https_proxy=_NOWHERE,
    no_proxy="127.0.0.1",
)


def pytest_sessionfinish(session, exitstatus):
    if exitstatus == 0 and session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped"):
        session.exitstatus = 77


@pytest.fixture(scope="module")
def daemon():
    """It is the default daemon, which is the one that the adapters use."""
    with Daemon() as running, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SANDPOOL_SOCKET", running.socket)
        yield running
        eventually(lambda: running.count("leased") == 0)


@pytest.fixture
def client(daemon):
    with Client(daemon.socket) as connected:
        yield connected


@pytest.fixture(scope="module")
def image():
    with Registry() as registry:
        yield registry.push("base", [busybox()], Env=["PATH=/bin", "FROM_IMAGE=yes"])
