"""Two real nodes behind TLS, from a fixed list. test_nomad.py has them under a scheduler."""

import asyncio
import hashlib
import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from guarded_site import KEY, guarded_site
from harness import Daemon, Gateway, eventually
from registry import Registry, busybox
from sandpool import (
    AsyncSandbox,
    BadRequest,
    Client,
    Conflict,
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
from services import STORE_KEY, answers, bucket_at, certify, require, shared_store


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    tls = certify(folder)
    with ExitStack() as held:
        patch = held.enter_context(pytest.MonkeyPatch.context())
        for name, value in (STORE_KEY | {"SSL_CERT_FILE": str(folder / "ca.pem")}).items():
            patch.setenv(name, value)
        options = ["--cluster", "--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem"]
        store = held.enter_context(shared_store(folder)) if shutil.which("weed") else None
        options += ["--store", store] if store else []
        guarded = held.enter_context(guarded_site(tmp_path_factory.mktemp("guarded")))
        registry = held.enter_context(Registry())
        common = f"builds.registries = ['{registry.host}']\n"
        configs = [
            "quota.checkpoints = 1\nlimits.memory = '64GiB'\ntemplates.default.warm = 0",
            "limits.memory = '5GiB'\ntemplates.default.warm = 1",
        ]
        daemons = [held.enter_context(Daemon(common + config, guarded.trusting)) for config in configs]
        cold, warm = (held.enter_context(Gateway(daemon, *options)) for daemon in daemons)
        shutil.copy(warm.folder / "keys.toml", cold.folder)
        yield SimpleNamespace(
            cold=cold,
            warm=warm,
            urls={"cold": cold.url, "warm": warm.url},
            keys=warm.keys,
            ca=folder / "ca.pem",
            tls=tls,
            store=store,
            guarded=guarded,
            image=registry.push("app", [busybox()], Env=["FROM=image"]),
            unused_image=registry.push("other", [busybox()], Env=["FROM=image"]),
        )


def join(site, tenant="ann", kind=Cluster, urls=None, patience=300):
    """It is so patient that a busy machine changes no choice of node."""
    return kind(urls or site.urls, key=site.keys[tenant], ca=site.ca, patience=patience)


@pytest.fixture
def cluster(site):
    eventually(lambda: site.warm.daemon.count("warm") == 1)
    with join(site) as joined:
        yield joined


def node_of(box):
    return box.id.partition("@")[2]


def test_the_typescript_sdk(site, cluster, typescript):
    keys = {"SANDPOOL_API_KEY": site.keys["ann"], "SANDPOOL_CA": str(site.ca), "SSL_CERT_FILE": ""}
    keys |= {
        "IMAGE": site.image,
        "SOCKETS": json.dumps({name: getattr(site, name).daemon.socket for name in site.urls}),
    }
    typescript.run_tests("cluster", NODES=json.dumps(site.urls), HAS_STORE=shutil.which("weed") or "", **keys)


def test_typescript_goes_on_if_a_gateway_restarts_while_its_event_loop_is_blocked(site, typescript):
    code = """import { Cluster } from "sandpool/cluster"; import { readSync, writeSync } from "node:fs"
        const [url, key, ca] = process.argv.slice(1)
        const box = await new Cluster({ nodes: { warm: url }, key, ca }).sandbox({ detached: true })
        writeSync(1, "blocked\\n"); readSync(0, Buffer.alloc(1))
        console.log((await box.run("echo once >>file; cat file")).stdout.trim()); await box.release()"""
    command = [*typescript.command(code), site.warm.url, site.keys["ann"], site.ca]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=typescript.folder, **pipes) as node:
        assert node.stdout.readline() == "blocked\n"
        site.warm.process.kill()
        site.warm.process.communicate()
        site.warm.start()
        assert node.communicate("\n")[0] == "once\n"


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


def test_a_repeated_key_finds_its_sandbox_during_a_drain_and_after_one(site, cluster):
    first = cluster.sandbox(idempotency_key="job")
    home = getattr(site, node_of(first)).daemon
    home.cli("drain")
    try:
        assert cluster.sandbox(idempotency_key="job").id == first.id
        first.release()
        second = cluster.sandbox(idempotency_key="job")
    finally:
        home.cli("drain", "--undo")
    assert node_of(second) != node_of(first)
    with join(site) as other:
        assert other.sandbox(idempotency_key="job").id == second.id
        assert [one.id for one in other.sandboxes()] == [second.id]
        assert second.info().labels == {"sandpool.key": hashlib.sha256(b"job").hexdigest()[:32]}


