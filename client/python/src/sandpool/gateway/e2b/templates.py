"""E2B's routes for building, listing, tagging and deleting templates. A template's id is its name."""

from __future__ import annotations

import asyncio
import re
import time
import uuid
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from ..answers import Map, Refusal
from ..state import Caller, Tenant
from . import builds, snapshots
from .building import Builder, Recipe
from .builds import DEFAULT_TAG, MOST_TAGS, Build, pools_of
from .jobs import MOST_BEGUN, Job
from .labels import TAG
from .listing import GUEST_SERVER_VERSION, Level, Limit, NextToken, at_level, page_of, timestamp
from .starting import STOCK, own_templates
from .unserved import Fields, Size

router = APIRouter(tags=["E2B"])

_LINK_LIFE = 1800

Words = Annotated[list[str] | None, Query()]


class NewBuild(Size):
    moot = ("teamID",)

    name: str | None = None
    alias: str | None = None
    tags: list[str] | None = None
    max_cpu_count: int | None = Field(default=None, ge=1)
    max_memory_mb: int | None = Field(default=None, alias="maxMemoryMB", ge=1, le=1 << 30)
    min_free_disk_mb: int = Field(default=0, ge=0, le=1 << 30)


class Tagging(Fields):
    target: str
    tags: list[str] = Field(min_length=1)


class Untagging(Fields):
    name: str
    tags: list[str] = Field(min_length=1)


def _word(text: str, what: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,127}", text.lower()):
        raise Refusal(400, f"{text[:200]!r} cannot be a {what}; use up to 128 letters, digits, '_', '-' or '.'")
    return text.lower()


def _tags(given: list[str], besides: list[str]) -> list[str]:
    tags = list(dict.fromkeys(_word(tag, "tag") for tag in given))
    if len({*tags, *besides}) > MOST_TAGS:
        raise Refusal(400, f"a build has at most {MOST_TAGS} tags; remove some")
    return tags


def _missing(name: str) -> Refusal:
    return Refusal(404, f"there is no template {name[:200]!r}; build it, or list them")


def _described_build(id: str, status: str, created: float, size: tuple[int, int, int], tags: list[str]) -> Map:
    when = {"createdAt": timestamp(created), "updatedAt": timestamp(created)}
    sizes = dict(zip(("cpuCount", "memoryMB", "diskSizeMB"), size, strict=True))
    done = {"finishedAt": timestamp(created)} if status == "ready" else {}
    return {"buildID": id, "status": status, "tags": tags, "envdVersion": GUEST_SERVER_VERSION} | when | sizes | done


async def _histories(caller: Caller, pools: dict[str, Map], name: str | None = None) -> dict[str, list[Map]]:
    """Each template's builds, newest first. One of sandpool's own templates counts as having one."""
    found: dict[str, list[Map]] = {}
    for build in await builds.builds_of(caller, name):
        described = _described_build(build.id, "ready", build.checkpoint.created_ms / 1000, build.size, [*build.tags])
        found.setdefault(build.name, []).append(described)
    for job in caller.gateway.jobs[caller.tenant].of(name):
        if job.status in ("building", "error") and all(one["buildID"] != job.id for one in found.get(job.name, ())):
            size = job.vcpus or 0, job.memory_mb or 0, 0
            found.setdefault(job.name, []).append(_described_build(job.id, job.status, job.created, size, job.tags))
    for own in own_templates(pools):
        for one in [own, *(stock for stock in STOCK if own in STOCK[stock] and stock == name)]:
            if name in (None, one):
                id = str(uuid.uuid5(uuid.NAMESPACE_URL, one))
                found.setdefault(one, [_described_build(id, "ready", 0, (0, 0, 0), [DEFAULT_TAG])])
    return {name: sorted(history, key=lambda one: one["createdAt"], reverse=True) for name, history in found.items()}


async def _history(caller: Caller, pools: dict[str, Map], name: str) -> list[Map]:
    if not (history := (await _histories(caller, pools, name.lower())).get(name.lower())):
        raise _missing(name)
    return history


