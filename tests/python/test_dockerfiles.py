"""Dockerfiles: the files that they give beside buildah's, their cache and service, and their errors."""

import gzip
import hashlib
import io
import os
import shutil
import subprocess
import tarfile

import pytest

from harness import Daemon
from registry import Registry, busybox, layer
from sandpool import Sandbox, SandpoolError

SMALL = {"memory": 128 << 20, "warm": 0, "spare": 0}
#: A container's runtime, or a sandbox, makes these.
NOT_OF_THE_IMAGE = ("dev", "proc", "sys", "mnt", "run", "root", "etc/hosts", "etc/hostname", "etc/resolv.conf")

COPYING = r"""FROM {base}
COPY a.txt /one/renamed
COPY a.txt src/ /two/
COPY ["sp ace.txt", "/three/"]
COPY *.txt ?.txt [t]ool /wild/
COPY src/*/*.py none* /deep/
COPY --chown=app:web src /owned/below
COPY --chmod=750 src /one
COPY --chown=12 a.txt /numbered/
COPY --chown=app tool /tmp
COPY link /followed
COPY . /all
ADD data.tar.gz a.txt /added/
COPY data.tar.gz /kept/
WORKDIR /work
WORKDIR sub/../in
COPY a.txt .
COPY src lib
COPY --chmod=4711 tool ../up/
"""
STAGES = r"""# syntax=docker/dockerfile:1
ARG BASE={base}
ARG WORD=outer
FROM $BASE AS build
ARG WORD
ARG GIVEN=default OTHER=${{WORD}}-x
ENV A=1 B="two words" \
    # a comment in the middle
    C=${{FROM_IMAGE:-no}}${{MISSING:+never}}
ENV A=2 D=$A
ENV OLD the old 'form'
SHELL ["/bin/sh", "-ec"]
RUN mkdir -p /out/dir; env | grep -E '^([A-D]|OLD|WORD|GIVEN|OTHER)=' | sort >/out/env; \
    ln /out/env /out/dir/hard; ln -s ../env /out/dir/soft; chown -R 7:33 /out/dir; rm /bin/vi
USER app:web
RUN ["/bin/sh", "-c", "id -u >/tmp/who; id -g >>/tmp/who"]

FROM {base} AS unused
RUN exit 1

from build as last
USER root
COPY --from=0 /out /again
COPY --from={base} /etc/group /tmp/group
COPY --from=build /tmp/wh? /tmp/\$dollar/
RUN echo "$A" >/inherited

FROM last
RUN exit 1
"""
DOCUMENTS = r"""FROM {base}
ARG NAME=world
COPY <<ONE <<"TWO" /texts/
hello ${{NAME}}
ONE
hello ${{NAME}}
TWO
RUN <<END
set -e
echo one >/script
echo "$NAME" >>/script
END
RUN cat <<A >/first && cat <<'B' >/second
$NAME
A
$NAME
B
RUN --mount=type=cache,target=/tmp/cache --mount=type=bind,source=src,target=/tmp/seen \
    touch /tmp/cache/x && ls /tmp/seen >/listed
"""


@pytest.fixture(scope="module")
def daemon():
    with Daemon("[templates.default]\nwarm = 0\nspare = 0") as running:
        yield running


@pytest.fixture(scope="module")
def registry():
    with Registry() as serving:
        serving.base = serving.push("base", [busybox()], Env=["PATH=/bin", "FROM_IMAGE=yes"], Cmd=["sh"])
        yield serving


@pytest.fixture
def context(tmp_path):
    folder = tmp_path / "my-app"
    files = ["a.txt", "sp ace.txt", "tool", "src/main.py", "src/pkg/é.py", "src/pkg/x.pyc", "secret/key", "secret/keep"]
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "tool").chmod(0o751)
    (folder / "src/empty").mkdir(0o700)
    (folder / "src/to-main").symlink_to("main.py")
    (folder / "link").symlink_to("src/main.py")
    (folder / "data.tar.gz").write_bytes(gzip.compress(layer({"d": None, "d/f": (b"x", 0o600), "d/l": "f"})))
    (folder / ".dockerignore").write_text("# comment\n**/*.pyc\n/secret/\n!secret/keep\nDockerfile\n")
    return folder


