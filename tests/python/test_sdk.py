"""The blocking SDK, on real sandboxes."""

import hashlib
import io
import os
import queue
import random
import re
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import sandpool
from harness import SOURCE, eventually
from sandpool import BadRequest, NotFound, Sandbox


def python(daemon, code):
    env = os.environ | {"SANDPOOL_SOCKET": daemon.socket}
    return subprocess.run(
        [sys.executable, "-Werror", "-c", textwrap.dedent(code)], env=env, capture_output=True, text=True
    )


def test_the_example_of_the_readme(daemon):
    example = re.search(r"```python\n(.*?)```", (SOURCE / "README.md").read_text(), re.DOTALL)[1]
    only_msgpack = "\nimport sys; assert not {'mcp', 'fastapi', 'pydantic'} & set(sys.modules)"
    ran = python(daemon, example + only_msgpack)
    assert (ran.stdout, ran.stderr, len(example.splitlines())) == ("42\n\n42\n", "", 5)


def test_commands(box):
    result = box.run(r"printf '\376\000x'; echo é >&2; exit 3")
    assert (result.stdout_bytes, result.stdout, result.stderr) == (b"\xfe\0x", "\ufffd\0x", "é\n")
    with pytest.raises(sandpool.CommandFailed, match=r"exit code 3 .*é"):
        result.check()
    assert box.run(["echo", "$HOME; *"]).check().stdout == "$HOME; *\n"
    assert box.run("echo $A $PWD $USER", env={"A": "a b"}, cwd="/usr", user="user").stdout == "a b /usr user\n"
    late = box.run("echo early; sleep 500", timeout=1.5)
    assert (late.timed_out, late.stdout, late.ok) == (True, "early\n", False)
    assert box.run("cat", stdin="").stdout == ""


def test_bad_arguments_are_named(box):
    with pytest.raises(BadRequest, match=r"'evn'.*env"):
        box.run("true", evn={})
    with pytest.raises(TypeError, match="seconds"):
        box.run("true", timeout="5s")
    with pytest.raises(sandpool.TooLarge):
        box.run("x" * 17_000_000)
    with pytest.raises(NotFound) as error:
        box.files.read("/none")
    assert error.value.errno == "ENOENT"
    assert box.run("true").ok


def test_text_is_whole_across_chunks(box):
    script = r"printf 'a\342\202'; printf '\303' >&2; sleep .3; printf '\254\360\237'; printf '\251' >&2; sleep .3"
    with box.stream(script) as stream:
        chunks = list(stream)
        assert stream.result().ok
    assert len(chunks) > 3
    assert "".join(chunk.text for chunk in chunks if chunk.stream == "stdout") == "a€\ufffd"
    assert "".join(chunk.text for chunk in chunks if chunk.stream == "stderr") == "é"


def test_large_input_and_output_flow_together(box):
    text, heard = "€ä" * 1_200_000, []
    result = box.run("cat", stdin=text, on_stdout=heard.append, max_output=1000)
    assert "".join(heard) == text
    assert (result.stdout, result.truncated) == (text[:400], True)
    assert box.run("wc -c", stdin=iter([b"a", b"", b"b" * 700_000])).stdout == "700001\n"


def test_a_result_can_keep_more_output_than_one_reply_holds(box):
    result = box.run("head -c 9000001 /dev/zero; echo done >&2", max_output=9_000_000)
    assert (len(result.stdout_bytes), result.stderr, result.truncated) == (9_000_000, "done\n", True)


def test_a_stream_that_is_not_read_holds_up_no_other_and_dies_with_its_object(box):
    stream = box.stream(["yes"])
    assert next(stream).text.startswith("y\n")
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda n: box.run(["echo", str(n)]).stdout, range(18))) == [f"{n}\n" for n in range(18)]
    del stream
    eventually(lambda: not box.run("pgrep -x yes").ok)


