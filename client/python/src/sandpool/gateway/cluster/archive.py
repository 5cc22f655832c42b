"""A checkpoint's export, uncompressed in a nameless file, where its pages can be read and written in any order."""

from __future__ import annotations

import asyncio
import io
import tarfile
import tempfile
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import IO

import xxhash
import zstandard

from ...errors import IoError
from .formats import PAGE

_PIECE = 1 << 20
_TRAILER = b"\x50\x2a\x4d\x18\x10\0\0\0"
#: The bytes only cross a local socket.
_FASTEST = -20


class Archive:
    """Its methods block, unless they are `async`. Several threads may use `read` and `write` at once."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._lock = threading.Lock()

    def read(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        with self._lock:
            self._file.seek(offset)
            self._file.write(data)

    def resize(self, size: int) -> None:
        self._file.truncate(size)

    def size(self) -> int:
        return self._file.seek(0, io.SEEK_END)

    def _pieces(self, start: int, end: int) -> Iterator[tuple[int, bytes]]:
        return ((at, self.read(at, min(_PIECE, end - at))) for at in range(start, end, _PIECE))

    def checksum(self) -> bytes:
        hasher = xxhash.xxh3_128()
        for _, piece in self._pieces(0, self.size()):
            hasher.update(piece)
        return hasher.digest()

    def sections(self) -> list[tuple[int, int]]:
        """Members' headers and data. Pages start afresh in each, so a guest's page is the same wherever it lies."""
        cuts = {0, self.size()}
        self._file.seek(0)
        # The library may lose its way after a sparse member of over 8 GiB. The pages after that only match less often.
        with suppress(tarfile.ReadError), tarfile.open(fileobj=self._file, mode="r:") as members:
            for member in members:
                cuts |= {member.offset, member.offset_data}
        return list(pairwise(sorted(cuts)))

    def pages(self, sections: list[tuple[int, int]]) -> Iterator[tuple[int, bytes]]:
        """With their offsets."""
        for start, end in sections:
            for offset, piece in self._pieces(start, end):
                for at in range(0, len(piece), PAGE):
                    yield offset + at, piece[at : at + PAGE]

    async def take_export(self, pieces: AsyncIterator[bytes]) -> None:
        unpacker = zstandard.ZstdDecompressor().stream_writer(self._file, closefd=False)
        async for piece in pieces:
            await asyncio.to_thread(unpacker.write, piece)

    def as_export(self) -> Iterator[bytes]:
        packer, hasher = zstandard.ZstdCompressor(_FASTEST).compressobj(), xxhash.xxh3_128()
        for _, piece in self._pieces(0, self.size()):
            hasher.update(packed := packer.compress(piece))
            yield packed
        hasher.update(packed := packer.flush())
        yield packed + _TRAILER + hasher.intdigest().to_bytes(16, "little")


@contextmanager
def temporary_archive() -> Iterator[Archive]:
    try:
        with tempfile.TemporaryFile() as file:
            yield Archive(file)
    except OSError as error:
        remedy = "have the operator make room in the gateway's TMPDIR"
        raise IoError(f"the gateway cannot hold the checkpoint in a file ({error.strerror}); {remedy}") from None
