"""The bytes and the names of the shared store's objects, with no I/O. docs/store.md describes them."""

from __future__ import annotations

import hashlib
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgpack
import zstandard

from ...errors import Corrupt, Incompatible

FORMAT = 2
PAGE = 4096
PACK_PAGES = 2048
HASH = 16
SAMPLE = 4
SAMPLES = 8
#: Its offset in the archive, its first page in the pack, and its length in bytes.
RUN = struct.Struct("<3Q")
_PACK_NAME = re.compile(r"(saved-[0-9a-f]{32})-([1-9]\d{0,3})-(\d{1,8})-([0-9a-f]{32})-([0-9a-f]{64})")


def hash_of(data: bytes) -> bytes:
    """It is cryptographic, because a guest chooses its pages and must not make one stand in for the VMM's state."""
    return hashlib.sha256(data).digest()[:HASH]


def hashes_in(data: bytes, size: int = HASH) -> list[bytes]:
    return [data[at : at + size] for at in range(0, len(data), size)]


def damage(what: str) -> Corrupt:
    return Corrupt(f"{what} is damaged in the shared store; use another checkpoint, and tell the operator")


@dataclass(frozen=True)
class Pack:
    """What a pack's name says. No name is ever used twice, so a deletion that comes late can do no harm."""

    #: The save that wrote it.
    writer: str
    pages: int
    size: int
    digest: bytes
    #: The starts of some of its pages' hashes. With them, a listing shows which packs a save could use.
    samples: bytes

    @property
    def name(self) -> str:
        return f"{self.writer}-{self.pages}-{self.size}-{self.digest.hex()}-{self.samples.hex()}"

    @classmethod
    def named(cls, name: str) -> Pack | None:
        if not (match := _PACK_NAME.fullmatch(name)):
            return None
        return cls(match[1], int(match[2]), int(match[3]), bytes.fromhex(match[4]), bytes.fromhex(match[5]))

    @classmethod
    def make(cls, writer: str, hashes: Sequence[bytes], pages: bytes) -> tuple[Pack, bytes]:
        data = b"".join([*hashes, zstandard.compress(pages, 1)])
        samples = b"".join(hashes[(2 * n + 1) * len(hashes) // (2 * SAMPLES)][:SAMPLE] for n in range(SAMPLES))
        return cls(writer, len(hashes), len(data), hash_of(writer.encode() + data), samples), data

    def pages_in(self, data: bytes) -> bytes | None:
        """None if that is not what was written."""
        if hash_of(self.writer.encode() + data) != self.digest:
            return None
        return zstandard.decompress(data[self.pages * HASH :])


def encode(fields: dict[str, Any]) -> bytes:
    body = zstandard.compress(msgpack.packb({"format": FORMAT, **fields}))
    return hash_of(body) + body


def decode(data: bytes, what: str) -> dict[str, Any]:
    if hash_of(data[HASH:]) != data[:HASH]:
        raise damage(what)
    fields: dict[str, Any] = msgpack.unpackb(zstandard.decompress(data[HASH:]))
    if (version := fields.pop("format")) != FORMAT:
        raise Incompatible(f"{what} has the format {version}, and this gateway reads {FORMAT}; upgrade sandpool")
    return fields


@dataclass(frozen=True)
class Manifest:
    id: str
    #: Of the archive, uncompressed.
    size: int
    checksum: bytes
    #: By their pack's name, each as a `RUN`.
    runs: dict[str, bytes]
    #: The names of those that the sandbox had.
    secrets: list[str]
    volumes: list[str]

    def packs(self) -> list[Pack]:
        return [pack for name in self.runs if (pack := Pack.named(name))]
