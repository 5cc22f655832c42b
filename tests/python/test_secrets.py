"""The usual programs use a secret with no settings."""

import hashlib
import os
import subprocess

import pytest

from guarded_site import KEY, guarded_site
from harness import Daemon
from sandpool import Client, NotFound, Sandbox

STARS = "*" * len(KEY)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with guarded_site(tmp_path_factory.mktemp("site")) as served:
        yield served


@pytest.fixture(scope="module")
def daemon(site):
    with Daemon(wrapper=site.trusting) as running:
        yield running


@pytest.fixture(scope="module")
def box(daemon, site):
    with Client(daemon.socket) as client:
        client.add_secret("KEY", KEY, [site.rule])
        with Sandbox(client=client, network=[site.rule], secrets=["KEY"], env={"URL": site.url}, user="user") as made:
            yield made


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_curl_streams_both_ways_and_never_sees_the_value(box, site, version):
    def run(script):
        ask = f'ask() {{ curl -fsSN --http{version} -H "Authorization: Bearer $KEY" "$@"; }}'
        return box.run(f"set -o pipefail; {ask}\n{script}", timeout=200).check().stdout

    assert run("ask $URL/repeat -w ' %header{x-key}'") == f"{version} {STARS} {STARS}"
    assert run("ask --compressed $URL/packed") == STARS * 10_000
    assert run("ask $URL/events | { read -r line; echo $line; ask $URL/go_on; cat; }") == f"first\n{STARS}\n"
    (site.folder / "large").write_bytes(data := os.urandom(5 << 20))
    assert run("ask $URL/large >large; ask --data-binary @large $URL/digest") == hashlib.md5(data).hexdigest()
    assert run("ask --parallel --no-progress-meter $URL/repeat?[1-5]") == f"{version} {STARS}" * 5


def test_git_clones_with_basic_authentication(box, site):
    script = "git init -q r && git -C r -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m hello"
    subprocess.run(f"{script} && git -C r update-server-info", shell=True, cwd=site.folder, check=True)
    cloned = box.run("git clone -q https://me:$KEY@${URL##*/}/r/.git && git -C r log --format=%s").check()
    assert cloned.stdout == "hello\n"


def test_pip_installs_and_the_clients_of_python_work(box, site):
    names = ["requests", "urllib3", "idna", "certifi", "charset-normalizer", "websockets"]
    names += ["httpx", "httpcore", "h11", "h2", "hpack", "hyperframe"]
    site.add_installed(*names)
    for name in names:
        wheel = next((site.folder / "pip" / name).glob("*.whl"))
        site.write(f"pip/{name}/index.html", f'<!doctype html><a href="{wheel.name}">it</a>')
    box.run("pip install -q --no-deps --no-compile -i https://me:$KEY@${URL##*/}/pip " + " ".join(names)).check()
    script = """
import os, urllib.request, httpx, requests, websockets.sync.client
url, headers = os.environ["URL"] + "/repeat", {"Authorization": "Bearer " + os.environ["KEY"]}
print(urllib.request.urlopen(urllib.request.Request(url, headers=headers)).read().decode())
print(requests.get(url, auth=("me", os.environ["KEY"])).text)
print(httpx.Client(http2=True, timeout=None).get(url, headers=headers).text)
address = os.environ["URL"].replace("https", "wss") + "/talk"
with websockets.sync.client.connect(address, additional_headers=headers, open_timeout=None) as peer:
    peer.send("x" * 70000)
    print(peer.recv()[69999:])"""
    assert box.run(["python", "-c", script]).check().stdout == f"1.1 {STARS}\n1.1 {STARS}\n2 {STARS}\nx{STARS}\n"


def test_the_sdk_lists_and_deletes_secrets(client):
    added = client.add_secret("OTHER", "a value", "a.test")
    assert added in client.secrets() and (added.name, added.hosts) == ("OTHER", ["a.test"])
    client.delete_secret("OTHER")
    with pytest.raises(NotFound, match="OTHER"):
        Sandbox(client=client, secrets=["OTHER"])