def test_a_repeated_key_finds_its_sandbox_after_its_save_is_deleted(site, cluster):
    require("weed")
    cluster.add_secret("KEY", KEY, ["a.test"])
    with cluster.sandbox(image=site.image, secrets=["KEY"]) as box:
        terms = {"checkpoint": cluster.save(box), "idempotency_key": "resumed"}
    with cluster.sandbox(**terms) as first:
        cluster.delete(terms["checkpoint"])
        for copy in (node := cluster.client(node_of(first))).checkpoints({"sandpool.shared": terms["checkpoint"]}):
            node.delete_checkpoint(copy)
        assert cluster.sandbox(**terms).id == first.id
    cluster.delete_secret("KEY")


def test_a_fork_has_the_label_of_a_key_but_does_not_stand_in_for_its_sandbox(site, cluster):
    terms = {"image": site.image, "idempotency_key": "forked"}
    with cluster.sandbox(**terms) as first:
        [fork] = first.fork(1)
    home = getattr(site, node_of(fork)).daemon
    home.cli("drain")
    try:
        second = cluster.sandbox(**terms)
    finally:
        home.cli("drain", "--undo")
    assert node_of(second) != node_of(fork)
    assert cluster.sandbox(**terms).id == second.id
    with fork:
        [younger] = fork.fork(1)
    assert cluster.sandbox(**terms).id == second.id
    assert [one.info().has_idempotency_key for one in (younger, second)] == [False, True]


def test_a_size_or_an_image_of_the_wrong_type_is_refused_by_name(cluster):
    for name, value in (("memory", "2GiB"), ("image", 5)):
        with pytest.raises(BadRequest, match=name):
            cluster.sandbox(**{name: value})


def test_an_image_and_a_size_lead_to_the_node_that_suits_and_a_preview_opens(site, cluster):
    image = site.unused_image
    with Sandbox(client=cluster.client("warm"), image=image), cluster.sandbox(image=image) as box:
        assert (node_of(box), box.run("echo $FROM").stdout) == ("warm", "image\n")
        box.run("echo page >/tmp/index.html; httpd -p 80 -h /tmp").check()
        url = httpx.URL(box.preview(80).url)
        assert url.port == site.warm.port
        page = answers(str(url.copy_with(host="127.0.0.1")), headers={"Host": url.netloc}, verify=site.tls, timeout=90)
        assert page.text == "page\n"
        with cluster.sandbox(image=image, memory=3 << 30) as large:
            assert (node_of(large), large.info().memory) == ("cold", 3 << 30)


def test_a_volume_lives_on_one_node_and_its_sandboxes_go_there(site, cluster, tmp_path):
    (tmp_path / "file").write_text("data")
    small = {"size": 16 << 20}
    assert cluster.create_volume("data", tmp_path, node="cold", **small).node == "cold"
    with pytest.raises(Conflict, match="on node cold"):
        cluster.create_volume("data", node="warm", **small)
    site.cold.daemon.cli("drain")
    try:
        assert [cluster.create_volume(name, **small).node for name in "abc"] == ["warm"] * 3
    finally:
        site.cold.daemon.cli("drain", "--undo")
    with cluster.sandbox(image=site.image, volumes=["data:/data:ro"]) as box:
        assert (node_of(box), box.files.read("/data/file")) == ("cold", b"data")
        assert [(one.name, one.node) for one in cluster.volumes() if one.readers] == [("data", "cold")]
        with pytest.raises(Conflict, match="cannot leave"):
            cluster.move(box)
        saved = site.store and cluster.save(box)
    with pytest.raises(Conflict, match="'data' is on cold, 'a' is on warm"):
        cluster.sandbox(volumes=["data:/data:ro", "a:/a:ro"])
    with join(site, urls=site.urls | {"dead": "https://127.0.0.1:1"}) as short:
        for call in (short.create_volume, short.delete_volume):
            with pytest.raises(Unavailable, match="dead"):
                call("unknown")
    cluster.client("warm").create_volume("data", **small)
    with pytest.raises(Conflict, match="cold, warm each have"):
        cluster.sandbox(checkpoint=saved) if saved else cluster.delete_volume("data")
    cluster.client("warm").delete_volume("data")
    for name in ("data", *"abc"):
        cluster.delete_volume(name)
    with pytest.raises(NotFound, match="no node in the cluster has"):
        cluster.sandbox(volumes=["data:/data:ro"])
    if saved:
        cluster.delete(saved)


