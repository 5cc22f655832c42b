"""Images at an acquire: one build for all callers, sharing on the disk, sleeping, and making room."""

import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Daemon, eventually
from registry import Registry, busybox, layer
from sandpool import Client, NotFound, PermissionDenied, Sandbox

MIB = 1 << 20
SMALL = "builds.memory = '128MiB'\ntemplates.default = {warm = 0, spare = 0}\n"


@pytest.fixture(scope="module")
def registry():
    with Registry() as serving:
        serving.base = [busybox(), layer({"big": random.Random(1).randbytes(40 * MIB)})]
        serving.images = [
            serving.push(f"app{n}", [*serving.base, layer({"a": f"{n}".encode()})], Env=["A=b"], WorkingDir="/tmp")
            for n in range(3)
        ]
        yield serving


def pools(client):
    return {pool["image"]: pool for pool in client.stats()["pools"] if pool["image"]}


def stored(client):
    return client.stats()["store"]["bytes"]


def test_callers_share_one_build_and_images_share_their_base_until_they_sleep(registry, tmp_path):
    first, second, _ = registry.images
    config = SMALL + f"limits.sleep_after = '2s'\nbuilds.registries = ['{registry.host}']"
    with Daemon(config) as daemon, Client(daemon.socket) as client, Client(daemon.socket, tenant="ann") as ann:
        with ThreadPoolExecutor(4) as callers:
            runs = callers.map(lambda _: client.run("echo $A $PWD; cat /a", image=first).stdout, range(4))
        assert set(runs) == {"b /tmp\n0"}
        assert daemon.cli("run", "--image", first + ":latest", "cat", "/a").stdout == "0"
        assert registry.asked["/v2/app0/manifests/latest"] == 1

        alone = stored(client)
        with Sandbox(client=client, image=second) as box:
            assert stored(client) - alone < 20 * MIB
            assert registry.downloads_of(registry.base[1]) == 1
            box.run("echo kept >/b")
            checkpoint = box.checkpoint()  # before the guest has the large file in its memory
            whole = box.run("md5sum /big").stdout
            assert checkpoint.size < 20 * MIB

        # Another owner's copy tells nothing of the first.
        before = stored(client)
        assert not pools(ann)
        assert ann.run("cat /a", image=first).stdout == "0"
        assert stored(client) - before > 40 * MIB
        assert registry.downloads_of(registry.base[1]) == 2
        with pytest.raises(PermissionDenied, match=r"builds\.registries"):
            ann.run("true", image=f"localhost:{registry.port}/app0")

        eventually(lambda: {pool["state"] for pool in pools(client).values()} == {"asleep"})
        eventually(lambda: sum(map(daemon.count, ("warm", "spare", "starting", "stopping"))) == 0)
        for pool in pools(client).values():
            assert not pool["fork_server"]
        client.delete_template(pools(client)[first + ":latest"]["template"])
        daemon.stop(signal.SIGKILL)
        daemon.start()
        assert [one["state"] for one in json.loads(daemon.cli("template", "ls", "--json").stdout)["templates"]][1:] == [
            "asleep"
        ]
        with Client(daemon.socket) as again:
            assert again.run("md5sum /big", image=second).stdout == whole
            assert registry.asked["/v2/app1/manifests/latest"] == 1
            again.export_checkpoint(checkpoint, tmp_path / "export")
            imported = again.import_checkpoint(tmp_path / "export")
            assert again.run("cat /b; md5sum /big", checkpoint=imported.id).stdout == "kept\n" + whole


@pytest.mark.parametrize("limit", ["checkpoints.templates = 2", "quota.storage = '{}M'", "checkpoints.quota = '{}M'"])
def test_the_image_that_was_used_longest_ago_makes_room(registry, limit):
    own = [layer({"own": random.Random(n).randbytes(size * MIB)}) for n, size in enumerate((1, 200, 100))]
    names = [registry.push(f"large{n}", [busybox(), own[n]]) + ":latest" for n in range(3)]
    with Daemon(SMALL) as daemon, Client(daemon.socket) as client:
        for name in names[:2]:
            client.run("true", image=name)
        with (daemon.folder / "config.toml").open("a") as config:
            config.write(limit.format(stored(client) // MIB + 80))
        daemon.stop()
        daemon.start()
        for name in names[::2]:
            assert client.run("true", image=name).exit_code == 0
        assert list(pools(client)) == names[::2]
        with pytest.raises(NotFound, match="cannot get the image"):
            client.run("true", image=f"{registry.host}/missing")


def test_the_sdk_gives_a_size_and_volumes(tmp_path):
    (tmp_path / "note").write_text("noted\n")
    with Daemon() as daemon, Client(daemon.socket) as client:
        assert client.create_volume("data", tmp_path, size=32 * MIB).size == 32 * MIB
        client.create_volume("empty")
        with Sandbox(client=client, volumes=["data:/data:ro", "empty:/e:ro"], memory=256 * MIB) as box:
            assert box.run("cat /data/note; ls -A /e").stdout == "noted\n"
            assert (box.info().memory, box.info().volumes[0]["path"]) == (256 * MIB, "/data")
            assert [(one.name, one.readers) for one in client.volumes()] == [("data", 1), ("empty", 1)]
        client.delete_volume("data")
        with pytest.raises(NotFound, match="no volume 'data'"):
            client.run("true", volumes=["data:/data:ro"])


def test_the_operator_offers_an_image_and_a_dockerfile_to_all(registry, tmp_path):
    image = registry.push("offered", [busybox()], Env=["A=b"], WorkingDir="/tmp", User="app")
    (tmp_path / "Dockerfile").write_text(f"FROM {image}\nARG WORD\nCOPY note .\nRUN echo $WORD >word\n")
    (tmp_path / "note").write_text("noted\n")
    config = f"""
        [templates]
        plain = {{image = '{image}', memory = '128M', warm = 1, user = 'root'}}
        built = {{dockerfile = '{tmp_path}/Dockerfile', build_args.WORD = 'hi', memory = '128M', warm = 1}}"""
    with Daemon(config) as daemon, Client(daemon.socket, tenant="ann") as ann:
        assert ann.run("echo $A $PWD $(id -u)", "plain").stdout == "b /tmp 0\n"
        assert ann.run("cat note word; id -u", "built").stdout == "noted\nhi\n7\n"
        assert registry.asked["/v2/offered/manifests/latest"] == 3  # only by --prepare, and once more for the details
