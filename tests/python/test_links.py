"""The SDK's connections, against a scripted peer: what a daemon would do only by rare chance."""

import asyncio
import contextlib
import inspect
import pickle
import random
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

import sandpool
from harness import SOURCE, eventually
from sandpool import AsyncClient, AsyncSandbox, Client, Sandbox, Unavailable
from sandpool._core import Session
from sandpool._holdings import Holdings
from sandpool.errors import error_from


def frame(**fields):
    body = msgpack.packb(fields)
    return len(body).to_bytes(4, "big") + body


@contextlib.contextmanager
def peer(folder, answer):
    """`answer` gives the bytes to send for each request. It yields its path, and the requests so far."""
    requests = []

    def serve():
        with contextlib.suppress(OSError), listener.accept()[0] as connection, connection.makefile("rb") as incoming:
            while size := incoming.read(4):
                requests.append(msgpack.unpackb(incoming.read(int.from_bytes(size, "big"))))
                connection.sendall(answer(requests[-1]))

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "peer"))
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        yield folder / "peer", requests


def echo(request):
    return frame(id=request["id"], result=request)


def test_each_documented_code_has_a_class():
    table = (SOURCE / "docs/protocol.md").read_text().split("| code | meaning |")[1].split("\n\n")[0]
    codes = re.findall(r"^\| `(\w+)`", table, re.MULTILINE)
    errors = [error_from({"code": code, "message": "why", "errno": "EIO"}) for code in codes]
    assert len({type(error) for error in errors} - {sandpool.SandpoolError}) == len(codes) > 20
    assert all(getattr(sandpool, type(error).__name__) is type(error) for error in errors)
    copy = pickle.loads(pickle.dumps(error_from({"code": "newer", "message": "why", "errno": "EIO"})))
    assert (type(copy), copy.code, copy.errno, str(copy)) == (sandpool.SandpoolError, "newer", "EIO", "why")


def test_both_flavours_have_the_same_methods():
    for name in (name for name in sandpool.__all__ if name.startswith("Async") and name != "AsyncForward"):
        twin, blocking = getattr(sandpool, name), getattr(sandpool, name.removeprefix("Async"))
        for method, function in inspect.getmembers(twin, inspect.isroutine):
            if not method.startswith("_"):
                assert inspect.signature(getattr(blocking, method)).parameters.keys() == (
                    inspect.signature(function).parameters.keys()
                )


@pytest.mark.parametrize("seed", range(20))
def test_frames_reach_their_calls_however_they_are_split(seed):
    dice, session = random.Random(seed), Session(None, Holdings())
    calls = [session.request("exec", {}) for _ in range(5)]
    expected = {call.id: [] for call in calls}
    for call in calls:
        session.post(call)
    frames = [{"id": dice.choice(calls).id, "event": "data", "data": dice.randbytes(n)} for n in range(50)]
    frames += [{"id": call.id, "result": {}} for call in calls]
    wire = b"".join(frame(**one) for one in frames)
    for one in frames:
        expected[one["id"]].append(one)
    while wire:
        size = dice.randint(1, 40)
        session.received += wire[:size]
        wire = wire[size:]
        session.deliver()
    assert {call.id: list(call.inbox) for call in calls} == expected
    assert not session.calls and not session.received


def test_threads_get_their_own_replies(tmp_path):
    with peer(tmp_path, echo) as (path, _), Client(path) as client, ThreadPoolExecutor(16) as pool:
        payloads = [bytes([n % 256]) * (n * 7919 % 500_000 if n % 10 == 0 else n) for n in range(1500)]
        assert list(pool.map(lambda data: client.call("echo", data=data)["data"], payloads)) == payloads


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.timeout(120, method="thread")
def test_an_interrupt_at_any_moment_leaves_the_connection_whole(tmp_path):
    armed, interrupts, dice = False, 0, random.Random(1)

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    with peer(tmp_path, echo) as (path, _), Client(path, patience=20) as client:
        client.ping()
        while interrupts < 1500:
            data = dice.randbytes(dice.choice([1, 1, 1, 300_000]))
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, dice.uniform(1e-6, 3e-4))
                result = client.call("echo", data=data)
                armed = False
                assert result["data"] == data
            except KeyboardInterrupt:
                armed = False
                interrupts += 1
            assert client.call("echo", data=interrupts)["data"] == interrupts
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


def test_a_sandbox_that_crosses_its_cancel_is_released(tmp_path):
    def answer(request):
        late = {"sandbox": "sb-1", "warm": True, "isolation": "kvm"}
        return frame(id=request["request"], result=late) + echo(request) if request["op"] == "cancel" else b""

    async def main():
        async with AsyncClient(path) as client:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(AsyncSandbox(client=client), 0.05)
            await asyncio.to_thread(eventually, lambda: len(requests) == 3)

    with peer(tmp_path, answer) as (path, requests):
        asyncio.run(main())
    assert [(one["op"], one.get("sandbox")) for one in requests][1:] == [("cancel", None), ("release", "sb-1")]


def ping_blocking(path):
    with Client(path, patience=0.2) as client:
        client.ping()


def ping_async(path):
    async def main():
        async with AsyncClient(path, patience=0.2) as client:
            await client.ping()

    asyncio.run(main())


@pytest.mark.parametrize("ping", [ping_blocking, ping_async])
@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (b"", "has not answered for 0.2 seconds"),
        (b"HTTP/1.1 400 Bad Request\r\n", "some other program"),
        (b"\0\0\0\1\1", "some other program"),
        (frame(id=None, error={"code": "overloaded", "message": "too many connections"}), "too many connections"),
    ],
)
def test_a_peer_that_is_no_use_is_named(tmp_path, ping, answer, words):
    with peer(tmp_path, lambda _: answer) as (path, _), pytest.raises(sandpool.SandpoolError, match=words):
        ping(path)


def test_a_daemon_that_is_down_is_named_with_the_remedy(tmp_path):
    with pytest.raises(Unavailable, match=r"/none .*start `sandpoold`") as error:
        Sandbox(client=Client(tmp_path / "none"))
    assert error.value.may_have_started is False


def test_closing_a_client_ends_the_waits_of_other_threads(tmp_path):
    with peer(tmp_path, lambda _: b"") as (path, requests), ThreadPoolExecutor(4) as pool:
        client = Client(path)
        waits = [pool.submit(client.ping) for _ in range(4)]
        eventually(lambda: len(requests) == 4)
        client.close()
        assert all(isinstance(wait.exception(30), sandpool.Cancelled) for wait in waits)
