"""What a model types first in the default template, with mirrors on the loopback."""

import asyncio
import os
import subprocess
import sys

import pytest

from harness import SOURCE, Daemon
from mirrors import serving
from model import model_of
from sandpool import BadRequest, CommandFailed, Sandbox


@pytest.fixture(scope="module")
def mirrors(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("mirrors")) as served:
        for name in ("first", "second", "third"):
            served.add_wheel(name, 1, {f"{name}.py": f"word = {name!r}"})
        served.add_installed("pytest", "pluggy", "iniconfig", "packaging", "pygments")
        served.add_deb("greet", "#!/bin/sh\necho hello\n")
        yield served


@pytest.fixture(scope="module")
def daemon(mirrors):
    config = f"network.sets.packages = ['{mirrors.rule}']\n[templates.default]\nwarm = 1\nmirrors = {mirrors.setting}"
    with Daemon(config) as running:
        yield running


@pytest.mark.parametrize("user", ["root", "user"])
def test_one_word_lets_pip_and_apt_install(client, mirrors, user):
    with Sandbox(client=client, network=["packages"], user=user) as box:
        assert box.info().network == [mirrors.rule]
        assert box.run_code("import first").exception.name == "ModuleNotFoundError"
        ran = box.run_code("%pip install first\nimport first\nfirst.word")
        assert (ran.value, ran.stderr) == ("'first'", "")
        assert box.run("sudo apt-get install greet >&2 && greet").check().stdout == "hello\n"
        if user == "root":
            script = (
                "python -m venv v && source v/bin/activate && pip -q install second && python -m second && pip list"
            )
            assert "first" not in (listed := box.run(script).check().stdout) and "second" in listed


def test_a_failed_install_names_the_host(daemon, client, mirrors):
    with Sandbox(client=client) as box:
        with pytest.raises(CommandFailed, match=mirrors.rule):
            box.run("pip install --retries 0 third").check()
        assert box.run("getent hosts a.test").network_refused == ["a.test"]
        assert box.session().run("getent hosts b.test").network_refused == ["b.test"]
        assert box.run_code("!getent hosts c.test").network_refused == ["c.test"]
        assert box.run("true").network_refused == []
    with pytest.raises(BadRequest, match="did you mean 'packages'"):
        Sandbox(client=client, network=["pakages"])

    async def install():
        async with model_of(daemon.socket) as model:
            return await model.text("run_command", sandbox=await model.id("start_sandbox"), command="apt install greet")

    assert f"not allowed to reach: {mirrors.rule}" in asyncio.run(install())


def test_the_example_does_the_whole_job(daemon, client, tmp_path):
    env = os.environ | {"SANDPOOL_SOCKET": daemon.socket, "NETWORK": "packages"}
    command = [sys.executable, SOURCE / "examples/fix-a-bug/run.py", tmp_path / "made"]
    assert subprocess.check_output(command, env=env, text=True).splitlines()[:4] == [
        "At first: 3 failed",
        "After one fix: 2 failed",
        "Allow a fraction: 1 failed",
        "Allow any decimal number: 0 failed",
    ]
    log = subprocess.check_output(["git", "log", "--format=%s", "HEAD..fixed"], cwd=tmp_path / "made", text=True)
    assert log == "Allow any decimal number\nGive an hour all its seconds\n"
    assert client.checkpoints() == []
