"""The daemon under a service manager, where io_uring is forbidden, and as an operator's to drain."""

import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import BUILD, SOURCE, Daemon, eventually
from sandpool import BadRequest, Client, NotFound, PermissionDenied, Sandbox, ShuttingDown, _daemon

# As systemd does it, with the socket as descriptor 3.
ACTIVATE = ["sh", "-c", 'export LISTEN_PID=$$ LISTEN_FDS=1; exec "$@" 3<&0 </dev/null', "-"]


def test_a_passed_socket_holds_its_callers_through_a_restart(daemon, tmp_path):
    path, command = str(tmp_path / "socket"), [*ACTIVATE, *daemon.command, "--state-dir", tmp_path / "state"]
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        listener.bind(path)
        refused = subprocess.run(command, stdin=listener, capture_output=True, text=True)
        assert refused.returncode == 1 and "one listening Unix socket" in refused.stderr
        listener.listen()
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(90)
        env = os.environ | {"NOTIFY_SOCKET": manager.getsockname()}
        for _ in range(2):
            with Client(path) as client, ThreadPoolExecutor() as pool:
                early = pool.submit(client.run, "echo early")
                with subprocess.Popen(command, stdin=listener, env=env) as started:
                    try:
                        assert manager.recv(99) == b"READY=1"
                        assert early.result().stdout == "early\n"
                    finally:
                        started.terminate()
                    assert manager.recv(99) == b"STOPPING=1"
                assert started.returncode == 0


def test_it_runs_on_epoll_where_io_uring_is_denied():
    deny = SOURCE / "tests/without-io-uring"
    doctor = subprocess.run([deny, BUILD / "bin/sandpool", "doctor", "--config", "/dev/null"], capture_output=True)
    assert doctor.returncode == 0 and b"will run on epoll" in doctor.stdout
    with Daemon(wrapper=[deny]) as daemon, Client(daemon.socket) as client, Sandbox(client=client) as box:
        assert 'running on epoll" why="io_uring is not available' in (daemon.folder / "log").read_text()
        assert "running on epoll" in daemon.cli("stats").stdout
        box.files.write("noise", noise := os.urandom(9 << 20))
        assert box.files.read("noise") == noise
        stats = client.stats()
        assert stats["event_loop"] == "epoll"
        assert stats["pools"][0]["lane_bytes"] > len(noise) or box.isolation == "gvisor"


def test_a_drained_daemon_keeps_its_sandboxes_and_hands_out_none(daemon, client):
    with Sandbox(client=client) as box, ThreadPoolExecutor() as pool:
        assert daemon.cli("health").stdout == "ready\n"
        assert "only root" in daemon.cli("--tenant", "ann", "drain").stderr
        impatient = daemon.cli("drain", "--wait", "0")
        assert (impatient.returncode, impatient.stdout) == (1, "draining; sandboxes: 1\n")
        health = daemon.cli("health")
        assert (health.returncode, health.stdout) == (1, "the daemon is draining\n")
        with pytest.raises(ShuttingDown, match="draining") as refused:
            client.run("true")
        assert refused.value.may_have_started is False
        patient = pool.submit(daemon.cli, "drain", "--wait", "2m")
        assert box.run("echo on").stdout == "on\n" and not patient.done()
        box.release()
        assert patient.result().returncode == 0
    assert client.drain(undo=True) == 0
    assert client.run("true").ok and daemon.cli("health").returncode == 0
    eventually(lambda: daemon.count("leased") == 0)


def test_a_bound_connection_is_its_tenants_for_good(daemon, box):
    with Client(daemon.socket) as bound, Client(daemon.socket, tenant="ann") as ann:
        with pytest.raises(BadRequest):
            bound.call("bind_tenant")
        bound.call("bind_tenant", tenant="ann")
        with Sandbox(client=bound) as hers:
            assert [one.id for one in ann.sandboxes()] == [hers.id]
        with pytest.raises(NotFound):
            Sandbox.attach(box.id, client=bound)
        for op, fields in {
            "list": {"tenant": "bob"},
            "bind_tenant": {"tenant": "bob"},
            "drain": {},
            "import_checkpoint": {"for_tenant": "ann"},
        }.items():
            with pytest.raises(PermissionDenied):
                bound.call(op, **fields)


def test_clients_prefer_their_users_daemon_to_the_service(monkeypatch, tmp_path):
    own, service = tmp_path / "sandpool/sandpool.sock", tmp_path / "service"
    monkeypatch.delenv("SANDPOOL_SOCKET")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setattr(_daemon, "_SERVICE_SOCKET", str(service))
    assert _daemon.default_socket() == str(own)
    service.touch()
    assert _daemon.default_socket() == str(service)
    own.mkdir(parents=True)
    assert _daemon.default_socket() == str(own)


def test_a_drain_counts_those_who_still_wait():
    with (
        Daemon("templates.default = {warm = 1, max = 1}") as daemon,
        Client(daemon.socket) as client,
        ThreadPoolExecutor() as pool,
    ):
        first = Sandbox(client=client)
        second = pool.submit(Sandbox, client=client)
        eventually(lambda: daemon.count("waiting") == 1)
        assert client.drain() == 2
        first.release()
        assert client.drain() == 1
        second.result().release()
        assert client.drain() == 0


def test_apparmor_accepts_the_profile() -> None:
    if not shutil.which("apparmor_parser") or not os.path.exists("/etc/apparmor.d/abi/4.0"):
        pytest.skip("it needs the parser of AppArmor 4 or later")
    offline = ["apparmor_parser", "--skip-kernel-load", "--skip-cache", "--kernel-features=/etc/apparmor.d/abi/4.0"]
    compiled = subprocess.check_output([*offline, "--stdout", SOURCE / "deploy/apparmor/sandpool"])
    assert b"sandpool\0" in compiled
