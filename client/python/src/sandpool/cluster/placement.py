"""Chooses the node for a sandbox, and tries others if that one cannot serve."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import TypeVar

from .._core import Map
from ..errors import (
    Incompatible,
    NoSpace,
    NotFound,
    Overloaded,
    PermissionDenied,
    QuotaExceeded,
    SandpoolError,
    ShuttingDown,
    TemplateFailed,
    Timeout,
    Unavailable,
    error_from,
)
from ..options import Terms
from .nodes import Node, Wanted, ask_all, shuffled, survey, survey_limit

T = TypeVar("T")

#: A sandbox that was acquired with an idempotency key has the key's hash in this label.
KEY_LABEL = "sandpool.key"
#: If it is from a save, this has the ids of that and of its local copy, which a repeat must name again.
SOURCE_LABEL = "sandpool.source"
_AT_ONCE = 8
_MOST_TRIED = 32
_ANOTHER_MAY_DO = (
    *(Unavailable, ShuttingDown, Overloaded, QuotaExceeded, NoSpace),
    *(TemplateFailed, Incompatible, NotFound, PermissionDenied),
)


def wanted_by(template: str | None, terms: Terms) -> Wanted:
    """A term of the wrong type is left for the daemon to refuse."""
    image = given if isinstance(given := terms.get("image"), str) else None
    memory = size if isinstance(size := terms.get("memory"), int) else None
    if image:  # as a daemon's statistics name it
        name, _, digest = image.removeprefix("docker://").partition("@")
        untagged = re.sub(r":[^:/]*$", "", name)
        image = f"{untagged}@{digest}" if digest else f"{name}:latest" if name == untagged else name
    return Wanted(template or "default", image, terms.get("checkpoint"), memory)


def key_label(key: str) -> dict[str, str]:
    return {KEY_LABEL: hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}


async def _having(nodes: list[Node], op: str, field: str, labels: dict[str, str]) -> dict[Node, list[Map]]:
    lists = await ask_all(nodes, op, {"labels": labels}, survey_limit(nodes))
    return {node: found[field] for node, found in lists.items() if isinstance(found, dict) and found[field]}


async def with_copy(nodes: list[Node], saved: str) -> list[Node]:
    answering = [node for node in nodes if not node.error]
    return list(await _having(answering, "list_checkpoints", "checkpoints", {"sandpool.shared": saved}))


async def with_key(nodes: list[Node], key: str) -> tuple[Node, Map] | None:
    """With the sandbox. The first try may have gone to any node, if those before were draining or full then."""
    found = await _having(shuffled(nodes, key)[:_MOST_TRIED], "list", "sandboxes", key_label(key))
    # Forks have the label too, but not the key.
    return next(((node, one) for node in found for one in found[node] if one.get("has_idempotency_key")), None)


async def _candidates(nodes: list[Node], wanted: Wanted, key: str | None) -> AsyncGenerator[Node, None]:
    """Best first, within each few. So the cost of a choice does not grow with the cluster."""
    nodes = shuffled(nodes, key)[:_MOST_TRIED]
    for start in range(0, len(nodes), _AT_ONCE):
        few = nodes[start : start + _AT_ONCE]
        if key is None:  # with one, tries that run at once must meet on one node
            await survey([node for node in few if node.stale()])
            holders = await with_copy(few, wanted.saved) if wanted.saved else []
            few.sort(key=lambda node: node.rank(wanted, has_copy=node in holders))
        for node in few:
            yield node


async def on_best(nodes: list[Node], work: Callable[[Node], Awaitable[T]], template: str | None, terms: Terms) -> T:
    errors: list[SandpoolError] = []
    async with aclosing(_candidates(nodes, wanted_by(template, terms), terms.get("idempotency_key"))) as candidates:
        async for node in candidates:
            try:
                return await work(node)
            except SandpoolError as error:
                is_busy = isinstance(error, Timeout) and terms.get("wait") == 0
                if not isinstance(error, _ANOTHER_MAY_DO) and not is_busy:
                    raise
                errors.append(error)
                if isinstance(error, Unavailable | ShuttingDown):
                    node.learn(error)
    if not errors:
        raise Unavailable("the cluster has no other node; add one")
    causes = list(dict.fromkeys(map(str, errors)))[:3]
    raise error_from({"code": errors[0].code, "message": "no node could do it: " + " | ".join(causes)})
