"""E2B's calls for folders, and for watching them."""

from __future__ import annotations

import posixpath
import stat
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import suppress

from fastapi import APIRouter, Request, Response
from pydantic import Field

from ... import AsyncFiles, Change, Entry, NotFound, PermissionDenied, SandpoolError
from ...options import Actor
from ..answers import Map, Refusal
from . import rpc
from .guest import Guest, Visit
from .listing import timestamp
from .privileges import with_sudo
from .unserved import Fields

router = APIRouter(prefix="/filesystem.Filesystem", tags=["E2B, in a sandbox"])

MOST_ENTRIES = 100_000
#: Before the name of each extended attribute that is a file's metadata.
ATTRIBUTE = "e2b."
_TYPES = {"dir": ("DIRECTORY", stat.S_IFDIR), "symlink": ("SYMLINK", stat.S_IFLNK)}
_EVENTS = {"created": "CREATE", "written": "WRITE", "attributes": "CHMOD", "removed": "REMOVE", "missed": "WRITE"}


class At(Fields):
    path: str = ""


class Listing(At):
    depth: int = Field(1, ge=0)


class Move(Fields):
    source: str
    destination: str


class NewWatch(At):
    moot = ("allowNetworkMounts",)  # no mount is refused

    recursive: bool = False
    include_entry: bool = False


class OfWatch(Fields):
    #: The watch's id. If its events have entries, its folder follows after a colon.
    watcher_id: str


async def _described(guest: Visit, entries: Iterable[tuple[str, Entry]]) -> list[Map]:
    users = {row[2]: row[0] for row in reversed(await guest.table("/etc/passwd"))}
    groups = {row[2]: row[0] for row in reversed(await guest.table("/etc/group"))}
    described = []
    for path, entry in entries:
        kind, bits = _TYPES.get(entry.type, ("FILE", stat.S_IFREG))
        fields = {
            "name": posixpath.basename(path) or "/",
            "path": path,
            "type": f"FILE_TYPE_{kind}",
            "size": str(min(entry.size, 2**63 - 1)),
            "mode": entry.mode & 0o777,
            "permissions": stat.filemode(bits | entry.mode & 0o7777),
            "owner": users.get(str(entry.uid), str(entry.uid))[:256],
            "group": groups.get(str(entry.gid), str(entry.gid))[:256],
            "modifiedTime": timestamp(entry.mtime_ms / 1000),
            "metadata": {
                name.removeprefix(ATTRIBUTE): one
                for name, one in entry.attributes.items()
                if name.startswith(ATTRIBUTE)
            },
        }
        described.append(fields if entry.target is None else fields | {"symlinkTarget": entry.target})
    return described


async def _entry(guest: Visit, path: str) -> Map:
    entry = await with_sudo(guest, lambda user: guest.box.files.stat(path, follow=False, user=user))
    return {"entry": (await _described(guest, [(path, entry)]))[0]}


@router.post("/Stat")
async def stat_path(guest: Guest, body: At) -> Map:
    return await _entry(guest, await guest.absolute(body.path))


async def walk(files: AsyncFiles, top: str, deepest: int, room: int, actor: Actor) -> list[tuple[str, Entry]]:
    """With their paths, in order. `room` is for the bytes of those and of the attributes."""
    found: list[tuple[str, Entry]] = []
    folders = [(top, 1)]
    for folder, depth in folders:
        try:
            entries = await files.list_dir(folder, limit=MOST_ENTRIES, **actor)
        except SandpoolError as error:
            if depth == 1 or error.errno != "ENOENT":
                raise
            continue
        for entry in entries:
            found.append((path := posixpath.join(folder, entry.name), entry))
            room -= len(path) + len(entry.target or "") + len(str(entry.attributes or ""))
            if len(found) > MOST_ENTRIES or room < 0:
                raise Refusal(413, "that listing is too long; give a smaller depth, or use a command")
            if entry.type == "dir" and depth < deepest:
                folders.append((path, depth + 1))
    return sorted(found, key=lambda one: one[0].split("/"))


@router.post("/ListDir")
async def list_dir(guest: Guest, body: Listing) -> Map:
    top, room = await guest.absolute(body.path), guest.caller.gateway.settings.max_body
    return {
        "entries": await _described(
            guest, await with_sudo(guest, lambda user: walk(guest.box.files, top, body.depth, room, {"user": user}))
        )
    }


