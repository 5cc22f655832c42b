"""What all of the gateway's APIs share: keys, tenants, limits, and its own routes."""

import gzip
import re
import socket
import subprocess

import pytest
from openapi_spec_validator import validate

from harness import BUILD, Gateway, eventually
from sandpool import Client
from sandpool.gateway import keys


@pytest.fixture(scope="module")
def gateway(daemon):
    with Gateway(daemon, "--max-body", "64KiB", "--max-upload", "1MiB") as running:
        yield running


@pytest.fixture(scope="module")
def made(gateway):
    """One of ann's sandboxes, and the headers that stand for it."""
    with gateway.http() as ann:
        one = ann.post("/sandboxes", json={"templateID": "base"}).json()
        yield {"E2b-Sandbox-Id": one["sandboxID"], "X-Access-Token": one["envdAccessToken"]}
        assert ann.delete(f"/sandboxes/{one['sandboxID']}").status_code == 204


def test_every_route_is_described_and_needs_a_key(gateway, made):
    description = gateway.http().get("/openapi.json").json()
    validate(description)
    routes = [(method, path) for path, methods in description["paths"].items() for method in methods]
    assert {("post", "/v1/vms"), ("post", "/v2/sandboxes"), ("get", "/metrics"), ("post", "/execute")} < set(routes)
    nobody = gateway.http(None)
    for method, path in [*routes, ("get", "/nothing")]:
        url = re.sub(r"{\w+}", made["E2b-Sandbox-Id"], path)
        for headers in ({}, {"X-API-Key": "e2b_wrong"}, {"Authorization": "Bearer"}, {"Authorization": "Basic Og=="}):
            refused = nobody.request(method, url, headers=headers)
            assert refused.status_code == 401 and "sandpool-gateway key add" in refused.text, path
        if path != "/nothing" and description["paths"][path][method].get("tags") != ["E2B, in a sandbox"]:
            assert nobody.request(method, url, headers=made).status_code == 401, path
    unexpired = f"/view/{made['E2b-Sandbox-Id']}.9999999999.{made['X-Access-Token']}/"
    for path in ("/view/", unexpired, "/view/é/view.js", "/files?path=/etc/passwd&signature=v1_x"):
        assert nobody.get(path).status_code == 401


def test_a_tenant_has_only_its_own(gateway, made):
    bob, sandbox = gateway.http("bob"), made["E2b-Sandbox-Id"]
    assert gateway.http(None).get("/health", headers=made).status_code == 204
    assert bob.get("/v2/sandboxes").json() == []
    assert bob.get(f"/sandboxes/{sandbox}").status_code == bob.delete(f"/sandboxes/{sandbox}").status_code == 404
    for client, status in ((gateway.http("ann"), 200), (bob, 502)):
        assert client.get("/files?path=/etc/passwd", headers={"E2b-Sandbox-Id": sandbox}).status_code == status
    for change in ({"E2b-Sandbox-Id": "sb-other"}, {"X-Access-Token": made["X-Access-Token"].replace("ann", "bob")}):
        assert gateway.http(None).get("/health", headers=made | change).status_code == 401


def test_keys_come_and_go_without_a_restart(gateway):
    key = gateway.manage("add", "eve").stdout.strip()
    eve = {"Authorization": f"Bearer {key}"}
    assert gateway.http(None).get("/v1/health", headers=eve).json()["status"] == "healthy"
    file = gateway.folder / "keys.toml"
    assert key not in file.read_text() and file.stat().st_mode & 0o777 == 0o600
    assert "key rm eve" in gateway.manage("add", "eve").stderr
    gateway.manage("rm", "eve")
    assert gateway.http(None).get("/v1/health", headers=eve).status_code == 401
    assert gateway.manage("ls").stdout == "ann\nbob\n"


def test_the_file_of_keys(tmp_path):
    file, digest = tmp_path / "keys", "sha256:2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b"
    file.write_bytes(f'\ufeffversion = 1\r\n[keys]\r\nann = "{digest}"\r\n'.encode())
    known = keys.Keys(file)
    assert (known.tenant_of("secret"), known.tenant_of(digest)) == ("ann", None)
    for text, words in (("version = 2", "upgrade"), ("[key]", "'key' is unknown"), ("keys.a = 'b'", "key add a")):
        file.write_text(text)
        with pytest.raises(keys.KeysError, match=words):
            keys.add(file, "bob")
        known.refresh()
        assert (file.read_text(), known.tenant_of("secret")) == (text, "ann")


