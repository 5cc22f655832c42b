import os
import re
import subprocess

import httpx
import pytest

from harness import BACKEND, SOURCE, eventually


@pytest.fixture
def api(gateway):
    """The key is in the URL, as for a client that has no setting for it."""
    url = gateway.url.replace("//", f"//key:{gateway.keys['ann']}@") + "/v1"
    with httpx.Client(base_url=url, timeout=120) as http:
        yield http
        assert http.delete("/vms").json() == {"success": True}
        assert http.get("/vms").json() == {"vms": []}


def run(api, name, command, **more):
    return api.post(f"/vms/{name}/cmd", json={"cmd": command, **more}).json()


def test_a_vm_with_commands_files_and_snapshots(api, gateway):
    described = {"vmName": "é 1", "status": "RUNNING", "ip": "", "tapDeviceName": "", "portForwards": []}
    assert api.post("/vms", json={"vmName": "é 1", "kernel": "", "entryPoint": "touch entered"}).json() == described
    assert api.get("/vms/é 1").json() == api.get("/vms").json()["vms"][0] == described
    assert api.post("/vms", json={"vmName": "é 1"}).status_code == 409
    assert gateway.http("bob").get("/v1/vms/é 1").status_code == 404

    assert run(api, "é 1", "echo a; echo b >&2; pwd") == {"output": "a\nb\n/tmp/server_files\n"}
    assert run(api, "é 1", "exit 4") == {"output": "", "error": "exit status 4"}
    assert "background" in run(api, "é 1", "cat; touch late; sleep 500", blocking=False)["output"]
    eventually(lambda: run(api, "é 1", "ls")["output"] == "entered\nlate\n")

    files = [{"path": "a/b", "content": "€"}, {"path": "/etc/c", "content": ""}]
    assert api.post("/vms/é 1/files", json={"files": files}).json() == {}
    *found, missing = api.get("/vms/é 1/files", params={"paths": "a/b,/etc/c,none"}).json()["files"]
    assert found == files and "none" in missing["error"]

    assert api.post("/vms/é 1/snapshots", json={"snapshotId": "first"}).json() == {"snapshotId": "first"}
    assert api.post("/vms/é 1/snapshots", json={"snapshotId": "first"}).status_code == 409
    assert api.delete("/vms/é 1").json() == {"success": True}
    assert "POST starts one" in api.get("/vms/é 1").json()["error"]["message"]
    api.post("/vms", json={"vmName": "again", "snapshotId": "first"})
    assert run(api, "again", "cat a/b; pgrep -c sleep") == {"output": "€1\n"}


def test_states(api):
    def change(status):
        assert api.patch("/vms/vm", json={"status": status}).json() == {"success": True}
        return api.get("/vms/vm").json()["status"]

    api.post("/vms", json={"vmName": "vm"})
    run(api, "vm", "echo kept >/note; sleep 500 &")
    assert change("paused") == "PAUSED"
    assert "resume" in run(api, "vm", "true")["error"]["message"]
    assert change("resume") == "RUNNING"
    assert change("stopped") == "STOPPED"
    assert api.patch("/vms/vm", json={"status": "resume"}).status_code == 409
    assert api.post("/vms", json={"vmName": "vm"}).json()["status"] == "RUNNING"
    assert run(api, "vm", "cat /note; pgrep -c sleep")["output"] == f"kept\n{int(BACKEND == 'gvisor')}\n"


@pytest.mark.parametrize("field", ["kernel", "initramfs", "rootfs"])
def test_host_paths_are_refused(api, field):
    refused = api.post("/vms", json={"vmName": "vm", field: "/boot/file"})
    assert refused.status_code == 400 and field in refused.json()["error"]["message"]
    assert api.get("/vms").json() == {"vms": []}


def test_the_manuals_curl_commands(gateway):
    script = re.search(r"```sh\n(api=.*?)```", (SOURCE / "docs/gateway.md").read_text(), re.S)[1]
    script = script.replace(":7070", f":{gateway.port}").replace("curl", "curl -sS --fail-with-body")
    env = os.environ | {"E2B_API_KEY": gateway.keys["ann"]}
    said = subprocess.check_output(["sh", "-ec", script], env=env, text=True)
    assert '"output"' in said and said.endswith('{"snapshotId":"clean"}{"success":true}')
