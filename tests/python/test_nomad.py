"""The shipped job on a real Nomad, with access control on and three client nodes."""

import json
import os
import shutil
import subprocess
from collections import Counter
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from harness import BACKEND, BUILD, PROGRAMS, SOURCE, USER_CACHE, eventually
from sandpool import NotFound, PermissionDenied, Unavailable
from sandpool.cluster import Cluster, Nomad
from services import STORE_KEY, answers, certify, require, require_no_network, running, shared_store

pytestmark = [pytest.mark.scheduler, pytest.mark.timeout(1200)]

QUIET = """
disable_update_check = true
bind_addr = "127.0.0.1"
acl { enabled = true }
consul {
  auto_advertise = false
  server_auto_join = false
  client_auto_join = false
}
"""
CLIENT = """
client {
  enabled = true
  servers = ["127.0.0.1:4647"]
  network_interface = "lo"
  preferred_address_family = "ipv4"
  cpu_total_compute = 4000
  max_kill_timeout = "10m"
  min_dynamic_port = %d
  max_dynamic_port = %d
  options {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist" = "raw_exec"
    "user.denylist" = ""
  }
}
plugin "raw_exec" {
  config { enabled = true }
}
"""
# Killing its first process ends all of a node at once. It leaves the host's cgroups alone.
MACHINE = ["unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c"]
MACHINE += ['umount -l /sys/fs/cgroup && "$@"; exit', "-"]


