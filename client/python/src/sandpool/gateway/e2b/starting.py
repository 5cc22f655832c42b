"""Finds what E2B's name of a template stands for, and acquires a sandbox from that."""

from __future__ import annotations

from contextlib import suppress

from ... import AsyncSandbox, NotFound
from ...options import Terms
from ..answers import Map, Refusal
from ..state import Caller
from . import builds, snapshots
from .labels import DISK_ONLY

HOME = "/home/user"
#: E2B's own templates, and which of sandpool's stand in for them.
STOCK = {"base": ("default",), "code-interpreter-v1": ("data", "default")}


def size_terms(vcpus: int | None, memory_mb: int | None) -> Terms:
    terms: Terms = {"vcpus": vcpus} if vcpus else {}
    return terms | {"memory": memory_mb << 20} if memory_mb else terms


def own_templates(pools: dict[str, Map]) -> list[str]:
    """sandpool's, without those that only warm a build or an image."""
    return [name for name, pool in pools.items() if not builds.POOL.fullmatch(name) and not pool["image"]]


async def _from_build(caller: Caller, build: builds.Build, terms: Terms) -> AsyncSandbox:
    terms = size_terms(*build.size[:2]) | terms
    with suppress(NotFound):
        return await AsyncSandbox(build.pool, client=caller.client, **terms)
    start: Terms = {"checkpoint": build.checkpoint.id}
    return await AsyncSandbox(client=caller.client, **terms | start)


async def acquire(caller: Caller, name: str, terms: Terms) -> AsyncSandbox:
    """One of sandpool's templates comes first, then a build, a snapshot, and what stands in for one of E2B's."""
    with suppress(NotFound):
        return await AsyncSandbox(name.removesuffix(":default"), client=caller.client, **terms)
    if build := await builds.find(caller, name):
        return await _from_build(caller, build, terms)
    if snapshot := await snapshots.find(caller, name):
        start: Terms = {"checkpoint": snapshot.id, "from_disk": DISK_ONLY in snapshot.labels}
        return await AsyncSandbox(client=caller.client, **terms | start)
    at_home: Terms = {"cwd": HOME, "user": "user"}
    for template in STOCK.get(name.removesuffix(":default"), ()):
        with suppress(NotFound):
            return await AsyncSandbox(template, client=caller.client, **terms | at_home)
    built = [
        f"{build.name}:{tag}".removesuffix(":default") for build in await builds.builds_of(caller) for tag in build.tags
    ]
    names = ", ".join(own_templates(await builds.pools_of(caller)) + sorted(built))[:1000]
    raise Refusal(404, f"there is no template or snapshot {name[:200]!r}; the templates are: {names}")
