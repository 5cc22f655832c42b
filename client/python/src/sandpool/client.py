"""A connection to the daemon, and what is not about one sandbox."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, Self, Unpack

from ._builds import build
from ._channel import Channel
from ._copying import save
from ._folders import archive_of
from ._holdings import Holdings
from ._leases import id_of, run_once
from ._link import Endpoint, Link, Remote
from ._loop_link import LoopLink
from .options import Command, Data, HostPath, OneShot, OnText, Recipe, Step, command_fields, fields_of, secret_fields
from .results import Checkpoint, Result, SandboxInfo, Secret, Volume
from .streams import AsyncStream, pour


class AsyncClient:
    """It connects at its first request, and again after the daemon has been away.

    `socket` is by default SANDPOOL_SOCKET, or else where the daemon listens by default. If none listens at that last
    place, one is started. Only a proxy's uid may give a `tenant`. A daemon that answers nothing for `patience` seconds,
    not even a ping, is given up.
    """

    _link_type: Callable[[Endpoint, str | None, float, Holdings], Link] = LoopLink

    def __init__(
        self, socket: HostPath | Remote | None = None, *, tenant: str | None = None, patience: float = 60
    ) -> None:
        if not patience > 0:
            raise ValueError(f"patience is a number of seconds above 0, not {patience!r}")
        endpoint = socket if socket is None or isinstance(socket, Remote) else os.fspath(socket)
        self._channel = Channel(type(self)._link_type, endpoint, tenant, patience)

    async def call(self, op: str, /, **fields: object) -> dict[str, Any]:
        """Any op that has no streams, with the protocol's own fields and result."""
        return await self._channel.call(op, fields)

    async def ping(self) -> dict[str, Any]:
        return await self._channel.call("ping", {})

    async def stats(self) -> dict[str, Any]:
        """The protocol's result, whose `pools` are the templates that you can use."""
        return await self._channel.call("stats", {})

    async def drain(self, *, undo: bool = False) -> int:
        """For the daemon's operator: it hands out no more sandboxes. Gives how many it still has."""
        return int((await self._channel.call("drain", {"undo": undo}))["sandboxes"])

    async def run(
        self, command: Command, template: str | None = None, *, stdin: Data | None = None, **options: Unpack[OneShot]
    ) -> Result:
        """Runs one command in a fresh sandbox and destroys that, in one round trip."""
        return Result.of(await run_once(self._channel, template, options, command_fields(command), stdin))

    async def sandboxes(self, labels: Mapping[str, str] | None = None) -> list[SandboxInfo]:
        """Yours that have all these labels, oldest first."""
        result = await self._channel.call("list", fields_of({"labels": labels}))
        return [SandboxInfo.of(one | {"sandbox": self._channel.full_id(one["sandbox"])}) for one in result["sandboxes"]]

    async def checkpoints(
        self, labels: Mapping[str, str] | None = None, *, sandbox: str | None = None
    ) -> list[Checkpoint]:
        """Yours that have all these labels, oldest first."""
        fields = fields_of({"labels": labels, "sandbox": sandbox})
        found: list[Checkpoint] = []
        while True:
            page = await self._channel.call("list_checkpoints", fields)
            found += map(Checkpoint.of, page["checkpoints"])
            if not page["more"]:
                return found
            fields["created_after_ms"] = found[-1].created_ms

    async def label_checkpoint(
        self, checkpoint: Checkpoint | str, labels: Mapping[str, str] | None = None, *, remove: Sequence[str] = ()
    ) -> None:
        """Adds or replaces these, and leaves the rest."""
        fields = fields_of({"checkpoint": id_of(checkpoint), "labels": labels, "remove": remove})
        await self._channel.call("label_checkpoint", fields)

    async def delete_checkpoint(self, checkpoint: Checkpoint | str) -> None:
        await self._channel.call("delete_checkpoint", {"checkpoint": id_of(checkpoint)})

    async def export_checkpoint(self, checkpoint: Checkpoint | str, file: HostPath) -> int:
        """Writes it to a file that only you can read, and gives the size."""
        with closing(self._channel.apart()) as channel:
            stream = AsyncStream(channel, "export_checkpoint", {"checkpoint": id_of(checkpoint)}, dict)
            return await save(stream, file, 0o600)

    async def import_checkpoint(
        self,
        file: HostPath,
        *,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        for_tenant: str | None = None,
    ) -> Checkpoint:
        fields = fields_of({"name": name, "labels": labels, "for_tenant": for_tenant})
        with open(file, "rb") as source:
            return Checkpoint.of(await pour(self._channel, "import_checkpoint", fields, source))

    async def promote(
        self, checkpoint: Checkpoint | str, template: str, *, warm: int | None = None, max: int | None = None
    ) -> dict[str, Any]:
        """Makes a checkpoint a template, with a warm pool of its own."""
        fields = {"checkpoint": id_of(checkpoint), "template": template, "warm": warm, "max": max}
        return await self._channel.call("promote", fields)

    async def build_template(
        self,
        name: str,
        steps: Sequence[Step] = (),
        *,
        layers: Sequence[HostPath] | None = None,
        on_output: OnText | None = None,
        **recipe: Unpack[Recipe],
    ) -> dict[str, Any]:
        """Builds on sandpool's Debian, a `dockerfile`, an `image`, or `layers`: tar archives, lowest first."""
        with closing(self._channel.apart()) as channel:
            return await build(channel, name, layers, steps, recipe, on_output)

    async def delete_template(self, name: str) -> None:
        await self._channel.call("delete_template", {"template": name})

    async def create_volume(self, name: str, folder: HostPath | None = None, *, size: int | None = None) -> Volume:
        """It starts empty, or as a copy of your `folder`. `size` is the most bytes that it can hold."""
        fields = fields_of({"volume": name, "size": size})
        if folder is None:
            return Volume.of(await self._channel.call("create_volume", fields))
        return Volume.of(await pour(self._channel, "create_volume", fields, archive_of(folder)))

    async def volumes(self) -> list[Volume]:
        return [Volume.of(one) for one in (await self._channel.call("list_volumes", {}))["volumes"]]

    async def delete_volume(self, name: str) -> None:
        await self._channel.call("delete_volume", {"volume": name})

    async def add_secret(
        self,
        name: str,
        value: str,
        hosts: Sequence[str] = (),
        *,
        for_headers: bool = False,
        labels: Mapping[str, str] | None = None,
    ) -> Secret:
        """A key that sandboxes can send to those hosts, but not read. For a change, the hosts may be left out.

        One that is `for_headers` has no hosts, and goes wherever a sandbox's `headers` put it.
        """
        fields = secret_fields(name, value, hosts, for_headers, labels)
        return Secret.of(await self._channel.call("add_secret", fields))

    async def secrets(self) -> list[Secret]:
        return [Secret.of(one) for one in (await self._channel.call("list_secrets", {}))["secrets"]]

    async def delete_secret(self, name: str) -> None:
        await self._channel.call("delete_secret", {"secret": name})

    def close(self) -> None:
        """Cancels its requests, and ends the sandboxes that it acquired and did not detach."""
        self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        self.close()


_of_loop: dict[asyncio.AbstractEventLoop, AsyncClient] = {}


def shared_client() -> AsyncClient:
    """The running loop's, for sandboxes that are given none."""
    loop = asyncio.get_running_loop()
    if loop not in _of_loop:
        for old in _of_loop.copy():
            if old.is_closed() and (client := _of_loop.pop(old, None)):
                client.close()
        _of_loop[loop] = AsyncClient()
    return _of_loop[loop]
