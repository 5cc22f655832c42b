"""Templates for the Dockerfiles of evaluation tasks."""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import time
from collections.abc import Sequence

from ..client import shared_client
from ..errors import Conflict, Overloaded
from ..options import Recipe

BUILD_NETWORK_VARIABLE = "SANDPOOL_BUILD_NETWORK"
_LONGEST_WAIT_FOR_TURN = 3600


def build_network(given: Sequence[str] | None) -> list[str]:
    """The variable is for tasks that were written for Docker, whose files the user cannot or will not edit."""
    if given is not None:
        return list(given)
    return [rule.strip() for rule in os.environ.get(BUILD_NETWORK_VARIABLE, "").split(",") if rule.strip()]


def template_name(framework: str, identity: object) -> str:
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode())
    return f"{framework}-{digest.hexdigest()[:20]}"


async def build_in_turn(name: str, recipe: Recipe) -> None:
    """An evaluation starts many tasks at once, but the daemon takes two builds of an owner, and one of a name."""
    deadline = time.monotonic() + _LONGEST_WAIT_FOR_TURN
    while True:
        try:
            await shared_client().build_template(name, **recipe)
        except (Conflict, Overloaded):
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(1)
        else:
            return
