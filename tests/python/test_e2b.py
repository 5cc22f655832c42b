"""E2B's own Python packages, given only environment variables."""

import asyncio
import http.server
import io
import random
import threading
from datetime import UTC, datetime

import e2b
import e2b_code_interpreter
import pytest
from e2b import Sandbox

from harness import Daemon, e2b_gateway, eventually, web
from sandpool import Client


@pytest.fixture(scope="module")
def sites():
    """Two ports of the loopback. The first stands in for the internet."""
    servers = [http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) for _ in range(2)]
    for server in servers:
        threading.Thread(target=server.serve_forever, daemon=True).start()
    return [server.server_port for server in servers]


@pytest.fixture(scope="module", autouse=True)
def gateway(daemon, sites):
    with e2b_gateway(daemon, "--internet", f"127.0.0.1:{sites[0]}") as running:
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
        (lambda: box.run_code("1", language="r"), "use python, javascript or bash"),
        (lambda: box.connect(on_resume={"cpu_count": 2}), "take a snapshot"),
        (lambda: Sandbox.create(cpu_count=4000), "vcpus"),
        (lambda: Sandbox.create(network={"deny_out": ["example.test"]}), "only addresses"),
        (lambda: Sandbox.create(network={"egress_proxy": {"address": "127.0.0.1:1"}}), "HTTPS_PROXY"),
    ):
        with pytest.raises(e2b.SandboxException, match=words):
            call()


def test_errors_become_the_exceptions_that_they_do_on_e2b(box):
    for call, kind in (
        (lambda: box.commands.run("true", cwd="/none"), e2b.InvalidArgumentException),
        (lambda: box.commands.run("true", user="none"), e2b.AuthenticationException),
        (lambda: box.files.read("/etc/passwd", user="none"), e2b.AuthenticationException),
        (lambda: box.files.list("/", user="none"), e2b.AuthenticationException),
        (lambda: box.commands.connect(999999), e2b.NotFoundException),
        (lambda: box.files.read("/etc"), e2b.InvalidArgumentException),
        (lambda: box.files.list("/etc/passwd"), e2b.InvalidArgumentException),
        (lambda: box.files.list("/none"), e2b.FileNotFoundException),
        (lambda: box.files.rename("/none", "/tmp/x"), e2b.FileNotFoundException),
        (lambda: box.files.watch_dir("/none"), e2b.FileNotFoundException),
        (lambda: box.files.watch_dir("/etc/passwd"), e2b.InvalidArgumentException),
        (lambda: box.restart_code_context("none"), e2b.NotFoundException),
        (lambda: Sandbox.connect("none"), e2b.SandboxNotFoundException),
        (lambda: Sandbox.get_metrics("none"), e2b.SandboxNotFoundException),
        (lambda: e2b.Template.get_info("none"), e2b.TemplateNotFoundException),
        (lambda: e2b.Secret.get_info("none"), e2b.SecretNotFoundException),
        (lambda: e2b.Volume.connect("none"), e2b.VolumeNotFoundException),
    ):
        with pytest.raises(kind):
            call()


