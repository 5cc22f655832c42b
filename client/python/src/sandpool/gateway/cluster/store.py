"""The shared store, through which checkpoints move between nodes. Each tenant has folders of its own there.

A save is written in format 2, as a manifest and packs of pages. One in format 1 is a whole export, and is still read.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from ...errors import IoError, NotFound, SandpoolError
from ...options import Data
from ...results import SandboxInfo
from ..keys import log
from .archive import temporary_archive
from .bucket import open_bucket
from .download import download
from .shared_packs import ClaimCache, SharedPacks
from .upload import upload

_MOST_TRANSFERS = 4
_LONGEST_TRANSFER = 600
_COLLECT_EVERY = 3600


class Store:
    def __init__(self, url: str) -> None:
        """Raises ValueError. Nothing is dialled yet."""
        bucket = open_bucket(url)
        self._exports, self._paged = bucket / "v1", bucket / "v2"
        self._claims = ClaimCache()
        self._transfers = asyncio.Semaphore(_MOST_TRANSFERS)

    def _shared(self, tenant: str) -> SharedPacks:
        return SharedPacks(self._paged / tenant, self._claims)

    @asynccontextmanager
    async def _transfer(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_LONGEST_TRANSFER), self._transfers:
                yield
        except TimeoutError:
            raise IoError("the transfer has taken 10 minutes; try again when this node is less busy") from None

    async def put(self, tenant: str, saved: str, export: AsyncIterator[bytes], of: SandboxInfo) -> None:
        """It appears whole or not at all."""
        volumes = [one["volume"] for one in of.volumes]
        async with self._transfer():
            with temporary_archive() as archive:
                await archive.take_export(export)
                await upload(self._shared(tenant), saved, archive, list(of.secrets), volumes)

    async def require(self, tenant: str, saved: str) -> None:
        if not await self._shared(tenant).saves.has(saved) and not await (self._exports / tenant).has(saved):
            raise NotFound(f"the shared store has no checkpoint {saved} of yours; `saved()` lists them")

    async def needs(self, tenant: str, saved: str) -> dict[str, list[str]]:
        """The names of the `secrets` and `volumes` that its sandbox had."""
        if manifest := await self._shared(tenant).manifest(saved):
            return {"secrets": manifest.secrets, "volumes": manifest.volumes}
        await self.require(tenant, saved)
        return {"secrets": [], "volumes": []}

    @asynccontextmanager
    async def fetched(self, tenant: str, saved: str) -> AsyncIterator[Callable[[], Data]]:
        """Each call of the function that it gives starts the export afresh."""
        shared = self._shared(tenant)
        async with self._transfer():
            if manifest := await shared.manifest(saved):
                with temporary_archive() as archive:
                    await download(shared, manifest, archive)
                    yield archive.as_export
            else:
                await self.require(tenant, saved)
                yield partial((self._exports / tenant).stream, saved)

    async def names(self, tenant: str) -> list[str]:
        return sorted([*await self._shared(tenant).saves.objects(), *await (self._exports / tenant).objects()])

    async def delete(self, tenant: str, saved: str) -> None:
        await (self._exports / tenant).delete(saved)
        await self._shared(tenant).delete(saved)
        await self._collect(tenant)

    async def _collect(self, tenant: str) -> None:
        try:
            await self._shared(tenant).collect()
        except SandpoolError as error:
            log.error("cannot free the room of %s in the shared store, and will try again: %s", tenant, error)

    async def collect_for_ever(self) -> None:
        """For what nodes left behind when they died, which its tenant may never come back to."""
        while True:
            try:
                for tenant in await self._paged.folders():
                    await self._collect(tenant)
            except SandpoolError:
                log.error("the shared store will be tidied in an hour instead")
            await asyncio.sleep(_COLLECT_EVERY)