def nomad(*words):
    done = subprocess.run(["nomad", *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def agent(folder, name, port, role):
    addresses = "\n".join(f'{kind} = "127.0.0.1"' for kind in ("http", "rpc", "serf"))
    own = f'name = "{name}"\ndata_dir = "{folder}/{name}/nomad"\nadvertise {{\n{addresses}\n}}\n'
    (file := folder / f"{name}.hcl").write_text(f"{QUIET}{own}ports {{ http = {port} }}\n{role}")
    return running([*MACHINE, "nomad", "agent", "-config", file], folder / f"{name}.log")


@pytest.fixture
def site(tmp_path, monkeypatch):
    require("nomad", "unshare")
    require_no_network()
    certify(tmp_path)
    (tmp_path / "node.toml").write_text(f'proxy_uids = [0]\nbackend = "{BACKEND}"\n[templates.default]\nwarm = 2\n')
    subprocess.run([BUILD / "bin/sandpoold", "--config", tmp_path / "node.toml", "--prepare"], check=True)
    add_key = [PROGRAMS / "sandpool-gateway", "key", "add", "ann", "--keys", tmp_path / "keys.toml"]
    for name in [name for name in os.environ if name.startswith("NOMAD_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SANDPOOL_API_KEY", subprocess.check_output(add_key, text=True))
    monkeypatch.setenv("SANDPOOL_CA", str(tmp_path / "ca.pem"))
    with ExitStack() as held:
        store = held.enter_context(shared_store(tmp_path))
        held.enter_context(agent(tmp_path, "server", 4646, "server {\nenabled = true\nbootstrap_expect = 1\n}"))
        eventually(lambda: (said := answers("http://127.0.0.1:4646/v1/status/leader")) and ":4647" in said.text)
        monkeypatch.setenv("NOMAD_TOKEN", json.loads(nomad("acl", "bootstrap", "-json"))["SecretID"])
        machines = {}
        for number, name in enumerate("abc"):
            (tmp_path / name).mkdir()
            (tmp_path / name / "cache").symlink_to(USER_CACHE)
            ports = (21000 + 100 * number, 21099 + 100 * number)
            machines[name] = held.enter_context(agent(tmp_path, name, 5000 + number, CLIENT % ports))
        eventually(lambda: nomad("node", "status").count("ready") == 3)
        secrets = STORE_KEY | {"SSL_CERT_FILE": tmp_path / "ca.pem"}
        nomad("var", "put", "nomad/jobs/sandpool", *(f"{name}={value}" for name, value in secrets.items()))
        settings = {"daemon": BUILD / "bin/sandpoold", "cli": BUILD / "bin/sandpool", "store": store, "port": 0}
        settings |= {"gateway": PROGRAMS / "sandpool-gateway", "settings": tmp_path, "memory": 2048}
        settings |= {"data": f"{tmp_path}/${{node.unique.name}}", "previews": "preview.test"}
        variables = [f"-var={name}={value}" for name, value in settings.items()]
        nomad("job", "run", "-detach", *variables, SOURCE / "deploy/nomad/sandpool.nomad.hcl")
        yield {one["ID"][:13]: machines[one["Name"]] for one in json.loads(nomad("node", "status", "-json"))}
    for name in "abc":
        shutil.rmtree(tmp_path / name / "state", ignore_errors=True)


def allocation_on(node):
    return next(one["ID"] for one in json.loads(nomad("job", "allocs", "-json", "sandpool")) if node in one["NodeID"])


def check_of(node):
    return [one["Status"] for one in json.loads(nomad("alloc", "checks", "-json", allocation_on(node))).values()]


def node_of(box):
    return box.id.partition("@")[2]


def test_load_spreads_a_node_dies_and_another_is_drained(site):
    eventually(lambda: len(Nomad()()) == 3)
    with pytest.raises(PermissionDenied, match="NOMAD_TOKEN"):
        Nomad(token="00000000-0000-0000-0000-000000000000")()
    with Cluster() as cluster:
        eventually(lambda: all(check_of(node) == ["success"] for node in site))
        eventually(lambda: [one.pools[0]["warm"] for one in cluster.nodes()] == [2, 2, 2])
        boxes = [cluster.sandbox() for _ in range(6)]
        assert all(box.warm and box.run("true").ok for box in boxes)
        assert Counter(map(node_of, boxes)) == dict.fromkeys(site, 2)
        ports = {one.name: urlsplit(one.url).port for one in cluster.nodes()}
        previews = {node_of(box): urlsplit(box.preview(80).url) for box in boxes}
        assert {node: url.port for node, url in previews.items()} == ports
        assert {url.hostname.partition(".")[2] for url in previews.values()} == {f"{n}.preview.test" for n in "abc"}

        victim = boxes[0]
        victim.run_code("x = 6; open('/state', 'w').write('kept')")
        saved = cluster.save(victim)
        assert cluster.saved() == [saved]
        with victim.stream("echo up; sleep 600") as stream:
            next(stream)
            site[node_of(victim)].kill()
            with pytest.raises(Unavailable, match=f"node {node_of(victim)}"):
                stream.result()
        with pytest.raises(Unavailable, match="acquire another"):
            cluster.attach(victim.id)
        for _ in range(8):
            with cluster.sandbox() as box:
                assert box.run("echo on").stdout == "on\n" and node_of(box) != node_of(victim)

        heir = cluster.sandbox(checkpoint=saved, detached=True)
        assert heir.run_code("x * 7, open('/state').read()").value == "(42, 'kept')"
        heir.run_code("x = 1")
        cluster.restore(heir, saved)
        cluster.delete(saved)
        with pytest.raises(NotFound, match="shared store"):
            cluster.sandbox(checkpoint=saved)

    leaving = node_of(heir)
    action = ["nomad", "action", "-job=sandpool", "-task=gateway", f"-alloc={allocation_on(leaving)}", "drain"]
    with Cluster() as cluster, subprocess.Popen(action, stdin=subprocess.DEVNULL) as draining:
        eventually(lambda: check_of(leaving) == ["failure"])
        moved = cluster.move(heir.id)
        assert draining.wait(90) == 0
        nomad("node", "drain", "-enable", "-yes", leaving)
        eventually(lambda: list(Nomad()()) == [node_of(moved)], 180)
        with moved:
            assert moved.run_code("x").value == "6"
