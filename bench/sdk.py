"""Times a warm acquire through each SDK, beside a `ping` on a bare socket from the same language.

sdk.py SANDPOOLD [OPTIONS FOR IT]
"""

from __future__ import annotations

import asyncio
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgpack
from sandpool import AsyncClient, AsyncSandbox, Client, Sandbox, Unavailable

ROUNDS = 12
WARM = 8
TARGET = 3


def ping(bare: socket.socket) -> int:
    start = time.perf_counter_ns()
    body = msgpack.packb({"id": 1, "op": "ping"})
    bare.sendall(len(body).to_bytes(4, "big") + body)
    reply = msgpack.unpackb(bare.recv(4096)[4:])
    took = time.perf_counter_ns() - start
    assert reply["result"]["protocol"] == 1
    return took


async def ping_in_loop(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> int:
    start = time.perf_counter_ns()
    body = msgpack.packb({"id": 1, "op": "ping"})
    writer.write(len(body).to_bytes(4, "big") + body)
    reply = msgpack.unpackb((await reader.read(4096))[4:])
    took = time.perf_counter_ns() - start
    assert reply["result"]["protocol"] == 1
    return took


def settle(client: Client) -> None:
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        try:
            pool = client.stats()["pools"][0]
            if pool["warm"] == WARM and not pool["leased"] + pool["stopping"]:
                time.sleep(0.2)
                return
        except Unavailable:
            pass
        time.sleep(0.1)
    sys.exit("the pool does not fill")


def report(what: str, acquires: list[int], pings: list[int]) -> None:
    ours, theirs = statistics.median(acquires) / 1000, statistics.median(pings) / 1000
    verdict = f"target: at most {TARGET}, {'met' if ours <= TARGET * theirs else 'MISSED'}"
    print(f"{what:32} {ours:6.1f} us, ping {theirs:5.1f} us: {ours / theirs:4.2f} times  {verdict}")


async def measure(path: str) -> None:
    """Each acquire follows a ping. The pool's `max` is its reserve, so nothing refills meanwhile."""
    times: dict[str, list[int]] = {name: [] for name in ("ping", "acquire", "async ping", "async acquire")}
    reader, writer = await asyncio.open_unix_connection(path)
    with socket.socket(socket.AF_UNIX) as bare, Client(path) as client:
        bare.connect(path)
        async with AsyncClient(path) as async_client:
            await async_client.ping()
            for _ in range(ROUNDS):
                settle(client)
                boxes = []
                for _ in range(WARM):
                    times["ping"].append(ping(bare))
                    start = time.perf_counter_ns()
                    boxes.append(Sandbox(client=client))
                    times["acquire"].append(time.perf_counter_ns() - start)
                for box in boxes:
                    assert box.warm
                    box.release()

                settle(client)
                async_boxes = []
                for _ in range(WARM):
                    times["async ping"].append(await ping_in_loop(reader, writer))
                    start = time.perf_counter_ns()
                    async_boxes.append(await AsyncSandbox(client=async_client))
                    times["async acquire"].append(time.perf_counter_ns() - start)
                for async_box in async_boxes:
                    assert async_box.warm
                    await async_box.release()
    writer.close()
    report("Sandbox()", times["acquire"], times["ping"])
    report("await AsyncSandbox()", times["async acquire"], times["async ping"])


def measure_typescript(path: str) -> None:
    package = Path(__file__).parent.parent / "client/typescript"
    if not (package / "dist").is_dir():
        sys.exit("TypeScript is not measured, as that needs Node.js 22 or later")
    times = subprocess.check_output(["node", package / "bench.mjs", path, str(ROUNDS), str(WARM)])
    report("Sandbox.create() in TypeScript", *json.loads(times))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/socket"
        options = ["--config", "/dev/null", "--socket", path, "--state-dir", f"{folder}/state", "--log-level", "error"]
        with subprocess.Popen([*sys.argv[1:], *options, "--warm", str(WARM), "--max", str(WARM)]) as daemon:
            try:
                with Client(path) as client:
                    settle(client)
                asyncio.run(measure(path))
                measure_typescript(path)
            finally:
                daemon.terminate()


if __name__ == "__main__":
    main()