def _described(name: str, history: list[Map], pools: dict[str, Map]) -> Map:
    default = next((one for one in history if one["status"] == "ready" and DEFAULT_TAG in one["tags"]), None)
    shown = default or history[0]
    pool = next(
        (pools[one] for one in (name, builds.pool_of(shown["buildID"]), *STOCK.get(name, ())) if one in pools), None
    )
    return {
        **{field: shown[field] for field in ("buildID", "cpuCount", "memoryMB", "diskSizeMB", "envdVersion")},
        **({"defaultBuild": default} if default else {}),
        "templateID": name,
        "names": [name],
        "aliases": [name],
        "public": False,
        "isDefault": name in STOCK,
        "createdAt": history[-1]["createdAt"],
        "updatedAt": history[0]["updatedAt"],
        "createdBy": None,
        "lastSpawnedAt": None,
        "spawnCount": pool["hits"] + pool["misses"] if pool else 0,
        "buildCount": len(history),
        "buildStatus": shown["status"],
    }


@router.post("/v3/templates", status_code=202)
async def request_build(caller: Tenant, body: NewBuild) -> Map:
    given, _, tag = (body.name or body.alias or "").partition(":")
    name = _word(given, "template's name")
    tags = _tags([tag] * bool(tag) + (body.tags or []) or [DEFAULT_TAG], [])
    if name.startswith("cp-"):
        raise Refusal(400, "a template's name cannot start with cp-, as the ids of snapshots do; choose another")
    if name in own_templates(await pools_of(caller)) or await snapshots.find(caller, name):
        raise Refusal(409, f"{name!r} is taken by a snapshot or by one of sandpool's templates; choose another name")
    for usual, most in ((body.cpu_count, body.max_cpu_count), (body.memory_mb, body.max_memory_mb)):
        if usual and most and usual > most:
            raise Refusal(400, "cpuCount or memoryMB is above its maximum; lower it")
    job = Job(name, tags, body.cpu_count, body.memory_mb, body.max_cpu_count, body.max_memory_mb, body.min_free_disk_mb)
    caller.gateway.jobs[caller.tenant].add(job)
    return {"templateID": name, "buildID": job.id, "public": False, "names": [name], "aliases": [name], "tags": tags}


def _require_waiting(caller: Caller, name: str) -> None:
    if all(job.status != "waiting" for job in caller.gateway.jobs[caller.tenant].of(name)):
        raise Refusal(404, f"no build of {name[:200]!r} is waiting for files; request one")


@router.get("/templates/{name}/files/{digest}", status_code=201)
async def upload_link(caller: Tenant, request: Request, name: str, digest: str) -> Map:
    """The link takes the archive for half an hour, while a build of that template is waiting."""
    _require_waiting(caller, name)
    path = f"/template-files/{name}/{int(time.time())}/{_word(digest, 'digest')}"
    token = caller.gateway.keys.token(caller.tenant, f"upload {path}")
    return {"present": False, "url": str(request.url.replace(path=path, query="").include_query_params(token=token))}


@router.put("/template-files/{name}/{issued}/{digest}")
async def upload(request: Request, name: str, issued: int, digest: str) -> None:
    caller: Caller = request.state.caller
    if time.time() > issued + _LINK_LIFE:
        raise Refusal(401, "this link has expired; ask for a new one")
    _require_waiting(caller, name)
    await caller.gateway.jobs[caller.tenant].receive(digest, request.stream(), caller.gateway.settings.max_upload)


def _job(caller: Caller, name: str, build: str) -> Job:
    if not (job := caller.gateway.jobs[caller.tenant].find(name, build)):
        raise Refusal(404, "the gateway has restarted, or has forgotten that build; build again")
    return job


@router.post("/v2/templates/{name}/builds/{build}", status_code=202)
async def start_build(caller: Tenant, name: str, build: str, recipe: Recipe) -> None:
    jobs, job = caller.gateway.jobs[caller.tenant], _job(caller, name, build)
    if job.status != "waiting":
        raise Refusal(409, "that build has begun already; ask for its status")
    if sum(one.status == "building" for one in jobs.of()) >= MOST_BEGUN:
        raise Refusal(429, f"you have {MOST_BEGUN} builds under way; wait for one to end")
    archives = {step.files_hash: jobs.archive(step.files_hash) for step in recipe.steps if step.type == "COPY"}
    job.status, job.task = "building", asyncio.create_task(Builder(caller, job, recipe, archives).run())


@router.get("/templates/{name}/builds/{build}/status")
async def build_status(
    caller: Tenant,
    name: str,
    build: str,
    offset: Annotated[int, Query(alias="logsOffset", ge=0)] = 0,
    limit: Limit = 1000,
    level: Level = "debug",
) -> Map:
    known = {"templateID": name, "buildID": build, "logs": [], "logEntries": [], "status": "ready"}
    if not caller.gateway.jobs[caller.tenant].find(name, build) and await builds.find(caller, f"{name}:{build}"):
        return known
    job = _job(caller, name, build)
    entries = at_level(job.entries, level)[offset : offset + limit]
    reason = {"reason": {"message": job.failure, "step": job.step}} if job.failure else {}
    return known | {"status": job.status, "logs": [one["message"] for one in entries], "logEntries": entries} | reason


