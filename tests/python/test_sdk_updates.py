"""Work goes in and comes home through the SDK: later versions of a workspace, commits, and folders."""

import os
import random
import shutil
import subprocess

import pytest

from sandpool import BadRequest, Conflict, NotFound, Sandbox

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="it needs git")

DESCRIBE = """export LC_ALL=C; find . -name .git -prune -o -printf '%p %y %l\n' | sort
    find . -name .git -prune -o -type f -printf '%m ' -exec md5sum {} ';' | sort"""
OF_GIT = "; git status -s; git show-ref --head --heads --tags; git fsck --no-dangling --no-progress"


def on_host(folder, script):
    return subprocess.run(["bash", "-c", script], cwd=folder, capture_output=True, text=True).stdout


@pytest.fixture
def repo(tmp_path, monkeypatch):
    for name, value in {"HOME": tmp_path, "XDG_CONFIG_HOME": "", "GIT_CONFIG_NOSYSTEM": 1}.items():
        monkeypatch.setenv(name, str(value))
    script = """git config --global user.name Host; git config --global user.email host@test; git init -q repo; cd repo
        mkdir src; echo 1 | tee src/code >plain; echo /build >.gitignore; git add .; git commit -qm First"""
    on_host(tmp_path, script)
    return tmp_path / "repo"


def test_the_sdk_and_the_cli_build_on_each_others_versions(daemon, client, repo):
    dice = random.Random(int(os.environ.get("SANDPOOL_TEST_SEED", 1)))
    actions = ["rm -rf $p; seq $n >$p", "echo $n >>$p", "rm -rf $p", "rm -rf $p; ln -s /nowhere/$n $p", "git add $p"]
    actions += ["rm -rf $p; mkdir $p", "mv -T $p a", "git add -A; git commit -m $n", "git commit --amend -m $n"]
    with Sandbox(client=client, workspace=repo) as box:
        for round in range(8):
            for _ in range(6):
                path = "/".join(dice.choices("abé", k=dice.randint(1, 3)))
                on_host(repo, f"p={path} n={dice.randrange(999)}; mkdir -p $(dirname $p); {dice.choice(actions)}")
            wanted = on_host(repo, DESCRIBE + OF_GIT)
            if round % 4 == 2:
                assert daemon.cli("sync", box.id, repo).returncode == 0
                fresh = daemon.cli("run", "-n", "--workspace", repo, "--", "bash", "-c", DESCRIBE + OF_GIT)
            else:
                box.sync(repo)
                fresh = client.run(DESCRIBE + OF_GIT, workspace=repo).check()
            assert (box.run(DESCRIBE + OF_GIT).check().stdout, fresh.stdout, box.diff()) == (wanted, wanted, b""), round
        assert (
            "/revisions\x008\0"
            in client.run("cat /run/sandpool/workspace/base/.git/sandpool-files", workspace=repo).stdout
        )


def test_install_once_and_test_each_commit(client, repo):
    with Sandbox(client=client, workspace=repo) as box:
        box.run("mkdir build; echo installed >build/tool; echo mine >plain")
        saved = box.checkpoint().id
        on_host(repo, "echo 2 >plain; git rm -q src/code; git commit -qam Second")
        with pytest.raises(Conflict, match="plain"):
            box.sync(repo)
        synced = box.sync(repo, force=True)
        assert (synced.written, synced.removed) == (1, 1)
    command = "cat plain build/tool; ls; git log -1 --format=%s; echo $WORD"
    terms = {"checkpoint": saved, "workspace": repo, "env": {"WORD": "w"}}
    assert client.run(command, timeout=60, **terms).stdout == "2\ninstalled\nbuild\nplain\nSecond\nw\n"
    with Sandbox(client=client, **terms) as box:
        assert box.run(command).stdout == "2\ninstalled\nbuild\nplain\nSecond\nw\n"
    with pytest.raises(BadRequest, match="read_only"):
        Sandbox(client=client, read_only=True, **terms)
    with pytest.raises(ValueError, match="a comma"):
        Sandbox(client=client, exclude="a,b", **terms)
    assert client.sandboxes() == []
    client.delete_checkpoint(saved)


