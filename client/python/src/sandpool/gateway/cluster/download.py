"""Puts a save's archive together again from its packs, and checks it."""

from __future__ import annotations

import asyncio

from ...errors import NotFound
from .archive import Archive
from .bucket import for_each
from .formats import PAGE, RUN, Manifest, Pack, damage
from .shared_packs import SharedPacks

_PACKS_AT_ONCE = 4


def _scatter(archive: Archive, pages: bytes, runs: bytes) -> None:
    view = memoryview(pages)
    for offset, slot, length in RUN.iter_unpack(runs):
        archive.write(offset, view[slot * PAGE : slot * PAGE + length])


async def download(shared: SharedPacks, manifest: Manifest, archive: Archive) -> None:
    async def bring(pack: Pack) -> None:
        data = await shared.packs.get(pack.name)
        if data is None and not await shared.saves.has(manifest.id):
            raise NotFound(f"{manifest.id} was deleted from the shared store while this node was fetching it")
        if (pages := await asyncio.to_thread(pack.pages_in, data or b"")) is None:
            await shared.report_damage(pack)  # so that the damage spreads to no later save
            raise damage(manifest.id)
        await asyncio.to_thread(_scatter, archive, pages, manifest.runs[pack.name])

    archive.resize(manifest.size)
    await for_each(manifest.packs(), bring, _PACKS_AT_ONCE)
    if await asyncio.to_thread(archive.checksum) != manifest.checksum:
        raise damage(manifest.id)
