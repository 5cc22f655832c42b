"""Harbor's own command on the example task, and the environment beneath it."""

import asyncio
import json
import os
import shlex
import shutil
import subprocess
from contextlib import asynccontextmanager

import pytest
from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths

from harness import PROGRAMS, SOURCE
from manual import example
from sandpool import PermissionDenied, Sandbox, SandpoolError, TooLarge
from sandpool.frameworks.harbor import SandpoolEnvironment


@pytest.fixture(autouse=True)
def _nothing_is_left(client):
    yield
    assert client.sandboxes() == []


@pytest.fixture
def make(tmp_path, image):
    """Without a Dockerfile, the environment is of the image."""
    (tmp_path / "environment").mkdir()

    def environment(dockerfile=None, task=(), **options):
        if dockerfile:
            (tmp_path / "environment/Dockerfile").write_text(f"FROM {image}\n{dockerfile}\n")
        config = EnvironmentConfig(docker_image=None if dockerfile else image, **dict(task))
        options.setdefault("network_policy", config.resolve_baseline())
        return SandpoolEnvironment(tmp_path / "environment", "test", "trial", TrialPaths(tmp_path), config, **options)

    return environment


@asynccontextmanager
async def started(environment, force_build=False):
    await environment.start(force_build)
    try:
        yield environment
    finally:
        await environment.stop(delete=True)


def rewards(tmp_path, image, *more):
    """Runs the manual's command, with the task's base image on the loopback."""
    task = shutil.copytree(SOURCE / "examples/harbor-task", tmp_path / "examples/harbor-task")
    dockerfile = task / "environment/Dockerfile"
    dockerfile.write_text(f"FROM {image}\n" + dockerfile.read_text().partition("\n")[2])
    program, *words = shlex.split(example("Harbor", "sh"))
    subprocess.run(
        [PROGRAMS / program, *words, *more], cwd=tmp_path, env=os.environ | {"HOME": str(tmp_path)}, check=True
    )
    trials = [json.loads(file.read_text()) for file in tmp_path.glob("jobs/*/*/result.json")]
    assert [trial["exception_info"] for trial in trials] == [None] * len(trials)
    return [trial["verifier_result"]["rewards"]["reward"] for trial in trials]


def test_the_manuals_task_is_solved_and_verified_three_times_at_once(tmp_path, image):
    assert rewards(tmp_path, image, "--n-attempts", "3") == [1, 1, 1]


def test_an_agent_that_does_nothing_fails_and_no_delete_keeps_its_sandbox(tmp_path, image, client):
    assert rewards(tmp_path, image, "--agent", "nop", "--no-delete", "--ek", 'build_network=["127.0.0.1:1"]') == [0]
    (kept,) = client.checkpoints()
    assert kept.id in next(tmp_path.glob("jobs/*/*/trial.log")).read_text()
    with Sandbox(checkpoint=kept.id, client=client) as box:
        assert box.files.read_text("numbers.txt") == "15\n25\n2\n"


async def test_trials_share_a_build_until_it_is_forced(make):
    async def built(force_build=False):
        async with started(make("RUN head -c 16 /dev/urandom | md5sum >/built"), force_build) as environment:
            return (await environment.exec("cat built")).stdout

    first, second = await asyncio.gather(built(), built())
    assert first == second != await built(force_build=True)


async def test_more_builds_than_the_daemon_allows_wait_their_turn(make):
    async def run(memory):
        async with started(make("RUN true", {"memory_mb": memory})) as environment:
            return (await environment.sandbox.info()).memory >> 20

    assert await asyncio.gather(run(128), run(129), run(130)) == [128, 129, 130]


