"""The templates in examples/, as they are shipped. SANDPOOL_SCREENSHOTS names a folder for the pictures."""

import asyncio
import base64
import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

import e2b_code_interpreter
import pytest

from charts import CHARTS, check_charts
from guarded_site import KEY, guarded_site
from harness import BACKEND, BUILD, SOURCE, Daemon, Gateway, e2b_gateway, eventually, pixel
from mirrors import serving
from model import model_of
from sandpool import Client, Sandbox

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

PAGE = """<!doctype html><meta charset="utf-8"><title>Order</title>
<body style="margin: 0; height: 3000px; background: #ddeeff; font: 40px sans-serif">
<form action="/" onsubmit="document.body.style.background = '#ffdddd'; return false" style="padding: 40px">
<p>Name<p><input name="name" style="font: inherit; width: 1100px; height: 200px"><p><button style="font: inherit">Send
"""


@pytest.fixture(scope="module")
def data():
    with Daemon((SOURCE / "examples/data.toml").read_text()) as daemon, e2b_gateway(daemon):
        yield daemon


def test_smolagents_own_executor_for_e2b_gives_a_final_answer(data, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    from smolagents import ChatMessage, CodeAgent, Model

    steps = ["numbers = list(range(2000))\nprint('made')\n'ready'", "final_answer({'numbers': numbers, 'é': (1, 2)})"]

    class Scripted(Model):
        def generate(self, messages, **options):
            return ChatMessage(role="assistant", content=f"<code>\n{steps.pop(0)}\n</code>")

    with CodeAgent(tools=[], model=Scripted(), executor_type="e2b") as agent:
        assert agent.run("go") == {"numbers": list(range(2000)), "é": (1, 2)}
        assert agent.memory.steps[1].observations.split()[2::6] == ["made", "ready"]


def test_charts_and_tables_reach_mcp_and_e2b(data):
    async def chart():
        async with model_of(data.socket, "--template", "data") as model:
            return await model.content("run_code", sandbox=await model.id("start_sandbox"), code="plt.plot([1, 4, 9])")

    assert base64.b64decode(asyncio.run(chart())[1].data).startswith(b"\x89PNG")
    with e2b_code_interpreter.Sandbox.create() as box:
        ran = box.run_code("plt.plot([1, 4]); plt.show(); pd.DataFrame({'a': [1.5, None], 'b': ['x', 'é']})")
        charts = [one.chart.to_dict() for one in box.run_code(CHARTS, timeout=600).results]
    assert ran.results[0].chart.elements[0].points == [(0, 1), (1, 4)]
    check_charts(charts)
    assert base64.b64decode(ran.results[0].png).startswith(b"\x89PNG")
    assert ran.results[1].data == {"a": [1.5, None], "b": ["x", "é"]}


def test_the_dev_template_has_npm_and_an_interpreter_for_javascript(tmp_path):
    with serving(tmp_path) as mirrors:
        mirrors.add_module("answer", "exports.number = 42")
        config = (SOURCE / "examples/dev.toml").read_text() + f"mirrors = {mirrors.setting}"
        with Daemon(config) as daemon, Client(daemon.socket) as client:
            box = Sandbox("dev", client=client, network=[mirrors.rule])
            box.run("npm install --no-audit answer && g++ --version && cmake -E env true && rg --version").check()
            run = functools.partial(box.run_code, language="javascript")
            ran = run("import answer from 'answer'; let x = await answer.number; console.log('é'); display([1]); x")
            assert (ran.stdout, [one.text for one in ran.results]) == ("é\n", ["[ 1 ]", "42"])
            assert run("for (;;);", timeout=2).timed_out
            assert run("await new Promise(() => {})", timeout=2).timed_out
            assert run("Promise.resolve(x + 1)").value == "43"
            assert ":2:9" in run("1\nlet z = ;").exception.traceback
            assert run("throw new RangeError('x'.repeat(100000))").exception.message == "x" * 100_000
            assert not run("let y = 1").exception
            assert run("let y = x + require('answer').number; y").value == "84"
            assert box.fork()[0].run_code("y", language="javascript").value == "84"
            with e2b_gateway(daemon), e2b_code_interpreter.Sandbox.create("dev") as other:
                ran = other.run_code("process.cwd()", context=other.create_code_context("/usr", "js"))
                assert (ran.text, ran.execution_count) == ("/usr", 1)


def test_npm_and_node_use_a_secret(tmp_path):
    with (
        guarded_site(tmp_path) as site,
        Daemon((SOURCE / "examples/dev.toml").read_text(), site.trusting) as daemon,
        Client(daemon.socket) as client,
    ):
        site.add_module("answer", "exports.number = 42")
        client.add_secret("KEY", KEY, [site.rule])
        box = Sandbox("dev", client=client, network=[site.rule], secrets=["KEY"], env={"URL": site.url})
        box.run('npm install --no-audit --registry $URL/npm "--${URL#https:}/:_authToken=$KEY" answer').check()
        script = """const headers = {authorization: 'Bearer ' + process.env.KEY}
            console.log(require('answer').number, await (await fetch(process.env.URL + '/repeat', {headers})).text())
            const session = require('http2').connect(process.env.URL)
            console.log(await require('stream/consumers').text(session.request({':path': '/repeat', ...headers})))"""
        assert box.run_code(script, language="javascript").stdout == "42 1.1 {0}\n2 {0}\n".format("*" * len(KEY))


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_containers_talk_and_are_forked_and_obey_the_rules(engine, tmp_path):
    if BACKEND == "gvisor":
        pytest.skip("gVisor runs no containers")
    with Daemon((SOURCE / "examples/containers.toml").read_text()) as daemon, Client(daemon.socket) as client:
        env = os.environ | {"SANDPOOL_SOCKET": daemon.socket, "PATH": f"{BUILD}/bin:{os.environ['PATH']}"}
        said = subprocess.check_output([SOURCE / "examples/containers/run", engine], env=env, text=True)
        assert re.findall(r"visit (\d)", said) == ["1", "2", "3", "2"]

        (tmp_path / "page").write_text("allowed")
        with serving(tmp_path) as allowed, serving(tmp_path) as other:
            box = Sandbox("containers", client=client, network=[allowed.rule])
            assert "overlay" in box.run(f"{engine} info | grep -i 'driver.*:'").stdout
            box.run(f"tar -c /usr/bin/busybox | {engine} import - plain").check()
            fetch = f"{engine} run --rm plain /usr/bin/busybox wget -qO- "
            assert box.run(f"{fetch}{allowed.url}/page").stdout == "allowed"
            refused = box.run(f"{fetch}{other.url}/page")
            assert (refused.ok, len(refused.network_refused)) == (False, 1)


def test_a_form_is_filled_in_changed_and_restored(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium") or not Path("/usr/share/novnc").is_dir():
        pytest.skip("it needs Debian's chromium and novnc")
    pictures = Path(os.environ.get("SANDPOOL_SCREENSHOTS", tmp_path))

    def shows(colour):
        eventually(lambda: pixel(box.desktop.screenshot(), 20, 700) == colour, 300)

    def in_page(script):
        with box.forward(9222) as debugging:
            browser = drivers.chromium.connect_over_cdp(debugging.url, timeout=300_000)
            value = browser.contexts[0].pages[0].evaluate(script)
            browser.close()
            return value

    def holds(text, picture):
        eventually(lambda: in_page("document.forms[0].name.value") == text, 300)
        in_page("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(() => done())))")
        (pictures / picture).write_bytes(box.desktop.screenshot())

    with (
        Daemon((SOURCE / "examples/desktop.toml").read_text()) as daemon,
        Gateway(daemon) as gateway,
        Client(daemon.socket, tenant="ann") as client,
        Sandbox("desktop", client=client, wait=300) as box,
        playwright.sync_playwright() as drivers,
    ):
        (pictures / "0-start.png").write_bytes(box.desktop.screenshot())
        box.files.write("site/index.html", PAGE)
        with box.spawn("python3 -um http.server -b 127.0.0.1 8000", cwd="site").attach() as server:
            next(server)
        box.desktop.key("ctrl+l")
        box.desktop.type("127.0.0.1:8000\n")
        shows("ddeeff")
        # Chromium shows the background first, and takes no input until it has drawn the rest.
        eventually(lambda: box.desktop.click(600, 380) or in_page("document.activeElement.name") == "name", 300)
        box.desktop.type("Zoë Ωmega")
        holds("Zoë Ωmega", "1-filled.png")
        saved = box.checkpoint()

        box.desktop.key("ctrl+a")
        box.desktop.type("a mistake\n")
        shows("ffdddd")
        box.desktop.scroll(600, 600, down=1)
        eventually(lambda: in_page("scrollY") > 0)
        holds("a mistake", "2-changed.png")

        box.restore(saved)
        shows("ddeeff")
        holds("Zoë Ωmega", "3-restored.png")

        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]
        viewer = drivers.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        viewer.goto(gateway.http().post(f"/desktops/{box.id}/view").json()["url"])
        corner = "[...document.querySelector('canvas')?.getContext('2d').getImageData(20, 700, 1, 1).data ?? []]"
        eventually(lambda: viewer.evaluate(corner)[:3] == pytest.approx([0xDD, 0xEE, 0xFF], abs=3))
        viewer.mouse.click(900, 340)
        viewer.keyboard.type(", live")
        holds("Zoë Ωmega, live", "4-typed-in-the-view.png")
        viewer.screenshot(path=pictures / "5-view.png")