def test_bodies_are_limited_and_a_refused_upload_leaves_the_old_file(gateway, made):
    ann = gateway.http()
    for body in (b" " * 70_000, iter([b" " * 70_000])):
        refused = ann.post("/v1/vms", content=body)
        assert refused.status_code == 413 and "--max-body" in refused.json()["error"]["message"]
    assert "timeout" in ann.post("/sandboxes", json={"timeout": -1}).json()["message"]
    assert ann.post("/sandboxes", content=b"{").status_code == 400
    ann.headers.update(made)
    assert ann.post("/files?path=file", content=b"old" * 100_000).json()[0]["path"] == "/home/user/file"
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="file"\r\n\r\n' + b"new" * 1000
    for status, body, headers in (
        (413, iter([b"x" * 1_100_000]), {}),
        (413, gzip.compress(b"x" * 1_100_000), {"Content-Encoding": "gzip"}),
        (400, gzip.compress(b"new")[:-4], {"Content-Encoding": "gzip"}),
        (400, form, {"Content-Type": "multipart/form-data; boundary=b"}),
    ):
        assert ann.post("/files?path=file", content=body, headers=headers).status_code == status
    with socket.create_connection(("127.0.0.1", gateway.port)) as leaving:
        lines = "".join(f"{name}: {value}\r\n" for name, value in made.items())
        leaving.sendall(f"POST /files?path=file HTTP/1.1\r\nHost: h\r\nContent-Length: 9\r\n{lines}\r\nnew".encode())
    eventually(lambda: 'status="499"' in gateway.http().get("/metrics").text)
    assert ann.get("/files?path=~/file").content == b"old" * 100_000


def test_metrics_are_those_of_the_command_and_its_own(gateway, daemon):
    def series(text):
        return {line.rpartition(" ")[0] for line in text.splitlines() if not line.startswith("#")}

    gateway.http(None).get("/v1/vms")
    command = [BUILD / "bin/sandpool", "--socket", daemon.socket, "stats", "--prometheus"]
    theirs, ours = series(subprocess.check_output(command, text=True)), series(gateway.http().get("/metrics").text)
    assert 'sandpool_machines{template="default",phase="warm"}' in ours
    assert 'sandpool_gateway_requests_total{api="arrakis",status="401"}' in ours
    assert {name.partition("{")[0] for name in ours - theirs} == {"sandpool_up", "sandpool_gateway_requests_total"}


def test_the_daemon_and_the_gateway_may_each_restart(gateway, daemon, made):
    daemon.stop()
    for path in ("/v1/health", "/v2/sandboxes"):
        down = gateway.http().get(path)
        assert down.status_code == 503 and "start `sandpoold`" in down.text
    assert "sandpool_up 0" in gateway.http().get("/metrics").text
    gateway.stop()
    gateway.start()
    daemon.start()
    assert gateway.http(None).get("/files?path=/etc/hostname", headers=made).text == made["E2b-Sandbox-Id"] + "\n"


def test_a_repeated_create_gives_one_sandbox_which_pauses_though_its_key_is_revoked(gateway):
    gateway.keys["dee"] = gateway.manage("add", "dee").stdout.strip()
    with gateway.http("dee") as dee, Client(gateway.daemon.socket, tenant="dee") as client:
        headers, body = {"Idempotency-Key": "one"}, {"autoPause": True, "timeout": 4}
        first, again = (dee.post("/sandboxes", json=body, headers=headers).json()["sandboxID"] for _ in range(2))
        assert first == again and dee.post("/sandboxes", json={}, headers=headers).status_code == 409
        assert dee.post("/sandboxes", content=rb'{"envVars": {"A": "\ud83d"}}').status_code == 400
        assert "stay" in gateway.manage("rm", "dee").stderr
        eventually(lambda: client.sandboxes()[0].state == "paused")
        client.call("release", sandbox=first)
