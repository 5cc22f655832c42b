"""What is known of each node, and the order in which to try them."""

from __future__ import annotations

import hashlib
import os
import random
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from .._channel import answer
from .._core import Map
from ..client import AsyncClient
from ..errors import SandpoolError, Timeout, Unavailable, error_from
from ._carrier import NodeAddress
from ._web import fetch

#: Seconds for which a node's figures are believed, and for which one that has failed is tried last.
FRESH = 1.0
SHUNNED = 5.0
_SHORTEST_SURVEY = 2.0
_LONGEST_TRANSFER = 600
_USUAL_MEMORY = 1 << 30
_MEMORY_OF_VMM = 96 << 20


@dataclass(frozen=True)
class NodeInfo:
    name: str
    url: str
    state: Literal["serving", "draining", "failed"]
    #: Why it has failed.
    error: str | None
    #: As in `stats`.
    pools: list[dict[str, Any]]


@dataclass(frozen=True)
class Wanted:
    """What makes one node better than another for a sandbox. `template` counts only without the next two."""

    template: str
    image: str | None
    saved: str | None
    memory: int | None

    @property
    def charge(self) -> int:
        """Against a node's `limits.memory`. Statistics do not give a template's size, so the usual one stands in."""
        return (self.memory or _USUAL_MEMORY) + _MEMORY_OF_VMM


def _load(pools: list[Map]) -> float:
    return float(sum(one["leased"] + one["waiting"] for one in pools) / (sum(one["max"] for one in pools) or 1))


def _serves(pool: Map | None) -> bool:
    return pool is not None and pool["state"] in ("ready", "asleep") and not pool.get("blocked")


class Node:
    def __init__(self, address: NodeAddress, client: AsyncClient) -> None:
        self.address, self.client = address, client
        self.stats: Map = {}
        self.error: SandpoolError | None = None
        self._learnt = -SHUNNED
        self._free_memory = 0

    def learn(self, outcome: Map | SandpoolError) -> None:
        self._learnt = time.monotonic()
        self.stats, self.error = ({}, outcome) if isinstance(outcome, SandpoolError) else (outcome, None)
        self._free_memory = self.stats.get("memory_free_bytes", 0)

    def stale(self) -> bool:
        return time.monotonic() - self._learnt > (SHUNNED if self.error else FRESH)

    def takes_work(self) -> bool:
        return bool(self.stats) and not self.stats.get("draining") and not self.stats.get("disk_full")

    def _pool(self, wanted: Wanted) -> Map | None:
        field, name = ("image", wanted.image) if wanted.image else ("template", wanted.template)
        return next((one for one in self.stats.get("pools", ()) if one.get(field) == name and not wanted.saved), None)

    def count_taken(self, wanted: Wanted) -> None:
        """So that a burst spreads before the next figures come."""
        if pool := self._pool(wanted):
            pool["warm"] -= 1
            pool["leased"] += 1
        self._free_memory -= wanted.charge

    def rank(self, wanted: Wanted, *, has_copy: bool) -> tuple[bool | float, ...]:
        """Lower is better."""
        pool = self._pool(wanted)
        if not self.takes_work():
            return (True, bool(self.error))
        is_small = bool(wanted.memory or wanted.image) and wanted.charge > self._free_memory
        if wanted.saved or wanted.image:
            load = _load(self.stats["pools"])
            is_full = load >= 1 or (pool is not None and (pool["waiting"] > 0 or _load([pool]) >= 1))
            return (False, is_small, is_full, not has_copy and not _serves(pool), load)
        if not pool:
            return (True, False)
        return (False, not _serves(pool), is_small, pool["warm"] <= 0, _load([pool]))

    def info(self) -> NodeInfo:
        state: Any = "failed" if self.error else "draining" if self.stats.get("draining") else "serving"
        error = str(self.error) if self.error else None
        return NodeInfo(self.address.name, self.address.url, state, error, self.stats.get("pools", []))

    def request(self, method: str, path: str) -> Any:
        """Blocks, on one of the gateway's routes for shared checkpoints."""
        at = self.address
        remedy = f"check that node {at.name} is up, and that `ca` is its authority"
        status, body = fetch(method, f"{at.url}/cluster/{path}", at.headers, at.tls, _LONGEST_TRANSFER, remedy)
        if status == 200 and isinstance(body, dict):
            return body
        if isinstance(body, dict) and "code" in body and "message" in body:
            raise error_from({"code": body["code"], "message": f"node {at.name}: {body['message']}"})
        raise Unavailable(f"{at} answers with status {status}; {remedy}")


async def ask_all(nodes: Iterable[Node], op: str, fields: Map, seconds: float) -> dict[Node, Map | SandpoolError]:
    """All at once, with threads too."""
    outcomes: dict[Node, Map | SandpoolError] = {}
    asked = {node: node.client._channel.open(op, fields) for node in nodes}
    deadline = time.monotonic() + seconds
    try:
        for node, (link, call) in asked.items():
            call.deadline = max(deadline, time.monotonic() + 0.01)  # a later node's answer may be there already
            try:
                outcomes[node] = await answer(link, call)
            except Timeout:
                outcomes[node] = Unavailable(f"{node.address} has not answered in {seconds:g} s; check that it is up")
            except SandpoolError as error:
                outcomes[node] = error
    finally:
        for node, (link, call) in asked.items():
            if node not in outcomes:
                link.drop(call)
    return outcomes


def answers_in(outcomes: dict[Node, Map | SandpoolError]) -> dict[Node, Map]:
    """If no node has answered, it raises the first one's error."""
    answers = {node: found for node, found in outcomes.items() if isinstance(found, dict)}
    if not answers and isinstance(error := next(iter(outcomes.values())), SandpoolError):
        raise error
    return answers


def survey_limit(nodes: list[Node]) -> float:
    """Seconds that a node has to answer a question that is put to many."""
    return max([_SHORTEST_SURVEY, *(node.client._channel.patience / 10 for node in nodes)])


async def survey(nodes: list[Node]) -> None:
    for node, outcome in (await ask_all(nodes, "stats", {}, survey_limit(nodes))).items():
        node.learn(outcome)


def shuffled(nodes: Iterable[Node], seed: str | None) -> list[Node]:
    """With a seed, every client finds the same order, and a node that comes or goes leaves the others in theirs."""
    if seed is not None:
        return sorted(nodes, key=lambda node: hashlib.sha256(os.fsencode(f"{node.address.name} '{seed}'")).digest())
    return sorted(nodes, key=lambda node: (bool(node.error) and not node.stale(), _dice.random()))


_dice = random.SystemRandom()
