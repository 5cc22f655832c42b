"""Sandboxes from whichever node suits. It keeps no state that another client would need."""

from __future__ import annotations

import asyncio
import os
import re
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, TypeVar, Unpack
from urllib.parse import quote

from .._urls import web_address
from ..client import AsyncClient
from ..errors import Conflict, NotFound, SandpoolError, ShuttingDown, Unavailable, error_from
from ..options import HostPath, Terms, mounts_of, secret_fields
from ..results import SandboxInfo, Secret
from ..sandbox import AsyncSandbox
from ._carrier import NodeAddress
from .nodes import Node, NodeInfo, answers_in, ask_all, survey
from .nomad import Nomad
from .placement import KEY_LABEL, SOURCE_LABEL, key_label, on_best, wanted_by, with_copy, with_key
from .secrets import add_secret, delete_secret, list_secrets
from .volumes import NodeVolume, home_for_new, home_of, volume_on, volumes_by_node

T = TypeVar("T")
Directory = Mapping[str, str] | Callable[[], Mapping[str, str]]

_LIST_LASTS = 5.0


def _checked(saved: object) -> str:
    if not isinstance(saved, str) or not saved.startswith("saved-"):
        raise NotFound(f"{saved!r:.80} is not an id that `save` gives; other checkpoints work only on their own node")
    return saved


