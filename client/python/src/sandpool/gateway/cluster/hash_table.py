"""Numbers the hashes of a checkpoint's pages. A `dict` would take several times the memory, for millions of them."""

from __future__ import annotations

from array import array

from .formats import HASH

_EMPTY = -1


class HashTable:
    def __init__(self, most: int) -> None:
        self._hashes = bytearray()
        self._slots = array("i", [_EMPTY]) * (2 * most + 1)

    def __len__(self) -> int:
        return len(self._hashes) // HASH

    def __getitem__(self, number: int) -> bytes:
        return bytes(self._hashes[number * HASH : (number + 1) * HASH])

    def _slot_of(self, one: bytes) -> int:
        slot = hash(one) % len(self._slots)  # it is salted, so a guest cannot crowd one slot
        while (number := self._slots[slot]) != _EMPTY and not self._hashes.startswith(one, number * HASH):
            slot = (slot + 1) % len(self._slots)
        return slot

    def find(self, one: bytes) -> int | None:
        number = self._slots[self._slot_of(one)]
        return None if number == _EMPTY else number

    def add(self, one: bytes) -> int:
        """Gives its number. They count from 0, in the order of first arrival."""
        if self._slots[slot := self._slot_of(one)] == _EMPTY:
            self._slots[slot] = len(self)
            self._hashes += one
        return self._slots[slot]
