"""E2B's routes for the life of a sandbox."""

from __future__ import annotations

import hashlib
import secrets
import time
from contextlib import AsyncExitStack
from datetime import datetime
from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import Field

from ... import AsyncSandbox, Conflict, SandboxInfo, Unsupported
from ...options import Terms
from ..answers import Map, Refusal, unless_client_leaves
from ..credentials import sandbox_token
from ..state import Caller, Tenant
from . import lifetime
from .labels import AUTO_PAUSE, AUTO_REBOOT, AUTO_RESUME, PREFIX, REBOOT, REQUEST, RETENTION, TEMPLATE, WORKER
from .lifetime import DEFAULT_TIMEOUT, KEPT, LONGEST_KEPT
from .listing import GUEST_SERVER_VERSION, Limit, NextToken, metadata_in, page_of, require_metadata, timestamp
from .network import Egress, Network, describe_network, headers_of, rules_of
from .starting import acquire, size_terms
from .unserved import Fields, Size, unserved
from .volumes import turn_at

router = APIRouter(tags=["E2B"])

#: The rest of a sandbox's labels are the gateway's.
MOST_METADATA = 48

Seconds = Annotated[int, Field(ge=0, le=KEPT)]


class AutoResume(Fields):
    enabled: bool = False


class Retention(Fields):
    paused_retention_seconds: int | None = Field(default=KEPT, ge=1, le=LONGEST_KEPT)


class Mount(Fields):
    name: str = Field(pattern="^[^:]+$")
    path: str = Field(pattern="^/[^:]*$")


class NewSandbox(Size, Retention):
    moot = ("secure",)

    template: str = Field("base", alias="templateID")
    timeout: Seconds = DEFAULT_TIMEOUT
    auto_pause: bool | None = None
    auto_pause_memory: bool | None = None
    auto_resume: AutoResume | None = None
    metadata: Annotated[dict[str, str], Field(max_length=MOST_METADATA)] | None = None
    env_vars: dict[str, str] | None = None
    allow_internet_access: bool | None = None
    network: Network | None = None
    volume_mounts: Annotated[list[Mount], Field(max_length=16)] | None = None


class NewTimeout(Fields):
    timeout: Seconds


class Refresh(Fields):
    duration: Seconds = 15


class Connection(Size):
    timeout: Seconds = DEFAULT_TIMEOUT
    memory: bool | None = None


class Pause(Fields):
    moot = ("requireHealthyGuest",)

    memory: bool | None = None


class Fork(Fields):
    timeout: Seconds = DEFAULT_TIMEOUT
    count: int = Field(default=1, ge=1, le=256)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _handle(caller: Caller, sandbox: str, template: str) -> Map:
    token, site = sandbox_token(caller, sandbox), caller.gateway.settings.previews
    return {
        "sandboxID": sandbox,
        "templateID": template,
        "clientID": "sandpool",
        "envdVersion": GUEST_SERVER_VERSION,
        "envdAccessToken": token,
        "trafficAccessToken": token,
        "domain": site.domain + site.port,
    }


def _template_of(info: SandboxInfo) -> str:
    return info.labels.get(TEMPLATE, info.template)


def _state_of(info: SandboxInfo) -> str:
    return "paused" if lifetime.is_paused(info) else "running"


def _described(info: SandboxInfo, now: float) -> Map:
    expires = lifetime.is_paused(info) and lifetime.retention(info.labels)
    return {
        "sandboxID": info.id,
        "templateID": _template_of(info),
        "alias": _template_of(info),
        "clientID": "sandpool",
        "envdVersion": GUEST_SERVER_VERSION,
        "state": _state_of(info),
        "metadata": metadata_in(info.labels),
        "startedAt": timestamp(now - info.age_ms / 1000),
        "endAt": timestamp(now + lifetime.seconds_left(info)),
        "expiresAt": timestamp(now + lifetime.seconds_kept(info)) if expires else None,
        "pausedRetentionSeconds": lifetime.retention(info.labels),
        "volumeMounts": [{"name": one["volume"], "path": one["path"]} for one in info.volumes],
        "cpuCount": info.vcpus or 0,
        "memoryMB": (info.memory or 0) >> 20,
        "diskSizeMB": (info.disk or 0) >> 20,
    }


