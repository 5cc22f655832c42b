"""What differs under asyncio."""

import asyncio
import random

import pytest

from harness import eventually
from sandpool import AsyncClient, AsyncSandbox, Client, Sandbox, Timeout


def with_twin(daemon, box, work):
    async def main():
        async with AsyncClient(daemon.socket) as client:
            await work(await AsyncSandbox.attach(box.id, client=client))

    asyncio.run(main())


def test_the_shared_client_serves_one_loop_after_another(daemon, monkeypatch):
    async def main():
        async with AsyncSandbox() as box:
            return [one.stdout for one in await asyncio.gather(*(box.run(f"echo {n}") for n in range(10)))]

    monkeypatch.setenv("SANDPOOL_SOCKET", daemon.socket)
    assert asyncio.run(main()) == asyncio.run(main()) == [f"{n}\n" for n in range(10)]
    with pytest.raises(RuntimeError, match="await it"):
        asyncio.run(AsyncSandbox().run("true"))


def test_cancelling_kills_a_command_and_interrupts_code(daemon, box):
    async def work(twin):
        for start in (
            lambda listener: twin.run("sleep 500 & echo; wait", on_stdout=listener),
            lambda listener: twin.run_code("x = 1; print()\nwhile True: pass", on_stdout=listener),
        ):
            heard = asyncio.Queue()
            task = asyncio.create_task(start(heard.put))
            await heard.get()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        assert (await twin.run_code("x")).value == "1"
        await asyncio.to_thread(eventually, lambda: not box.run("pgrep -x sleep").ok)

    with_twin(daemon, box, work)


def test_a_cancelled_read_loses_nothing_and_a_cancelled_write_leaves_the_old_file(daemon, box):
    async def work(twin):
        seen = ""
        async with twin.stream("seq 200000") as stream:
            while True:
                reading = asyncio.ensure_future(anext(stream, None))
                await asyncio.sleep(0)
                reading.cancel()
                await asyncio.wait([reading])
                if not reading.cancelled():
                    if not (chunk := reading.result()):
                        break
                    seen += chunk.text
        assert seen == "".join(f"{n}\n" for n in range(1, 200001))

        async def stalling():
            yield b"new"
            await asyncio.sleep(500)

        assert (await twin.run("cat", stdin=stalling(), timeout=0.2)).timed_out
        async with twin.stream("cat", stdin=stalling()) as echo:
            assert await echo.read() == b"new"
        await twin.files.write("file", "old")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(twin.files.write("file", stalling()), 0.3)
        assert await twin.files.read("file") == b"old"
        await twin.spawn(
            'python3 -c \'import socket, time; s = socket.create_server(("", 7)); open("up", "w"); time.sleep(99)\''
        )
        await asyncio.to_thread(eventually, lambda: box.files.exists("up"))
        async with twin.connect(7, timeout=0.2) as silent:
            with pytest.raises(Timeout):
                await silent.receive()

    with_twin(daemon, box, work)


def test_acquires_that_are_cancelled_at_any_moment_leave_no_sandbox(daemon):
    async def main():
        dice = random.Random(3)
        async with AsyncClient(daemon.socket, tenant="cancels") as client:
            for turns in range(6):
                await asyncio.to_thread(eventually, lambda: daemon.count("warm") or dice.random() < 0.1)
                task = asyncio.ensure_future(AsyncSandbox(client=client, detached=True))
                for _ in range(turns):
                    await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task])
                if not task.cancelled():
                    await task.result().release()
            await client.ping()
            await asyncio.to_thread(eventually, lambda: not daemon.count("waiting") and not other.sandboxes())

    with Client(daemon.socket, tenant="cancels") as other:
        asyncio.run(main())
        assert other.sandboxes() == []


def test_the_blocking_flavour_refuses_what_would_suspend(box):
    with pytest.raises(TypeError, match="AsyncSandbox"):
        Sandbox.run(box, "echo; sleep 500", on_stdout=lambda _: asyncio.sleep(0))
    eventually(lambda: not box.run("pgrep -x sleep").ok)