def test_size_metrics_and_logs(gateway):
    with Sandbox.create(memory_mb=600, cpu_count=1) as box, gateway.http() as ann, gateway.http("bob") as bob:
        [first] = box.get_metrics()
        assert (box.get_info().memory_mb, first.mem_total, first.cpu_count) == (600, 600 << 20, 1)
        box.commands.run("head -c 30M /dev/urandom >data")
        eventually(lambda: box.get_metrics()[-1].disk_used > first.disk_used + (25 << 20))
        assert 0 < first.mem_used < first.mem_total and box.get_metrics(end=first.timestamp) == [first]
        assert list(ann.get(f"/sandboxes/metrics?sandbox_ids={box.sandbox_id},none").json()["sandboxes"]) == [
            box.sandbox_id
        ]
        box.pause()
        assert box.get_metrics()[0] == first and box.get_info().state == e2b.SandboxState.PAUSED
        box.set_paused_retention(7200)
        assert 7000 < seconds_left(box) <= 7200
        box.kill()
        logs = f"/v2/sandboxes/{box.sandbox_id}/logs"
        words = [one["message"].split()[-1] for one in ann.get(logs).json()["logs"]]
        assert words == ["base", ">data'", "0", "paused", "killed"]
        assert len(ann.get(logs + "?search=process&direction=backward&limit=1").json()["logs"]) == 1
        assert bob.get(logs).status_code == 404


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

    assert box.commands.run("sudo whoami").stdout == "root\n"

    handle = box.commands.run("cat", background=True, stdin=True, envs={"A": "1"}, cwd="/usr")
    handle.disconnect()
    assert [(one.pid, one.args[-1], one.envs, one.cwd) for one in box.commands.list()] == [
        (handle.pid, "cat", {"A": "1"}, "/usr")
    ]
    again = box.commands.connect(handle.pid)
    again.send_stdin("one ")
    box.commands.stream_input(handle.pid, ["two ", b"\xc3", b"\xa9"])
    again.close_stdin()
    assert again.wait().stdout == "one two é"
    sleeper = box.commands.run("sleep 500", background=True)
    assert sleeper.kill()
    with pytest.raises(e2b.CommandExitException) as error:
        sleeper.wait()
    assert error.value.exit_code == -1 and not sleeper.kill()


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


def test_file_calls_may_do_what_their_user_could_with_sudo():
    data = random.Random(2).randbytes(3_000_000)
    with Sandbox.create() as box:
        box.files.write("/app/deep/file", data)
        assert box.files.make_dir("/root/new") and box.files.rename("/app/deep/file", "/root/new/file").owner == "user"
        assert box.files.read("/root/new/file", format="bytes") == data
        assert [(one.name, one.owner) for one in box.files.list("/app")] == [("deep", "user")]
        assert (box.files.get_info("/app").group, box.files.get_info("/root").owner) == ("user", "root")
        box.files.remove("/etc/sudoers.d/sandpool")
        for call in (lambda: box.files.read("/root/new/file"), lambda: box.files.write("/etc/x", data)):
            with pytest.raises(e2b.SandboxException, match="denied"):
                call()


def test_files_metadata_is_in_their_extended_attributes(box):
    assert box.files.write("tagged/one", "x", metadata={"Kind": "a b"}).metadata == {"kind": "a b"}
    box.run_code(
        "import os; os.setxattr('tagged/one', 'user.e2b.more', b'c'); os.setxattr('tagged/one', 'user.x', b'')"
    )
    box.files.rename("tagged/one", "tagged/two")
    assert (
        box.files.get_info("tagged/two").metadata
        == box.files.list("tagged")[0].metadata
        == {"kind": "a b", "more": "c"}
    )
    with pytest.raises(e2b.InvalidArgumentException, match="at most 4 KiB"):
        box.files.write("tagged/two", "y", metadata={"big": "x" * 5000})
    assert box.files.read("tagged/two") == "x"
    assert box.files.write("tagged/two", "z").metadata is box.files.get_info("tagged/two").metadata is None


def test_a_watch_tells_the_kinds_of_changes_apart(box):
    box.files.make_dir("kinds")
    watch = box.files.watch_dir("kinds", include_entry=True, allow_network_mounts=True)
    box.commands.run("cd kinds; mkdir a; mv a b; rmdir b; python3 -c \"open('c', 'x')\"; chmod 600 c; echo 1 >>c")
    seen = [(one.name, one.type.value, one.entry and one.entry.size) for one in watch.get_new_events()]
    assert seen[:4] == [("a", "create", None), ("a", "rename", None), ("b", "create", None), ("b", "remove", None)]
    assert seen[4:] == [("c", "create", 2), ("c", "chmod", 2), ("c", "write", 2)]
    watch.stop()


