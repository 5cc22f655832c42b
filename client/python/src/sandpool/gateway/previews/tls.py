"""TLS to a server in a guest, over a tunnel."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import Callable
from typing import Self, TypeVar

from ... import AsyncTunnel

T = TypeVar("T")

# The tunnel leads nowhere but to that guest, so a certificate would prove nothing more.
_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_CONTEXT.check_hostname, _CONTEXT.verify_mode = False, ssl.CERT_NONE
_PIECE = 64 << 10


class TlsTunnel:
    """One task may send while another receives."""

    def __init__(self, tunnel: AsyncTunnel) -> None:
        self._tunnel = tunnel
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = _CONTEXT.wrap_bio(self._incoming, self._outgoing, server_hostname="localhost")
        self._sending = asyncio.Lock()

    async def _flush(self) -> None:
        if self._outgoing.pending:
            async with self._sending:
                await self._tunnel.send(self._outgoing.read())

    async def _when_fed(self, step: Callable[[], T]) -> T:
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                await self._flush()
                if data := await self._tunnel.receive():
                    self._incoming.write(data)
                else:
                    self._incoming.write_eof()

    async def shake_hands(self) -> Self:
        await self._when_fed(self._tls.do_handshake)
        return self

    async def send(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    async def receive(self) -> bytes:
        try:
            return await self._when_fed(lambda: self._tls.read(_PIECE))
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
            return b""