@router.post("/MakeDir")
async def make_dir(guest: Guest, body: At) -> Map:
    path = await guest.absolute(body.path)
    with suppress(NotFound):
        if (await with_sudo(guest, lambda user: guest.box.files.stat(path, user=user))).type == "dir":
            raise Refusal(409, f"the folder {path!r} exists", "already_exists")
        raise Refusal(400, f"{path!r} exists, and is not a folder; remove it first")
    await with_sudo(guest, lambda user: guest.box.files.mkdir(path, user=user), path)
    return await _entry(guest, path)


@router.post("/Move")
async def move(guest: Guest, body: Move) -> Map:
    source, destination = await guest.absolute(body.source), await guest.absolute(body.destination)
    files, folder = guest.box.files, posixpath.dirname(destination)
    await with_sudo(guest, lambda user: files.stat(source, follow=False, user=user))
    await with_sudo(guest, lambda user: files.mkdir(folder, user=user), folder)
    await with_sudo(guest, lambda user: files.move(source, destination, user=user))
    return await _entry(guest, destination)


@router.post("/Remove")
async def remove(guest: Guest, body: At) -> Map:
    """With all that it holds. One that is missing is no error."""
    if not body.path:
        raise Refusal(400, "name what is to be removed")
    try:
        path = await guest.absolute(body.path)
        await with_sudo(guest, lambda user: guest.box.files.remove(path, recursive=True, user=user))
    except NotFound as error:
        if not error.errno:
            raise
    return {}


def _kinds(change: Change) -> list[str]:
    """An upload is renamed into place, and E2B's users wait for its write."""
    if change.kind == "created" and not change.dir and change.cause in ("write_file", None):
        return ["CREATE", "WRITE"]
    return ["RENAME" if change.kind == "removed" and change.cause == "move" else _EVENTS[change.kind]]


async def _events(guest: Visit, changes: Sequence[Change], top: str | None) -> list[Map]:
    """With `top`, which is the watched folder, each has the entry that is at its path now."""
    found: dict[str, tuple[str, Entry]] = {}
    for name in {change.path for change in changes if change.kind != "removed"} if top else ():
        with suppress(NotFound, PermissionDenied):
            path = posixpath.normpath(f"{top}/{name}").replace("//", "/")
            found[name] = path, await guest.box.files.stat(path, follow=False, user=guest.user)
    entries = dict(zip(found, await _described(guest, found.values()), strict=True)) if found else {}
    return [
        {"name": change.path, "type": f"EVENT_TYPE_{kind}"}
        | ({"entry": entries[change.path]} if change.path in entries and change.kind != "removed" else {})
        for change in changes
        for kind in _kinds(change)
    ]


@router.post("/WatchDir")
async def watch_dir(guest: Guest, request: Request) -> Response:
    """A Connect stream."""
    order = await rpc.only_message(request, NewWatch)

    async def events() -> AsyncGenerator[Map, None]:
        top = await guest.absolute(order.path)
        watch = await guest.box.files.watch(top, recursive=order.recursive, user=guest.user)
        try:
            yield {"start": {}}
            while True:
                changes = await rpc.until_keepalive(watch.changes())
                for event in await _events(guest, changes or (), top if order.include_entry else None):
                    yield {"filesystem": event}
                if not changes:
                    yield {"keepalive": {}}
                if (await guest.box.info()).state == "paused":  # asking again would wake it
                    raise Refusal(409, "the sandbox has been paused; connect to it, and watch again")
        finally:
            with suppress(SandpoolError):
                if (await guest.box.info()).state == "running":
                    await watch.close()

    return rpc.stream_of(events())


@router.post("/CreateWatcher")
async def create_watcher(guest: Guest, body: NewWatch) -> Map:
    top = await guest.absolute(body.path)
    watch = await guest.box.files.watch(top, recursive=body.recursive, user=guest.user)
    return {"watcherId": f"{watch.id}:{top}" if body.include_entry else watch.id}


@router.post("/GetWatcherEvents")
async def get_events(guest: Guest, body: OfWatch) -> Map:
    watch, _, top = body.watcher_id.partition(":")
    result = await guest.caller.client.call("changes", sandbox=guest.box.id, watch=watch, wait_ms=0)
    return {"events": await _events(guest, [Change.parse(one) for one in result["changes"]], top)}


@router.post("/RemoveWatcher")
async def remove_watcher(guest: Guest, body: OfWatch) -> Map:
    await guest.caller.client.call("unwatch", sandbox=guest.box.id, watch=body.watcher_id.partition(":")[0])
    return {}
