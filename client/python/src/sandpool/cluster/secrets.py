"""Each node keeps its own copy of a secret, so the client tells them all."""

from __future__ import annotations

from .._core import Map
from ..errors import NotFound, SandpoolError, error_from
from ..results import Secret
from .nodes import Node, answers_in, ask_all


async def _change(nodes: list[Node], op: str, fields: Map, seconds: float) -> Map:
    outcomes = await ask_all(nodes, op, fields, seconds)
    # A node that never had the secret is as a deletion wants it.
    failures = {
        node.address.name: error
        for node, error in outcomes.items()
        if isinstance(error, SandpoolError) and not isinstance(error, NotFound)
    }
    if 0 < len(failures) < len(nodes):
        cause, where = next(iter(failures.values())), ", ".join(failures)
        message = f"{fields['secret']} may be unchanged on {where}; repeat the call when this is mended: {cause}"
        raise error_from({"code": cause.code, "message": message})
    return next(iter(answers_in(outcomes).values()))


async def list_secrets(nodes: list[Node], seconds: float) -> list[Secret]:
    answers = answers_in(await ask_all(nodes, "list_secrets", {}, seconds))
    copies = [Secret.of(one) for found in answers.values() for one in found["secrets"]]
    return list({one.name: one for one in sorted(copies, key=lambda one: (one.name, one.changed_ms))}.values())


async def add_secret(nodes: list[Node], fields: Map, seconds: float) -> Secret:
    if not fields["hosts"] and not fields["for_headers"]:  # a node that is new does not know where it may go
        for known in await list_secrets(nodes, seconds):
            if known.name == fields["secret"]:
                fields = fields | {"hosts": known.hosts, "for_headers": not known.hosts}
    return Secret.of(await _change(nodes, "add_secret", fields, seconds))


async def delete_secret(nodes: list[Node], name: str, seconds: float) -> None:
    await _change(nodes, "delete_secret", {"secret": name}, seconds)
