"""E2B's snapshots, which are checkpoints. A name is a label, so that a new snapshot can take it over."""

from __future__ import annotations

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Response

from ... import AsyncSandbox, Checkpoint, NotFound
from ..answers import Map, Refusal
from ..state import Caller, Tenant
from .labels import BUILD_OF, DISK_ONLY, NAME, STEP_OF
from .listing import Limit, NextToken, page_of
from .unserved import Fields

router = APIRouter(tags=["E2B"])


class NewSnapshot(Fields):
    name: str | None = None
    memory: bool | None = None


def _described(checkpoint: Checkpoint) -> Map:
    return {"snapshotID": checkpoint.id, "names": [name] if (name := checkpoint.labels.get(NAME)) else []}


async def find(caller: Caller, name: str) -> Checkpoint | None:
    name = name.removesuffix(":default")
    if name.startswith("cp-"):
        return next((one for one in await caller.client.checkpoints() if one.id == name), None)
    return next(reversed(await caller.client.checkpoints({NAME: name})), None)


@router.post("/sandboxes/{sandbox}/snapshots", status_code=201)
async def take_snapshot(caller: Tenant, sandbox: str, body: NewSnapshot | None = None) -> Map:
    """One that had this name is deleted once the new one is safe."""
    body = body or NewSnapshot()
    name = (body.name or "").removesuffix(":default")
    if name.startswith("cp-"):
        raise Refusal(400, "a snapshot's name cannot start with cp-, as ids do; choose another")
    if name and await caller.client.checkpoints({BUILD_OF: name.lower()}):
        raise Refusal(409, f"there is a template {name!r}; choose another name, or delete that")
    labels = ({NAME: name} if name else {}) | ({DISK_ONLY: "1"} if body.memory is False else {})
    taken = await (await AsyncSandbox.attach(sandbox, client=caller.client)).checkpoint(labels=labels)
    for older in await caller.client.checkpoints({NAME: name}) if name else ():
        if older.created_ms < taken.created_ms:
            with suppress(NotFound):
                await caller.client.delete_checkpoint(older)
    return _described(taken)


@router.get("/snapshots")
async def list_snapshots(
    caller: Tenant,
    response: Response,
    sandbox: Annotated[str | None, Query(alias="sandboxID")] = None,
    name: str | None = None,
    limit: Limit = 100,
    token: NextToken = None,
) -> list[Map]:
    found = await caller.client.checkpoints({NAME: name.removesuffix(":default")} if name else None, sandbox=sandbox)
    found = [one for one in found if not one.labels.keys() & {BUILD_OF, STEP_OF}]
    page = page_of(found[::-1], lambda one: (one.id, -one.created_ms), limit, token, response)
    return [_described(one) for one in page]