def test_files(box, tmp_path):
    for size in (0, 30_000, 20_000_000):
        data = random.Random(size).randbytes(size)
        assert box.files.write("/data/file", io.BytesIO(data) if size > 30_000 else data) == size
        assert box.files.read("/data/file") == data
    assert box.run("md5sum </data/file").stdout[:32] == hashlib.md5(data).hexdigest()
    assert box.files.read("/data/file", offset=5, length=3) == data[5:8]

    def broken():
        yield b"x" * 300_000
        raise OSError("the source failed")

    with pytest.raises(OSError, match="the source failed"):
        box.files.write("/data/file", broken())
    assert box.files.stat("/data/file").size == len(data)

    (tmp_path / "tool").write_text("é")
    (tmp_path / "tool").chmod(0o750)
    odd = os.fsdecode(b"/data/caf\xe9")
    box.files.upload(tmp_path / "tool", odd)
    box.files.symlink("/data/link", odd)
    box.files.mkdir("/data/a/b")
    box.files.move("/data/file", "/data/a/b/moved")
    listed = [(one.name, one.type, one.target) for one in box.files.list_dir("/data")]
    assert listed == [("a", "dir", None), (odd[6:], "file", None), ("link", "symlink", odd)]
    assert (box.files.read_text("/data/link"), box.files.stat("/data/link").mode) == ("é", 0o750)
    with pytest.raises(NotFound):
        box.files.download("/none", tmp_path / "tool")
    box.files.download(odd, tmp_path / "copy")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"tool": "é", "copy": "é"}
    with pytest.raises(sandpool.PermissionDenied):
        box.files.write("/data/no", "x", user="user")
    box.files.remove("/data", recursive=True)
    assert not box.files.exists("/data")


def test_code(box):
    heard = []
    result = box.run_code("x = 6; print('é'); x * 7", on_stdout=heard.append)
    assert (result.value, result.stdout, "".join(heard), result.exception) == ("42", "é\n", "é\n", None)
    assert box.run_code("class A:\n  def _repr_png_(self): return b'\\x89'\nA()").results[0].png == b"\x89"
    assert box.run_code("while True: pass", timeout=0.3).timed_out
    assert box.run_code("x / 0").exception.name == "ZeroDivisionError"
    assert box.run_code("x", reset=True).exception.name == "NameError"


def test_processes_terminals_and_watches(box):
    with box.files.watch("/tmp") as watch:
        process = box.spawn("cat >/tmp/fed; echo done")
        assert watch.changes()[0] == sandpool.Change(kind="created", path="fed")
    with pytest.raises(sandpool.Timeout):
        process.wait(0.01)
    process.write(b"x" * 600_000)
    assert [one.info.pid for one in box.processes() if one.info.running] == [process.info.pid]
    process.close_stdin()
    assert (process.wait().stdout, box.files.stat("/tmp/fed").size) == ("done\n", 600_000)

    terminal = box.terminal("read line; stty size; sleep 500")
    terminal.resize(30, 100)
    terminal.write("\n")
    with terminal.attach() as stream:
        seen = ""
        while "30 100" not in seen:
            seen += next(stream).text
        terminal.kill()
        assert stream.result().signal == 9


def test_ports(box, tmp_path):
    with box.connect(8000) as tunnel, pytest.raises(NotFound, match="8000"):
        tunnel.send(b"x")
        tunnel.receive()
    box.files.write("/srv/big", data := random.Random(1).randbytes(3_000_000))
    server = box.spawn("python3 -um http.server -b 127.0.0.1 8000", cwd="/srv")
    with server.attach() as output:
        assert "Serving" in next(output).text
    with box.connect(8000, timeout=0.2) as silent, pytest.raises(sandpool.Timeout):
        silent.receive()
    with box.forward(8000) as forward, box.forward(8000, tmp_path / "s"), socket.socket(socket.AF_UNIX) as private:
        assert httpx.get(f"{forward.url}/big", timeout=60).content == data
        assert (tmp_path / "s").stat().st_mode & 0o777 == 0o600
        private.connect(str(tmp_path / "s"))
        private.sendall(b"GET /big HTTP/1.0\r\n\r\n")
        private.shutdown(socket.SHUT_WR)
        assert private.makefile("rb").read().endswith(data)
    assert not (tmp_path / "s").exists()
    server.kill()


