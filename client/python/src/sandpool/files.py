"""A sandbox's files. Each method acts as `user`, and a relative path starts where a command would."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self, Unpack

from ._channel import Channel
from ._copying import download_folder, save, upload_folder
from ._core import Map
from ._input import PIECE, whole
from .errors import NotFound, SandpoolError, TooLarge
from .options import Actor, Data, GuestPath, HostPath, fields_of
from .results import Change, Entry
from .streams import AsyncStream, pour, streamed

LARGEST_READ = 256 << 20
MOST_ENTRIES = 1_000_000


async def gather(stream: AsyncStream[Any], limit: int, remedy: str) -> bytes:
    """The guest decides how much comes, so memory needs a bound."""
    data = bytearray()
    async with stream:
        while piece := await stream.read():
            data += piece
            if len(data) > limit:
                raise TooLarge(f"that is more than {limit} bytes; {remedy}")
    return bytes(data)


class AsyncWatch:
    """Changes in a folder, from when the watch began."""

    def __init__(self, channel: Channel, sandbox: str, watch: str) -> None:
        self._channel = channel
        self._which = {"sandbox": sandbox, "watch": watch}
        self._next: int | None = None
        self.id = watch

    async def changes(self, wait: float | None = None) -> list[Change]:
        """Waits for some, or gives none after `wait`. A call that is cancelled loses none."""
        result = await self._channel.call("changes", self._which | fields_of({"wait": wait, "from": self._next}))
        self._next = result["next"]
        return [Change.parse(change) for change in result["changes"]]

    async def close(self) -> None:
        with suppress(NotFound):
            await self._channel.call("unwatch", self._which)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self.close()


class AsyncFiles:
    def __init__(self, channel: Channel, sandbox: str) -> None:
        self._channel = channel
        self._sandbox = sandbox

    def _fields(self, path: GuestPath, actor: Mapping[str, object], **more: object) -> Map:
        return fields_of({"sandbox": self._sandbox, "path": path, **actor, **more})

    async def write(
        self,
        path: GuestPath,
        data: Data,
        *,
        mode: int | None = None,
        attributes: Mapping[str, str] | None = None,
        **actor: Unpack[Actor],
    ) -> int:
        """Makes missing folders, and gives the size. If it fails, any old file is whole."""
        fields = self._fields(path, actor, mode=mode, attributes=attributes)
        short = whole(data)
        if short is not None and len(short) <= PIECE:
            result = await self._channel.call("write_file", fields | {"data": short})
        else:
            result = await pour(self._channel, "write_file", fields, short or data)
        return int(result["size"])

    def stream(
        self, path: GuestPath, *, offset: int | None = None, length: int | None = None, **actor: Unpack[Actor]
    ) -> AsyncStream[int]:
        """A file of any size, in chunks. The result is the count of bytes."""
        fields = streamed(self._fields(path, actor, offset=offset, length=length))
        return AsyncStream(self._channel, "read_file", fields, lambda result: int(result["size"]))

    async def read(
        self, path: GuestPath, *, offset: int | None = None, length: int | None = None, **actor: Unpack[Actor]
    ) -> bytes:
        """Up to 256 MiB, unless `length` asks for more."""
        stream = self.stream(path, offset=offset, length=length, **actor)
        return await gather(stream, length or LARGEST_READ, "use `stream` or `download`")

    async def read_text(self, path: GuestPath, **actor: Unpack[Actor]) -> str:
        return (await self.read(path, **actor)).decode(errors="replace")

    async def upload(self, source: HostPath, path: GuestPath, **actor: Unpack[Actor]) -> int:
        """Copies a file of this host in, with its `rwx` bits, or what a folder has. Gives the count of bytes."""
        if os.path.isdir(source):
            return await upload_folder(self, source, os.fspath(path), actor)
        with open(source, "rb") as file:
            return await self.write(path, file, mode=os.fstat(file.fileno()).st_mode & 0o777, **actor)

    async def download(self, path: GuestPath, destination: HostPath, **actor: Unpack[Actor]) -> int:
        """Copies a file out to this host, or what a folder has. Gives the count of bytes."""
        if (await self.stat(path, **actor)).type == "dir":
            return await download_folder(self, os.fspath(path), destination, actor)
        return await save(self.stream(path, **actor), destination)

    async def stat(self, path: GuestPath, *, follow: bool = True, **actor: Unpack[Actor]) -> Entry:
        return Entry.parse(await self._channel.call("stat", self._fields(path, actor, follow=follow)))

    async def exists(self, path: GuestPath, **actor: Unpack[Actor]) -> bool:
        try:
            await self.stat(path, **actor)
        except SandpoolError as error:
            if error.errno not in ("ENOENT", "ENOTDIR"):
                raise
            return False
        return True

    async def list_dir(
        self, path: GuestPath = ".", *, limit: int = MOST_ENTRIES, **actor: Unpack[Actor]
    ) -> list[Entry]:
        """Sorted by name, with links as links. Raises `TooLarge` beyond `limit`."""
        entries: list[Entry] = []
        while True:
            last = entries[-1].name if entries else None
            page = await self._channel.call("list_dir", self._fields(path, actor, start_after=last))
            entries += map(Entry.parse, page["entries"])
            if len(entries) > limit:
                raise TooLarge(f"the folder {os.fspath(path)!r} has more than {limit} entries; list it with a command")
            if not page["more"] or not page["entries"]:
                return entries

    async def mkdir(
        self, path: GuestPath, *, mode: int | None = None, parents: bool = True, **actor: Unpack[Actor]
    ) -> None:
        await self._channel.call("mkdir", self._fields(path, actor, mode=mode, parents=parents))

    async def move(self, path: GuestPath, to: GuestPath, **actor: Unpack[Actor]) -> None:
        await self._channel.call("move", self._fields(path, actor, to=to))

    async def remove(self, path: GuestPath, *, recursive: bool = False, **actor: Unpack[Actor]) -> None:
        await self._channel.call("remove", self._fields(path, actor, recursive=recursive))

    async def symlink(self, path: GuestPath, target: GuestPath, **actor: Unpack[Actor]) -> None:
        await self._channel.call("symlink", self._fields(path, actor, target=target))

    async def watch(self, path: GuestPath, *, recursive: bool = False, **actor: Unpack[Actor]) -> AsyncWatch:
        result = await self._channel.call("watch", self._fields(path, actor, recursive=recursive))
        watch = AsyncWatch(self._channel, self._sandbox, result["watch"])
        watch._next = 0
        return watch
