"""Sends a folder to the daemon as a workspace, unless it has that already."""

from __future__ import annotations

import hashlib
import os
import secrets
import stat
import time
from collections.abc import Iterator, Sequence
from itertools import chain

from ._channel import Channel
from ._folders import Found, archive
from ._selection import Selection
from .errors import Conflict, NotFound
from .options import HostPath
from .streams import pour


class _Survey:
    """Names a state of a folder. Folders' own times are left out, as files that are not sent change them too."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        #: From then on, a write changes the digest. Before, it might get the same time as the last one.
        self.settled = 0.0

    def over(self, selection: Selection) -> Iterator[Found]:
        for found in selection.walk():
            status = found.status
            facts: tuple[object, ...] = (found.path, status.st_mode)
            if not stat.S_ISDIR(status.st_mode):
                facts += (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                tick = 0.02 if status.st_ctime_ns % 1_000_000_000 else 2
                self.settled = max(self.settled, min(status.st_ctime, time.time()) + tick)
            self.digest.update(repr(facts).encode())
            yield found
        self.digest.update(selection.state())


class _Changed(Exception):
    pass


async def send_workspace(
    channel: Channel, folder: HostPath, ignored: bool = False, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> str:
    """Gives its name there."""
    own, selection = os.stat(folder), Selection(folder, ignored, include, exclude)
    # Not in a `finally`: after a cancellation, a thread may still be at work in the selection's folder.
    try:
        name = await _find_or_put(channel, selection, f"{own.st_dev}-{own.st_ino}/")
    except Exception:
        selection.close()
        raise
    await channel.link().offload(selection.close)
    return name


async def _find_or_put(channel: Channel, selection: Selection, family: str) -> str:
    survey = _Survey()
    await channel.link().offload(lambda: all(survey.over(selection)))
    name = family + survey.digest.hexdigest()[:32]

    def as_surveyed() -> Iterator[Found]:
        time.sleep(max(survey.settled - time.time(), 0))
        yield from (again := _Survey()).over(selection)
        if again.digest.digest() != survey.digest.digest():
            raise _Changed

    async def put(name: str, files: Iterator[Found]) -> str:
        await pour(channel, "put_workspace", {"workspace": name}, archive(chain(files, selection.walk_made())))
        return name

    async def is_missing() -> bool:
        try:
            await channel.call("find_workspace", {"workspace": name})
        except NotFound:
            return True
        return False

    if not await is_missing():
        return name
    # Now, as the daemon does not wait long for a client that sends nothing. Another caller may send it meanwhile.
    await channel.link().offload(selection.make_git_folders)
    while await is_missing():
        try:
            return await put(name, as_surveyed())
        except Conflict as error:  # of callers who come together, one sends it and the others wait for that
            if error.errno:
                raise
        except _Changed:  # it may come back to the surveyed state, so it gets a name that nobody will ask for
            return await put(family + secrets.token_hex(12), selection.walk())
    return name