def test_leases(client):
    with Sandbox(client=client, env={"A": "1"}, labels={"job": "é"}, ttl=600) as box:
        again = Sandbox.attach(box.id, client=client)
        assert again.run("echo $A").stdout == "1\n"
        assert [one.id for one in client.sandboxes({"job": "é"})] == [box.id]
        assert 500_000 < again.info().ttl_ms <= 600_000
        box.set_ttl(0.001)
        eventually(lambda: not client.sandboxes({"job": "é"}))
        with pytest.raises(NotFound, match="time to live; acquire another"):
            box.files.exists("/")
    assert client.run("cat; echo $A", stdin="in ", env={"A": "2"}).stdout == "in 2\n"


def test_a_workspace_is_packed_once_and_follows_no_link(client, tmp_path):
    (tmp_path / "secret").write_text("secret")
    (folder := tmp_path / "é" / ("d" * 120)).mkdir(parents=True)
    (folder / "file").write_text("one\n")
    (tmp_path / "é/out").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "é/pipe")
    with Sandbox(client=client, workspace=tmp_path / "é") as box:
        stored = client.stats()["store"]["bytes"]
        assert box.run("ls | cut -c1-4; cat d*/file out/secret; echo two >>d*/file").stdout == "dddd\nout\none\n"
        box.files.write("new", "fresh\n")
        assert b"+fresh\n" in box.diff()
    assert client.run("cat d*/file", workspace=tmp_path / "é").stdout == "one\n"
    assert client.stats()["store"]["bytes"] == stored
    (folder / "file").write_text("won\n")
    assert client.run("cat d*/file; touch x", workspace=tmp_path / "é", read_only=True).stdout == "won\n"


def test_a_forked_child_leaves_its_parents_connection_alone(daemon):
    ran = python(
        daemon,
        """
        import os, sandpool
        box = sandpool.Sandbox()
        if os.fork() == 0:
            print(box.run("echo child").stdout, end="", flush=True)
            os._exit(0)
        os.wait()
        print(box.run("echo parent").stdout, end="")
        """,
    )
    assert (ran.stdout, ran.stderr) == ("child\nparent\n", "")


def test_input_may_wait_for_output_or_never_come(box):
    lines = queue.SimpleQueue()
    with box.stream("cat", stdin=iter(lines.get, None)) as stream:
        for line in ("one", "two"):
            lines.put(line)
            assert next(stream).text == line
        lines.put(None)
        assert stream.result().ok
    assert box.run("cat", stdin=iter(lines.get, None), timeout=0.2).timed_out
    lines.put(None)
    with pytest.raises(ZeroDivisionError):
        box.run("cat", stdin=(b"x" * (1 // n) for n in (1, 0)))


def test_what_is_no_data_or_no_file(box, tmp_path):
    for wrong in (None, {"a": 1}, 7):
        with pytest.raises(TypeError, match="iterable of bytes"):
            box.files.write("wrong", wrong)
    with pytest.raises(TypeError, match="NoneType"):
        box.files.write("wrong", [b"a", None, b"b"])
    with open("/dev/null", "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as hasty:  # noqa: SIM117
        with pytest.raises(TypeError, match="end early"):
            box.files.write("wrong", hasty)
    assert not box.files.exists("wrong") and not box.files.exists("/etc/passwd/x")
    (private := tmp_path / "private").touch(0o600)
    box.files.download("/etc/passwd", private)
    assert private.stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileNotFoundError, match="none/file"):
        box.files.download("/etc/passwd", tmp_path / "none/file")
