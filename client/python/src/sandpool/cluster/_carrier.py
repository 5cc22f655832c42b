"""Carries a link's bytes to a node's gateway, over a WebSocket. One thread does so for all links of the process."""

from __future__ import annotations

import asyncio
import os
import socket
import ssl
import threading
from contextlib import suppress
from functools import cache

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from .._core import farewell
from .._link import Remote
from ..errors import PermissionDenied, SandpoolError, Unavailable

_PIECE = 256 << 10
_LONGEST_DIAL = 5


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """The key goes to this node alone."""
        return exc


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="sandpool-cluster", daemon=True).start()
    return loop


_carrying: dict[socket.socket, object] = {}


def _leave_to_parent() -> None:
    _loop.cache_clear()
    for near in _carrying.copy():
        near.close()


os.register_at_fork(after_in_child=_leave_to_parent)


async def _outwards(near: socket.socket, far: ClientConnection) -> None:
    while data := await asyncio.get_running_loop().sock_recv(near, _PIECE):
        await far.send(data)


async def _inwards(near: socket.socket, far: ClientConnection) -> None:
    while True:
        await asyncio.get_running_loop().sock_sendall(near, await far.recv(decode=False))


class NodeAddress(Remote):
    def __init__(self, name: str, url: str, key: str, tls: ssl.SSLContext) -> None:
        self.name, self.url, self.tls = name, url, tls
        self.headers = {"X-API-Key": key}

    def __str__(self) -> str:
        return f"node {self.name} ({self.url})"

    def dial(self) -> socket.socket:
        ours, near = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        _carrying[near] = None
        asyncio.run_coroutine_threadsafe(self._carry(near), _loop())
        return ours

    def _refusal(self, error: Exception) -> SandpoolError:
        if isinstance(error, InvalidStatus) and error.response.status_code == 403:
            return PermissionDenied(
                f"{self} refuses this key; check that it is in that gateway's --keys, and that it runs with --cluster"
            )
        if isinstance(error, ssl.SSLCertVerificationError):
            return Unavailable(f"{self} is not trusted ({error.verify_message}); give the cluster's authority as `ca`")
        return Unavailable(
            f"cannot reach {self}: {str(error) or 'it does not answer'}. Its sandboxes cannot be used until it is "
            "back; acquire another, from a saved checkpoint if you have one"
        )

    async def _carry(self, near: socket.socket) -> None:
        _carrying[near] = asyncio.current_task()
        try:
            far = await _Connect(
                f"ws{self.url.removeprefix('http')}/cluster/socket",
                additional_headers=self.headers,
                ssl=self.tls if self.url.startswith("https") else None,
                proxy=None,
                compression=None,
                open_timeout=_LONGEST_DIAL,
                close_timeout=1,
                ping_interval=None,  # a pong would wait behind output that nobody reads yet; the link has its own pings
            )
        except (OSError, ValueError, WebSocketException) as error:
            with suppress(OSError):
                near.send(farewell(self._refusal(error)), socket.MSG_NOSIGNAL)
        else:
            ways = [asyncio.create_task(way(near, far)) for way in (_outwards, _inwards)]
            await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
            for way in ways:
                way.cancel()
            await asyncio.gather(*ways, return_exceptions=True)
            far.transport.abort()
        finally:
            near.close()
            del _carrying[near]
