"""Preview URLs through the gateway. Those with a browser are slow, as they need Chromium."""

import hashlib
import os
import re
import socket
import subprocess
from pathlib import Path

import httpx
import pytest
import websockets.sync.client

from harness import BUILD, SOURCE, Daemon, Gateway, eventually
from mirrors import serving
from sandpool import Client, Sandbox
from services import browser, certify, free_ports, require


def start_app(client):
    box = Sandbox(client=client)
    box.files.upload(Path(websockets.__file__).parent, "websockets")
    box.files.write("app.py", (Path(__file__).parent / "previewed_app.py").read_bytes())
    with box.spawn("python app.py").attach() as output:
        next(output)
    return box


@pytest.fixture(scope="module")
def app(daemon):
    with Client(daemon.socket) as client, start_app(client) as box:
        yield box


class ToLoopback(httpx.HTTPTransport):
    """As a browser does with a name under `localhost`."""

    def handle_request(self, request):
        url = request.url.copy_with(host="127.0.0.1")
        return super().handle_request(
            httpx.Request(
                request.method, url, headers=request.headers, stream=request.stream, extensions=request.extensions
            )
        )


def visitor(preview):
    origin = preview.url.partition("/?")[0]
    return httpx.Client(base_url=origin, transport=ToLoopback(), timeout=120, follow_redirects=True)


def test_an_app_works_unchanged_and_never_sees_its_token(gateway, app):
    preview = app.preview(8000)
    http = visitor(preview)
    page = http.get(preview.url, headers={"Accept": "text/html"})
    assert "The app" in page.text and preview.token not in str(page.url)
    assert "HttpOnly" in page.history[0].headers["set-cookie"]
    seen = http.get("/login?ann")
    assert (seen.url.host, seen.json()["cookie"]) == (http.base_url.host, "user=ann")
    told = http.get(f"/a%2Fb//c?x=1&sandpool_token={preview.token}", headers={"Referer": preview.url})
    assert told.json()["paths"][-1] == "/a%2Fb//c?x=1" and preview.token not in told.text
    assert visitor(preview).get(f"/login?sandpool_token={preview.token}&ann").json()["cookie"] == "user=ann"
    assert http.post("/", content=(data := os.urandom(3 << 20))).text == hashlib.md5(data).hexdigest()
    with http.stream("GET", "/events") as events:
        assert next(lines := events.iter_lines()) == "data: first"
        http.post("/go-on")
        assert list(lines) == ["", "data: second", ""]
    assert http.get("/sandboxes", headers={"X-API-Key": "none"}).json()["paths"][-1] == "/sandboxes"


def test_a_websocket_keeps_its_protocol_messages_and_closing_code(gateway, app):
    def connect(url):
        plain = socket.create_connection(("127.0.0.1", gateway.port))
        return websockets.sync.client.connect(
            url.replace("http", "ws"), sock=plain, subprotocols=["hmr"], max_size=None
        )

    url = app.preview(8001).url
    with connect(url) as peer:
        assert peer.subprotocol == "hmr"
        for message in ("é" * 100_000, os.urandom(500_000), ""):
            peer.send(message)
            assert peer.recv() == message
        peer.send("bye")
        with pytest.raises(websockets.ConnectionClosed, match=r"received 4000 .* as asked"):
            peer.recv()
    with pytest.raises(websockets.InvalidStatus, match="401"):
        connect(url.partition("?")[0])


def test_a_preview_is_private_until_asked_and_can_expire_or_be_revoked(gateway, app):
    app.revoke_previews()
    first, second, public = app.preview(8000), app.preview(8000), app.preview(8000, public=True)
    assert app.previews() == [first, second, public]

    def status(preview, token=None, **headers):
        return visitor(preview).get("/", headers=headers | ({"X-Sandpool-Token": token} if token else {})).status_code

    assert [status(first), status(first, second.token), status(first, first.token), status(public)] == [
        401,
        401,
        200,
        200,
    ]
    assert status(first, Cookie=f"sandpool_token={first.token}", Origin=public.url.rstrip("/")) == 403
    brief = app.preview(8000, ttl=0.001)
    eventually(lambda: status(brief, brief.token) == 401)
    app.revoke_previews(first)
    assert [status(first, first.token), status(second, second.token)] == [401, 200]
    app.revoke_previews(8000)
    assert [status(public), app.previews()] == [401, []]


