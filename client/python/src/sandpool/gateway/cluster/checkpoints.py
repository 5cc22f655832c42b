"""Saves checkpoints to the shared store, and fetches them. A node keeps the latest as checkpoints with a label.

A tenant never supplies the bytes of one, since a VMM trusts them: only gateways write to the store.
"""

from __future__ import annotations

import asyncio
import re
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, closing, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from fastapi import APIRouter

from ... import AsyncSandbox, AsyncStream, NoSpace, NotFound, QuotaExceeded, SandpoolError, Unsupported
from ..._thread_link import ThreadLink, drive
from ...streams import pour
from ..answers import Map, T
from ..state import Caller, Gateway, Tenant

if TYPE_CHECKING:  # its packages are an extra
    from .store import Store

router = APIRouter(prefix="/cluster", tags=["cluster"])

LABEL = "sandpool.shared"
MOST_SAVED = 1000
MOST_COPIES = 8
_BATCH = 4 << 20


def _store(caller: Caller, saved: str | None = None) -> Store:
    if not (store := caller.gateway.settings.store):
        raise Unsupported("this node has no shared store; start its gateway with --store")
    if saved is not None and not re.fullmatch(r"saved-[0-9a-f]{32}", saved):
        raise NotFound(f"{saved[:80]!r} is not an id that `save` gives; other checkpoints work only on their own node")
    return store


async def _drop(caller: Caller, checkpoint: str) -> None:
    with suppress(NotFound):
        await caller.client.delete_checkpoint(checkpoint)


async def _with_room(caller: Caller, store: Store, add: Callable[[], Awaitable[T]]) -> T:
    """Copies are only a cache. Those that the store has lost go, and then the oldest, for the count or the quota."""
    copies = [one for one in await caller.client.checkpoints() if LABEL in one.labels]
    idle = [one for one in copies if not caller.lock(one.labels[LABEL]).locked()]
    names = set(await store.names(caller.tenant))
    spare = sorted(idle, key=lambda one: one.labels[LABEL] not in names)
    while True:
        if not spare or (len(spare) < MOST_COPIES and spare[-1].labels[LABEL] in names):
            try:
                return await add()
            except (NoSpace, QuotaExceeded):
                if not spare:
                    raise
        await _drop(caller, spare.pop(0 if spare[-1].labels[LABEL] in names else -1).id)


def _read_batch(export: AsyncStream[Map]) -> bytes:
    batch = bytearray()
    while len(batch) < _BATCH and (piece := drive(export.read())):
        batch += piece
    return bytes(batch)


async def _export(caller: Caller, checkpoint: str) -> AsyncGenerator[bytes, None]:
    """An export has no window, and only a thread's link stops reading while its reader is busy."""
    with closing(replace(caller.client._channel.apart(), make_link=ThreadLink)) as channel:
        export = await asyncio.to_thread(AsyncStream, channel, "export_checkpoint", {"checkpoint": checkpoint}, dict)
        while piece := await asyncio.to_thread(_read_batch, export):
            yield piece


async def tidy_store(gateway: Gateway) -> None:
    if store := gateway.settings.store:
        await store.collect_for_ever()


@router.post("/sandboxes/{sandbox}/save")
async def save(caller: Tenant, sandbox: str) -> Map:
    """Takes a checkpoint, and answers with its id once the shared store has it."""
    store = _store(caller)
    box = await AsyncSandbox.attach(sandbox, client=caller.client)
    saved = f"saved-{time.time_ns() // 1_000_000:012x}{secrets.token_hex(10)}"
    async with caller.lock(saved), caller.lock("the shared store"):
        if len(await store.names(caller.tenant)) >= MOST_SAVED:
            raise NoSpace(f"you have {MOST_SAVED} checkpoints in the shared store; delete some")
        info = await box.info()
        copy = await _with_room(caller, store, lambda: box.checkpoint(labels={LABEL: saved}))
        try:
            async with aclosing(_export(caller, copy.id)) as export:
                await store.put(caller.tenant, saved, export, info)
        except SandpoolError:
            await _drop(caller, copy.id)
            raise
    return {"checkpoint": saved}


@router.post("/checkpoints/{saved}/fetch")
async def fetch(caller: Tenant, saved: str) -> Map:
    """Answers with the id of this node's copy, which it gets first if need be."""
    store = _store(caller, saved)
    async with caller.lock(saved):
        await store.require(caller.tenant, saved)
        if copies := await caller.client.checkpoints({LABEL: saved}):
            return {"checkpoint": copies[0].id}
        async with caller.lock("a fetch from the shared store"), store.fetched(caller.tenant, saved) as export:
            with closing(caller.gateway.own_client._channel.apart()) as channel:
                bring = partial(pour, channel, "import_checkpoint", {"for_tenant": caller.tenant})
                copy = await _with_room(caller, store, lambda: bring(export()))
    return {"checkpoint": copy["checkpoint"]}


@router.get("/checkpoints/{saved}")
async def needs(caller: Tenant, saved: str) -> Map:
    """The names of the secrets and volumes that the saved sandbox had. They decide which nodes can go on with it."""
    return await _store(caller, saved).needs(caller.tenant, saved)


@router.get("/checkpoints")
async def names(caller: Tenant) -> Map:
    """The ids of the caller's checkpoints in the shared store, oldest first."""
    return {"checkpoints": await _store(caller).names(caller.tenant)}


@router.delete("/checkpoints/{saved}")
async def delete(caller: Tenant, saved: str) -> Map:
    """From the shared store and from this node. One that has gone already is no error."""
    store = _store(caller, saved)
    async with caller.lock(saved):
        await store.delete(caller.tenant, saved)
        for copy in await caller.client.checkpoints({LABEL: saved}):
            await _drop(caller, copy.id)
    return {}