async def _start(caller: Caller, body: NewSandbox, terms: Terms) -> AsyncSandbox:
    async with AsyncExitStack() as turns:
        for name in sorted({mount.name for mount in body.volume_mounts or ()}):
            await turns.enter_async_context(turn_at(caller, name))
        box = await acquire(caller, body.template, terms)
    if body.auto_pause and body.auto_pause_memory is False:
        try:
            lifetime.require_disk(await box.info())
        except Unsupported:
            await box.release()
            raise
    return box


def _labels_of(body: NewSandbox) -> dict[str, str]:
    own = {
        TEMPLATE: body.template,
        AUTO_PAUSE: body.auto_pause and "1",
        AUTO_REBOOT: body.auto_pause and body.auto_pause_memory is False and "1",
        AUTO_RESUME: body.auto_resume and body.auto_resume.enabled and "1",
        RETENTION: body.paused_retention_seconds != KEPT and str(body.paused_retention_seconds or 0),
    }
    given = {name: value for name, value in own.items() if isinstance(value, str)}
    return require_metadata(body.metadata) | given | (body.network or Network()).labels()


@router.post("/v2/sandboxes", status_code=201)
@router.post("/sandboxes", status_code=201)
async def create(
    caller: Tenant, request: Request, body: NewSandbox, idempotency_key: Annotated[str | None, Header()] = None
) -> Map:
    labels, network = _labels_of(body), body.network or Network()
    terms: Terms = {
        "env": body.env_vars,
        "labels": labels,
        "network": rules_of(network, body.allow_internet_access, caller.gateway.settings.internet),
        "headers": headers_of(network) or None,
        "volumes": [f"{mount.name}:{mount.path}" for mount in body.volume_mounts or ()],
        "ttl": body.timeout + (1 if body.auto_pause else 0) or 0.001,
        "detached": True,
    }
    terms |= size_terms(body.cpu_count, body.memory_mb)
    # Not the daemon's own key, which would not know a sandbox again once its labels have changed.
    mark = REQUEST + _digest(idempotency_key or secrets.token_hex())
    async with caller.lock(mark):
        if idempotency_key:
            labels[mark] = _digest(repr(body))
            for info in await caller.client.sandboxes():
                if info.labels.get(mark) == labels[mark]:
                    return _handle(caller, info.id, body.template)
                if mark in info.labels:
                    raise Refusal(409, "that Idempotency-Key is in use with another body; choose a new one")
        box = await unless_client_leaves(request.receive, _start(caller, body, terms))
        if body.auto_pause:
            await lifetime.set_timeout(caller, box, labels, body.timeout)
    caller.note(box.id, f"the sandbox was created from {body.template}")
    return _handle(caller, box.id, body.template)


@router.get("/v2/sandboxes")
@router.get("/sandboxes")
async def list_sandboxes(
    caller: Tenant,
    response: Response,
    metadata: str = "",
    state: Annotated[list[str] | None, Query()] = None,
    template: str | None = None,
    started_after: Annotated[datetime | None, Query(alias="startedAfter")] = None,
    order: Literal["asc", "desc"] = "desc",
    limit: Limit = 100,
    token: NextToken = None,
) -> list[Map]:
    # The SDKs escape each name and value, and then the whole.
    labels = {unquote(name): unquote(value) for name, value in parse_qsl(metadata, keep_blank_values=True)}
    listed, now = await caller.client.sandboxes(labels), time.time()
    found = [
        info
        for info in listed
        if WORKER not in info.labels
        and (not state or _state_of(info) in ",".join(state).split(","))
        and template in (None, _template_of(info))
        and (not started_after or now - info.age_ms / 1000 >= started_after.timestamp())
    ]
    way = 1 if order == "asc" else -1
    page = page_of(found[::way], lambda one: (one.id, way * (int(now * 1000) - one.age_ms)), limit, token, response)
    return [_described(info, now) for info in page]


async def _box(caller: Caller, sandbox: str) -> AsyncSandbox:
    return await AsyncSandbox.attach(sandbox, client=caller.client)


async def _running(box: AsyncSandbox) -> SandboxInfo:
    if lifetime.is_paused(info := await box.info()):
        raise Refusal(409, f"sandbox {box.id} is paused; connect to it first")
    return info