def test_a_secret_is_on_every_node_and_a_change_names_the_nodes_that_it_missed(site, cluster):
    cluster.client("cold").add_secret("KEY", "the old value", ["a.test"])
    with join(site, urls=site.urls | {"dead": "https://127.0.0.1:1"}) as short:
        with pytest.raises(Unavailable, match="KEY may be unchanged on dead;"):
            short.add_secret("KEY", "the new value")
        assert [(one.name, one.hosts) for one in short.secrets()] == [("KEY", ["a.test"])]
    assert [one.hosts for one in cluster.client("warm").secrets()] == [["a.test"]]
    cluster.client("cold").delete_secret("KEY")
    cluster.delete_secret("KEY")
    assert cluster.secrets() == []
    with pytest.raises(NotFound, match="KEY"):
        cluster.delete_secret("KEY")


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
    cluster.add_secret("KEY", KEY, [site.guarded.rule])
    cluster.add_secret("SET", "a first value", for_headers=True)
    cluster.add_secret("SET", "a second value")
    terms = {"secrets": ["KEY"], "network": [site.guarded.rule], "memory": 400 << 20}
    terms["headers"] = [{"host": site.guarded.rule, "set": {"X-Set": "${secret:SET}"}}]
    box = cluster.sandbox(
        labels={"job": "7", "sandpool.key": "0"}, detached=True, ttl=900, env={"MODE": "fast"}, **terms
    )
    box.run_code("x = 6")
    ask = f'curl -fsS --http1.1 -H "Authorization: Bearer $KEY" {site.guarded.url}/repeat'
    assert box.run(ask).check().stdout.startswith("1.1 ***")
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
            assert moved.run(ask).check().stdout.startswith("1.1 ***") and info.memory == 400 << 20
            assert f'"x-set":"{"*" * 14}"' in moved.run(ask.replace("/repeat", "/headers")).check().stdout
        cluster.delete_secret("SET")
        assert site.warm.daemon.cli("drain", "--wait", "1m").returncode == 0
    finally:
        site.warm.daemon.cli("drain", "--undo")
    assert cluster.saved() == [] == cluster.client("warm").checkpoints() == cluster.client("cold").checkpoints()
    cluster.delete_secret("KEY")


def test_a_save_adds_only_what_is_new_and_outlives_the_one_that_it_borrows_from(site, cluster):
    require("weed")

    def stored(prefix):
        return sum(one["size"] for one in bucket_at(site.store).list(prefix).collect())

    box = Sandbox(client=cluster.client("warm"))
    first, whole = cluster.save(box), stored("v2/ann")
    box.files.write("note", note := os.urandom(100_000))
    second = cluster.save(box)
    assert len(note) < stored("v2/ann") - whole < whole / 10
    with join(site, "bob") as bob:
        assert bob.saved() == []
        with pytest.raises(NotFound):
            bob.sandbox(checkpoint=second)
        bob.delete(second)
    cluster.delete(first)
    with join(site, urls={"cold": site.cold.url}) as other:
        assert other.sandbox(checkpoint=second).files.read("note") == note
    cluster.delete(second)
    assert stored("") == 0


def test_a_save_in_format_1_opens_and_a_gateway_clears_away_what_a_dead_node_left(site, cluster, tmp_path):
    require("weed")
    bucket, saved = bucket_at(site.store), "saved-" + "1" * 32
    client = cluster.client("warm")
    with Sandbox(client=client, image=site.image) as box:
        box.files.write("/note", "old")
        checkpoint = box.checkpoint(labels={"sandpool.shared": saved})
    client.export_checkpoint(checkpoint, tmp_path / "export")
    client.delete_checkpoint(checkpoint)
    bucket.put(f"v1/ann/{saved}", tmp_path / "export")
    assert cluster.saved() == [saved]
    assert cluster.sandbox(checkpoint=saved).files.read("/note") == b"old"
    cluster.delete(saved)

    bucket.put(f"v2/gone/packs/{saved}-1-4-{'2' * 32}-{'3' * 64}", b"left")
    with Gateway(site.cold.daemon, "--cluster", "--store", site.store):
        eventually(lambda: bucket.list().collect() == [])


def test_a_failed_move_keeps_the_last_copy_and_copies_make_room(site, cluster, monkeypatch):
    require("weed")
    box = Sandbox(client=cluster.client("cold"), image=site.image)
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
        with join(site, urls={"small": small.url, "cold": site.cold.url}) as two:
            assert {node_of(two.sandbox()) for _ in range(2)} == {"cold"}


def test_a_failed_node_is_passed_over(site, cluster):
    box = cluster.sandbox()
    site.warm.process.send_signal(signal.SIGSTOP)
    try:
        with join(site, patience=20) as late, late.sandbox() as other:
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
