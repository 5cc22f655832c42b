"""A request's input, sent in pieces."""

from __future__ import annotations

import inspect
import os
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from ._core import Call
from ._link import Link
from .options import Data

PIECE = 256 << 10
_SENDS_AT_ONCE = 4


def whole(data: Data) -> bytes | None:
    if isinstance(data, str):
        return data.encode(errors="surrogateescape")
    return bytes(data) if isinstance(data, bytes | bytearray | memoryview) else None


_END = object()


def _blocks(file: Any) -> bool:
    try:
        return os.get_blocking(file.fileno())
    except (AttributeError, OSError):
        return True


class Pieces:
    """Any kind of `Data`, in pieces that suit a frame."""

    def __init__(self, data: Data) -> None:
        self._rest = memoryview(b"")
        self._more: Iterator[Any] | AsyncIterator[bytes]
        if (all_of_it := whole(data)) is not None:
            self._rest, self._more = memoryview(all_of_it), iter(())
        elif hasattr(data, "read") and not inspect.iscoroutinefunction(data.read):
            if not _blocks(data):
                raise TypeError("a file that does not block would seem to end early; call os.set_blocking on it")
            read = getattr(data, "read1", data.read)  # what a pipe has now, rather than a whole piece
            self._more = iter(lambda: read(PIECE) or _END, _END)
        elif isinstance(data, Mapping) or not isinstance(data, Iterable | AsyncIterable):
            raise TypeError(f"data is text, bytes, a binary file or an iterable of bytes, not {type(data).__name__}")
        else:
            self._more = aiter(data) if isinstance(data, AsyncIterable) else iter(data)

    async def next(self, link: Link) -> memoryview | None:
        while not self._rest:
            more = self._more
            piece: Any = await (
                anext(more, _END) if isinstance(more, AsyncIterator) else link.offload(partial(next, more, _END))
            )
            if piece is _END:
                return None
            if (converted := whole(piece)) is None:
                raise TypeError(f"data comes as bytes or text, not as {type(piece).__name__}")
            self._rest = memoryview(converted)
        first, self._rest = self._rest[:PIECE], self._rest[PIECE:]
        return first


class Feeder:
    def __init__(self, link: Link, target: Call, pieces: Pieces) -> None:
        self._link, self._target, self._pieces = link, target, pieces
        #: What the source raised, for the stream's reader.
        self.failure: Exception | None = None

    async def feed(self) -> None:
        link, target = self._link, self._target
        sends: deque[Call] = deque()
        try:
            while not target.reply and not target.abandoned:
                piece = await self._pieces.next(link)
                sends.append(link.request("send", {"request": target.id, "data": piece, "eof": piece is None}))
                link.post(sends[-1])
                link.flush()
                if piece is None or (len(sends) == _SENDS_AT_ONCE and "error" in await link.next(sends.popleft())):
                    return  # if a send has failed, so has its target
        except BaseException as error:
            self.failure = error if isinstance(error, Exception) else None
            if not target.reply:
                link.drop(target)  # input with a gap must never be taken for the whole
            if not self.failure:
                raise