def test_a_signed_url_opens_one_file_one_way(box):
    assert web.post(box.upload_url("/tmp/é"), files={"file": ("/etc/other", "signed")}).is_success
    url = box.download_url("/tmp/é", use_signature_expiration=600)
    assert (web.get(url).text, box.files.exists("/etc/other")) == ("signed", False)
    assert web.post(url, content="x").status_code == web.get(url.replace("tmp", "etc")).status_code == 401
    assert web.get(box.download_url("/tmp/é", use_signature_expiration=-5)).status_code == 401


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
    assert box.run_code("class B:\n  def _repr_pdf_(self): return b'\\xff'\nB()").results[0].pdf == "/w=="
    with pytest.raises(e2b.TimeoutException):
        box.run_code("while True: pass", timeout=1)
    assert box.run_code("x / 0").error.name == "ZeroDivisionError"
    box.restart_code_context(box.list_code_contexts()[0])
    assert box.run_code("x").error.name == "NameError"


def test_contexts_languages_and_results_as_they_come(box):
    context = box.create_code_context(cwd="/usr")
    ran = box.run_code("import os; y = {'a': [1, None, float('nan')], 2: os.getcwd()}; y", context=context)
    assert (ran.results[0].json, ran.execution_count) == ({"a": [1, None, None], "2": "/usr"}, 1)
    assert (box.run_code("y[2]", context=context).text, box.run_code("y").error.name) == ("/usr", "NameError")
    assert box.run_code("[object()]", context=context).results[0].json is None
    assert box.run_code("1", context=context).execution_count == 4
    box.restart_code_context(context)
    assert box.run_code("y", context=context).execution_count == 1

    assert "needs Node.js" in box.run_code("1", language="js").error.value
    box.run_code("A=kept", language="bash")
    ran = box.run_code("echo $A", language="bash")
    assert (ran.logs.stdout, ran.execution_count) == (["kept\n"], 2)
    assert {(one.language, one.cwd) for one in box.list_code_contexts()} >= {("python", "/usr"), ("bash", "/home/user")}
    box.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        box.run_code("1", context=context)

    waiting = "import os, time\ndisplay([1])\nwhile not os.path.exists('/tmp/seen'): time.sleep(0.02)"
    assert box.run_code(waiting, on_result=lambda one: box.files.write("/tmp/seen", one.text)).error is None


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


def test_a_paused_sandbox_can_be_kept_beyond_the_longest_time_to_live(gateway):
    def described():
        with gateway.http() as http:
            return http.get(f"/sandboxes/{box.sandbox_id}").json()

    most = {
        "metadata": dict.fromkeys(map(str, range(48)), "x"),
        "lifecycle": {"on_timeout": "pause", "auto_resume": True},
    }
    with Sandbox.create(**most) as box, Client(gateway.daemon.socket, tenant="ann") as ann:
        box.set_paused_retention(None)
        box.pause()
        assert described()["pausedRetentionSeconds"] is described()["expiresAt"] is None
        ann.call("set_ttl", sandbox=box.sandbox_id, ttl_ms=600_000)  # as if a year had passed
        gateway.stop()
        gateway.start()
        eventually(lambda: seconds_left(box) > 364 * 86400)
        box.set_paused_retention(800 * 86400)
        assert (datetime.fromisoformat(described()["expiresAt"]) - datetime.now(UTC)).days == 799


def test_a_pause_that_cannot_be_saved_is_an_error():
    with (
        Daemon("checkpoints.quota = '1MiB'\ntemplates.default.warm = 0") as daemon,
        e2b_gateway(daemon),
        Sandbox.create(timeout=600) as box,
    ):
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
        both = {"allow_out": [f"127.0.0.1:{sites[1]}"]}
        for denied, expected in ((["127.0.0.0/8"], ["0", "0"]), (["127.0.0.2", "11.0.0.0/8"], ["1", "1"])):
            closed.update_network(both | {"deny_out": denied})
            assert (reached(closed), closed.get_info().network["deny_out"]) == (expected, denied)
        closed.update_network({"deny_out": ["127.0.0.0/8"], "allow_out": ["127.0.0.1"]})
        assert reached(closed) == ["1", "1"]
        with pytest.raises(e2b.SandboxException, match="'2000::/3' asks too much"):
            closed.update_network({"deny_out": ["0.0.0.0/0"], "allow_out": ["::/0"]})
    with pytest.raises(e2b.SandboxException, match="403"):
        box.update_network({"allow_out": ["beyond.test"]})
