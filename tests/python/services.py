"""What tests need besides sandpool, all on the loopback: certificates, a browser, and SeaweedFS as a shared store."""

import json
import shutil
import socket
import ssl
import subprocess
from contextlib import contextmanager, suppress
from itertools import islice
from random import SystemRandom

import httpx
import pytest
from obstore.store import S3Store

from harness import eventually, web

STORE_KEY = {"AWS_ACCESS_KEY_ID": "nodes", "AWS_SECRET_ACCESS_KEY": 'se cr/et+="$x'}


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"it needs {program} on the PATH")


def require_no_network():
    if subprocess.check_output(["ip", "-oneline", "link", "show", "up"]).count(b"\n") != 1:
        pytest.skip("it runs only in a network namespace with nothing but a loopback")


def free_ports(count):
    """From below the range of which the kernel could hand one to another test, before its server has bound it."""

    def is_free(port):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return True

    return list(islice(filter(is_free, SystemRandom().sample(range(10_000, 20_000), 1000)), count))


def certify(folder, names="IP:127.0.0.1"):
    """Makes ca.pem, and cert.pem and key.pem for the loopback."""
    require("openssl")
    new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2"]
    authority = ["-subj", "/CN=ca", "-addext", "keyUsage=keyCertSign", "-keyout", "ca.key", "-out", "ca.pem"]
    node = ["-subj", "/CN=node", "-CA", "ca.pem", "-CAkey", "ca.key", "-keyout", "key.pem", "-out", "cert.pem"]
    node += ["-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"]
    for words in (authority, node):
        subprocess.run([*new, *words], cwd=folder, check=True, capture_output=True)
    return ssl.create_default_context(cafile=folder / "ca.pem")


@contextmanager
def running(command, log, **options):
    with log.open("a") as out, subprocess.Popen(command, stdout=out, stderr=out, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def browser():
    """Chromium, which finds only the names under localhost and preview.test, and takes any certificate."""
    playwright = pytest.importorskip("playwright.sync_api")
    require("chromium")
    rules = "MAP *.preview.test 127.0.0.1, MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with playwright.sync_playwright() as drivers:
        flags = [f"--host-resolver-rules={rules}", "--disable-quic"]
        launched = drivers.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        context = launched.new_context(ignore_https_errors=True)
        context.set_default_timeout(300_000)
        yield context


def answers(url, **options):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False, **options)


@contextmanager
def shared_store(folder):
    """Gives a bucket's address. It uses the certificate in `folder`."""
    require("weed")
    (data := folder / "store").mkdir()
    key = {"accessKey": STORE_KEY["AWS_ACCESS_KEY_ID"], "secretKey": STORE_KEY["AWS_SECRET_ACCESS_KEY"]}
    (data / "s3.json").write_text(
        json.dumps({"identities": [{"name": "a", "credentials": [key], "actions": ["Admin"]}]})
    )
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-dir=.", "-master.telemetry=false", "-master.peers=none"]
    command += ["-s3.config=s3.json", "-s3.cert.file=../cert.pem", "-s3.key.file=../key.pem", "-s3.port.iceberg=0"]
    command += [
        "-filer.localSocket=filer.sock",
        "-s3.localSocket=s3.sock",
        "-volume.minFreeSpace=1GiB",
        "-volume.max=32",
    ]
    with running([*command, *(f"-{name}={port}" for name, port in ports.items())], data / "log", cwd=data):
        url = f"https://127.0.0.1:{ports['s3.port']}"
        eventually(lambda: answers(url, verify=ssl.create_default_context(cafile=folder / "ca.pem")))
        buckets = f"http://127.0.0.1:{ports['filer.port']}/buckets"
        web.post(f"{buckets}/checkpoints/").raise_for_status()
        eventually(lambda: web.put(f"{buckets}/checkpoints/probe", content=bytes(4096)).is_success)
        web.delete(f"{buckets}/checkpoints/probe").raise_for_status()
        yield f"{url}/checkpoints"


def bucket_at(url):
    """It needs SSL_CERT_FILE in the environment."""
    endpoint, _, name = url.rpartition("/")
    key = {"access_key_id": STORE_KEY["AWS_ACCESS_KEY_ID"], "secret_access_key": STORE_KEY["AWS_SECRET_ACCESS_KEY"]}
    return S3Store(name, endpoint=endpoint, virtual_hosted_style_request=False, **key)
