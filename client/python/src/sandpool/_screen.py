"""As much of the remote framebuffer protocol (RFC 6143) as screenshots and input need. The server is not trusted."""

from __future__ import annotations

import struct
import zlib

from .errors import Internal
from .ports import AsyncTunnel

_MOST_PIXELS = 4096 * 4096
_LONGEST_TEXT = 1 << 20
_MOST_MESSAGES = 10_000

# The server has no choices to make, so the whole greeting goes at once: no password, a shared screen, pixels of
# red, green, blue and a spare byte, and no compression, which would cost an emulated guest more than it saves.
_GREETING = (
    b"RFB 003.008\n\x01\x01"
    + struct.pack(">B3xBBBBHHHBBB3x", 0, 32, 24, 0, 1, 255, 255, 255, 0, 8, 16)
    + struct.pack(">BxHi", 2, 1, 0)
)


def key_event(keysym: int, down: bool) -> bytes:
    return struct.pack(">BB2xI", 4, down, keysym)


def pointer_event(x: int, y: int, buttons: int = 0) -> bytes:
    return struct.pack(">BBHH", 5, buttons, x, y)


def png_of(width: int, height: int, pixels: bytearray) -> bytes:
    def chunk(kind: bytes, body: bytes) -> bytes:
        return struct.pack(">I4s", len(body), kind) + body + struct.pack(">I", zlib.crc32(kind + body))

    del pixels[3::4]
    rows = b"".join(b"\0" + pixels[at : at + 3 * width] for at in range(0, len(pixels), 3 * width))
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows, 4)) + chunk(b"IEND", b"")


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise Internal(f"the desktop's VNC server {what}; restore a checkpoint, or acquire another sandbox")


class Screen:
    def __init__(self, tunnel: AsyncTunnel) -> None:
        self._tunnel = tunnel
        self._received = bytearray()
        self.width = self.height = 0

    async def _read(self, size: int) -> bytearray:
        while len(self._received) < size:
            data = await self._tunnel.receive()
            _require(bool(data), "closed the connection")
            self._received += data
        first = self._received[:size]
        del self._received[:size]
        return first

    async def _unpack(self, form: str) -> tuple[int, ...]:
        return struct.unpack(form, await self._read(struct.calcsize(form)))

    async def _skip_text(self, size: int) -> None:
        _require(size <= _LONGEST_TEXT, "sent too long a text")
        await self._read(size)

    async def greet(self) -> None:
        await self._tunnel.send(_GREETING)
        _require(await self._read(12) == b"RFB 003.008\n", "does not speak RFB 3.8")
        _require(1 in await self._read((await self._read(1))[0]), "wants a password")
        status, self.width, self.height, name = await self._unpack(">IHH16xI")
        _require(status == 0, "refused the connection")
        _require(0 < self.width * self.height <= _MOST_PIXELS, "has a screen that is empty or too large")
        await self._skip_text(name)

    async def capture(self, width: int, height: int, events: bytes = b"") -> bytearray:
        """The top left of the screen, once the server has taken those events."""
        await self._tunnel.send(events + struct.pack(">BBHHHH", 3, 0, 0, 0, width, height))
        for _ in range(_MOST_MESSAGES):
            match (await self._read(1))[0]:
                case 0:
                    return await self._update(width, height)
                case 2:  # the bell
                    pass
                case 3:  # the clipboard
                    await self._skip_text(*await self._unpack(">3xI"))
                case _:
                    break
        raise Internal("the desktop's VNC server sent no picture; restore a checkpoint, or acquire another sandbox")

    async def _update(self, width: int, height: int) -> bytearray:
        pixels, room = bytearray(4 * width * height), 2 * self.width * self.height
        for _ in range(*await self._unpack(">xH")):
            left, top, across, down, encoding = await self._unpack(">HHHHi")
            room -= max(across, 1) * down
            _require(encoding == 0 and room >= 0, "sent a picture that makes no sense")
            data = await self._read(4 * across * down)
            kept = 4 * max(min(across, width - left), 0)
            for row in range(min(down, height - top)):
                at = 4 * ((top + row) * width + left)
                pixels[at : at + kept] = data[4 * row * across : 4 * row * across + kept]
        return pixels
