"""Clients and their sandboxes through a crash of the daemon and through its upgrade."""

import asyncio
import gc
import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import BUILD, Daemon, eventually
from sandpool import AsyncClient, AsyncSandbox, Client, NotFound, Sandbox, Unavailable, _channel, _link


def crash(daemon):
    daemon.stop(signal.SIGKILL)
    daemon.start()


def listed(daemon):
    """By id, whether each waits to be reclaimed."""
    with Client(daemon.socket) as other:
        return {one.id: one.reclaim_ms is not None for one in other.sandboxes()}


def test_an_idle_client_reclaims_its_sandboxes_and_their_forks(daemon):
    client = Client(daemon.socket)
    box = Sandbox(client=client)
    box.files.write("note", "here")
    copy = box.fork()[0]
    Sandbox(client=client).release()
    wanted = {box.id: False, copy.id: False}
    for _ in range(2):
        crash(daemon)
        eventually(lambda: listed(daemon) == wanted, limit=25)
    assert copy.files.read_text("note") == "here"
    del client, box, copy
    gc.collect()
    eventually(lambda: not listed(daemon))


def test_an_idle_asyncio_client_reclaims_and_its_next_call_waits_for_the_daemon(daemon):
    async def main():
        async with AsyncClient(daemon.socket) as client, AsyncSandbox(client=client) as box:
            await asyncio.to_thread(crash, daemon)
            await asyncio.to_thread(eventually, lambda: listed(daemon) == {box.id: False}, 25)
            await asyncio.to_thread(daemon.stop, signal.SIGKILL)
            await asyncio.sleep(0.5)
            waiting = asyncio.create_task(box.run("echo back"))
            await asyncio.sleep(0.3)
            await asyncio.to_thread(daemon.start)
            assert (await waiting).stdout == "back\n"

    asyncio.run(main())


def test_a_command_under_way_fails_clearly_and_is_not_run_again(daemon):
    with Client(daemon.socket) as client, Sandbox(client=client) as box, ThreadPoolExecutor() as pool:
        running = pool.submit(box.run, "echo ran >>runs; echo early; until [ -e go ]; do sleep 0.1; done; echo late")
        eventually(lambda: box.files.exists("runs"))
        daemon.stop(signal.SIGKILL)
        error = running.exception()
        assert isinstance(error, Unavailable) and error.may_have_started and "`processes` lists" in str(error)
        threading.Timer(1, daemon.start).start()
        threading.Event().wait(0.5)
        (process,) = box.processes()
        assert box.run("touch go; cat runs").stdout == "ran\n"
        assert process.wait().stdout == "early\nlate\n"


def test_a_request_that_has_waited_long_outlasts_the_moment_with_no_socket(daemon, monkeypatch):
    monkeypatch.setattr(_link, "_SOCKET_PATIENCE", 5)
    monkeypatch.setattr(_link, "_RESTART_PATIENCE", 90)
    with Client(daemon.socket, patience=90) as client, Sandbox(client=client) as box, ThreadPoolExecutor() as pool:
        running = pool.submit(box.run, "touch began; sleep 500")
        eventually(lambda: box.files.exists("began"))
        daemon.stop(signal.SIGKILL)
        assert isinstance(running.exception(), Unavailable)
        threading.Event().wait(0.5)
        waiting = pool.submit(box.info)
        threading.Event().wait(5.1)
        os.rename(daemon.socket, daemon.socket + ".away")
        threading.Event().wait(0.1)
        os.rename(daemon.socket + ".away", daemon.socket)
        daemon.start()
        assert waiting.result().id == box.id


def connect_if_let_in(daemon):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(str(daemon.socket))
    connection.settimeout(0.5)
    try:
        connection.recv(1)  # its refusal
    except TimeoutError:
        return connection
    return connection.close()


def test_an_idle_client_that_is_turned_away_tries_again_to_reclaim():
    with (
        Daemon("limits.connections = 2\ntemplates.default.warm = 1") as daemon,
        Client(daemon.socket) as client,
        Sandbox(client=client) as box,
    ):
        with _channel._connecting:  # keeps it from connecting, until others have taken every connection
            crash(daemon)
            assert "unless reclaimed" in daemon.cli("ls").stdout
            others = [eventually(lambda: connect_if_let_in(daemon)) for _ in range(2)]
        eventually(lambda: (client._twin._channel.current.failure or {}).get("code") == "overloaded")
        for other in others:
            other.close()
        eventually(lambda: box.id in (shown := daemon.cli("ls").stdout) and "unless reclaimed" not in shown)


