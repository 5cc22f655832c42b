"""E2B's volumes. The host never reads one, so a call for its files goes through a sandbox that has it."""

from __future__ import annotations

import asyncio
import posixpath
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from ... import AsyncFiles, AsyncSandbox, Entry, NotFound, Volume
from ...options import Actor, Terms
from ..answers import Map, Refusal, Streamed
from ..state import Caller, Tenant
from .filesystem import walk
from .labels import WORKER
from .listing import timestamp
from .privileges import create_for
from .starting import acquire
from .unserved import Fields

router = APIRouter(tags=["E2B"])

LONGEST_WAIT = 30
# With no E2B_VOLUME_API_URL, the SDK would otherwise send the volume's token to E2B's domain.
_DOMAIN = "set-e2b-volume-api-url.invalid"
_AS_ROOT: Actor = {"user": "root", "cwd": "/"}
_TYPES = {"file": "file", "dir": "directory", "symlink": "symlink"}


class NewVolume(Fields):
    name: str


class Rights(Fields):
    uid: int | None = Field(default=None, ge=0, lt=2**32 - 1)
    gid: int | None = Field(default=None, ge=0, lt=2**32 - 1)
    mode: int | None = Field(default=None, ge=0, le=0o7777)


class NewEntry(Rights):
    path: str
    force: bool = False


@dataclass(frozen=True)
class Mounted:
    box: AsyncSandbox
    top: str
    #: It is the one that runs the sandbox's commands.
    user: str

    @property
    def files(self) -> AsyncFiles:
        return self.box.files

    async def at(self, path: str, *, may_be_link: bool = False) -> str:
        """A link could lead out of the volume, to the files of the sandbox that has it."""
        parts = [part for part in posixpath.normpath("/" + path).split("/") if part]
        with suppress(NotFound):
            for count in range(1, len(parts) + (not may_be_link)):
                entry = await self.files.stat(posixpath.join(self.top, *parts[:count]), follow=False, **_AS_ROOT)
                if entry.type == "symlink":
                    raise Refusal(400, f"{entry.name!r} is a link, which this API does not follow; name its target")
        return posixpath.join(self.top, *parts)

    def described(self, path: str, entry: Entry) -> Map:
        times = {"atime": entry.atime_ms, "mtime": entry.mtime_ms, "ctime": entry.ctime_ms}
        return (
            {"name": entry.name, "type": _TYPES.get(entry.type, "unknown"), "path": path.removeprefix(self.top) or "/"}
            | {"size": entry.size, "mode": entry.mode, "uid": entry.uid, "gid": entry.gid}
            | {name: timestamp((time or entry.mtime_ms) / 1000) for name, time in times.items()}
            | ({} if entry.target is None else {"target": entry.target})
        )

    async def describe(self, path: str) -> Map:
        return self.described(path, await self.files.stat(path, follow=False, **_AS_ROOT))

    async def settle(self, path: str, rights: Rights) -> Map:
        """Sets what is given, and puts all changes on the disk."""
        owner = f"{'' if rights.uid is None else rights.uid}{'' if rights.gid is None else f':{rights.gid}'}"
        mode = "" if rights.mode is None else f"{rights.mode:05o}"
        script = '[ -z "$1" ] || chown -h "$1" "$3"; [ -z "$2" ] || chmod "$2" "$3"; sync'
        if not (done := await self.box.run(["/bin/sh", "-ec", script, "sh", owner, mode, path], **_AS_ROOT)).ok:
            raise Refusal(500, f"cannot set the owner and the mode: {done.stderr[-500:].strip()}")
        return await self.describe(path)


def _id_of(volume: Volume) -> str:
    """A new volume of the same name has another, so an old token does not open it."""
    return f"{volume.name}-{volume.created_ms:x}"


def _with_token(caller: Caller, volume: Volume) -> Map:
    token = caller.gateway.keys.token(caller.tenant, f"volume {_id_of(volume)}")
    return {"volumeID": _id_of(volume), "name": volume.name, "token": token, "domain": _DOMAIN}


async def _find(caller: Caller, id: str) -> Volume:
    if not (volume := next((one for one in await caller.client.volumes() if _id_of(one) == id), None)):
        raise Refusal(404, f"there is no volume with the id {id[:200]!r}; list them")
    return volume


@asynccontextmanager
async def turn_at(caller: Caller, name: str, *, to_write: bool = True) -> AsyncIterator[None]:
    """A volume has readers or one writer, so the gateway's own sandboxes and new ones of the tenant's take turns."""
    async with AsyncExitStack() as turn:
        try:
            async with asyncio.timeout(LONGEST_WAIT):
                await turn.enter_async_context(caller.lock(f"/volumes/{name}"))
                while to_write and await caller.client.sandboxes({WORKER: f"volume {name}"}):
                    await asyncio.sleep(0.05)
        except TimeoutError:
            raise Refusal(409, f"another call is still using the volume {name}; read it to its end first") from None
        yield


