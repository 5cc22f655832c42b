"""A container registry on the loopback, with images that are made here."""

import gzip
import hashlib
import http.server
import io
import json
import shutil
import subprocess
import tarfile
import threading
from collections import Counter
from pathlib import Path

import pytest

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"


def layer(files):
    """Each value is a file's bytes, a link's target as a string, None for a folder, or one of those and a mode."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, value in files.items():
            data, mode = value if isinstance(value, tuple) else (value, 0o755 if value is None else 0o644)
            member = tarfile.TarInfo(name)
            member.mode, member.mtime = mode, 1_000_000_000
            if isinstance(data, bytes):
                member.size = len(data)
            else:
                member.type, member.linkname = (tarfile.DIRTYPE, "") if data is None else (tarfile.SYMTYPE, data)
            archive.addfile(member, io.BytesIO(data) if isinstance(data, bytes) else None)
    return out.getvalue()


def busybox():
    if not (program := shutil.which("busybox")) or b"ld-linux" in (data := Path(program).read_bytes())[:4096]:
        pytest.skip("busybox-static is not installed")
    names = set(subprocess.run([program, "--list"], capture_output=True, text=True).stdout.split()) - {"busybox"}
    return layer(
        {"bin": None, "etc": None, "tmp": (None, 0o1777), "bin/busybox": (data, 0o755)}
        | {f"bin/{name}": ("busybox", 0o777) for name in sorted(names)}
        | {"etc/passwd": b"root:x:0:0::/root:/bin/sh\napp:x:7:8::/home/app:/bin/sh\n"}
        | {"etc/group": b"root:x:0:\napp:x:8:\nweb:x:33:\n"}
    )


def digest_of(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


class Registry:
    def __init__(self):
        if not shutil.which("skopeo"):
            pytest.skip("skopeo is not installed")
        self.files = files = {"/v2/": b"{}"}
        self.asked = asked = Counter()

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                asked[self.path] += 1
                body = files.get(self.path, b'{"errors": [{"code": "MANIFEST_UNKNOWN"}]}')
                self.send_response(200 if self.path in files else 404)
                self.send_header("Content-Type", MANIFEST)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_words):
                pass

        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = self.server.server_port
        self.host = f"127.0.0.1:{self.port}"
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def push(self, name, layers, **settings):
        """Gives the image's whole name."""

        def blob(kind, data):
            self.files[f"/v2/{name}/blobs/{digest_of(data)}"] = data
            return {"mediaType": f"application/vnd.docker.{kind}", "size": len(data), "digest": digest_of(data)}

        rootfs = {"type": "layers", "diff_ids": [digest_of(one) for one in layers]}
        config = {"os": "linux", "architecture": "amd64", "config": settings, "rootfs": rootfs}
        config["history"] = [{"created_by": "a test"} for _ in layers]
        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": blob("container.image.v1+json", json.dumps(config).encode()),
            "layers": [blob("image.rootfs.diff.tar.gzip", gzip.compress(one, 1, mtime=0)) for one in layers],
        }
        text = json.dumps(manifest).encode()
        self.files[f"/v2/{name}/manifests/latest"] = self.files[f"/v2/{name}/manifests/{digest_of(text)}"] = text
        return f"{self.host}/{name}"

    def downloads_of(self, one):
        return sum(count for path, count in self.asked.items() if digest_of(gzip.compress(one, 1, mtime=0)) in path)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.server.shutdown()
        self.server.server_close()