def test_a_request_wakes_its_sandbox_or_gets_a_page_that_says_what_is_wrong(gateway, app, client):
    preview = app.preview(8000)
    app.pause()
    assert "The app" in visitor(preview).get(preview.url).text
    with Sandbox(client=client) as box:
        preview = box.preview(9000)
        silent = visitor(preview).get(preview.url)
    assert (silent.status_code, "Nothing listens on port 9000" in silent.text) == (502, True)
    ended = visitor(preview).get(preview.url)
    assert (ended.status_code, "has ended" in ended.text) == (410, True)


def test_the_example_installs_a_package_and_prints_a_preview(daemon, gateway, tmp_path):
    if not (bottle := Path("/usr/lib/python3/dist-packages/bottle.py")).exists():
        pytest.skip("it needs Debian's python3-bottle")
    with serving(tmp_path) as mirrors:
        mirrors.add_wheel("bottle", 1, {"bottle.py": bottle.read_bytes()})
        env = {"SANDPOOL_SOCKET": daemon.socket, "PATH": f"{BUILD}/bin:{os.environ['PATH']}", "NETWORK": mirrors.rule}
        command = [SOURCE / "examples/web-app/run", "-i", f"{mirrors.url}/pip", "--trusted-host", "192.0.0.1"]
        assert "Hello from sb-" in subprocess.check_output(command, env=env, stdin=subprocess.DEVNULL, text=True)


@pytest.mark.slow
def test_in_a_browser_a_page_gets_no_token_and_nothing_of_its_neighbour(daemon, app, tmp_path):
    certify(tmp_path, "DNS:*.preview.test")
    (port,) = free_ports(1)
    options = ["--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem"]
    with Gateway(daemon, *options, "--preview-url", f"https://*.preview.test:{port}", port=port), browser() as context:
        previews = mine, other = app.preview(8000), app.preview(8000)
        pages = page, neighbour = context.new_page(), context.new_page()
        for one, preview in zip(pages, previews, strict=True):
            one.goto(preview.url)
            assert one.evaluate("loaded")
        seen = neighbour.evaluate("fetch('/login?bob').then((answer) => answer.json())")
        assert (seen["cookie"], seen["host"]) == ("user=bob", "localhost:8000")
        known = """JSON.stringify([location, document.cookie, document.referrer, performance.getEntries(),
            navigation.entries().map((entry) => entry.url)])"""
        assert not re.search(
            f"{mine.token}|bob",
            page.evaluate(known) + page.evaluate("fetch('/seen').then((a) => a.json())").get("cookie", ""),
        )

        # Not even a request whose answer it could not read arrives.
        page.evaluate("(url) => fetch(url, {mode: 'no-cors', credentials: 'include'})", neighbour.url + "forged")
        assert "/forged" not in neighbour.evaluate("fetch('/seen').then((answer) => answer.text())")
        page.evaluate("document.cookie = '__Host-sandpool_token=x; Secure; Path=/; Domain=preview.test'")
        assert neighbour.reload().ok
        app.revoke_previews(other)
        neighbour.reload()
        assert "has been revoked" in neighbour.inner_text("body")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_vite_reloads_a_module_in_a_browser(tmp_path):
    require("npm")
    subprocess.run(["npm", "install", "--silent", "--prefix", tmp_path, "vite@5.4.21"], check=True)
    (tmp_path / "index.html").write_text('<p></p><script type="module" src="/main.js"></script>')
    module = "document.querySelector('p').textContent = {!r}; import.meta.hot.accept()"
    (tmp_path / "main.js").write_text(module.format("before"))
    with (
        Daemon((SOURCE / "examples/dev.toml").read_text()) as daemon,
        Gateway(daemon),
        Client(daemon.socket) as client,
        Sandbox("dev", client=client) as box,
        browser() as context,
    ):
        box.files.upload(tmp_path, "app")
        box.spawn("node node_modules/vite/bin/vite.js", cwd="app")
        page, preview = context.new_page(), box.preview(5173)
        eventually(lambda: visitor(preview).get(preview.url).is_success, 300)
        with page.expect_console_message(lambda message: "connected" in message.text):
            page.goto(preview.url)
        page.evaluate("window.isTheSamePage = true")
        assert page.inner_text("p") == "before"
        box.files.write("app/main.js", module.format("after"))
        page.get_by_text("after").wait_for()
        assert page.evaluate("isTheSamePage")
