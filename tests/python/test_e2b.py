"""E2B's own Python packages, given only environment variables."""

import asyncio
import http.server
import io
import random
import threading
from datetime import UTC, datetime

import e2b
import e2b_code_interpreter
import httpx
import pytest
from e2b import Sandbox

from harness import Daemon, Gateway, eventually


@pytest.fixture(scope="module")
def sites():
    """Two ports of the loopback. The first stands in for the internet."""
    servers = [http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) for _ in range(2)]
    for server in servers:
        threading.Thread(target=server.serve_forever, daemon=True).start()
    return [server.server_port for server in servers]


@pytest.fixture(scope="module", autouse=True)
def gateway(daemon, sites):
    with Gateway(daemon, "--internet", f"127.0.0.1:{sites[0]}") as running, pytest.MonkeyPatch.context() as patch:
        for name, value in running.for_e2b().items():
            patch.setenv(name, value)
        yield running


@pytest.fixture(scope="module")
def box(gateway):
    with e2b_code_interpreter.Sandbox.create(envs={"MODE": "é"}, timeout=900) as created:
        yield created


def seconds_left(box):
    return (box.get_info().end_at - datetime.now(UTC)).total_seconds()


def test_lifecycle_metadata_and_timeouts():
    metadata = {"job": "a&b=é %20+"}
    with Sandbox.create(metadata=metadata, timeout=3600) as box, Sandbox.create(metadata=metadata) as other:
        info = box.get_info()
        assert (info.metadata, info.template_id, info.cpu_count) == (metadata, "base", 1)
        assert info.memory_mb in (256, 512, 1024)
        pages = Sandbox.list(e2b.SandboxQuery(metadata=metadata), limit=1)
        assert [pages.next_items()[0].sandbox_id for _ in range(2)] == [other.sandbox_id, box.sandbox_id]
        assert not pages.has_next
        assert Sandbox.connect(box.sandbox_id).is_running() and seconds_left(box) > 3400
        box.set_timeout(0)
        eventually(lambda: not box.is_running())
        with pytest.raises(e2b.SandboxNotRunningException, match="time to live"):
            box.commands.run("true")
        assert (box.kill(), other.kill()) == (False, True)


def test_errors_say_what_to_do(box):
    with pytest.raises(e2b.AuthenticationException, match="key add"):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    with pytest.raises(e2b.SandboxException, match="the templates are: default"):
        Sandbox.create("none")
    for call, words in (
        (box.get_metrics, "use /metrics"),
        (box.create_code_context, "more than one context"),
        (lambda: box.run_code("1", language="r"), "other languages"),
        (lambda: box.pause(mode="filesystem"), "without memory"),
        (lambda: Sandbox.create(cpu_count=4), "the template sets the size"),
        (lambda: Sandbox.create(network={"deny_out": ["11.0.0.1"]}), "only some addresses"),
        (lambda: e2b.Volume.create("one"), "volumes"),
        (lambda: e2b.Template.exists("one"), "sandpool template build"),
    ):
        with pytest.raises(Exception, match=words):
            call()


def test_commands(box):
    heard = []
    result = box.commands.run("echo $MODE $MORE $PWD ~; echo oh >&2; cat", envs={"MORE": "x"}, on_stdout=heard.append)
    assert (result.stdout, result.stderr, heard) == ("é x /home/user /home/user\n", "oh\n", [result.stdout])
    assert box.commands.run("whoami; pwd", user="root", cwd="/usr").stdout == "root\n/usr\n"
    assert box.commands.run("seq 300000").stdout == "".join(f"{n}\n" for n in range(1, 300001))
    with pytest.raises(e2b.CommandExitException) as error:
        box.commands.run("whoami; exit 3")
    assert (error.value.exit_code, error.value.stdout, error.value.stderr) == (3, "user\n", "")
    with pytest.raises(e2b.TimeoutException):
        box.commands.run("sleep 500", timeout=1)
    eventually(lambda: not box.commands.list())

    handle = box.commands.run("cat", background=True, stdin=True)
    handle.disconnect()
    assert [(one.pid, one.args[-1]) for one in box.commands.list()] == [(handle.pid, "cat")]
    again = box.commands.connect(handle.pid)
    again.send_stdin("one ")
    box.commands.stream_input(handle.pid, ["two ", b"\xc3", b"\xa9"])
    again.close_stdin()
    assert again.wait().stdout == "one two é"
    sleeper = box.commands.run("sleep 500", background=True)
    assert sleeper.kill()
    with pytest.raises(e2b.CommandExitException):
        sleeper.wait()
    assert not sleeper.kill()


