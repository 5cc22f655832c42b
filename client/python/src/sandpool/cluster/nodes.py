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
_LONGEST_TRANSFER = 600


@dataclass(frozen=True)
class NodeInfo:
    name: str
    url: str
    state: Literal["serving", "draining", "failed"]
    #: Why it has failed.
    error: str | None
    #: As in `stats`.
    pools: list[dict[str, Any]]


class Node:
    def __init__(self, address: NodeAddress, client: AsyncClient) -> None:
        self.address, self.client = address, client
        self.stats: Map = {}
        self.error: SandpoolError | None = None
        self._learnt = -SHUNNED

    def learn(self, outcome: Map | SandpoolError) -> None:
        self._learnt = time.monotonic()
        self.stats, self.error = ({}, outcome) if isinstance(outcome, SandpoolError) else (outcome, None)

    def stale(self) -> bool:
        return time.monotonic() - self._learnt > (SHUNNED if self.error else FRESH)

    def _pool(self, template: str | None) -> Map | None:
        return next((one for one in self.stats.get("pools", ()) if one["template"] == (template or "default")), None)

    def count_taken(self, template: str | None) -> None:
        """So that a burst spreads before the next figures come."""
        if pool := self._pool(template):
            pool["warm"] -= 1
            pool["leased"] += 1

    def rank(self, template: str | None, *, from_checkpoint: bool, has_copy: bool) -> tuple[bool | float, ...]:
        """Lower is better."""
        pools = self.stats.get("pools", ()) if from_checkpoint else list(filter(None, [self._pool(template)]))
        if not pools or self.stats.get("draining") or self.stats.get("disk_full"):
            return (True, bool(self.error))
        load = sum(one["leased"] + one["waiting"] for one in pools) / sum(one["max"] for one in pools)
        if from_checkpoint:
            return (False, load >= 1, not has_copy, load)
        return (
            False,
            pools[0]["state"] not in ("ready", "asleep") or bool(pools[0].get("blocked")),
            pools[0]["warm"] <= 0,
            load,
        )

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


def shuffled(nodes: Iterable[Node], seed: str | None) -> list[Node]:
    """With a seed, every client finds the same order, and a node that comes or goes leaves the others in theirs."""
    if seed is not None:
        return sorted(nodes, key=lambda node: hashlib.sha256(os.fsencode(f"{node.address.name} '{seed}'")).digest())
    return sorted(nodes, key=lambda node: (bool(node.error) and not node.stale(), _dice.random()))


_dice = random.SystemRandom()
