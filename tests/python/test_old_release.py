"""What the first release stored, opened by this build. scripts/test-old-release builds that release and runs this."""

import os
import subprocess
from pathlib import Path

import pytest

from harness import BUILD, Daemon
from sandpool import Client, Sandbox

SHOW = "cat /dev/shm/note /var/tmp/note; pgrep -c sleep"
SHOWN = "memory\ndisk\n1\n"


def test_this_build_opens_all_that_the_first_release_stored(tmp_path):
    if not (old := os.environ.get("SANDPOOL_OLD_BUILD")):
        pytest.skip("scripts/test-old-release runs it")
    with Daemon(program=Path(old) / "bin/sandpoold") as daemon:
        with Client(daemon.socket) as client:
            paused = Sandbox(client=client, detached=True, labels={"job": "7"})
            paused.spawn(["sleep", "600"])
            assert paused.run(["sh", "-c", "echo memory >/dev/shm/note; echo disk >/var/tmp/note"]).ok
            checkpoint = paused.checkpoint("first")
            client.export_checkpoint(checkpoint, tmp_path / "export")
            client.promote(checkpoint, "promoted", warm=0)
            client.build_template("built", [{"run": "echo built >/note"}], warm=0)
            assert paused.pause()
            refused = subprocess.run(
                [BUILD / "bin/sandpool", "--socket", daemon.socket, "upgrade"], capture_output=True
            )
            assert refused.returncode != 0 and client.ping()
        assert daemon.stop() == 0

        daemon.command[0] = BUILD / "bin/sandpoold"
        daemon.start()
        with Client(daemon.socket) as client:
            imported = client.import_checkpoint(tmp_path / "export", name="imported")
            assert client.run(SHOW, checkpoint="first").stdout == SHOWN
            assert client.run(SHOW, checkpoint=imported.id).stdout == SHOWN
            assert client.run(SHOW, "promoted").stdout == SHOWN
            assert client.run("cat /note", "built").stdout == "built\n"
            woken = Sandbox.attach(paused.id, client=client)
            assert (woken.run(SHOW).stdout, woken.info().labels) == (SHOWN, {"job": "7"})

            # Its guest agent is the old one.
            daemon.stop(9)
            daemon.start()
            assert woken.run(SHOW).stdout == SHOWN
            woken.release()