def test_terminals(box):
    terminal = box.pty.create(e2b.PtySize(rows=24, cols=80))
    terminal.disconnect()
    again, shown = box.pty.connect(terminal.pid), []
    box.pty.resize(terminal.pid, e2b.PtySize(rows=30, cols=100))
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert again.wait(on_pty=shown.append).exit_code == 0
    assert b"30 100" in b"".join(shown)


def test_files(box):
    assert box.files.write("notes/é.txt", "€").path == "/home/user/notes/é.txt"
    box.files.write_files([{"path": 'notes/a "b";c\\d', "data": b""}, {"path": "notes/deep/er", "data": "\r\n--"}])
    assert [box.files.read(f"~/notes/{name}") for name in ("é.txt", 'a "b";c\\d', "deep/er")] == ["€", "", "\r\n--"]
    data = random.Random(1).randbytes(3_000_000)
    for options in ({}, {"gzip": True}, {"use_octet_stream": False}):
        box.files.write("/tmp/big", io.BytesIO(data), user="user", **options)
        assert b"".join(box.files.read("/tmp/big", format="stream")) == data
    info = box.files.get_info("/tmp/big")
    assert (info.size, info.owner, info.permissions, info.type) == (len(data), "user", "-rw-r--r--", e2b.FileType.FILE)
    assert (box.files.make_dir("notes/new"), box.files.make_dir("notes/new")) == (True, False)
    assert box.files.rename("notes/é.txt", "notes/new/x/y").name == "y"
    assert [one.path[17:] for one in box.files.list("notes", depth=2)][1:] == ["deep", "deep/er", "new", "new/x"]
    box.files.remove("notes")
    assert not box.files.exists("notes")
    with pytest.raises(e2b.FileNotFoundException):
        box.files.read("notes")


def test_a_signed_url_opens_one_file_one_way(box):
    assert httpx.post(box.upload_url("/tmp/é"), files={"file": ("/etc/other", "signed")}).is_success
    url = box.download_url("/tmp/é", use_signature_expiration=600)
    assert (httpx.get(url).text, box.files.exists("/etc/other")) == ("signed", False)
    assert httpx.post(url, content="x").status_code == httpx.get(url.replace("tmp", "etc")).status_code == 401
    assert httpx.get(box.download_url("/tmp/é", use_signature_expiration=-5)).status_code == 401


def test_watching_and_asyncio(box):
    box.files.make_dir("watched/below")
    watch, seen = box.files.watch_dir("watched", recursive=True), []
    box.files.write("watched/below/file", "x")
    eventually(lambda: seen.extend((one.name, one.type.value) for one in watch.get_new_events()) or seen)
    assert seen == [("below/file", "create"), ("below/file", "write")]
    watch.stop()

    async def main():
        twin, events = await e2b_code_interpreter.AsyncSandbox.connect(box.sandbox_id), asyncio.Queue()
        handle = await twin.files.watch_dir("watched", on_event=events.put)
        await twin.commands.run("rm -r watched/below")
        event = await events.get()
        await handle.stop()
        return event.name, event.type.value, (await twin.run_code("6 * 7")).text

    assert asyncio.run(main()) == ("below", "remove", "42")


