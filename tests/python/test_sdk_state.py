"""The SDK's checkpoints and templates, and a daemon that goes away."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import eventually
from sandpool import Interrupted, NotFound, Sandbox, Unavailable


def test_checkpoints_forks_and_pauses(client):
    with Sandbox(client=client) as box:
        box.files.write("state", "good")
        saved = box.checkpoint("good", labels={"step": "1"})
        box.files.write("state", "bad")
        with box.stream("echo; sleep 500") as stream, pytest.raises(Interrupted):
            next(stream)
            box.restore(saved)
            stream.result()
        (copy,) = box.fork()
        with copy:
            assert copy.files.read_text("state") == "good"
        box.pause()
        assert Sandbox.attach(box.id, client=client).info().state == "paused"
        box.resume()
        assert box.info().state == "running"
    assert [(one.id, one.name) for one in client.checkpoints({"step": "1"})] == [(saved.id, "good")]
    client.promote(saved, "mine", warm=0)
    assert client.run("cat state", "mine").stdout == "good"
    client.delete_template("mine")
    client.delete_checkpoint("good")
    assert client.checkpoints() == []


@pytest.mark.slow
def test_builds_exports_and_imports(client, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/a").write_text("one")
    (tmp_path / "b").write_text("two")
    steps = [
        {"copy": tmp_path / "app", "to": "/app"},
        {"copy": tmp_path / "b", "to": "/app/"},
        {"run": "cat ? | tee c"},
    ]
    heard = []
    client.build_template("app", steps, cwd="/app", warm=0, start="sleep 500", ready="true", on_output=heard.append)
    assert "onetwo" in "".join(heard)
    with Sandbox("app", client=client) as box:
        saved = box.checkpoint()
    assert client.export_checkpoint(saved, tmp_path / "file") == (tmp_path / "file").stat().st_size
    arrived = client.import_checkpoint(tmp_path / "file", name="arrived")
    assert client.run("cat c; pgrep -c sleep", checkpoint=arrived.name).stdout == "onetwo1\n"


def test_a_client_outlasts_its_daemon(daemon, client):
    kept, lost = Sandbox(client=client, detached=True), Sandbox(client=client)
    kept.files.write("note", "here")
    assert daemon.stop() == 0
    daemon.start()
    assert kept.files.read_text("note") == "here"
    with pytest.raises(NotFound, match="acquire"):
        lost.run("true")

    with ThreadPoolExecutor() as pool, kept:
        running = [pool.submit(kept.run, f"touch {n}; sleep 500") for n in range(2)]
        eventually(lambda: kept.files.exists("0") and kept.files.exists("1"))
        daemon.stop(signal.SIGKILL)
        for error in (one.exception() for one in running):
            assert isinstance(error, Unavailable) and error.may_have_started and "try again" in str(error)
        with pytest.raises(Unavailable, match="wait if it is restarting"):
            kept.run("true")
    daemon.start()
    assert client.run("echo back").stdout == "back\n"
    with Sandbox.attach(kept.id, client=client) as survivor:
        assert survivor.files.read_text("note") == "here"
        survivor.release()
