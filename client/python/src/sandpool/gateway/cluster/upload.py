"""Writes a save: finds which of an archive's pages the tenant's packs have already, and sends the others."""

from __future__ import annotations

import asyncio
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ...errors import SandpoolError
from .archive import Archive
from .bucket import for_each
from .formats import HASH, PACK_PAGES, PAGE, SAMPLE, Manifest, Pack, hash_of, hashes_in
from .hash_table import HashTable
from .shared_packs import SMALL_AT_ONCE, SharedPacks

_PACKS_AT_ONCE = 4
#: A save borrows a pack only for this share of its pages, or a few pages would keep many dead ones for ever.
_LEAST_SHARE = 1 / 4
#: How many small packs a save may look into, beyond what its size calls for.
_SPARE_CANDIDATES = 64
_ZEROS = bytes(PAGE)
_NOWHERE = -1


class _Pages:
    """An archive's pages that are not zeros, and where the store has each. Equal pages have one number."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        sections = archive.sections()
        self._numbers = HashTable(sum(-((start - end) // PAGE) for start, end in sections))
        # For each page.
        self._offset, self._length, self._number = array("Q"), array("H"), array("I")
        # For each number.
        self._first_page = array("I")
        for offset, page in archive.pages(sections):
            if (padded := page.ljust(PAGE, b"\0")) == _ZEROS:
                continue
            number = self._numbers.add(hash_of(padded))
            if number == len(self._first_page):
                self._first_page.append(len(self._offset))
            self._offset.append(offset)
            self._length.append(len(page))
            self._number.append(number)
        #: For each number: its pack's index times PACK_PAGES, plus its place in that pack.
        self._place = array("q", [_NOWHERE]) * len(self._numbers)
        self.packs: list[Pack] = []

    def candidates(self, packs: Iterable[Pack]) -> list[Pack]:
        """Those whose samples promise the most pages come first."""
        samples = {pack: hashes_in(pack.samples, SAMPLE) for pack in packs}
        wanted = {sample for some in samples.values() for sample in some}
        found = wanted.intersection(self._numbers[number][:SAMPLE] for number in range(len(self._numbers)))
        promise = {pack: pack.pages * sum(sample in found for sample in some) for pack, some in samples.items()}
        best = sorted(filter(promise.get, promise), key=lambda pack: (-promise[pack], pack.name))
        return best[: _SPARE_CANDIDATES + int(len(self._numbers) / PACK_PAGES / _LEAST_SHARE)]

    def use_if_worthwhile(self, pack: Pack, hashes: list[bytes]) -> None:
        numbers = ((slot, self._numbers.find(one)) for slot, one in enumerate(hashes))
        useful = [(slot, number) for slot, number in numbers if number is not None and self._place[number] == _NOWHERE]
        if len(useful) >= pack.pages * _LEAST_SHARE:
            for slot, number in useful:
                self._place[number] = len(self.packs) * PACK_PAGES + slot
            self.packs.append(pack)

    def keep_only(self, packs: set[Pack]) -> None:
        lost = {index for index, pack in enumerate(self.packs) if pack not in packs}
        for number, place in enumerate(self._place if lost else ()):
            if place // PACK_PAGES in lost:
                self._place[number] = _NOWHERE

    def missing(self) -> list[Sequence[int]]:
        """The numbers for each new pack."""
        numbers = array("I", (number for number, place in enumerate(self._place) if place == _NOWHERE))
        return [numbers[at : at + PACK_PAGES] for at in range(0, len(numbers), PACK_PAGES)]

    def make_pack(self, saved: str, numbers: Sequence[int]) -> tuple[Pack, bytes]:
        hashes = [self._numbers[number] for number in numbers]
        firsts = (self._first_page[number] for number in numbers)
        pages = (self._archive.read(self._offset[page], self._length[page]).ljust(PAGE, b"\0") for page in firsts)
        return Pack.make(saved, hashes, b"".join(pages))

    def use_new(self, pack: Pack, numbers: Sequence[int]) -> None:
        for slot, number in enumerate(numbers):
            self._place[number] = len(self.packs) * PACK_PAGES + slot
        self.packs.append(pack)

    def runs(self) -> dict[str, bytes]:
        by_pack: defaultdict[int, array[int]] = defaultdict(lambda: array("Q"))
        for offset, length, number in zip(self._offset, self._length, self._number, strict=True):
            index, slot = divmod(self._place[number], PACK_PAGES)
            runs = by_pack[index]
            if runs and offset - runs[-3] == (slot - runs[-2]) * PAGE == runs[-1]:
                runs[-1] += length
            else:
                runs.extend((offset, slot, length))
        return {self.packs[index].name: runs.tobytes() for index, runs in by_pack.items()}


async def _borrow(shared: SharedPacks, pages: _Pages) -> None:
    candidates = await asyncio.to_thread(pages.candidates, await shared.usable())
    indexes: dict[Pack, bytes] = {}

    async def read_index(pack: Pack) -> None:
        indexes[pack] = await shared.packs.get(pack.name, pack.pages * HASH) or b""

    for start in range(0, len(candidates), SMALL_AT_ONCE):
        await for_each(few := candidates[start : start + SMALL_AT_ONCE], read_index, SMALL_AT_ONCE)
        for pack in few:
            await asyncio.to_thread(pages.use_if_worthwhile, pack, hashes_in(indexes.pop(pack)))


async def upload(shared: SharedPacks, saved: str, archive: Archive, secrets: list[str], volumes: list[str]) -> None:
    pages = await asyncio.to_thread(_Pages, archive)

    async def send(numbers: Sequence[int]) -> None:
        pack, data = await asyncio.to_thread(pages.make_pack, saved, numbers)
        await shared.packs.put(pack.name, data)
        pages.use_new(pack, numbers)

    await _borrow(shared, pages)
    claimed = await shared.claim(saved, pages.packs)
    try:
        await asyncio.to_thread(pages.keep_only, claimed)
        await for_each(await asyncio.to_thread(pages.missing), send, _PACKS_AT_ONCE)
    except SandpoolError:
        with suppress(SandpoolError):  # or a later collection will
            await shared.delete(saved)
            await shared.collect()
        raise
    checksum, runs = await asyncio.to_thread(lambda: (archive.checksum(), pages.runs()))
    # If this fails, the claim stays, because the manifest may still arrive.
    await shared.commit(Manifest(saved, archive.size(), checksum, runs, secrets, volumes))
