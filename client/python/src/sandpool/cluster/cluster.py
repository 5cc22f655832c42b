"""Sandboxes from whichever node suits. It keeps no state that another client would need."""

from __future__ import annotations

import asyncio
import os
import re
import ssl
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any, Self, TypeVar, Unpack
from urllib.parse import quote

from .._urls import web_address
from ..client import AsyncClient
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
from ..options import HostPath, Terms
from ..results import SandboxInfo
from ..sandbox import AsyncSandbox
from ._carrier import NodeAddress
from .nodes import Node, NodeInfo, ask_all, shuffled
from .nomad import Nomad

T = TypeVar("T")
Directory = Mapping[str, str] | Callable[[], Mapping[str, str]]

_AT_ONCE = 8
_MOST_TRIED = 32
_LIST_LASTS = 5.0
_SURVEY = 2.0
_ANOTHER_MAY_DO = (
    *(Unavailable, ShuttingDown, Overloaded, QuotaExceeded, NoSpace),
    *(TemplateFailed, Incompatible, NotFound, PermissionDenied),
)


def _checked(saved: object) -> str:
    if not isinstance(saved, str) or not saved.startswith("saved-"):
        raise NotFound(f"{saved!r:.80} is not an id that `save` gives; other checkpoints work only on their own node")
    return saved