async def test_commands_get_the_tasks_folder_variables_and_user(make, tmp_path):
    (tmp_path / "environment/given").write_text("uploaded")
    heard = []

    async def listen(text, stream):
        heard.append((text, stream))

    async with started(make(task={"workdir": "/new", "env": {"A": "task"}})) as environment:
        with environment.with_default_user(7), environment.scoped_output_callback(listen):
            result = await environment.exec("echo $(whoami) $PWD $A $B $(cat given) >&2; exit 3", env={"B": "call"})
        assert (result.stderr, result.return_code) == ("app /new task call uploaded\n", 3)
        assert heard == [(result.stderr, "stderr")]
        for target in ("/tmp", "/tmp/given", "/tmp/new/other"):
            await environment.upload_file(tmp_path / "environment/given", target)
        assert (await environment.exec("cat /tmp/given /tmp/new/other")).stdout == "uploaded" * 2
        with pytest.raises(RuntimeError, match="timed out"):
            await environment.exec("sleep 1000", timeout_sec=1)


async def test_a_download_has_no_link_to_the_hosts_files(make, tmp_path):
    (tmp_path / "private").write_text("of the host")
    async with started(make()) as environment:
        await environment.exec(f"mkdir out; cd out; echo 1 >file; ln -s file near; ln -s {tmp_path}/private far")
        await environment.download_dir("/out", tmp_path / "got")
        with pytest.raises(FileNotFoundError):
            await environment.download_file("/out/far", tmp_path / "got/far")
        with pytest.raises(FileNotFoundError):
            await environment.download_dir("/missing", tmp_path / "got")
    assert {file.name: file.read_text() for file in (tmp_path / "got").iterdir()} == {"file": "1\n", "near": "1\n"}


async def test_a_download_cannot_unpack_to_more_than_the_limit(make, tmp_path, monkeypatch):
    monkeypatch.setattr("sandpool.frameworks.harbor._LARGEST_FOLDER", 1 << 20)
    async with started(make()) as environment:
        await environment.exec("mkdir out; head -c 2000000 /dev/zero >out/file; rm /bin/tar")
        await environment.exec(r"printf '#!/bin/sh\nbusybox tar $* | gzip' >/bin/tar; chmod +x /bin/tar")
        with pytest.raises(TooLarge):
            await environment.download_dir("/out", tmp_path / "got")
    assert not (tmp_path / "got/file").exists()


async def test_the_network_follows_each_phases_policy(make, caplog):
    async with started(make()) as environment:
        assert (await environment.sandbox.info()).network == []
        assert "--ek internet=true" in caplog.text
        await environment.set_network_policy(NetworkPolicy(network_mode="allowlist", allowed_hosts=["127.0.0.1"]))
        assert (await environment.sandbox.info()).network == ["127.0.0.1"]
        with pytest.raises(ValueError, match="the host 'public'"):
            await environment.set_network_policy(NetworkPolicy(network_mode="allowlist", allowed_hosts=["public"]))
        await environment.set_network_policy(NetworkPolicy(network_mode="no-network"))
        assert (await environment.sandbox.info()).network == []


@pytest.mark.parametrize(
    "asked",
    [
        {"task": {"network_mode": "public"}},
        {"internet": True},
        {"internet": True, "dockerfile": "RUN echo build", "task": {"network_mode": "no-network"}},
    ],
)
async def test_the_internet_is_asked_for_when_the_task_or_the_user_says_so(make, asked):
    """The tests' daemon allows only the loopback, so its refusal shows what it was asked."""
    with pytest.raises(PermissionDenied, match="public"):
        await make(**asked).start(False)


async def test_a_start_that_fails_releases_the_sandbox(make):
    with pytest.raises(SandpoolError, match="/etc/passwd"):
        await make(task={"workdir": "/etc/passwd/below"}).start(False)


def test_what_cannot_be_honoured_is_refused(make, tmp_path):
    with pytest.raises(ValueError, match="mounts no host folder"):
        make(mounts=[{"type": "bind", "source": str(tmp_path), "target": "/data"}])
    with pytest.raises(RuntimeError, match="GPU"):
        make(task={"gpus": 1})
    with pytest.raises(ValueError, match="Unknown option 'intrenet'"):
        make(intrenet=True)
    (tmp_path / "environment/docker-compose.yaml").touch()
    with pytest.raises(ValueError, match="docker-compose"):
        make()