def _from_copy(terms: Terms, saved: str, copy: str) -> Terms:
    local = terms.copy()
    local["checkpoint"] = copy
    if terms.get("idempotency_key") is not None:
        local["labels"] = {**(terms.get("labels") or {}), SOURCE_LABEL: f"{saved} {copy}"}
    return local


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

    async def _named(self, name: str) -> Node:
        await self._list(afresh=name not in self._known)
        if name not in self._known:
            raise Unavailable(
                f"node {name!r} is not in the cluster, so what it has cannot be used until it is back; acquire "
                "another sandbox, from a saved checkpoint if you have one"
            )
        return self._known[name]

    async def _node_of(self, sandbox: AsyncSandbox | str) -> tuple[Node, str]:
        own, _, name = (sandbox if isinstance(sandbox, str) else sandbox.id).partition("@")
        if not name:
            raise NotFound(f"{own!r} is not the id of a cluster's sandbox, which ends in @ and its node's name")
        return await self._named(name), own

    async def _request(self, node: Node, method: str, *path: str) -> Any:
        return await self._offload(lambda: node.request(method, "/".join(quote(part, safe="") for part in path)))

    async def _request_any(self, method: str, *path: str) -> Any:
        return await on_best(await self._list(), lambda node: self._request(node, method, *path), None, {})

    async def _fetch(self, node: Node, saved: str) -> str:
        return str((await self._request(node, "POST", "checkpoints", _checked(saved), "fetch"))["checkpoint"])

    async def _acquire(self, template: str | None, terms: Terms, besides: Node | None = None) -> AsyncSandbox:
        saved, key = terms.get("checkpoint"), terms.get("idempotency_key")
        volumes = [str(mount["volume"]) for mount in mounts_of(terms.get("volumes") or ())]
        nodes = [node for node in await self._list() if node is not besides]
        terms = terms.copy()
        if key is not None:
            terms["labels"] = {**(terms.get("labels") or {}), **key_label(key)}
        holder = None if key is None else await with_key(nodes, key)
        if holder and saved and (source := holder[1]["labels"].get(SOURCE_LABEL, "")).startswith(f"{saved} "):
            same = _from_copy(terms, saved, source.partition(" ")[2])
            if same.get("secrets") is None:
                same["secrets"] = holder[1].get("secrets") or None
            with suppress(ShuttingDown, NotFound):  # it has ended meanwhile
                return await AsyncSandbox(template, client=holder[0].client, **same)
        if saved and None in (terms.get("secrets"), terms.get("volumes")):
            had = await self._request_any("GET", "checkpoints", saved)
            if terms.get("secrets") is None and had["secrets"]:  # a node's import drops them
                terms["secrets"] = had["secrets"]
            if terms.get("volumes") is None:
                volumes = had["volumes"]

        async def acquire(node: Node) -> AsyncSandbox:
            node.count_taken(wanted_by(template, terms))
            local = _from_copy(terms, saved, await self._fetch(node, saved)) if saved else terms
            return await AsyncSandbox(template, client=node.client, **local)

        if volumes:
            return await acquire(await home_of(nodes, volumes))
        if holder:
            with suppress(ShuttingDown):  # a draining node refuses a key only if its sandbox has ended
                return await acquire(holder[0])
        return await on_best(nodes, acquire, template, terms)

    async def sandbox(self, template: str | None = None, **terms: Unpack[Terms]) -> AsyncSandbox:
        """From the node of its volumes, or else one that has it warm, if any has. `checkpoint` is an id from `save`."""
        if terms.get("checkpoint") is not None:
            _checked(terms["checkpoint"])
        return await self._acquire(template, terms)

    async def attach(self, id: str) -> AsyncSandbox:
        """One of yours that exists. Its id says where."""
        return await AsyncSandbox.attach(id, client=(await self._node_of(id))[0].client)

    async def client(self, node: str) -> AsyncClient:
        """For what belongs to one node, such as building a template there."""
        return (await self._named(node)).client

    async def nodes(self) -> list[NodeInfo]:
        await survey(nodes := await self._list(afresh=True))
        return [node.info() for node in nodes]

    async def sandboxes(self, labels: Mapping[str, str] | None = None) -> list[SandboxInfo]:
        """Yours on the nodes that answer."""
        lists = await ask_all(await self._list(), "list", {"labels": dict(labels or {})}, self._patience)
        return [
            SandboxInfo.of(one | {"sandbox": node.client._channel.full_id(one["sandbox"])})
            for node, found in answers_in(lists).items()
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
        return list((await self._request_any("GET", "checkpoints"))["checkpoints"])

    async def delete(self, saved: str) -> None:
        """From the shared store, and from the nodes that answer. Sandboxes that came from it go on."""
        await self._request_any("DELETE", "checkpoints", _checked(saved))
        for node in await with_copy(await self._list(), saved):
            await self._request(node, "DELETE", "checkpoints", saved)

    async def _forget(self, saved: str) -> None:
        with suppress(SandpoolError):  # `saved` still lists it
            await self.delete(saved)

    async def move(self, sandbox: AsyncSandbox | str) -> AsyncSandbox:
        """Goes on with it on another node, under a new id. Nothing else should use it meanwhile."""
        node, own = await self._node_of(sandbox)
        old = await AsyncSandbox.attach(own, client=node.client)
        if (await old.info()).volumes:
            raise Conflict(
                f"{old.id} has a volume, which cannot leave its node; save it, and start from that with `volumes=[]`"
            )
        saved, new = await self.save(old), None
        try:
            was = await old.info()
            labels = {name: value for name, value in was.labels.items() if name not in (KEY_LABEL, SOURCE_LABEL)}
            terms = Terms(checkpoint=saved, labels=labels, detached=was.detached, ttl=max(was.ttl_ms, 1) / 1000)
            terms["headers"] = was.headers or None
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

    async def create_volume(
        self, name: str, folder: HostPath | None = None, *, size: int | None = None, node: str | None = None
    ) -> NodeVolume:
        """It lives on that node, or on one that its name picks. Sandboxes that have it run there."""
        home = await home_for_new(await self._list(), name, None if node is None else await self._named(node))
        return volume_on(home, await home.client.create_volume(name, folder, size=size))

    async def volumes(self) -> list[NodeVolume]:
        """Yours on the nodes that answer."""
        return [one for some in (await volumes_by_node(await self._list(), self._patience)).values() for one in some]

    async def delete_volume(self, name: str) -> None:
        await (await home_of(await self._list(), [name])).client.delete_volume(name)

    async def add_secret(
        self,
        name: str,
        value: str,
        hosts: Sequence[str] = (),
        *,
        for_headers: bool = False,
        labels: Mapping[str, str] | None = None,
    ) -> Secret:
        """On every node. If some fail, the error names them. For a change, the hosts may be left out."""
        fields = secret_fields(name, value, hosts, for_headers, labels)
        return await add_secret(await self._list(afresh=True), fields, self._patience)

    async def secrets(self) -> list[Secret]:
        """Yours on the nodes that answer, each as it was last changed."""
        return await list_secrets(await self._list(), self._patience)

    async def delete_secret(self, name: str) -> None:
        """From every node. If some fail, the error names them."""
        await delete_secret(await self._list(afresh=True), name, self._patience)

    def close(self) -> None:
        """Ends the sandboxes that it acquired and did not detach."""
        for node in self._known.copy().values():
            node.client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        self.close()