class AsyncCluster:
    """`nodes` maps names to gateways' addresses, or is a function that gives such a map. By default it is `Nomad()`.

    `key` is by default SANDPOOL_API_KEY. `ca`, or SANDPOOL_CA, is the file of the authority that signed the nodes'
    certificates. A node that answers nothing for `patience` seconds is given up.
    """

    _client_type = AsyncClient

    def __init__(
        self,
        nodes: Directory | None = None,
        *,
        key: str | None = None,
        ca: HostPath | None = None,
        patience: float = 20,
    ) -> None:
        self._key = (key or os.environ.get("SANDPOOL_API_KEY", "")).strip()
        if not re.fullmatch(r"[!-~]+", self._key):
            raise ValueError("give the key that `sandpool-gateway key add` printed, as `key` or in SANDPOOL_API_KEY")
        ca = ca or os.environ.get("SANDPOOL_CA") or None
        try:
            self._tls = ssl.create_default_context(cafile=ca)
        except OSError as error:
            raise ValueError(f"cannot use {ca} ({error}); `ca` is a file of PEM certificates") from None
        if not patience > 0:
            raise ValueError(f"patience is a number of seconds above 0, not {patience!r}")
        self._patience = patience
        self._directory = Nomad() if nodes is None else nodes
        #: One that has left the list is kept, as its sandboxes may live on.
        self._known: dict[str, Node] = {}
        self._listed: list[Node] = []
        self._listed_at = -_LIST_LASTS
        if isinstance(self._directory, Mapping):
            self._take(self._directory)
        elif not callable(self._directory):
            raise TypeError('`nodes` is a map such as {"a": "https://HOST:7070"}, or Nomad()')

    async def _offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    def _take(self, found: Mapping[str, str]) -> None:
        for name, url in found.items():
            if not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
                raise ValueError(f"{name!r} cannot name a node; use up to 64 letters, digits, dots, _ and -")
            url = web_address(url, f"node {name}").geturl().rstrip("/")
            if name not in self._known:
                address = NodeAddress(name, url, self._key, self._tls)
                self._known.setdefault(name, Node(address, self._client_type(address, patience=self._patience)))
            self._known[name].address.url = url
        self._listed = [self._known[name] for name in found]

    async def _list(self, *, afresh: bool = False) -> list[Node]:
        """While the directory is down or empty, its last list serves."""
        due = afresh or not self._listed or time.monotonic() - self._listed_at > _LIST_LASTS
        if due and not isinstance(self._directory, Mapping):
            self._listed_at = time.monotonic()
            try:
                if found := await self._offload(self._directory):
                    self._take(found)
            except (SandpoolError, OSError, ValueError):
                if not self._listed:
                    raise
        if not self._listed:
            raise Unavailable(f"there is no node in {self._directory}; start one, or check the job")
        return self._listed

    async def _node_of(self, sandbox: AsyncSandbox | str) -> tuple[Node, str]:
        own, _, name = (sandbox if isinstance(sandbox, str) else sandbox.id).partition("@")
        if not name:
            raise NotFound(f"{own!r} is not the id of a cluster's sandbox, which ends in @ and its node's name")
        await self._list(afresh=name not in self._known)
        if name not in self._known:
            raise Unavailable(
                f"node {name!r} is not in the cluster, so {own} cannot be used until it is back; acquire another, "
                "from a saved checkpoint if you have one"
            )
        return self._known[name], own

    async def _survey(self, nodes: list[Node]) -> None:
        for node, outcome in (await ask_all(nodes, "stats", {}, _SURVEY)).items():
            node.learn(outcome)

    async def _candidates(self, template: str | None, terms: Terms, besides: Node | None) -> AsyncGenerator[Node, None]:
        """Best first, within each few. So the cost of a choice does not grow with the cluster."""
        key, saved = terms.get("idempotency_key"), terms.get("checkpoint")
        nodes = shuffled((node for node in await self._list() if node is not besides), key)[:_MOST_TRIED]
        for start in range(0, len(nodes), _AT_ONCE):
            few = nodes[start : start + _AT_ONCE]
            await self._survey([node for node in few if node.stale()])
            holders = await self._holders(few, saved) if saved else []
            if key is None:
                few.sort(key=lambda node: node.rank(template, from_checkpoint=bool(saved), has_copy=node in holders))
            for node in few:
                yield node

    async def _holders(self, nodes: list[Node], saved: str) -> list[Node]:
        wanted = {"labels": {"sandpool.shared": saved}}
        lists = await ask_all([node for node in nodes if not node.error], "list_checkpoints", wanted, _SURVEY)
        return [node for node, found in lists.items() if isinstance(found, dict) and found["checkpoints"]]

    async def _on_best(
        self, work: Callable[[Node], Awaitable[T]], template: str | None, terms: Terms, besides: Node | None = None
    ) -> T:
        errors: list[SandpoolError] = []
        async with aclosing(self._candidates(template, terms, besides)) as candidates:
            async for node in candidates:
                try:
                    return await work(node)
                except SandpoolError as error:
                    if not isinstance(error, _ANOTHER_MAY_DO) and not (
                        isinstance(error, Timeout) and terms.get("wait") == 0
                    ):
                        raise
                    errors.append(error)
                    if isinstance(error, Unavailable | ShuttingDown):
                        node.learn(error)
        if not errors:
            raise Unavailable("the cluster has no other node; add one")
        causes = list(dict.fromkeys(map(str, errors)))[:3]
        raise error_from({"code": errors[0].code, "message": "no node could do it: " + " | ".join(causes)})

    async def _request(self, node: Node, method: str, *path: str) -> Any:
        return await self._offload(lambda: node.request(method, "/".join(quote(part, safe="") for part in path)))

    async def _fetch(self, node: Node, saved: str) -> str:
        return str((await self._request(node, "POST", "checkpoints", _checked(saved), "fetch"))["checkpoint"])

    async def _acquire(self, template: str | None, terms: Terms, besides: Node | None = None) -> AsyncSandbox:
        async def acquire(node: Node) -> AsyncSandbox:
            local = terms.copy()
            node.count_taken(template)
            if saved := terms.get("checkpoint"):
                local["checkpoint"] = await self._fetch(node, saved)
            return await AsyncSandbox(template, client=node.client, **local)

        return await self._on_best(acquire, template, terms, besides)

    async def sandbox(self, template: str | None = None, **terms: Unpack[Terms]) -> AsyncSandbox:
        """From a node that has one warm, if any has. `checkpoint` is an id from `save`."""
        if terms.get("checkpoint") is not None:
            _checked(terms["checkpoint"])
        return await self._acquire(template, terms)

    async def attach(self, id: str) -> AsyncSandbox:
        """One of yours that exists. Its id says where."""
        return await AsyncSandbox.attach(id, client=(await self._node_of(id))[0].client)

    async def client(self, node: str) -> AsyncClient:
        """For what belongs to one node, such as building a template there."""
        return (await self._node_of(f"what it has@{node or '?'}"))[0].client

    async def nodes(self) -> list[NodeInfo]:
        await self._survey(nodes := await self._list(afresh=True))
        return [node.info() for node in nodes]

    async def sandboxes(self, labels: Mapping[str, str] | None = None) -> list[SandboxInfo]:
        """Yours on the nodes that answer."""
        lists = await ask_all(await self._list(), "list", {"labels": dict(labels or {})}, self._patience)
        answers = {node: found for node, found in lists.items() if isinstance(found, dict)}
        for error in () if answers else lists.values():
            if isinstance(error, SandpoolError):
                raise error
        return [
            SandboxInfo.of(one | {"sandbox": node.client._channel.full_id(one["sandbox"])})
            for node, found in answers.items()
            for one in found["sandboxes"]
        ]

    async def save(self, sandbox: AsyncSandbox | str) -> str:
        """Takes a checkpoint into the shared store, and gives an id that works on every node until it is deleted."""
        node, own = await self._node_of(sandbox)
        return str((await self._request(node, "POST", "sandboxes", own, "save"))["checkpoint"])

    async def restore(self, sandbox: AsyncSandbox | str, saved: str, *, from_disk: bool = False) -> None:
        """Rolls it back, wherever that was saved."""
        node, own = await self._node_of(sandbox)
        await node.client.call("restore", sandbox=own, checkpoint=await self._fetch(node, saved), from_disk=from_disk)

    async def saved(self) -> list[str]:
        """Yours in the shared store, oldest first."""
        found = await self._on_best(lambda node: self._request(node, "GET", "checkpoints"), None, {})
        return list(found["checkpoints"])

    async def delete(self, saved: str) -> None:
        """From the shared store, and from the nodes that answer. Sandboxes that came from it go on."""
        _checked(saved)
        await self._on_best(lambda node: self._request(node, "DELETE", "checkpoints", saved), None, {})
        for node in await self._holders(await self._list(), saved):
            await self._request(node, "DELETE", "checkpoints", saved)

    async def _forget(self, saved: str) -> None:
        with suppress(SandpoolError):  # `saved` still lists it
            await self.delete(saved)

    async def move(self, sandbox: AsyncSandbox | str) -> AsyncSandbox:
        """Goes on with it on another node, under a new id. Nothing else should use it meanwhile."""
        node, own = await self._node_of(sandbox)
        old = await AsyncSandbox.attach(own, client=node.client)
        saved, new = await self.save(old), None
        try:
            was = await old.info()
            terms = Terms(checkpoint=saved, labels=was.labels, detached=was.detached, ttl=max(was.ttl_ms, 1) / 1000)
            new = await self._acquire(None, terms, besides=node)
            if was.state == "paused":
                await new.pause()
        except SandpoolError as error:
            if new:
                with suppress(SandpoolError):
                    await new.release()
            try:
                await old.info()
            except SandpoolError:
                message = f"{error}. The sandbox has gone meanwhile, but is saved as {saved}"
                raise error_from({"code": error.code, "message": message}) from None
            await self._forget(saved)
            raise
        await self._forget(saved)
        with suppress(Unavailable):
            await old.release()
        return new

    def close(self) -> None:
        """Ends the sandboxes that it acquired and did not detach."""
        for node in self._known.copy().values():
            node.client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        self.close()
