"""Connections to a sandbox's ports."""

from __future__ import annotations

import asyncio
import os
import socket
import time
from contextlib import suppress
from typing import Self

from ._channel import Channel
from ._core import Map, result_of
from ._input import PIECE
from .errors import Conflict, NotFound, SandpoolError
from .options import HostPath
from .streams import WINDOW, AsyncStream

_MOST_CONNECTIONS = 256


class AsyncTunnel:
    """A TCP connection in the guest. One task may send while another receives."""

    def __init__(self, channel: Channel, op: str, target: Map, timeout: float | None = None) -> None:
        self._stream = AsyncStream(channel, op, target | {"window": WINDOW}, dict)
        self._stream._call.deadline = None if timeout is None else time.monotonic() + timeout
        self._ended = False

    async def _send(self, data: bytes, eof: bool) -> None:
        link, target = self._stream._link, self._stream._call
        call = link.request("send", {"request": target.id, "data": data, "eof": eof})
        call.deadline = target.deadline
        link.post(call)
        link.flush()
        try:
            result_of(await link.next(call))
        except NotFound:
            if target.reply:
                result_of(target.reply)
            raise Conflict("the connection has ended, so it takes no more bytes") from None

    async def send(self, data: bytes) -> None:
        for at in range(0, len(data), PIECE):
            await self._send(data[at : at + PIECE], False)

    async def send_eof(self) -> None:
        await self._send(b"", True)

    async def receive(self) -> bytes:
        """The next bytes, or b"" once the server has ended its direction. Raises `NotFound` if nothing listens."""
        if not self._ended and (frame := await self._stream._event()) and frame["data"]:
            data: bytes = frame["data"]
            return data
        self._ended = True
        if self._stream._over:
            await self._stream.result()
        return b""

    async def wait(self) -> None:
        """Until both directions have ended. Closing before then may drop what was sent."""
        await self._stream.result()

    def close(self) -> None:
        self._stream.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        self.close()


class AsyncForward:
    """Serves a guest's port on this host until it is closed. It carries 256 connections at once, and more wait."""

    def __init__(self, channel: Channel, sandbox: str, port: int, local: int | HostPath) -> None:
        if not 0 < port < 65536:
            raise ValueError(f"a port is from 1 to 65535, not {port!r}")
        self._target = channel, "connect", {"sandbox": sandbox, "port": port}
        if isinstance(local, int):
            self._listener = socket.create_server(("127.0.0.1", local))
        else:
            self._listener = socket.socket(socket.AF_UNIX)
            os.fchmod(self._listener.fileno(), 0o600)
            try:
                self._listener.bind(os.fspath(local))
            except OSError:
                self._listener.close()
                raise
            self._listener.listen()
        self._listener.setblocking(False)
        #: The loopback port, or 0 for a Unix socket.
        self.port: int = self._listener.getsockname()[1] if isinstance(local, int) else 0
        self._path = None if isinstance(local, int) else os.path.abspath(local)
        self._serving = asyncio.create_task(self._serve())

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    async def _serve(self) -> None:
        room = asyncio.Semaphore(_MOST_CONNECTIONS)
        async with asyncio.TaskGroup() as connections:
            while await room.acquire():
                try:
                    peer, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                except OSError:  # out of descriptors, or the peer has left
                    room.release()
                    await asyncio.sleep(0.1)
                else:
                    connections.create_task(self._carry(peer)).add_done_callback(lambda _: room.release())

    async def _carry(self, peer: socket.socket) -> None:
        loop = asyncio.get_running_loop()

        async def inwards(tunnel: AsyncTunnel) -> None:
            try:
                while data := await loop.sock_recv(peer, PIECE):
                    await tunnel.send(data)
                await tunnel.send_eof()
            except OSError:
                tunnel.close()
            except SandpoolError:
                pass  # what the guest sent before it failed is still to be passed on

        try:
            with peer:
                if peer.family == socket.AF_INET:
                    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                async with AsyncTunnel(*self._target) as tunnel:
                    sending = asyncio.create_task(inwards(tunnel))
                    try:
                        while data := await tunnel.receive():
                            await loop.sock_sendall(peer, data)
                        peer.shutdown(socket.SHUT_WR)
                        await tunnel.wait()
                    finally:
                        sending.cancel()
                        await asyncio.wait([sending])
        except (OSError, SandpoolError):
            pass  # the peer finds its connection closed

    async def close(self) -> None:
        self._serving.cancel()
        await asyncio.wait([self._serving])
        self._listener.close()
        if self._path:
            with suppress(FileNotFoundError):
                os.unlink(self._path)
            self._path = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self.close()
