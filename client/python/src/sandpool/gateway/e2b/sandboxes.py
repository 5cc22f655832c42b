"""E2B's routes for the life of a sandbox."""

from __future__ import annotations

import hashlib
import secrets
import time
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import Field

from ... import AsyncSandbox, NotFound, SandboxInfo
from ...options import Terms
from ..answers import Map, Refusal, unless_client_leaves
from ..credentials import sandbox_token
from ..state import Caller, Tenant
from . import lifetime, snapshots
from .lifetime import AUTO_PAUSE, AUTO_RESUME, DEFAULT_TIMEOUT, KEPT, PREFIX, TEMPLATE
from .listing import Limit, NextToken, page_of, timestamp
from .network import Network, rules_of
from .unserved import Fields, unserved

router = APIRouter(tags=["E2B"])

HOME = "/home/user"
#: E2B's own templates, and which of sandpool's stand in for them.
STOCK = {"base": ("default",), "code-interpreter-v1": ("data", "default")}
MOST_METADATA = 26

# The SDK decides by this what it may ask for.
_GUEST_SERVER_VERSION = "0.5.7"
# With no E2B_SANDBOX_URL, the SDK would otherwise send the sandbox's token to E2B's domain.
_DOMAIN = "set-e2b-sandbox-url.invalid"
_REQUEST = PREFIX + "e2b.request."

Seconds = Annotated[int, Field(ge=0, le=KEPT)]


class AutoResume(Fields):
    enabled: bool = False


class NewSandbox(Fields):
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


class NewTimeout(Fields):
    timeout: Seconds


class Refresh(Fields):
    duration: Seconds = 15


class Connection(Fields):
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


def _require_memory(memory: bool | None) -> None:
    if memory is False:
        raise unserved("a pause or a resume without memory", "keep the memory, or take a snapshot without it")


def _handle(caller: Caller, sandbox: str, template: str) -> Map:
    token = sandbox_token(caller, sandbox)
    return {
        "sandboxID": sandbox,
        "templateID": template,
        "clientID": "sandpool",
        "envdVersion": _GUEST_SERVER_VERSION,
        "envdAccessToken": token,
        "trafficAccessToken": token,
        "domain": _DOMAIN,
    }


def _template_of(info: SandboxInfo) -> str:
    return info.labels.get(TEMPLATE, info.template)


def _state_of(info: SandboxInfo) -> str:
    return "paused" if lifetime.is_paused(info) else "running"


def _described(info: SandboxInfo, now: float) -> Map:
    return {
        "sandboxID": info.id,
        "templateID": _template_of(info),
        "alias": _template_of(info),
        "clientID": "sandpool",
        "envdVersion": _GUEST_SERVER_VERSION,
        "state": _state_of(info),
        "metadata": {name: value for name, value in info.labels.items() if not name.startswith(PREFIX)},
        "startedAt": timestamp(now - info.age_ms / 1000),
        "endAt": timestamp(now + lifetime.seconds_left(info)),
        "expiresAt": timestamp(now + info.ttl_ms / 1000) if lifetime.is_paused(info) else None,
        "pausedRetentionSeconds": KEPT,
        "cpuCount": info.vcpus or 0,
        "memoryMB": (info.memory or 0) >> 20,
        "diskSizeMB": (info.disk or 0) >> 20,
    }


async def _acquire(caller: Caller, name: str, terms: Terms) -> AsyncSandbox:
    """A template of that name comes first, then a snapshot, then what stands in for one of E2B's."""
    with suppress(NotFound):
        return await AsyncSandbox(name.removesuffix(":default"), client=caller.client, **terms)
    if snapshot := await snapshots.find(caller, name):
        start: Terms = {"checkpoint": snapshot.id, "from_disk": snapshots.DISK_ONLY in snapshot.labels}
        return await AsyncSandbox(client=caller.client, **terms | start)
    at_home: Terms = {"cwd": HOME, "user": "user"}
    for template in STOCK.get(name, ()):
        with suppress(NotFound):
            return await AsyncSandbox(template, client=caller.client, **terms | at_home)
    names = ", ".join(pool["template"] for pool in (await caller.client.stats())["pools"])
    raise Refusal(404, f"there is no template or snapshot {name[:200]!r}; the templates are: {names}")


