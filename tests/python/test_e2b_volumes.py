"""What E2B's SDK can do only on a back end with disks: volumes, and a pause without memory."""

import e2b
import pytest
from e2b import Sandbox, Volume

from harness import BACKEND, Daemon, e2b_gateway, eventually, web


@pytest.fixture(scope="module", autouse=True)
def gateway():
    with Daemon(backend="qemu" if BACKEND == "gvisor" else BACKEND) as daemon, e2b_gateway(daemon) as running:
        yield running


def test_a_volume_has_the_same_files_through_its_api_and_in_a_sandbox(gateway):
    volume = Volume.create("data")
    assert [(one.volume_id, one.name) for one in Volume.list()] == [(volume.volume_id, "data")]
    written = volume.write_file("/a/é", "one", force=True, mode=0o640)
    assert (written.path, written.size, written.mode, written.uid) == ("/a/é", 3, 0o640, 1000)

    with Sandbox.create(volume_mounts={"/mnt/data": volume}) as box:
        assert box.get_info().volume_mounts == [{"name": "data", "path": "/mnt/data"}]
        box.commands.run("cd /mnt/data; echo two >>a/é; ln -s /etc out")
        assert volume.read_file("../a/./é") == "onetwo\n"
        with pytest.raises(e2b.VolumeException, match="force"):
            volume.write_file("/a/é", "lost")
        with pytest.raises(e2b.VolumeException, match="is a link"):
            volume.read_file("/out/passwd")
        with pytest.raises(e2b.VolumePathNotFoundException):
            volume.write_file("/none/x", "")
        assert volume.make_dir("/b", uid=7, gid=8).type.value == "directory"
        assert volume.update_metadata("/b", mode=0o700).mode == 0o700
        assert box.commands.run("stat -c '%u %g %a' /mnt/data/b").stdout == "7 8 700\n"
        assert volume.write_file("/b/big", bytes(20 << 20)).uid == 1000
        volume.remove("/out")
        for call in (lambda: Sandbox.create(volume_mounts={"/x": volume}), lambda: Volume.destroy(volume.volume_id)):
            with pytest.raises(Exception, match="409"):
                call()

    again = Volume.connect(volume.volume_id)
    download = again.read_file("/b/big", format="stream")
    first = next(download)
    listed = again.list("/", depth=2)
    assert len(first) + sum(map(len, download)) == 20 << 20
    again.remove("/b/big")
    assert [(one.path, one.uid) for one in listed[:3]] == [("/a", 1000), ("/a/é", 1000), ("/b", 7)]
    assert Sandbox.list().next_items() == []
    token = {"Authorization": f"Bearer {volume.token}"}
    for path in ("/volumes", "/volumecontent/other-1/dir?path=/", "/files?path=/etc/passwd"):
        assert web.get(gateway.url + path, headers=token).status_code == 401
    assert (Volume.destroy(volume.volume_id), Volume.destroy(volume.volume_id)) == (True, False)


def test_a_pause_without_memory_keeps_only_the_files():
    with Sandbox.create(envs={"A": "1"}) as box:
        box.files.write("kept", "file")
        box.commands.run("sleep 500", background=True).disconnect()
        assert box.pause(mode="filesystem")
        assert box.connect().commands.list() == []
        assert box.commands.run("cat kept; echo $A $(whoami)").stdout == "file1 user\n"


def test_a_sandbox_can_pause_without_memory_at_its_timeout():
    with Sandbox.create(lifecycle={"on_timeout": {"action": "pause", "mode": "filesystem"}}) as box:
        box.commands.run("sleep 500", background=True).disconnect()
        box.set_timeout(1)
        eventually(lambda: box.get_info().state == e2b.SandboxState.PAUSED)
        assert box.connect().commands.list() == []
