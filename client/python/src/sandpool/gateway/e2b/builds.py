"""The finished builds of E2B's templates. Each is a checkpoint, and its tags are among that one's labels."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from ... import Checkpoint, NotFound, SandpoolError
from ..answers import Map
from ..state import Caller
from .labels import BUILD, BUILD_OF, DISK_MB, MEMORY_MB, STEP_OF, TAG, VCPUS
from .listing import number_in

DEFAULT_TAG = "default"
MOST_TAGS = 48
MOST_UNTAGGED = 5
POOL = re.compile(r"e2b-[0-9a-f-]{36}")


def pool_of(build: str) -> str:
    """The template with a build's warm machines, which it has while its tag is `default`."""
    return f"e2b-{build}"


@dataclass(frozen=True)
class Build:
    checkpoint: Checkpoint

    @property
    def id(self) -> str:
        return self.checkpoint.labels[BUILD]

    @property
    def name(self) -> str:
        return self.checkpoint.labels[BUILD_OF]

    @property
    def pool(self) -> str:
        return pool_of(self.id)

    @property
    def tags(self) -> dict[str, int]:
        """With the time at which each was given."""
        labels = self.checkpoint.labels
        return {name.removeprefix(TAG): number_in(labels, name) for name in labels if name.startswith(TAG)}

    @property
    def size(self) -> tuple[int, int, int]:
        """Its cores, and the MiB of its memory and of its disk."""
        labels = self.checkpoint.labels
        return number_in(labels, VCPUS), number_in(labels, MEMORY_MB), number_in(labels, DISK_MB)


def tag_labels(tags: Iterable[str]) -> dict[str, str]:
    return {TAG + tag: str(time.time_ns() // 10**6) for tag in tags}


async def pools_of(caller: Caller) -> dict[str, Map]:
    return {pool["template"]: pool for pool in (await caller.client.stats())["pools"]}


async def builds_of(caller: Caller, name: str | None = None) -> list[Build]:
    """Of one template or of all, newest first."""
    found = await caller.client.checkpoints(None if name is None else {BUILD_OF: name})
    return [Build(one) for one in reversed(found) if {BUILD, BUILD_OF} <= one.labels.keys()]


def tagged(builds: list[Build], tag: str) -> Build | None:
    """`tag` may also be a build's id. A tag that is moving is on two builds for a moment."""
    having = [one for one in builds if tag in one.tags or tag == one.id]
    return max(having, key=lambda one: one.tags.get(tag, 0), default=None)


async def find(caller: Caller, target: str) -> Build | None:
    """By NAME or NAME:TAG."""
    name, _, tag = target.lower().partition(":")
    return tagged(await builds_of(caller, name), tag or DEFAULT_TAG)


async def _drop_pool(caller: Caller, build: Build) -> None:
    with suppress(NotFound):
        await caller.client.delete_template(build.pool)


async def tidy(caller: Caller, name: str) -> None:
    """After any change, under the template's lock. It leaves each tag on one build, and warms the default one."""
    builds, untagged = await builds_of(caller, name), 0
    default = tagged(builds, DEFAULT_TAG)
    for build in builds:
        if moved := [TAG + tag for tag in build.tags if tagged(builds, tag) != build]:
            await caller.client.label_checkpoint(build.checkpoint, remove=moved)
        if build != default:
            await _drop_pool(caller, build)
        if len(moved) == len(build.tags) and (untagged := untagged + 1) > MOST_UNTAGGED:
            await caller.client.delete_checkpoint(build.checkpoint)
    if default and default.pool not in await pools_of(caller):
        try:
            await caller.client.promote(default.checkpoint, default.pool)
        except SandpoolError as error:  # its sandboxes then start from the checkpoint
            logging.warning("the template %s of %s has no warm machines: %r", name, caller.tenant, str(error))


async def delete(caller: Caller, name: str) -> bool:
    """With its cached steps. Gives whether there was anything."""
    builds, steps = await builds_of(caller, name), await caller.client.checkpoints({STEP_OF: name})
    for build in builds:
        await _drop_pool(caller, build)
    for checkpoint in [*(build.checkpoint for build in builds), *reversed(steps)]:
        await caller.client.delete_checkpoint(checkpoint)
    return bool(builds or steps)
