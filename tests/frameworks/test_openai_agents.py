"""Whole runs of a sandbox agent with a scripted model, and the sessions beneath them."""

import asyncio
import io
import json
import tarfile
import urllib.request
from pathlib import Path

import pytest
from agents import RunConfig, Runner
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig, errors
from agents.sandbox.entries import File, InContainerMountStrategy, LocalDir, RcloneMountPattern, S3Mount
from agents.sandbox.manifest import Environment
from agents.sandbox.snapshot import LocalSnapshotSpec
from agents.sandbox.types import User
from agents.sandbox.workspace_paths import SandboxPathGrant
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

from manual import run_example
from sandpool import BadRequest
from sandpool.frameworks.openai_agents import (
    CheckpointSnapshot,
    CheckpointSnapshotSpec,
    SandpoolSandboxClient,
    SandpoolSandboxClientOptions,
)

CLIENT = SandpoolSandboxClient()
RCLONE = InContainerMountStrategy(pattern=RcloneMountPattern())


@pytest.fixture(autouse=True)
def _nothing_is_left(client):
    yield
    assert client.sandboxes() == []
    for checkpoint in client.checkpoints():
        client.delete_checkpoint(checkpoint)


def shell(command, number=0):
    return [function_call("exec_command", {"cmd": command, "yield_time_ms": 30_000}, call_id=f"call-{number}")]


def outputs(result):
    return [item.output for item in result.new_items if item.type == "tool_call_output_item"]


def through_json(session):
    return CLIENT.deserialize_session_state(json.loads(json.dumps(CLIENT.serialize_session_state(session.state))))


async def printed(session, command, **options):
    result = await session.exec(command, **options)
    assert result.ok(), result.stderr
    return result.stdout.decode()


async def until_it_ends(session, update):
    output = update.output
    while update.process_id:
        update = await session.pty_write_stdin(session_id=update.process_id, chars="")
        output += update.output
    return output.decode(), update.exit_code


async def test_the_manuals_second_run_continues_from_a_checkpoint(client):
    add = "awk '{ n += $1 } END { print n }' numbers.txt >/tmp/sum"
    model = ScriptedModel(
        [shell(add), [assistant_message("done")], shell("cat /tmp/sum", 1), [assistant_message("42")]]
    )
    ended = await asyncio.to_thread(run_example, "OpenAI's Agents SDK", model=model)
    assert outputs(ended["second"])[0].endswith("42\n")
    assert len(client.checkpoints()) == 1
    await CheckpointSnapshot(id="analysis").delete()
    assert client.checkpoints() == []


async def test_an_agent_patches_and_runs_a_local_folder_as_another_user(tmp_path, monkeypatch, client):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app").mkdir()
    (tmp_path / "app/run").write_text("#!/bin/sh\necho wrong\n")
    (tmp_path / "app/run").chmod(0o755)
    patch = "*** Begin Patch\n*** Update File: app/run\n@@\n-echo wrong\n+echo $WORD $(whoami) $PWD\n*** End Patch\n"
    call = ResponseCustomToolCall(type="custom_tool_call", name="apply_patch", call_id="patch", input=patch)
    manifest = Manifest(
        entries={"app": LocalDir(src=Path("app"))},
        environment=Environment(value={"WORD": "right"}),
        users=[User(name="guest")],
    )
    async with await CLIENT.create(manifest=manifest) as session:
        config = RunConfig(sandbox=SandboxRunConfig(session=session))
        editor = SandboxAgent(name="Editor", model=ScriptedModel([[call], [assistant_message("done")]]))
        await Runner.run(editor, "go", run_config=config)
        model = ScriptedModel([shell("app/run"), [assistant_message("done")]])
        result = await Runner.run(SandboxAgent(name="Guest", model=model, run_as="guest"), "go", run_config=config)
    assert outputs(result)[0].endswith("right guest /workspace\n")


async def test_a_checkpoint_brings_back_a_running_server_and_its_port():
    options = SandpoolSandboxClientOptions(exposed_ports=(8000,))
    manifest = Manifest(entries={"page": File(content=b"first")})
    async with await CLIENT.create(snapshot=CheckpointSnapshotSpec(), manifest=manifest, options=options) as session:
        await session.write(Path("page"), io.BytesIO(b"edited"))
        await printed(session, "python3 -m http.server 8000 >/dev/null 2>&1 & until curl -s localhost:8000; do :; done")
    async with await CLIENT.resume(through_json(session)) as resumed:
        url = (await resumed.resolve_exposed_port(8000)).url_for("http") + "page"
        assert await asyncio.to_thread(lambda: urllib.request.urlopen(url).read()) == b"edited"


async def test_an_archive_brings_back_the_workspace_without_ephemeral_files(tmp_path, client):
    manifest = Manifest(entries={"it's secret": File(content=b"fresh", ephemeral=True)})
    async with await CLIENT.create(snapshot=LocalSnapshotSpec(base_path=tmp_path), manifest=manifest) as session:
        await printed(session, 'echo kept >file; ln -s /bin/sh link; echo lost >/tmp/file; echo x >"it\'s secret"')
    with tarfile.open(next(tmp_path.glob("*.tar"))) as archive:
        assert sorted(archive.getnames()) == [".", "./file", "./link"]
    async with await CLIENT.resume(through_json(session)) as resumed:
        assert await printed(resumed, "cat file it*; test -L link -a ! -e /tmp/file") == "kept\nfresh"
    assert client.checkpoints() == []