def listing(archive):
    found = {}
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        for member in members:
            name = os.path.normpath(member.name)
            if name in (".", "etc/machine-id") or any(f"{name}/".startswith(f"{one}/") for one in NOT_OF_THE_IMAGE):
                continue
            if member.issym():
                found[name] = ("link", member.linkname, member.uid, member.gid)
            else:
                data = None if member.isdir() else members.extractfile(member).read()
                found[name] = (data and data[-200:], oct(member.mode), member.uid, member.gid)
    return found


def files_of(client, template):
    with Sandbox(template, client=client, user="root") as box:
        assert box.run("cd /; tar -cf /dev/shm/all.tar $(ls -A | grep -vxE 'dev|proc|sys|run')").exit_code == 0
        return listing(box.files.read("/dev/shm/all.tar"))


def files_from_buildah(context, options):
    if not shutil.which("buildah") or os.geteuid() != 0:
        pytest.skip("buildah is not installed, or this is not root")
    storage = context.parent / "storage"
    (settings := context.parent / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')

    def buildah(*words):
        command = ["buildah", "--root", storage, "--runroot", f"{storage}.run", "--storage-driver", "vfs", *words]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    if "<<" in (context / "Dockerfile").read_text() and buildah("--version").split()[2] < "1.33":
        pytest.skip("this buildah is too old for here-documents")
    own = ["--signature-policy", settings, "--isolation", "chroot", "--tls-verify=false", "--network", "host"]
    own += ["--ulimit", "nofile=1024:1024", "--ulimit", "nproc=4096:4096"]
    buildah("build", *own, "--format", "docker", "--tag", "built", *options, context)
    root = buildah("mount", buildah("from", *own, "--pull=never", "localhost/built"))
    return listing(subprocess.run(["tar", "-c", "--numeric-owner", "-C", root, "."], capture_output=True).stdout)


@pytest.mark.parametrize(
    ("text", "options"),
    [(COPYING, []), (STAGES, ["--target", "last", "--build-arg", "GIVEN=[a,b]"]), (DOCUMENTS, [])],
    ids=["copying", "stages", "documents"],
)
def test_the_files_are_those_that_buildah_makes(daemon, client, registry, context, text, options):
    (context / "Dockerfile").write_text(text.format(base=registry.base))
    expected = files_from_buildah(context, options)
    built = daemon.cli("template", "build", context, "--memory", "128M", "--warm", "0", *options)
    assert built.stdout == "my-app\n", built.stderr
    assert files_of(client, "my-app") == expected


def test_the_sdk_sends_the_same_context_and_only_what_changed_is_built_again(daemon, client, registry, context):
    file = context / "Dockerfile"
    file.write_text(
        f"FROM {registry.base}\nWORKDIR /app\nCOPY a.txt .\nRUN mkdir /run/app; cat /proc/uptime >stamp\n"
        "COPY . .\nUSER app\nENV MODE=test\n"
    )
    assert daemon.cli("template", "build", file, "--name", "cached", "--memory", "128M").returncode == 0
    first = client.run("echo $PWD $MODE $(id -u); ls -d /run/app; find -type f | sort; cat stamp", "cached").stdout
    assert first.startswith("/app test 7\n/run/app\n./.dockerignore\n./a.txt\n./data.tar.gz\n./secret/keep\n./sp ace")
    assert "pyc" not in first

    shown = []
    os.utime(context / "a.txt", (1, 1))
    (context / "secret/key").write_text("changed")
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert client.build_template("cached", dockerfile=file, on_output=shown.append, **SMALL)["cached_steps"] == 3
    assert "booting\n" not in shown
    (context / "sp ace.txt").write_text("changed")
    assert client.build_template("cached", dockerfile=file, **SMALL)["cached_steps"] == 2
    assert client.run("cat sp* stamp", "cached").stdout == "changed" + first.splitlines(True)[-1]


def test_the_command_is_the_service_with_a_health_check_or_on_request(daemon, client, registry, context):
    file = context / "Dockerfile"
    start = f'FROM {registry.base}\nENTRYPOINT ["sh", "-c"]\nCMD ["sleep 1; echo up >/tmp/up; exec sleep 999"]\n'
    running = "cat /tmp/up; pidof sleep | wc -w"
    file.write_text(start)
    assert "build with --service" in daemon.cli("template", "build", file, "--name", "web", "-m", "128M").stderr
    assert client.run(running, "web").stdout == "0\n"
    client.build_template("web", dockerfile=file, service=True, ready="test -e /tmp/up", **SMALL)
    assert client.run(running, "web").stdout == "up\n1\n"
    script = 'RUN <<-END\n\t#!/bin/awk -f\n\tBEGIN { print "awk" >"/tmp/note" }\n\tEND\n'
    file.write_text(start + script + "HEALTHCHECK --interval=5s CMD test -e /tmp/up\n")
    client.build_template("checked", dockerfile=file, **SMALL)
    assert client.run(running + "; cat /tmp/note /.sandpool*", "checked").stdout == "up\n1\nawk\n"


def test_a_step_reaches_only_what_the_build_allows_and_says_what_it_lacks(client, registry, context):
    registry.files["/note.txt"] = b"fetched"
    url, file = f"http://192.0.0.1:{registry.port}/note.txt", context / "Dockerfile"
    get = f"printf 'GET /note.txt\\r\\n\\r\\n' | nc -w 60 192.0.0.1 {registry.port}"
    file.write_text(f"FROM {registry.base}\n\nRUN {get} >note.txt || true\nRUN test -s note.txt\n")
    with pytest.raises(SandpoolError, match=rf"(?s)line 4 \(RUN test.*--network 127.0.0.1:{registry.port} "):
        client.build_template("online", dockerfile=file, **SMALL)
    checksum = hashlib.sha256(b"fetched").hexdigest()
    file.write_text(file.read_text() + f"ADD --checksum=sha256:{checksum} {url} /added/\n")
    client.build_template("online", dockerfile=file, build_network=[registry.host], **SMALL)
    result = client.run(f"cat /note.txt /added/*; stat -c %a /added/note.txt; {get}", "online")
    assert (result.stdout, result.exit_code) == ("fetchedfetched600\n", 1)
    file.write_text(file.read_text().replace("RUN printf", "RUN --network=none printf"))
    with pytest.raises(SandpoolError, match=r"line 4 .*printed nothing$"):
        client.build_template("online", dockerfile=file, build_network=[registry.host], **SMALL)
    file.write_text(f"FROM {registry.base}\nADD --checksum=sha256:{'0' * 64} {url} /\n")
    with pytest.raises(SandpoolError, match="does not match --checksum"):
        client.build_template("online", dockerfile=file, build_network=[registry.host], **SMALL)


@pytest.mark.parametrize(
    ("lines", "error"),
    [
        ("RUN false\nCOPY secret/key /", r"line 3 \(COPY secret/key /\): there is no 'secret/key'.*\.dockerignore"),
        ("COPY *.txt /file", r"line 2 .*end '/file' with a slash"),
        ("COPY --chown=nobody a.txt /", r"line 2 .*no user 'nobody'"),
        ("COPY --from={host}/none /a /b", r"line 2 of the Dockerfile: cannot get the image"),
        ("FROM {host}/triggers", r"line 2 of the Dockerfile: that image has ONBUILD"),
    ],
)
def test_a_fault_is_named_with_its_line(client, registry, context, lines, error):
    registry.push("triggers", [], OnBuild=["RUN true"])
    (context / "Dockerfile").write_text(f"FROM {registry.base}\n" + lines.format(host=registry.host))
    with pytest.raises(SandpoolError, match=error):
        client.build_template("faulty", dockerfile=context / "Dockerfile", **SMALL)
