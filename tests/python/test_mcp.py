import asyncio
import base64
import re
import subprocess

from harness import eventually
from model import model_of
from sandpool._screen import png_of

PNG = png_of(1, 1, bytearray(4))


async def work(model, box):
    said = await model.text("run_command", sandbox=box, command="echo {a,b}; echo é >&2; exit 3")
    assert re.fullmatch(r"exit code: 3\ncost: \d+ ms, .*\nstdout:\na b\n\nstderr:\né\n", said)
    await model.text("run_command", sandbox=box, command="cd /usr; x=1; sleep 500", session="main", timeout=1)
    assert (await model.text("run_command", sandbox=box, command="echo $PWD$x", session="main")).endswith("\n/usr1\n")
    assert await model.text("run_code", sandbox=box, code="echo {a,b}", language="bash") == "stdout:\na b\n"
    long = await model.text("run_command", sandbox=box, command="seq 100000")
    assert "stdout:\n1\n2\n" in long and long.endswith("\n100000\n") and "characters left out" in long
    assert len(long) < 1200
    assert "timeout" in await model.text("run_command", sandbox=box, command="sleep 500", timeout=0.2)

    await model.text("write_file", sandbox=box, path="a/text", content="€" * 400)
    first = await model.text("read_file", sandbox=box, path="a/text")
    assert first == "€" * 333 + "\n[... more follows; read on with offset=999 ...]"
    assert await model.text("read_file", sandbox=box, path="a/text", offset=999) == "€" * 67
    encoded = base64.b64encode(PNG).decode()
    await model.text("write_file", sandbox=box, path="a/png", content=encoded, encoding="base64")
    assert (await model.content("read_file", sandbox=box, path="a/png"))[0].data == encoded
    assert await model.text("list_files", sandbox=box, path="a") == f"png  {len(PNG)}\ntext  1200"
    assert "write the path out" in await model.error("write_file", sandbox=box, path="~/a", content="")
    assert "takes: sandbox, command, cwd" in await model.error("run_command", sandbox=box, command="", dir="/")
    assert "not text" in await model.error("read_file", sandbox=box, path="/bin/sh")
    assert "/none" in await model.error("read_file", sandbox=box, path="/none")

    chart = "class Chart:\n  def _repr_png_(self): return open('a/png', 'rb').read()\nx = 6; display(Chart()); x * 7"
    text, image = await model.content("run_code", sandbox=box, code=chart)
    assert ("result:\n42" in text.text, image.mime_type, image.data) == (True, "image/png", encoded)
    assert "ZeroDivisionError" in await model.text("run_code", sandbox=box, code="1 / 0")
    assert "`desktop` template" in await model.error("screenshot", sandbox=box)


async def branch(model, box):
    saved = await model.id("checkpoint", sandbox=box, note="x is 6")
    await model.text("run_code", sandbox=box, code="x = 0")
    await model.text("restore", sandbox=box, checkpoint=saved)
    copy = await model.id("fork", sandbox=box)
    assert await model.text("run_code", sandbox=copy, code="x") == "result:\n6\n"
    assert "destroy_sandbox" in await model.error("start_sandbox")
    await model.text("destroy_sandbox", sandbox=copy)
    assert "start_sandbox" in await model.error("run_command", sandbox=copy, command="true")
    listed = await model.text("list_sandboxes")
    assert f"{saved} of {box} x is 6" in listed and "default" in listed and copy not in listed


def test_a_whole_session(daemon, client, box, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    for name in (".env", ".gitignore", "wanted", "unwanted"):
        (tmp_path / name).write_text(".env\nwanted\n")

    async def main():
        options = ["--max-output", "1000", "--max-sandboxes", "2", "--workspace", str(tmp_path)]
        options += ["--include", "wanted", "--exclude", "unwanted"]
        async with model_of(daemon.socket, *options) as model:
            for tool in (await model.client.list_tools()).tools:
                assert len(tool.description) > 40
                assert all(field["description"] for field in tool.input_schema["properties"].values()), tool.name
            assert "no sandbox" in await model.error("run_command", sandbox=box.id, command="true")
            own = await model.id("start_sandbox")
            assert "[.git .gitignore wanted]" in await model.text(
                "run_command", sandbox=own, command='echo "[$(ls -A | xargs)]"'
            )
            await model.text("write_file", sandbox=own, path="new", content="line\n")
            assert "+line" in await model.text("show_changes", sandbox=own)
            await work(model, own)
            await branch(model, own)

    asyncio.run(main())
    eventually(lambda: len(client.sandboxes()) == 1)
    assert client.checkpoints() == [] and not (tmp_path / "new").exists()


def test_a_daemon_that_is_down(tmp_path):
    async def main():
        async with model_of(str(tmp_path / "none")) as model:
            return await model.error("start_sandbox")

    assert "start `sandpoold`" in asyncio.run(main())
