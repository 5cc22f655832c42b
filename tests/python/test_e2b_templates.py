"""Templates that E2B's SDK builds."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import e2b
import pytest
from e2b import Sandbox, Template

from harness import Daemon, e2b_gateway, eventually, web
from registry import Registry, busybox, layer
from sandpool import Client


@pytest.fixture(scope="module")
def registry():
    with Registry() as serving:
        yield serving


@pytest.fixture(scope="module", autouse=True)
def gateway(registry):
    with (
        Daemon(f"builds.registries = ['{registry.host}']\ntemplates.default.warm = 1") as daemon,
        e2b_gateway(daemon) as running,
    ):
        yield running


def build(template, name, **options):
    logs = []
    info = Template.build(template, name, on_build_logs=lambda entry: logs.append(entry.message), **options)
    return info, logs


def output(template, command):
    with Sandbox.create(template) as box:
        return box.commands.run(command).stdout


def test_a_template_is_built_cached_tagged_and_deleted(gateway, tmp_path):
    (tmp_path / "site/etc").mkdir(parents=True)
    (tmp_path / "site/etc/a 'b'").write_text("one")
    (tmp_path / "site/etc/.a\\tb\n").write_text("odd")
    (tmp_path / "site/link").symlink_to("etc")
    for name in ("x.txt", "y.txt", "z.md"):
        (tmp_path / name).write_text(name)

    def recipe():
        return (
            Template(file_context_path=tmp_path)
            .from_base_image()
            .set_envs({"PATH": "/opt/x:$PATH", "APP": "/app", "ODD": 'é "$(id)" `id`'})
            .set_workdir("$APP/src")
            .copy("*.txt", "texts/", mode=0o600)
            .copy("z.md", "notes")
            .run_cmd("echo export Q=whoami >>~/.profile")
            .run_cmd("$Q >who; head -c 8 /dev/urandom | md5sum >drawn; echo printed")
            .copy("site", "/")
            .set_start_cmd("python3 -m http.server 8000 &>/dev/null &", e2b.wait_for_port(8000))
        )

    first, logs = build(recipe(), "App:v1", tags=["default"], memory_mb=512, max_memory_mb=768)
    assert "printed" in logs and "CACHED" not in logs
    with Sandbox.create("app") as box:
        said = box.commands.run("pwd; cat who notes /link/a\\ *; echo $ODD; stat -c '%n %U %a' texts/* /etc").stdout
        assert (
            said == '/app/src\nuser\nz.mdoneé "$(id)" `id`\ntexts/x.txt user 600\ntexts/y.txt user 600\n/etc root 755\n'
        )
        assert box.commands.run("cat /etc/.a*; echo $PATH").stdout.startswith("odd/opt/x:/")
        assert web.get(gateway.url + "/who", headers={"Host": box.get_host(8000)}).text == "user\n"
        assert box.get_info().memory_mb == 512
        drawn = box.files.read("drawn")
    with Client(gateway.daemon.socket, tenant="ann") as ann:
        eventually(lambda: any(one["warm"] for one in ann.stats()["pools"] if first.build_id in one["template"]))

    (tmp_path / "site/etc/a 'b'").write_text("two")
    second, logs = build(recipe(), "app", memory_mb=512, max_memory_mb=768)
    assert logs.count("CACHED") == 7
    assert [output(name, "cat drawn /etc/a\\ *") for name in ("app", "app:v1")] == [drawn + "two", drawn + "one"]

    gateway.stop()
    gateway.start()
    assert Template.get_build_status(first).status.value == "ready"
    assert Template.assign_tags("app:v1", ["default", "stable"]).build_id == first.build_id
    Template.remove_tags("app", "v1")
    assert {(one.tag, one.build_id) for one in Template.get_tags("app")} == {
        ("default", first.build_id),
        ("stable", first.build_id),
    }
    assert [one.build_id for one in Template.list_builds("app").next_items()] == [second.build_id, first.build_id]
    assert [output(name, "cat /etc/a\\ *") for name in ("app", f"app:{second.build_id}")] == ["one", "two"]
    assert [Template.exists(name) for name in ("app", "app:stable", "app:v1", "base", "none")] == [
        True,
        True,
        False,
        True,
        False,
    ]
    assert Template.get_info("app").build_count == 2
    assert [one.template_id for one in Template.list().next_items()] == ["app", "default"]
    assert Sandbox.list_snapshots().next_items() == []
    with gateway.http("bob") as bob:
        assert (
            bob.post("/v2/sandboxes", json={"templateID": "app"}).status_code
            == bob.delete("/templates/app").status_code
            == 404
        )

    derived = Template().from_template("app").set_user("other").run_cmd("echo $ODD >~/odd; whoami >~/who")
    build(derived.set_start_cmd("python3 -m http.server -d ~ 8000", e2b.wait_for_port(8000)), "derived")
    assert (Template.delete("app"), Template.delete("app")) == (True, False)
    assert output("derived", "whoami; cut -c1-2 ~/odd; curl -s localhost:8000/who") == "other\né\nother\n"
    assert Template.delete("derived")
    with Client(gateway.daemon.socket, tenant="ann") as ann:
        assert (ann.checkpoints(), ann.sandboxes()) == ([], [])
        assert [one["template"] for one in ann.stats()["pools"]] == ["default"]


def test_steps_run_again_when_their_base_has_a_new_version(gateway):
    derived = lambda: Template().from_template("own").run_cmd("echo $WORD >~/copy")  # noqa: E731
    with Client(gateway.daemon.socket, tenant="ann") as ann:
        for word, is_cached in (("old", False), ("old", True), ("new", False)):
            ann.build_template("own", env={"WORD": word}, warmup=[], warm=0)
            assert ("CACHED" in build(derived(), "on-own")[1]) == is_cached
            assert output("on-own", "cat copy") == f"{word}\n"
        assert Template.get_info("on-own").spawn_count == 1
        ann.delete_template("own")
    assert Template.delete("on-own")


def test_builds_of_one_name_can_be_started_together(gateway, tmp_path):
    for tag in "abc":
        (tmp_path / tag).write_text(tag)
    with ThreadPoolExecutor() as threads:
        base = partial(Template, file_context_path=tmp_path)
        list(threads.map(lambda tag: build(base().from_base_image().copy(tag, "/tag"), f"e2b-one:{tag}"), "abc"))
    assert [output(f"e2b-one:{tag}", "cat /tag") for tag in "abc"] == ["a", "b", "c"]
    assert Template.delete("e2b-one")


def test_a_dockerfile_on_an_image(registry, tmp_path):
    accounts = {"etc/passwd": b"root:x:0:0::/root:/bin/sh\n", "etc/group": b"root:x:0:\n", "home": None}
    image = registry.push("small", [busybox(), layer(accounts)], Env=["FROM=image"])
    (tmp_path / "files/deep").mkdir(parents=True)
    (tmp_path / "files/deep/bash").write_text('#!/bin/sh\nshift\nexec /bin/sh "$@"\n')
    dockerfile = f"FROM {image}\nENV BOTH=$FROM-file\nCOPY files /opt\nRUN chmod +x /opt/deep/bash\n"
    with pytest.raises(e2b.BuildException, match="/bin/bash"):
        build(Template(file_context_path=tmp_path).from_dockerfile(dockerfile), "small")
    dockerfile += "RUN ln -s /opt/deep/bash /bin/bash\n"
    build(Template(file_context_path=tmp_path).from_dockerfile(dockerfile), "small")
    assert output("small", "echo $BOTH $(whoami) $PWD") == "image-file user /home/user\n"
    assert Template.delete("small")


def test_a_build_that_fails_says_why_and_makes_no_template(gateway):
    base = lambda: Template().from_base_image()  # noqa: E731
    for template, name, words in (
        (base().run_cmd("true").run_cmd("echo no >&2; exit 3"), "bad", "step 2: .* code 3: no"),
        (base().set_start_cmd("exit 4", "false"), "bad", "start command ended with the code 4"),
        (Template().from_template("none"), "bad", "no template"),
        (Template().from_image("127.0.0.1:1/private", "me", "password"), "bad", "auth_file"),
        (base(), "default", "taken"),
        (base(), "a b", "cannot be a template's name"),
    ):
        with pytest.raises(e2b.BuildException, match=words):
            build(template, name)
    assert not Template.exists("bad") and Template.get_info("bad").build_status.value == "error"
    assert web.put(gateway.url + "/template-files/bad/1/2?token=ann.0", content="x").status_code == 401
    assert Template.delete("bad")
