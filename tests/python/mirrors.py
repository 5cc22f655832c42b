"""Mirrors for pip, APT and npm on the loopback, with packages that are made here."""

import functools
import hashlib
import http.server
import importlib.metadata
import json
import subprocess
import tarfile
import threading
import zipfile
from contextlib import contextmanager


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_words):
        pass


class Mirrors:
    def __init__(self, folder, port, scheme="http"):
        self.folder, self.rule, self.url = folder, f"127.0.0.1:{port}", f"{scheme}://192.0.0.1:{port}"
        self.setting = (
            f"{{pip = '{self.url}/pip', npm = '{self.url}/npm', apt = 'deb [trusted=yes] {self.url}/apt ./'}}"
        )

    def write(self, path, text):
        (file := self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def add_wheel(self, name, version, files):
        stem = name.replace("-", "_")
        with zipfile.ZipFile(self.write(f"pip/{name}/{stem}-{version}-py3-none-any.whl", ""), "w") as wheel:
            about = f"{stem}-{version}.dist-info"
            usual = {f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"}
            usual |= {f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n", f"{about}/RECORD": ""}
            for path, data in (usual | files).items():
                wheel.writestr(path, data)

    def add_installed(self, *names):
        """Of this Python's own packages."""
        for name in names:
            package = importlib.metadata.distribution(name)
            paths = [path for path in package.files if path.parts[0] != ".." and path.suffix != ".pyc"]
            self.add_wheel(name, package.version, {str(path): path.read_binary() for path in paths})

    def add_deb(self, name, script):
        control = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: a test\n"
        self.write(f"{name}/DEBIAN/control", control)
        self.write(f"{name}/usr/bin/{name}", script).chmod(0o755)
        deb = self.write(f"apt/{name}.deb", "")
        subprocess.run(["dpkg-deb", "--root-owner-group", "-b", self.folder / name, deb], check=True)
        data = deb.read_bytes()
        facts = f"Filename: {deb.name}\nSize: {len(data)}\nSHA256: {hashlib.sha256(data).hexdigest()}\n"
        self.write("apt/Packages", control + facts)

    def add_module(self, name, code):
        about = {"name": name, "version": "1.0.0"}
        self.write("package/package.json", json.dumps(about))
        self.write("package/index.js", code)
        with tarfile.open(self.write(f"npm/{name}.tgz", ""), "w:gz") as archive:
            archive.add(self.folder / "package", "package")
        versions = {"1.0.0": about | {"dist": {"tarball": f"{self.url}/npm/{name}.tgz"}}}
        self.write(f"npm/{name}", json.dumps({"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": versions}))


@contextmanager
def serving(folder):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield Mirrors(folder, server.server_port)
        finally:
            server.shutdown()