@asynccontextmanager
async def _mounted(request: Request, id: str, *, to_write: bool = True) -> AsyncIterator[Mounted]:
    caller: Caller = request.state.caller
    async with AsyncExitStack() as turn:
        await turn.enter_async_context(turn_at(caller, id.rpartition("-")[0], to_write=to_write))
        volume = await _find(caller, id)
        if not volume.writer:
            mount, labels = f"{volume.name}:/volume:{'rw' if to_write else 'ro'}", {WORKER: f"volume {volume.name}"}
            terms: Terms = {"volumes": [mount], "labels": labels, "network": [], "ttl": 86400}
            async with await acquire(caller, "base", terms) as box:
                if not to_write:
                    await turn.aclose()
                yield Mounted(box, "/volume", "user")
            return
    box = await AsyncSandbox.attach(volume.writer, client=caller.client)
    info = await box.info()
    yield Mounted(box, next(one["path"] for one in info.volumes if one["volume"] == volume.name), info.user)
    caller.gateway.rescheduled.set()  # if it was paused, it pauses again


@router.post("/volumes", status_code=201)
async def create_volume(caller: Tenant, body: NewVolume) -> Map:
    return _with_token(caller, await caller.client.create_volume(body.name))


@router.get("/volumes")
async def list_volumes(caller: Tenant) -> list[Map]:
    return [{"volumeID": _id_of(one), "name": one.name} for one in await caller.client.volumes()]


@router.get("/volumes/{id}")
async def describe_volume(caller: Tenant, id: str) -> Map:
    return _with_token(caller, await _find(caller, id))


@router.delete("/volumes/{id}", status_code=204)
async def delete_volume(caller: Tenant, id: str) -> None:
    await caller.client.delete_volume((await _find(caller, id)).name)


@router.get("/volumecontent/{id}/path")
async def describe_path(request: Request, id: str, path: str) -> Map:
    async with _mounted(request, id, to_write=False) as volume:
        return await volume.describe(await volume.at(path, may_be_link=True))


@router.patch("/volumecontent/{id}/path")
async def set_rights(request: Request, id: str, path: str, rights: Rights) -> Map:
    async with _mounted(request, id) as volume:
        await volume.describe(path := await volume.at(path))
        return await volume.settle(path, rights)


@router.delete("/volumecontent/{id}/path", status_code=204)
async def remove_path(request: Request, id: str, path: str) -> None:
    async with _mounted(request, id) as volume:
        if (path := await volume.at(path, may_be_link=True)) == volume.top:
            raise Refusal(400, "a volume's top folder cannot be removed; destroy the volume")
        await volume.files.remove(path, recursive=True, **_AS_ROOT)
        await volume.settle(volume.top, Rights())


@router.get("/volumecontent/{id}/dir")
async def list_folder(request: Request, id: str, path: str, depth: Annotated[int, Query(ge=0)] = 1) -> list[Map]:
    room = request.state.caller.gateway.settings.max_body
    async with _mounted(request, id, to_write=False) as volume:
        found = await walk(volume.files, await volume.at(path), depth, room, _AS_ROOT)
        return [volume.described(*one) for one in found]


@router.post("/volumecontent/{id}/dir", status_code=201)
async def make_folder(request: Request, id: str, new: Annotated[NewEntry, Query()]) -> Map:
    async with _mounted(request, id) as volume:
        path = await volume.at(new.path)
        await create_for(
            volume.box, volume.user, path, lambda user: volume.files.mkdir(path, parents=new.force, user=user, cwd="/")
        )
        return await volume.settle(path, new)


@router.get("/volumecontent/{id}/file")
async def read_file(request: Request, id: str, path: str) -> Response:
    async def contents() -> AsyncGenerator[bytes, None]:
        async with (
            _mounted(request, id, to_write=False) as volume,
            volume.files.stream(await volume.at(path), **_AS_ROOT) as stream,
        ):
            while data := await stream.read():
                yield data

    return Streamed(contents(), "application/octet-stream", {"Content-Disposition": "attachment"})


@router.put("/volumecontent/{id}/file", status_code=201)
async def write_file(request: Request, id: str, new: Annotated[NewEntry, Query()]) -> Map:
    async with _mounted(request, id) as volume:
        path = await volume.at(new.path)
        if not new.force:
            await volume.describe(posixpath.dirname(path))
            if await volume.files.exists(path, **_AS_ROOT):
                raise Refusal(409, f"{new.path[:200]!r} exists; give `force` to overwrite it")
        await create_for(
            volume.box, volume.user, path, lambda user: volume.files.write(path, request.stream(), user=user, cwd="/")
        )
        return await volume.settle(path, new)