@router.get("/v2/templates")
@router.get("/templates")
async def list_templates(caller: Tenant, response: Response, limit: Limit = 100, token: NextToken = None) -> list[Map]:
    """By name."""
    pools = await pools_of(caller)
    histories = await _histories(caller, pools)
    names = [name for name in sorted(histories) if name > (token or "")]
    if len(names) > limit:
        response.headers["X-Next-Token"] = names[limit - 1]
    return [_described(name, histories[name], pools) for name in names[:limit]]


@router.get("/templates/aliases/{target}")
async def find_alias(caller: Tenant, target: str) -> Map:
    name, _, tag = target.lower().partition(":")
    if not await snapshots.find(caller, target):
        ready = [one for one in await _history(caller, await pools_of(caller), name) if one["status"] == "ready"]
        if not any(not tag or tag in (one["buildID"], *one["tags"]) for one in ready):
            raise _missing(target)
    return {"templateID": name, "public": False}


@router.get("/v2/templates/{name}")
@router.get("/templates/{name}")
async def describe_template(caller: Tenant, name: str) -> Map:
    pools = await pools_of(caller)
    history = await _history(caller, pools, name)
    return _described(name.lower(), history, pools) | {"builds": history}


@router.get("/templates/{name}/builds")
async def list_builds(
    caller: Tenant,
    response: Response,
    name: str,
    statuses: Words = None,
    tags: Words = None,
    limit: Limit = 100,
    token: NextToken = None,
) -> list[Map]:
    history = [
        one
        for one in await _history(caller, await pools_of(caller), name)
        if (not statuses or one["status"] in ",".join(statuses).split(","))
        and (not tags or set(one["tags"]) & set(",".join(tags).lower().split(",")))
    ]
    return page_of(
        history, lambda one: (one["buildID"], -int(re.sub(r"\D", "", one["createdAt"]))), limit, token, response
    )


async def _builds(caller: Caller, name: str) -> list[Build]:
    if not (found := await builds.builds_of(caller, name.lower())):
        raise _missing(name)
    return found


@router.get("/templates/{name}/tags")
async def list_tags(caller: Tenant, name: str) -> list[Map]:
    return [
        {"tag": tag, "buildID": build.id, "createdAt": timestamp(given / 1000)}
        for build in await _builds(caller, name)
        for tag, given in build.tags.items()
    ]


@router.post("/templates/tags", status_code=201)
async def assign_tags(caller: Tenant, body: Tagging) -> Map:
    async with caller.lock(f"/tags/{body.target.lower().partition(':')[0]}"):
        if not (build := await builds.find(caller, body.target)):
            raise _missing(body.target)
        tags = _tags(body.tags, [*build.tags])
        await caller.client.label_checkpoint(build.checkpoint, builds.tag_labels(tags))
        await builds.tidy(caller, build.name)
    return {"buildID": build.id, "tags": tags}


@router.delete("/templates/tags", status_code=204)
async def remove_tags(caller: Tenant, body: Untagging) -> None:
    if DEFAULT_TAG in (tags := _tags(body.tags, [])):
        raise Refusal(400, "the tag default cannot be removed; give it to another build, or delete the template")
    async with caller.lock(f"/tags/{body.name.lower()}"):
        for build in await _builds(caller, body.name):
            if build.tags.keys() & tags:
                await caller.client.label_checkpoint(build.checkpoint, remove=[TAG + tag for tag in tags])
        await builds.tidy(caller, body.name.lower())


@router.delete("/templates/{name:path}", status_code=204)
async def delete_template(caller: Tenant, name: str) -> None:
    """Or a snapshot. Its sandboxes go on."""
    if checkpoint := await snapshots.find(caller, name):
        return await caller.client.delete_checkpoint(checkpoint)
    had_jobs = caller.gateway.jobs[caller.tenant].forget(name.lower())
    async with caller.lock(f"/templates/{name.lower()}"), caller.lock(f"/tags/{name.lower()}"):
        if not await builds.delete(caller, name.lower()) and not had_jobs:
            await caller.client.delete_template(name)