def test_a_client_that_closes_while_the_daemon_is_away_reclaims_nothing():
    with Daemon("limits.reclaim = '1s'\ntemplates.default.warm = 1") as daemon:
        with Client(daemon.socket, patience=0.5) as client:
            box = Sandbox(client=client)
            daemon.stop(signal.SIGKILL)

            def has_given_up():
                with pytest.raises(Unavailable) as caught:
                    box.info()
                return "cannot reach" in str(caught.value)

            eventually(has_given_up)
        daemon.start()
        eventually(lambda: not listed(daemon))
        with pytest.raises(NotFound, match="not reclaimed"):
            box.run("true")
        client.close()


def test_an_upgrade_keeps_sandboxes_and_fails_no_short_request(tmp_path):
    program = tmp_path / "sandpoold"
    program.symlink_to(BUILD / "bin/sandpoold")
    with (
        Daemon("limits.drain = '3s'\nlimits.downtime = '0s'\ntemplates.default.warm = 1", program=program) as daemon,
        Client(daemon.socket) as client,
        Sandbox(client=client) as box,
        ThreadPoolExecutor() as pool,
    ):
        vmm, over = box.info().host_pid, threading.Event()

        def keep_asking(ask):
            count = 0
            while not over.is_set():
                count += bool(ask())
            return count

        def ping_anew():
            with Client(daemon.socket) as new:
                return new.ping()

        assert "only root" in daemon.cli("--tenant", "ann", "upgrade").stderr
        install(program, "echo 'no such release' >&2; exit 1")
        assert "was not upgraded, and goes on as it was" in (refused := daemon.cli("upgrade").stderr)
        assert "no such release" in refused

        install(program, f'echo "$$" >>"{tmp_path}/starts"; exec "{BUILD}/bin/sandpoold" "$@"')
        with Client(daemon.socket) as busy:
            long = pool.submit(Sandbox.attach(box.id, client=busy).run, "touch begun; sleep 600")
            eventually(lambda: box.files.exists("begun"))
            askers = [pool.submit(keep_asking, ask) for ask in (lambda: box.run("echo >>count").ok, ping_anew)]
            client.drain()
            upgraded = daemon.cli("upgrade")
            over.set()
            assert upgraded.stdout.startswith("upgraded from "), upgraded.stderr
            assert [pool["state"] for pool in client.stats()["pools"]] == ["ready"]
            assert isinstance(long.exception(), Unavailable)
        assert (tmp_path / "starts").read_text().split()[-1] == str(daemon.process.pid)
        assert askers[1].result() > 0 and askers[0].result() == int(box.run("wc -l <count").stdout) > 0
        assert (box.info().host_pid, box.info().reclaim_ms, client.stats()["draining"]) == (vmm, None, True)
        assert [one.info.argv[-1] for one in box.processes() if one.info.running] == ["touch begun; sleep 600"]


def install(program, script):
    program.unlink()
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)


def test_a_release_refuses_a_handover_in_another_format():
    command = [BUILD / "bin/sandpoold", "--config", "/dev/null", "--prepare", "--handover-format", "99.1"]
    assert "cannot take over running sandboxes" in subprocess.run(command, capture_output=True, text=True).stderr


def test_restart_on_crash_keeps_the_process_that_a_manager_watches():
    with Daemon(options=["--restart-on-crash"]) as daemon, Client(daemon.socket) as client:
        parent = daemon.process.pid
        box, kept = Sandbox(client=client), Sandbox(client=client, detached=True)
        vmm = box.info().host_pid

        def child():
            children = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
            return next((int(one) for one in children if Path(f"/proc/{one}/comm").read_text() == "sandpoold\n"), 0)

        os.kill(first := child(), signal.SIGKILL)
        eventually(lambda: "is started again" in (daemon.folder / "log").read_text())
        eventually(daemon.answers)
        assert child() not in (0, first) and box.info().host_pid == vmm
        assert daemon.cli("upgrade").returncode == 0 and box.run("true").ok

        config = daemon.folder / "config.toml"
        good = config.read_text()
        config.write_text(f"audit_log = '{daemon.folder}/absent/audit'\n{good}")
        assert "goes on as it was" in daemon.cli("upgrade").stderr
        os.kill(child(), signal.SIGKILL)
        eventually(lambda: 'how="code 1"' in (daemon.folder / "log").read_text())
        config.write_text(good)
        eventually(daemon.answers)
        assert box.info().host_pid == vmm

        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: client.stats()["reloads"] == 1)
        os.kill(stuck := child(), signal.SIGSTOP)
        daemon.process.send_signal(signal.SIGTERM)
        os.kill(stuck, signal.SIGKILL)
        assert daemon.process.wait(60) == 0
        daemon.start()
        assert kept.info().on_disk