def test_run_code(box):
    ran = box.run_code("import os; x = 6; print(os.environ['A'], '\u2028'); x * 7", envs={"A": "é"})
    assert (ran.text, "".join(ran.logs.stdout), ran.error) == ("42", "é \u2028\n", None)
    assert box.run_code("class A:\n  def _repr_png_(self): return b'abc'\nA()").results[0].png == "YWJj"
    with pytest.raises(e2b.TimeoutException):
        box.run_code("while True: pass", timeout=1)
    assert box.run_code("x / 0").error.name == "ZeroDivisionError"
    box.restart_code_context(box.list_code_contexts()[0])
    assert box.run_code("x").error.name == "NameError"


def test_pause_connect_snapshots_and_forks():
    with Sandbox.create(envs={"A": "1"}, timeout=600) as box:
        box.commands.run("echo one >note; sleep 500", background=True).disconnect()
        eventually(lambda: box.files.exists("note"))
        assert (box.pause(), box.pause(), box.is_running()) == (True, False, False)
        assert seconds_left(box) > 86400
        with pytest.raises(e2b.SandboxNotRunningException, match="paused; connect"):
            box.files.read("note")
        paused = Sandbox.list(e2b.SandboxQuery(state=[e2b.SandboxState.PAUSED])).next_items()
        assert [one.sandbox_id for one in paused] == [box.sandbox_id]
        assert len(box.connect(timeout=200).commands.list()) == 1 and seconds_left(box) <= 200

        box.create_snapshot("mine")
        box.files.write("note", "two")
        snapshot = box.create_snapshot("mine")
        assert [(one.snapshot_id, one.names) for one in box.list_snapshots().next_items()] == [
            (snapshot.snapshot_id, ["mine"])
        ]
        with box.fork()[0] as copy, Sandbox.create("mine") as clone:
            assert copy.files.read("note") == "two"
            assert clone.commands.run("cat note; echo $A; pgrep -c sleep").stdout == "two1\n1\n"
    assert [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in range(2)] == [True, False]


def test_a_pause_that_cannot_be_saved_is_an_error(monkeypatch):
    with Daemon("checkpoints.quota = '1MiB'\ntemplates.default.warm = 0") as daemon, Gateway(daemon) as gateway:
        for name, value in gateway.for_e2b().items():
            monkeypatch.setenv(name, value)
        with Sandbox.create(timeout=600) as box:
            box.commands.run("head -c 4M /dev/urandom >/dev/shm/data")
            with pytest.raises(e2b.SandboxException, match=r"checkpoints\.quota"):
                box.pause()
            assert box.is_running() and seconds_left(box) <= 600
            assert box.commands.run("wc -c </dev/shm/data").stdout == "4194304\n"


def test_a_sandbox_can_pause_at_its_timeout_and_resume_by_itself(gateway):
    with Sandbox.create(timeout=600, lifecycle={"on_timeout": "pause", "auto_resume": True}) as box:
        box.set_timeout(1)
        gateway.stop()
        gateway.start()
        eventually(lambda: box.get_info().state == e2b.SandboxState.PAUSED)
        assert box.commands.run("echo awake").stdout == "awake\n"
        assert box.get_info().state == e2b.SandboxState.RUNNING and 100 < seconds_left(box) <= 300


def test_network_rules(box, sites):
    def reached(one):
        script = f"for port in {sites[0]} {sites[1]}; do (: <>/dev/tcp/192.0.0.1/$port) && echo 1 || echo 0; done"
        return one.commands.run(script).stdout.split()

    only_second = {"deny_out": ["0.0.0.0/0"], "allow_out": [f"127.0.0.1:{sites[1]}"]}
    assert reached(box) == ["1", "0"]
    box.update_network(only_second)
    assert reached(box) == ["0", "1"]
    assert box.get_info().network["allow_out"] == only_second["allow_out"]
    with Sandbox.create(allow_internet_access=False) as closed:
        assert reached(closed) == ["0", "0"]
        closed.update_network({})
        assert reached(closed) == ["1", "0"]
    with pytest.raises(e2b.SandboxException, match="403"):
        box.update_network({"allow_out": ["beyond.test"]})