async def test_an_archive_of_hard_links_and_a_pipe_can_be_resumed(tmp_path):
    async with await CLIENT.create(snapshot=LocalSnapshotSpec(base_path=tmp_path)) as session:
        await printed(session, "echo kept >one; ln one two; ln -s one near; ln -P near far; mkfifo pipe; ln pipe tube")
    async with await CLIENT.resume(through_json(session)) as resumed:
        assert await printed(resumed, "echo *; cat one two; readlink near far") == (
            "far near one two\nkept\nkept\none\none\n"
        )


async def test_a_tar_that_fails_saves_no_archive():
    async with await CLIENT.create() as session:
        await printed(session, r"printf '#!/bin/sh\necho unknown option >&2; exit 1' >$(which tar)")
        with pytest.raises(errors.WorkspaceArchiveReadError) as raised:
            await session.persist_workspace()
        assert "unknown option" in str(raised.value.__cause__)


async def test_a_session_that_is_still_running_is_resumed_in_its_own_sandbox(client):
    async with await CLIENT.create(snapshot=CheckpointSnapshotSpec()) as session:
        await printed(session, "echo unsaved >file")
        resumed = await CLIENT.resume(through_json(session))
        await resumed.start()
        assert await printed(resumed, "cat file") == "unsaved\n"
        assert len(client.sandboxes()) == 1


async def test_the_options_choose_the_sandbox_and_an_image_needs_no_sudo(image, client):
    options = SandpoolSandboxClientOptions(image=image, network=["127.0.0.1:1"], memory=256 << 20)
    async with await CLIENT.create(options=options) as session:
        assert await printed(session, "echo $FROM_IMAGE $(whoami)", user="app") == "yes app\n"
        assert [(one.network, one.memory) for one in client.sandboxes()] == [(["127.0.0.1:1"], 256 << 20)]
    with pytest.raises(ValueError, match="netwrok"):
        SandpoolSandboxClientOptions(netwrok=[])


async def test_a_command_outlasts_its_call_and_takes_input_on_a_terminal():
    async with await CLIENT.create() as session:
        waiting = await session.pty_exec_start('read word; echo "got $word"; exit 3', tty=True, yield_time_s=0)
        typed = await session.pty_write_stdin(session_id=waiting.process_id, chars="é\n")
        output, code = await until_it_ends(session, typed)
        assert ("got é" in output, code) == (True, 3)
        with pytest.raises(errors.PtySessionNotFoundError):
            await session.pty_write_stdin(session_id=waiting.process_id, chars="")
        assert await until_it_ends(session, await session.pty_exec_start("cat; echo end")) == ("end\n", 0)
        flood, _ = await until_it_ends(session, await session.pty_exec_start("seq 1000000", yield_time_s=30))
        assert flood.startswith("[Earlier output was dropped.]")
        assert flood.endswith("\n1000000\n")


async def test_commands_that_start_together_make_room_for_themselves():
    async with await CLIENT.create() as session:
        for count in (60, 8):
            starts = [session.pty_exec_start("sleep", "1000", shell=False, yield_time_s=0) for _ in range(count)]
            assert all(update.process_id for update in await asyncio.gather(*starts))


async def test_polled_commands_end_when_the_session_stops():
    async with await CLIENT.create() as session:
        sleeping = await session.pty_exec_start("sleep 1000", yield_time_s=0)
        with pytest.raises(RuntimeError, match="stdin is not available"):
            await session.pty_write_stdin(session_id=sleeping.process_id, chars="x")
        await session.stop()
        await printed(session, "while pgrep -x sleep; do :; done", timeout=60)


async def test_failures_are_the_sdks_own_errors():
    async with await CLIENT.create() as session:
        with pytest.raises(errors.ExecTimeoutError):
            await session.exec("sleep 1000", timeout=0.05)
        with pytest.raises(errors.WorkspaceReadNotFoundError):
            await session.read(Path("missing"))
        with pytest.raises(errors.WorkspaceArchiveWriteError):
            await session.write(Path("file"), io.BytesIO(b"x"), user="user")
        await printed(session, "ln -s /etc out")
        with pytest.raises(errors.InvalidManifestPathError):
            await session.read(Path("out/passwd"))


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (Manifest(entries={"key": File(content=b"x", ephemeral=True)}), "would keep the ephemeral key"),
        (Manifest(extra_path_grants=(SandboxPathGrant(path="/data", host_path="/srv/data"),)), "mounts no host folder"),
        (Manifest(entries={"bucket": S3Mount(bucket="b", mount_strategy=RCLONE)}), "mounts no bucket"),
    ],
)
async def test_what_cannot_be_honoured_is_refused(manifest, message):
    with pytest.raises(ValueError, match=message):
        await (await CLIENT.create(snapshot=CheckpointSnapshotSpec(), manifest=manifest)).start()


async def test_a_start_that_fails_releases_the_sandbox(client):
    session = await CLIENT.create(manifest=Manifest(users=[User(name="root")]))
    with pytest.raises(errors.ExecNonZeroError):
        await session.start()
    assert client.sandboxes() == []


async def test_after_a_save_that_fails_the_work_is_there_until_the_session_is_deleted(client):
    with pytest.raises(BadRequest, match="256"):
        async with await CLIENT.create(snapshot=CheckpointSnapshotSpec()) as session:
            session.state.snapshot = CheckpointSnapshot(id="too long for a label" * 20)
    assert await session.running()
    await CLIENT.delete(session)
    assert client.sandboxes() == []