@router.post("/v2/sandboxes", status_code=201)
@router.post("/sandboxes", status_code=201)
async def create(
    caller: Tenant, request: Request, body: NewSandbox, idempotency_key: Annotated[str | None, Header()] = None
) -> Map:
    _require_memory(body.auto_pause_memory)
    if any(name.startswith(PREFIX) for name in body.metadata or ()):
        raise Refusal(400, f"names that start with {PREFIX!r} are sandpool's own; rename that metadata")
    flags = {AUTO_PAUSE: body.auto_pause, AUTO_RESUME: body.auto_resume and body.auto_resume.enabled}
    labels = (body.metadata or {}) | {TEMPLATE: body.template} | {flag: "1" for flag in flags if flags[flag]}
    terms: Terms = {
        "env": body.env_vars,
        "labels": labels,
        "network": rules_of(body.network or Network(), body.allow_internet_access, caller.gateway.settings.internet),
        "ttl": body.timeout + (1 if body.auto_pause else 0) or 0.001,
        "detached": True,
    }
    # Not the daemon's own key, which would not know a sandbox again once its labels have changed.
    mark = _REQUEST + _digest(idempotency_key or secrets.token_hex())
    async with caller.lock(mark):
        if idempotency_key:
            labels[mark] = _digest(repr(body))
            for info in await caller.client.sandboxes():
                if info.labels.get(mark) == labels[mark]:
                    return _handle(caller, info.id, body.template)
                if mark in info.labels:
                    raise Refusal(409, "that Idempotency-Key is in use with another body; choose a new one")
        box = await unless_client_leaves(request.receive, _acquire(caller, body.template, terms))
        if body.auto_pause:
            await lifetime.set_timeout(caller, box, labels, body.timeout)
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
        if (not state or _state_of(info) in ",".join(state).split(","))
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
    if sandbox == "metrics":
        raise unserved("sandboxes' metrics", "use /metrics, or `sandpool ls`")
    info, internet = await (await _box(caller, sandbox)).info(), caller.gateway.settings.internet
    is_open = bool(internet) and set(internet) <= set(info.network)
    return {
        **_described(info, time.time()),
        **_handle(caller, info.id, _template_of(info)),
        "allowInternetAccess": is_open,
        "network": {"allowOut": [rule for rule in info.network if not is_open or rule not in internet]}
        | ({} if is_open else {"denyOut": ["0.0.0.0/0"]}),
        "lifecycle": {
            "onTimeout": "pause" if AUTO_PAUSE in info.labels else "kill",
            "autoResume": AUTO_RESUME in info.labels,
        },
    }


@router.delete("/sandboxes/{sandbox}", status_code=204)
async def kill(caller: Tenant, sandbox: str) -> None:
    await caller.client.call("release", sandbox=sandbox)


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
    _require_memory(body.memory if body else None)
    async with caller.lock(sandbox):
        box = await _box(caller, sandbox)
        await lifetime.pause(box, await _running(box))


@router.post("/v2/sandboxes/{sandbox}/connect")
@router.post("/sandboxes/{sandbox}/connect")
@router.post("/sandboxes/{sandbox}/resume")
async def connect(caller: Tenant, response: Response, sandbox: str, body: Connection | None = None) -> Map:
    """Resumes it if it is paused, and then answers with 201."""
    body = body or Connection()
    _require_memory(body.memory)
    box = await _box(caller, sandbox)
    response.status_code = 201 if await lifetime.connect(caller, box, body.timeout) else 200
    return _handle(caller, box.id, _template_of(await box.info()))


@router.post("/sandboxes/{sandbox}/fork", status_code=201)
async def fork(caller: Tenant, sandbox: str, body: Fork | None = None) -> list[Map]:
    body = body or Fork()
    async with caller.lock(sandbox):
        info = await _running(box := await _box(caller, sandbox))
        copies = await box.fork(body.count)
    for copy in copies:
        await copy.set_labels(remove=[name for name in info.labels if name.startswith((_REQUEST, PREFIX + "arrakis."))])
        await lifetime.set_timeout(caller, copy, info.labels, body.timeout)
    return [{"sandbox": _handle(caller, copy.id, _template_of(info))} for copy in copies]


@router.put("/sandboxes/{sandbox}/network", status_code=204)
async def set_network(caller: Tenant, sandbox: str, body: Network) -> None:
    async with caller.lock(sandbox):
        await _running(box := await _box(caller, sandbox))
        await box.set_network(rules_of(body, None, caller.gateway.settings.internet))
