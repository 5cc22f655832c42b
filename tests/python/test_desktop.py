"""Screenshots and input, on the host's own X server and two small programs, copied into a plain sandbox."""

import asyncio
import base64
import re
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from harness import SOURCE, Daemon, Gateway, eventually, pixel
from model import model_of
from sandpool import Client, Internal, Sandbox
from sandpool._screen import Screen

START = """cp -a /workspace/usr /
Xtigervnc :0 -geometry 320x240 -depth 24 -noreset -rfbport 5900 -localhost -SecurityTypes None -UseBlacklist=0 &
until setxkbmap us; do sleep 0.2; done
xev -geometry 160x240+0+0 -event keyboard -event button >/tmp/events &
xmessage -geometry 160x240+160+0 -bg '#336699' -buttons '' ' ' &
"""
ENV = {"DISPLAY": ":0", "LANG": "C.UTF-8"}
# Prints the random number, and then the session id, of the hello that the browser sends to a server in its sandbox.
HELLO = """
import socket, urllib.request
with socket.create_server(("127.0.0.1", 0)) as server:
    page = f"https://127.0.0.1:{server.getsockname()[1]}/"
    urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:9222/json/new?{page}", method="PUT"))
    hello = b""
    while len(hello) < 76:
        hello = server.accept()[0].recv(76, socket.MSG_WAITALL)
    print(hello[11:43].hex(), hello[44:].hex())
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("x")
    names = [shutil.which(name) for name in ("Xtigervnc", "xkbcomp", "setxkbmap", "xev", "xmessage")]
    if not all(names) or "bookworm" not in Path("/etc/os-release").read_text():
        pytest.skip("it needs Debian 12, with tigervnc-standalone-server and x11-utils")
    libraries = re.findall(r"=> (?:/usr)?(/lib/\S+)", subprocess.check_output(["ldd", *names], text=True))
    for path in {*names, *(f"/usr{one}" for one in libraries if not re.search(r"/lib(c|m|resolv)\.so", one))}:
        (folder / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / path[1:])
    for part in ("xkb/compat", "xkb/keycodes", "xkb/rules", "xkb/symbols", "xkb/types", "xkb/geometry", "locale/C"):
        shutil.copytree(f"/usr/share/X11/{part}", folder / "usr/share/X11" / part)
    for part in ("locale.dir", "locale.alias", "en_US.UTF-8/XLC_LOCALE"):
        (copy := folder / "usr/share/X11/locale" / part).parent.mkdir(exist_ok=True)
        shutil.copy(f"/usr/share/X11/locale/{part}", copy)
    return folder


@pytest.fixture(scope="module")
def client(daemon):
    with Client(daemon.socket, tenant="ann") as connected:
        yield connected


@pytest.fixture(scope="module")
def box(client, programs):
    with Sandbox(client=client, workspace=programs, env=ENV) as started:
        log = started.run(f"exec >/tmp/log 2>&1\n{START}", timeout=120)
        assert log.ok, started.files.read_text("/tmp/log")
        eventually(lambda: [pixel(started.desktop.screenshot(), x, 200) for x in (100, 240)] == ["ffffff", "336699"])
        yield started


def presses(box, action, count, last=None):
    """What xev is told of that action's buttons and keys."""
    start = box.files.stat("/tmp/events").size
    action()

    def told():
        text = box.files.read("/tmp/events", offset=start).decode(errors="replace")
        found = re.findall(
            r"Press event.*?root:\((\d+,\d+)\).*?state (\w+), (?:button (\d)|.*?keysym (\w+))", text, re.S
        )
        return len(found) >= count and last in (None, found[-1][3]) and found

    return eventually(told)


def test_a_screenshot_is_a_png_of_the_screen(box):
    png = box.desktop.screenshot()
    assert struct.unpack(">II", png[16:24]) == box.desktop.size() == (320, 240)
    assert "PNG image data, 320 x 240, 8-bit/color RGB" in box.run("file -", stdin=png).stdout


def test_the_mouse(box):
    def act():
        box.desktop.click(100, 120, count=2)
        box.desktop.click(101, 121, button="right")
        box.desktop.scroll(102, 122, down=2, right=-1)
        box.desktop.drag(103, 123, 110, 130)

    expected = [("100,120", "1")] * 2 + [("101,121", "3")] + [("102,122", n) for n in "556"] + [("103,123", "1")]
    assert [(place, button) for place, _, button, _ in presses(box, act, 7)] == expected
    with pytest.raises(ValueError, match="320 by 240"):
        box.desktop.click(320, 0)


def test_the_keyboard(box):
    def keys(*terms):
        return [(int(state, 16), int(keysym, 16)) for _, state, _, keysym in presses(box, *terms)]

    box.desktop.move(100, 120)
    assert keys(lambda: box.desktop.key("Ctrl+Shift+t"), 3) == [(0, 0xFFE3), (4, 0xFFE1), (5, ord("T"))]
    assert keys(lambda: box.desktop.key("ctrl+L"), 2)[1] == (4, ord("l"))
    text = "aB$é日本語の文字を入力してみる試験です"
    typed = [keysym & 0xFFFF for _, keysym in keys(lambda: box.desktop.type(text + "\n"), 1, "0xff0d")]
    assert "".join(chr(keysym) for keysym in typed if keysym < 0xFE00) == text
    with pytest.raises(ValueError, match="no key 'Entre'"):
        box.desktop.key("Entre")