def test_sync_remembers_the_folder_and_what_was_kept_back(daemon, client, repo):
    on_host(repo, "echo secret >.env")
    with Sandbox(client=client, workspace=repo, exclude=[".env"]) as box, box.fork()[0] as copy:
        on_host(repo, "echo 2 >plain")
        assert copy.sync().written == 1
        assert daemon.cli("sync", box.id, repo, "--exclude", ".env").stdout == "1 written, 0 removed\n"
        found = Sandbox.attach(box.id, client=client)
        with pytest.raises(Conflict, match=r"sent with 'exclude \.env'"):
            found.sync(repo, force=True)
        with pytest.raises(Conflict, match="another folder"):
            box.sync(repo / "src")
        assert [one.run("ls -A").stdout for one in (box, copy)] == [".git\n.gitignore\nplain\nsrc\n"] * 2


def test_a_retried_acquire_from_a_checkpoint_overwrites_nothing(client, repo):
    with Sandbox(client=client, workspace=repo) as box:
        saved = box.checkpoint().id
    terms = {"client": client, "checkpoint": saved, "workspace": repo, "idempotency_key": "once"}
    on_host(repo, "echo 2 >plain")
    with Sandbox(**terms) as box:
        box.run("echo mine >plain")
        assert Sandbox(**terms).id == box.id
        on_host(repo, "echo 3 >plain")
        with pytest.raises(Conflict):
            Sandbox(**terms)
        assert box.run("cat plain").stdout == "mine\n"
    client.delete_checkpoint(saved)


def test_an_amended_commit_does_not_send_the_history_again(daemon, client, repo):
    on_host(repo, "head -c 2000000 /dev/urandom >large; git add .; git commit -qm Large; git commit --allow-empty -m 0")
    with Sandbox(client=client, workspace=repo) as box:
        for number, sync in enumerate([box.sync, lambda: daemon.cli("sync", box.id, repo)], 1):
            on_host(repo, f"git commit --amend --allow-empty -m {number}")
            sync()
            subject, size, _ = box.run("git log -1 --format=%s; du -sb .git").stdout.split()
            assert (subject, int(size) // 1_000_000) == (str(number), 2)


def test_commits_come_home(client, repo):
    with Sandbox(client=client, workspace=repo, name="fixer") as box:
        box.run("echo 2 >plain; git commit -qam Fix --author 'Ann <ann@test>'; git commit -q --allow-empty -m More")
        fetched = box.fetch(repo)
        assert (fetched.branch, fetched.commits) == ("sandpool/fixer", 2)
        assert fetched.commit == box.run("git rev-parse HEAD").stdout.strip()
        log = on_host(repo, "git log --format='%an %s' sandpool/fixer; git status -s; cat plain")
        assert log == "sandpool More\nAnn Fix\nHost First\n1\n"
        with pytest.raises(Conflict, match="has commits that the sandbox lacks"):
            box.fetch(repo, revision="HEAD~")
        assert box.fetch(repo, revision="HEAD~", force=True).commits == 0
        with pytest.raises(NotFound, match="no commit none"):
            box.fetch(repo, revision="none")
        with pytest.raises(Conflict, match="allows no branch"):
            box.fetch(repo, "../config")
    with Sandbox(client=client, workspace=repo / "src") as box:
        box.run("echo 3 >code; git commit -qam Inner")
        assert on_host(repo, f"git diff --name-only HEAD {box.fetch(repo / 'src').branch}") == "src/code\n"
    with Sandbox(client=client) as box:
        box.run("git init -q /made; cd /made; git commit -q --allow-empty -m Apart")
        assert on_host(repo, f"git log --format=%s {box.fetch(repo, 'apart', cwd='/made').branch}") == "Apart\n"


def test_folders_are_copied_in_and_out_and_no_link_is_followed(client, tmp_path):
    script = "mkdir -p in/a/empty private; echo 1 >in/a/é; echo 22 >in/run; chmod 755 in/run; ln -s ../private in/link"
    on_host(tmp_path, script + "; mkfifo in/pipe; echo secret >private/a")
    with Sandbox(client=client) as box:
        assert box.files.upload(tmp_path / "in", "/new/copy") == box.files.upload(tmp_path / "in", "/new/copy") == 5
        os.unlink(tmp_path / "in/pipe")
        assert box.run(DESCRIBE, cwd="/new/copy").stdout == on_host(tmp_path / "in", DESCRIBE)
        assert box.files.download("/new/copy", tmp_path / "out") == 5
        assert on_host(tmp_path / "out", DESCRIBE) == on_host(tmp_path / "in", DESCRIBE)

        box.run("rm link; mkdir link; echo forged >link/a", cwd="/new/copy").check()
        with pytest.raises(NotADirectoryError, match="onto a file or link"):
            box.files.download("/new/copy", tmp_path / "out")
    assert (tmp_path / "private/a").read_text() == "secret\n"