@router.get("/sandboxes/{sandbox}")
async def describe(caller: Tenant, sandbox: str) -> Map:
    info = await (await _box(caller, sandbox)).info()
    return {
        **_described(info, time.time()),
        **_handle(caller, info.id, _template_of(info)),
        **describe_network(info, caller.gateway.settings.internet),
        **({"pauseMode": "filesystem" if REBOOT in info.labels else "full"} if lifetime.is_paused(info) else {}),
        "lifecycle": {
            "onTimeout": "pause" if AUTO_PAUSE in info.labels else "kill",
            "autoResume": AUTO_RESUME in info.labels,
        },
    }


@router.delete("/sandboxes/{sandbox}", status_code=204)
async def kill(caller: Tenant, sandbox: str) -> None:
    await caller.client.call("release", sandbox=sandbox)
    caller.note(sandbox, "the sandbox was killed")


@router.post("/sandboxes/{sandbox}/timeout", status_code=204)
async def set_timeout(caller: Tenant, sandbox: str, body: NewTimeout) -> None:
    async with caller.lock(sandbox):
        box = await _box(caller, sandbox)
        await lifetime.set_timeout(caller, box, (await _running(box)).labels, body.timeout)


@router.post("/sandboxes/{sandbox}/refreshes", status_code=204)
async def refresh(caller: Tenant, sandbox: str, body: Refresh | None = None) -> None:
    await _running(box := await _box(caller, sandbox))
    await lifetime.connect(caller, box, (body or Refresh()).duration)


@router.post("/sandboxes/{sandbox}/pause", status_code=204)
async def pause(caller: Tenant, sandbox: str, body: Pause | None = None) -> None:
    keeps_memory = not body or body.memory is not False
    async with caller.lock(sandbox):
        info = await _running(box := await _box(caller, sandbox))
        if not keeps_memory:
            lifetime.require_disk(info)
        try:
            await lifetime.pause(caller, box, info, keeps_memory)
        except Conflict as error:  # the SDK takes 409 for a sandbox that is paused already
            raise Refusal(500, str(error)) from None


@router.put("/sandboxes/{sandbox}/paused-retention", status_code=204)
async def set_retention(caller: Tenant, sandbox: str, body: Retention) -> None:
    """For a paused sandbox, it counts from now."""
    async with caller.lock(sandbox):
        await (box := await _box(caller, sandbox)).set_labels({RETENTION: str(body.paused_retention_seconds or 0)})
        if lifetime.is_paused(await box.info()):
            await lifetime.keep(box, body.paused_retention_seconds)


@router.post("/v2/sandboxes/{sandbox}/connect")
@router.post("/sandboxes/{sandbox}/connect")
@router.post("/sandboxes/{sandbox}/resume")
async def connect(caller: Tenant, response: Response, sandbox: str, body: Connection | None = None) -> Map:
    """Resumes it if it is paused, and then answers with 201."""
    body = body or Connection()
    info = await (box := await _box(caller, sandbox)).info()
    if body.cpu_count not in (None, info.vcpus) or body.memory_mb not in (None, (info.memory or 0) >> 20):
        raise unserved("a change of size at a resume", "take a snapshot, and create a sandbox of that size from it")
    response.status_code = 201 if await lifetime.connect(caller, box, body.timeout, body.memory is not False) else 200
    return _handle(caller, box.id, _template_of(info))


@router.post("/sandboxes/{sandbox}/fork", status_code=201)
async def fork(caller: Tenant, sandbox: str, body: Fork | None = None) -> list[Map]:
    body = body or Fork()
    async with caller.lock(sandbox):
        info = await _running(box := await _box(caller, sandbox))
        copies = await box.fork(body.count)
    for copy in copies:
        await copy.set_labels(remove=[name for name in info.labels if name.startswith((REQUEST, PREFIX + "arrakis."))])
        await lifetime.set_timeout(caller, copy, info.labels, body.timeout)
    return [{"sandbox": _handle(caller, copy.id, _template_of(info))} for copy in copies]


@router.put("/sandboxes/{sandbox}/network", status_code=204)
async def set_network(caller: Tenant, sandbox: str, body: Egress) -> None:
    async with caller.lock(sandbox):
        await _running(box := await _box(caller, sandbox))
        await box.set_network(rules_of(body, None, caller.gateway.settings.internet), headers=headers_of(body))
