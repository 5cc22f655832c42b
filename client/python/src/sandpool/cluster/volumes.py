"""A volume lives on one node. Only that node knows, so the client asks them all."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ..errors import Conflict, NotFound, Unavailable
from ..results import Volume
from .nodes import Node, answers_in, ask_all, shuffled, survey, survey_limit


@dataclass(frozen=True, kw_only=True)
class NodeVolume(Volume):
    #: The name of the node on which it lives.
    node: str


def volume_on(node: Node, volume: Volume) -> NodeVolume:
    writer = volume.writer and node.client._channel.full_id(volume.writer)
    return NodeVolume.parse(vars(volume), writer=writer, node=node.address.name)


def _names(nodes: Iterable[Node]) -> str:
    return ", ".join(sorted(node.address.name for node in nodes))


async def volumes_by_node(nodes: list[Node], seconds: float) -> dict[Node, list[NodeVolume]]:
    """Of the nodes that answer."""
    answers = answers_in(await ask_all(nodes, "list_volumes", {}, seconds))
    return {node: [volume_on(node, Volume.of(one)) for one in found["volumes"]] for node, found in answers.items()}


def _holders(found: dict[Node, list[NodeVolume]], name: str) -> list[Node]:
    return [node for node, volumes in found.items() if any(one.name == name for one in volumes)]


async def home_of(nodes: list[Node], names: list[str]) -> Node:
    """The one node that has all these volumes."""
    found = await volumes_by_node(nodes, survey_limit(nodes))
    homes: dict[str, Node] = {}
    for name in names:
        holders = _holders(found, name)
        if len(holders) > 1:
            raise Conflict(
                f"the nodes {_names(holders)} each have a volume {name!r}; delete all but one, through `client(NODE)`"
            )
        if not holders and (silent := set(nodes) - set(found)):
            raise Unavailable(f"no node that answers has a volume {name!r}; try again when {_names(silent)} is back")
        if not holders:
            raise NotFound(f"no node in the cluster has a volume {name!r} of yours; `volumes()` lists them")
        homes[name] = holders[0]
    if len(set(homes.values())) > 1:
        places = ", ".join(f"{name!r} is on {node.address.name}" for name, node in homes.items())
        raise Conflict(f"a sandbox's volumes must be on one node, but {places}; create them with the same `node`")
    return homes[names[0]]


async def home_for_new(nodes: list[Node], name: str, chosen: Node | None) -> Node:
    found = await volumes_by_node(nodes, survey_limit(nodes))
    if holders := _holders(found, name):
        raise Conflict(f"you have a volume {name!r} on node {_names(holders)}; delete it, or choose another name")
    if chosen:
        return chosen
    if silent := set(nodes) - set(found):
        raise Unavailable(f"{_names(silent)} does not answer, and may have a volume {name!r}; wait, or give `node`")
    await survey(nodes)
    # By its name, so that two callers who create it at once meet on one node, which refuses the second.
    return min(shuffled(nodes, name), key=lambda node: not node.takes_work())
