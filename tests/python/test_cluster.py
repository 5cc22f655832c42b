"""Two real nodes behind TLS, from a fixed list. test_nomad.py has them under a scheduler."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from harness import Daemon, Gateway, eventually
from sandpool import (
    AsyncSandbox,
    Client,
    NoSpace,
    NotFound,
    Overloaded,
    PermissionDenied,
    Sandbox,
    SandpoolError,
    Unavailable,
)
from sandpool.cluster import AsyncCluster, Cluster, Nomad
from sandpool.gateway import state
from services import STORE_KEY, answers, certify, require, shared_store


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    tls = certify(folder)
    with ExitStack() as held:
        patch = held.enter_context(pytest.MonkeyPatch.context())
        for name, value in (STORE_KEY | {"SSL_CERT_FILE": str(folder / "ca.pem")}).items():
            patch.setenv(name, value)
        options = ["--cluster", "--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem"]
        options += ["--store", held.enter_context(shared_store(folder))] if shutil.which("weed") else []
        cold = held.enter_context(
            Gateway(held.enter_context(Daemon("[templates.default]\nwarm = 0\n[quota]\ncheckpoints = 1")), *options)
        )
        warm = held.enter_context(Gateway(held.enter_context(Daemon()), *options))
        shutil.copy(warm.folder / "keys.toml", cold.folder)
        urls = {"cold": cold.url, "warm": warm.url}
        yield SimpleNamespace(cold=cold, warm=warm, urls=urls, keys=warm.keys, ca=folder / "ca.pem", tls=tls)


def join(site, tenant="ann", kind=Cluster):
    return kind(site.urls, key=site.keys[tenant], ca=site.ca)


@pytest.fixture
def cluster(site):
    eventually(lambda: site.warm.daemon.count("warm") == 1)
    with join(site) as joined:
        yield joined


def node_of(box):
    return box.id.partition("@")[2]


def test_the_typescript_sdk(site, cluster, typescript):
    keys = {"SANDPOOL_API_KEY": site.keys["ann"], "SANDPOOL_CA": str(site.ca), "SSL_CERT_FILE": ""}
    typescript.run_tests("cluster", NODES=json.dumps(site.urls), HAS_STORE=shutil.which("weed") or "", **keys)


def test_a_warm_node_is_preferred_and_ids_lead_back(site, cluster):
    first, second = cluster.sandbox(labels={"n": "1"}), cluster.sandbox()
    assert (node_of(first), first.warm, node_of(second)) == ("warm", True, "cold")
    first.files.write("noise", noise := os.urandom(5 << 20))
    with join(site) as other:
        assert [one.id for one in other.sandboxes({"n": "1"})] == [first.id] == [first.info().id]
        assert other.attach(first.id).files.read("noise") == noise
        assert other.attach(second.id).run("cat", stdin="é").stdout == "é"
    with first.spawn("python3 -um http.server -b 127.0.0.1 80").attach() as server, first.forward(80) as port:
        next(server)
        assert httpx.get(f"{port.url}/noise", timeout=90, trust_env=False).content == noise
    with join(site, "bob") as bob:
        assert bob.sandboxes() == []
        with pytest.raises(NotFound):
            bob.attach(first.id)
    cluster.close()
    eventually(lambda: site.warm.daemon.count("leased") + site.cold.daemon.count("leased") == 0)


def test_asyncio_and_a_repeated_key_finds_the_same_node(site):
    async def main():
        async with join(site, kind=AsyncCluster) as one, join(site, kind=AsyncCluster) as other:
            box = await one.sandbox(idempotency_key="job")
            assert (await other.sandbox(idempotency_key="job")).id == box.id
            assert (await box.run("echo hi")).stdout == "hi\n"
            with pytest.raises(NotFound, match="nothing"):
                await one.sandbox("nothing")

    asyncio.run(main())


def test_keys_and_certificates_are_checked(site, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with Cluster(site.urls, key="e2b_wrong", ca=site.ca) as stranger, pytest.raises(PermissionDenied, match="--keys"):
        stranger.sandbox()
    with Cluster(site.urls, key=site.keys["ann"]) as wary, pytest.raises(Unavailable, match="is not trusted"):
        wary.sandboxes()
    renamed = {"warm": site.warm.url.replace("127.0.0.1", "localhost")}
    with Cluster(renamed, key=site.keys["ann"], ca=site.ca) as wary, pytest.raises(Unavailable, match="is not trusted"):
        wary.sandboxes()
    with Cluster(site.urls, key=site.warm.manage("add", "cy").stdout, ca=site.ca) as cy:
        with cy.sandbox().stream("echo up; sleep 600") as stream:
            next(stream)
            site.warm.manage("rm", "cy")
            with pytest.raises(Unavailable):
                stream.result()
        with pytest.raises(PermissionDenied):
            cy.client("warm").ping()
    assert answers(f"{site.warm.url}/cluster/checkpoints", verify=site.tls).status_code == 401


def test_bad_settings_are_refused_before_anything_is_sent(site):
    for nodes, why in (({"a": "http://node.invalid"}, "clear"), ({"a": "node:1"}, "https://"), ({"@": ""}, "name")):
        with pytest.raises(ValueError, match=why):
            Cluster(nodes, key="k")
    with pytest.raises(ValueError, match="clear"):
        Nomad("http://nomad.invalid", token="t")
    with pytest.raises(Unavailable, match="no node"):
        Cluster({}, key="k").sandbox()
    for words, why in ((["http://store.invalid/b"], "clear"), (["https://127.0.0.1:1"], "bucket")):
        command = [*site.warm.command, *site.warm.options, "--port", "0", "--store", *words]
        assert why in subprocess.run(command, capture_output=True, text=True, timeout=60).stderr


def test_a_sandbox_moves_off_a_draining_node(site, cluster):
    require("weed")
    box = cluster.sandbox(labels={"job": "7"}, detached=True, ttl=900, env={"MODE": "fast"})
    box.run_code("x = 6")
    site.warm.daemon.cli("drain")
    try:
        assert answers(f"{site.warm.url}/ready", verify=site.tls).status_code == 503
        assert answers(f"{site.cold.url}/ready", verify=site.tls).status_code == 200
        with cluster.sandbox() as new:
            assert node_of(new) == "cold"
        with cluster.move(box.id) as moved:
            info = moved.info()
            assert (node_of(moved), info.labels, info.detached) == (
                "cold",
                {"job": "7"},
                True,
            ) and info.ttl_ms < 900_000
            assert moved.run_code("import os; x * 7, os.environ['MODE']").value == "(42, 'fast')"
        assert site.warm.daemon.cli("drain", "--wait", "1m").returncode == 0
    finally:
        site.warm.daemon.cli("drain", "--undo")
    assert cluster.saved() == [] == cluster.client("warm").checkpoints() == cluster.client("cold").checkpoints()


def test_a_failed_move_keeps_the_last_copy_and_copies_make_room(site, cluster, monkeypatch):
    require("weed")
    box = Sandbox(client=cluster.client("cold"))
    box.files.write("note", "kept")
    first = cluster.save(box)

    async def both_fail(*_arguments, **_options):
        box.release()
        raise Unavailable("no node")

    async def cannot_save(_sandbox):
        raise NoSpace("no room")

    box.pause()
    with monkeypatch.context() as patch:
        patch.setattr(AsyncSandbox, "pause", cannot_save)
        with pytest.raises(NoSpace):
            cluster.move(box)
    assert box.info().state == "paused" and cluster.client("warm").sandboxes() == []

    with monkeypatch.context() as patch:
        patch.setattr(AsyncCluster, "_acquire", both_fail)
        with pytest.raises(Unavailable, match="is saved as") as failed:
            cluster.move(box)
    last = str(failed.value).split()[-1]
    assert cluster.saved() == [first, last]
    with cluster.sandbox(checkpoint=last) as heir:
        assert (node_of(heir), heir.files.read("note")) == ("cold", b"kept")
    for saved in (first, last):
        cluster.delete(saved)
    for wrong in (None, "", "cp-1", first):
        with pytest.raises(NotFound):
            cluster.restore(heir, wrong)


def test_one_tenant_cannot_take_all_connections():
    gateway = state.Gateway(SimpleNamespace(socket=None), None)
    with ExitStack() as held:
        for tenant in ("ann", "bob"):
            for _ in range(state.MOST_SOCKETS // 2):
                held.enter_context(gateway.count_socket(tenant))
            with pytest.raises(Overloaded):
                held.enter_context(gateway.count_socket(tenant))
        with pytest.raises(Overloaded):
            held.enter_context(gateway.count_socket("cy"))
    with gateway.count_socket("ann"):
        pass


def test_a_node_whose_template_is_blocked_is_not_ready_and_is_passed_over(site):
    with (
        Daemon("limits.memory = '200MiB'\n[templates.default]\nwarm = 0") as daemon,
        Gateway(daemon, "--cluster") as small,
    ):
        shutil.copy(site.warm.folder / "keys.toml", small.folder)
        with Client(daemon.socket) as client:
            eventually(lambda: client.stats()["pools"][0]["state"] == "ready")
        assert answers(f"{small.url}/ready").status_code == 503
        with Cluster({"small": small.url, "cold": site.cold.url}, key=site.keys["ann"], ca=site.ca) as two:
            assert {node_of(two.sandbox()) for _ in range(2)} == {"cold"}


def test_a_failed_node_is_passed_over(site, cluster):
    box = cluster.sandbox()
    site.warm.process.send_signal(signal.SIGSTOP)
    try:
        with join(site) as late, late.sandbox() as other:
            assert node_of(other) == "cold"
    finally:
        site.warm.process.kill()
        site.warm.process.communicate()
    with pytest.raises(Unavailable, match="node warm"):
        box.run("true")
    with pytest.raises(Unavailable, match="cannot reach node warm") as refused:
        box.run("true")
    assert refused.value.may_have_started is False
    assert node_of(cluster.sandbox()) == "cold"
    assert {one.name: one.state for one in cluster.nodes()} == {"cold": "serving", "warm": "failed"}
    site.warm.start()
    assert cluster.client("warm").ping()
    for wrong in ("sb-1", "sb-1@gone"):
        with pytest.raises(SandpoolError, match="cluster"):
            cluster.attach(wrong)
