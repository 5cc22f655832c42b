"""The SDKs send of a git repository exactly what the CLI does, which the conformance tests look at closely."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import BUILD, SOURCE
from sandpool import Sandbox, SandpoolError, Unsupported

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="it needs git")

# The base has the notes for the patch too, where the workspace hides them.
DESCRIBE = """cd /run/sandpool/workspace/base; find . -printf '%p %y\n' | sort
    find . -type f ! -name sandpool ! -name sandpool-files -exec md5sum {} + | sort
    tr '\\0' '\n' <.git/sandpool-files | tail -n +4 | paste - - | grep -v ^.revisions | sort
    test ! -e .git/sandpool || tr '\\0' '\n' <.git/sandpool | sort"""


@pytest.fixture
def made(tmp_path, monkeypatch):
    subprocess.run([SOURCE / "tests/support/make-repositories"], cwd=tmp_path, check=True)
    for name, value in {"HOME": tmp_path / "home", "XDG_CONFIG_HOME": "", "GIT_CONFIG_NOSYSTEM": 1}.items():
        monkeypatch.setenv(name, str(value))
    return tmp_path


def through_cli(daemon, command, folder, *options):
    words = [BUILD / "bin/sandpool", "--socket", daemon.socket, "run", "-n", "--workspace", folder, *options]
    return subprocess.run([*words, "--", "sh", "-c", command], check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(params=["python", "typescript"])
def through_sdk(request, daemon, client):
    if request.param == "python":
        return lambda command, folder, **terms: client.run(command, workspace=folder, **terms).check().stdout
    project = request.getfixturevalue("typescript")

    def run(command, folder, **terms):
        arguments = json.dumps([command, terms | {"workspace": str(folder)}])
        code = f"process.stdout.write((await new Client().run(...{arguments})).check().stdout)"
        return project.evaluate(code, SANDPOOL_SOCKET=daemon.socket)

    return run


def test_the_sdk_sends_what_the_cli_does(daemon, through_sdk, made):
    for folder, terms, options in [
        (".", {"exclude": ["/stranger", "/refused"]}, ["--exclude", "/stranger", "--exclude", "/refused"]),
        ("refused", {"exclude": ".git"}, ["--exclude", ".git"]),
        (
            "project",
            {"include": ["a", "*.o"], "exclude": ["./other"]},
            ["--include=a", "--include=*.o", "--exclude=./other"],
        ),
        ("project", {"ignored": True, "exclude": [".git"]}, ["--ignored", "--exclude", ".git"]),
        ("project/app", {}, []),
        ("project/.venv", {}, []),
        ("filtered", {}, []),
        ("sha256", {}, []),
    ]:
        seen = through_sdk(DESCRIBE, made / folder, **terms)
        assert seen == through_cli(daemon, DESCRIBE, made / folder, *options), (folder, terms)
    assert not (made / "ran").exists()
    for folder, why in [
        ("stranger", "does not name it"),
        ("refused/lost", "no repository"),
        ("refused/linking", "is a link"),
    ]:
        with pytest.raises((SandpoolError, AssertionError), match=why):
            through_sdk("true", made / folder)


def test_a_repository_keeps_its_secrets_and_is_packed_once(daemon, client, made, monkeypatch):
    def times_packed():
        client.ping()
        return (daemon.folder / "log").read_text().count("workspace packed")

    (scratch := made / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    with Sandbox(client=client, workspace=made / "project") as box:
        assert box.run("grep -rl SECRET .; git log -1 --format=%s; echo made | tee .env new").stdout == "In app\nmade\n"
        assert b".env" not in box.diff() and b"b/new" in box.diff() and b".env" in box.diff(ignored=True)
    before = times_packed()
    (made / "project/.env").write_text("another")
    client.run("true", workspace=made / "project")
    assert times_packed() == before and not os.listdir(scratch)

    with pytest.raises(ValueError, match="give `workspace`"):
        Sandbox(client=client, ignored=True)
    monkeypatch.setenv("PATH", str(scratch))
    with pytest.raises(Unsupported, match="needs the program git"):
        Sandbox(client=client, workspace=made / "library")
    assert (
        client.run("ls -A", workspace=made / "library", ignored=True, exclude=[".git"]).stdout == ".gitignore\ncode\n"
    )


def test_a_mistaken_choice_of_files_is_refused(client, made, monkeypatch):
    monkeypatch.chdir(made)
    for terms, error, words in [
        ({"ignored": ["x"]}, TypeError, "`exclude`"),
        ({"ignored": "false"}, TypeError, "True or False"),
        ({"excludes": ["app"]}, TypeError, "did you mean `exclude`"),
        ({"exclude": "app,other"}, ValueError, "a comma"),
        ({"exclude": [made / "project/app"]}, ValueError, "write '/app'"),
        ({"include": "project/app/*.c"}, ValueError, r"write '/app/\*.c'"),
    ]:
        with pytest.raises(error, match=words):
            Sandbox(client=client, workspace="project", **terms)
    assert client.run("test ! -e app && test -e other", workspace="project", exclude=Path("app")).ok


def test_seeded_rules_ignore_what_git_ignores(daemon, through_sdk, tmp_path):
    dice = random.Random(int(os.environ.get("SANDPOOL_TEST_SEED", 1)))
    names = ["a", "b", "ab", "a.b", "A", "é", "a b", "b ", "[a]", "#a", "!a", "*", "1", "-"]
    parts = [*names, "**", "**", "*", "?", "??", "a*", "*b", "*.*", "[ab]", "[!a]*", "[^a-b]", "[[:digit:]]", "[]a-]"]
    parts += ["\\#a", "\\!a", "\\*", "b\\ ", "\\[a]", "*a*b"]

    def rule():
        path = "/".join(dice.choices(parts, k=dice.choice([1, 1, 2, 2, 3])))
        return dice.choice(["", "", "", "!", "/", "!/"]) + path + dice.choice(["", "", "", "/", "  "])

    def fill(folder, depth):
        folder.mkdir()
        if depth == 0 or dice.random() < 0.3:
            lines = "".join(rule() + dice.choice(["\n", "\r\n"]) for _ in range(6))
            (folder / ".gitignore").write_bytes((dice.choice(["", "\ufeff"]) + lines).encode())
        for name in dice.sample(names, 5):
            fill(folder / name, depth + 1) if depth < 3 and dice.random() < 0.35 else (folder / name).touch()

    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    for number in range(60):
        fill(tmp_path / f"case{number}", 0)
    listed = subprocess.check_output(["git", "ls-files", "-zo", "--exclude-standard"], cwd=tmp_path, text=True)
    command = "find case* -type f -print0"
    for seen in through_sdk(command, tmp_path), through_cli(daemon, command, tmp_path):
        assert set(seen.split("\0")) == set(listed.split("\0"))