def test_the_typescript_sdk(daemon, box, typescript):
    def act():
        typescript.evaluate(
            f"""const {{desktop}} = await Sandbox.attach("{box.id}", {{client: new Client({{tenant: "ann"}})}})
            await desktop.click(100, 120, {{button: "right"}}); await desktop.scroll(101, 121, {{down: -1}})
            await desktop.drag(102, 122, 110, 130); await desktop.key("ctrl+L"); await desktop.type("aé\\n")
            await (await import("node:fs/promises")).writeFile("screen.png", await desktop.screenshot())""",
            SANDPOOL_SOCKET=daemon.socket,
        )

    seen = [button or keysym for _, _, button, keysym in presses(box, act, 8, "0xff0d")]
    seen = [one for one in seen if one not in ("0xffe1", "0xffe5")]  # the server's own Shift and Caps Lock
    assert seen == ["3", "4", "1", "0xffe3", "0x6c", "0x61", "0xe9", "0xff0d"]
    assert pixel((typescript.folder / "screen.png").read_bytes(), 240, 200) == "336699"


def test_the_tools_of_mcp(daemon, programs):
    async def main():
        async with model_of(daemon.socket, "--workspace", str(programs)) as model:
            own = {"sandbox": await model.id("start_sandbox")}
            await model.text("run_command", command=f"exec &>/tmp/log; export DISPLAY=:0\n{START}", **own)

            async def colours():
                png = base64.b64decode((await model.content("screenshot", **own))[0].data)
                return [pixel(png, x, 200) for x in (100, 240)]

            while await colours() != ["ffffff", "336699"]:
                await asyncio.sleep(0.1)
            await model.text("click", x=100, y=120, **own)
            await model.text("scroll", x=100, y=120, down=-1, **own)
            await model.text("type_text", text="q", **own)
            await model.text("press_key", keys="F5", **own)
            script = (
                "until grep -q F5 /tmp/events; do sleep .1; done; grep -oE 'button .|, (q|F5)\\)' /tmp/events | uniq"
            )
            return await model.text("run_command", command=script, **own)

    assert asyncio.run(main()).endswith("stdout:\nbutton 1\nbutton 4\n, q)\n, F5)\n")


def test_the_live_view_is_behind_its_link(daemon, box, tmp_path):
    (tmp_path / "novnc/core").mkdir(parents=True)
    (tmp_path / "novnc/core/rfb.js").write_text("// the library")
    (tmp_path / "secret.js").write_text("secret")
    with Gateway(daemon, "--novnc", tmp_path / "novnc") as gateway:
        assert gateway.http("bob").post(f"/desktops/{box.id}/view").status_code == 404
        url, browser = gateway.http().post(f"/desktops/{box.id}/view").json()["url"], gateway.http(None)
        assert "view.js" in browser.get(url).text
        assert browser.get(url + "novnc/core/rfb.js").text == "// the library"
        assert browser.get(url + "novnc/%2e%2e/secret.js").status_code == 404
        with connect(url.replace("http", "ws") + "socket") as screen:
            assert screen.recv(60) == b"RFB 003.008\n"
            screen.send(b"RFB 003.008\n")
            offer = screen.recv(60)
            assert offer + (screen.recv(60) if len(offer) < 2 else b"") == b"\1\1"  # its bytes may come singly
        forged = url.replace(f"{box.id}.1", f"{box.id}.2")
        assert browser.get(forged).status_code == 401
        with pytest.raises(InvalidStatus), connect(forged.replace("http", "ws") + "socket"):
            pass
        brief = gateway.http().post(f"/desktops/{box.id}/view?seconds=1").json()["url"]
        eventually(lambda: browser.get(brief).status_code == 401)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_copies_of_the_browser_send_different_hellos():
    def hello(box: Sandbox) -> list[str]:
        return box.run(["python3", "-c", HELLO], timeout=600).check().stdout.split()

    with Daemon((SOURCE / "examples/desktop.toml").read_text()) as daemon, Client(daemon.socket) as client:
        with Sandbox("desktop", client=client, wait=300) as box:
            sent = hello(box)
        with Sandbox("desktop", client=client, wait=300) as box:
            sent += hello(box)
            (copy,) = box.fork()
            sent += hello(box) + hello(copy)
    assert len(set(sent)) == 8


@pytest.mark.parametrize(
    ("size", "rest"),
    [
        ((65535, 65535), b""),
        ((2, 2), b"\3\0\0\0\xff\xff\xff\xff"),
        ((2, 2), struct.pack(">BxHHHHHi", 0, 1, 0, 0, 65535, 65535, 0)),
        ((2, 2), b"\2" * 20_000),
        ((2, 2), b"\0"),
    ],
    ids=["screen", "clipboard", "rectangle", "bells", "end"],
)
def test_a_lying_server_costs_little(size, rest):
    class Tunnel:
        pieces = iter([b"RFB 003.008\n\1\1" + struct.pack(">IHH16xI", 0, *size, 0) + rest, b""])

        async def send(self, data):
            pass

        async def receive(self):
            return next(self.pieces)

    async def main():
        await (screen := Screen(Tunnel())).greet()
        await screen.capture(2, 2)

    with pytest.raises(Internal, match="VNC server"):
        asyncio.run(main())
