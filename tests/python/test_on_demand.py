"""With no daemon running and no socket named, the clients start one."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import BACKEND, BUILD, eventually

SDK = [sys.executable, "-c", "from sandpool import Client; print(Client().stats()['supervisor_pid'])"]


@pytest.fixture
def home(daemon, tmp_path_factory, monkeypatch):
    """The other daemon has built the template, or skipped the test."""
    if os.path.exists("/run/sandpool/sandpool.sock"):
        pytest.skip("the clients would use this machine's service")
    folder = tmp_path_factory.mktemp("home")
    (folder / "sandpool").mkdir()
    config = f"backend = '{BACKEND}'\nlimits.idle_exit = '2s'\ntemplates.default.warm = 0"
    (folder / "sandpool/sandpool.toml").write_text(config)
    monkeypatch.delenv("SANDPOOL_SOCKET")
    monkeypatch.setenv("PATH", f"{BUILD}/bin:{os.environ['PATH']}")
    for name in ("XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(folder))
    monkeypatch.setenv("XDG_STATE_HOME", str(daemon.folder))
    yield folder / "sandpool"
    cli("shutdown")


def cli(*words):
    return subprocess.run(["sandpool", *words], capture_output=True, text=True)


def test_clients_share_one_daemon_that_ends_when_it_holds_nothing(home):
    commands = [SDK, ["sandpool", "acquire", "--name", "held"], SDK, ["sandpool", "run", "-n", "echo", "ran"]]
    clients = [subprocess.Popen(one, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for one in commands]
    printed, said = zip(*(one.communicate() for one in clients), strict=True)
    assert "".join(said).count("started a daemon") == 1, said
    assert printed[0] == printed[2] and printed[3] == "ran\n"
    time.sleep(4)
    assert cli("release", "held").stderr == ""
    eventually(lambda: not Path(f"/proc/{int(printed[0])}/exe").exists())
    assert cli("health").returncode != 0 and not (home / "sandpool.sock").exists()
    assert "started a daemon" in subprocess.run(SDK, capture_output=True, text=True).stderr


def test_the_typescript_sdk_starts_one_too(typescript, home):
    assert typescript.evaluate("console.log((await new Client().run('echo ran')).stdout.trim())") == "ran\n"


def test_that_daemon_reloads_a_changed_configuration(home):
    assert cli("acquire").returncode == 0
    with (home / "sandpool.toml").open("a") as config:
        config.write("\ntemplates.added.warm = 0")
    eventually(lambda: "added" in cli("template", "ls").stdout)


def test_a_named_socket_that_is_dead_is_an_error(home, monkeypatch):
    named = str(home / "sandpool.sock")
    assert cli("--socket", named, "ls").returncode != 0
    with monkeypatch.context() as changes:
        changes.setenv("SANDPOOL_SOCKET", named)
        assert named in cli("ls").stderr and "Unavailable" in subprocess.run(SDK, capture_output=True, text=True).stderr
    assert not os.path.exists(named)
    (home / "sandpool.toml").write_text("wram = 1")
    assert "wram" in cli("ls").stderr and "wram" in subprocess.run(SDK, capture_output=True, text=True).stderr
