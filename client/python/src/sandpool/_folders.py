"""Packs this host's folders for workspaces and builds. No link is followed, even while the folder changes."""

from __future__ import annotations

import errno
import hashlib
import os
import secrets
import stat
import tarfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ._channel import Channel
from ._input import PIECE
from .errors import Conflict, NotFound, TooLarge
from .options import HostPath
from .streams import pour

_DEEPEST = 128


@dataclass(frozen=True, slots=True)
class _Found:
    folder: int | None
    name: str
    path: str
    status: os.stat_result


@contextmanager
def _unless_changed(path: str) -> Iterator[None]:
    """Passes over what has gone, or become something else, since it was listed."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR, errno.EINVAL, errno.ENXIO):
            error.filename = path
            raise


def _walk(folder: int, prefix: str = "") -> Iterator[_Found]:
    """It owns `folder`. Each step is one name in a folder that is open."""
    try:
        if prefix.count("/") >= _DEEPEST:
            raise TooLarge(f"{prefix!r} is more than {_DEEPEST} folders deep; move it out")
        for name in sorted(os.listdir(folder)):
            status, inner = None, None
            with _unless_changed(prefix + name):
                status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            if status and stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
                yield _Found(folder, name, prefix + name, status)
            if status and stat.S_ISDIR(status.st_mode):
                with _unless_changed(prefix + name):
                    inner = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            if inner is not None:
                yield from _walk(inner, f"{prefix}{name}/")
    finally:
        os.close(folder)


def _walk_path(folder: HostPath) -> Iterator[_Found]:
    yield from _walk(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def _member(found: _Found) -> Iterator[bytes]:
    member = tarfile.TarInfo(found.path)
    member.mode, member.mtime = found.status.st_mode & 0o777, max(int(found.status.st_mtime), 0)
    if stat.S_ISDIR(found.status.st_mode):
        member.type = tarfile.DIRTYPE
        yield member.tobuf(tarfile.GNU_FORMAT)
        return
    descriptor = None
    with _unless_changed(found.path):
        if stat.S_ISLNK(found.status.st_mode):
            member.type, member.linkname = tarfile.SYMTYPE, os.readlink(found.name, dir_fd=found.folder)
        else:
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
            descriptor = os.open(found.name, flags, dir_fd=found.folder)
    if member.issym():
        yield member.tobuf(tarfile.GNU_FORMAT)
    if descriptor is None:
        return
    try:
        if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
            member.size = status.st_size
            yield member.tobuf(tarfile.GNU_FORMAT)
            for at in range(0, member.size, PIECE):
                size = min(PIECE, member.size - at)
                yield os.pread(descriptor, size, at).ljust(size, b"\0")
            yield bytes(-member.size % tarfile.BLOCKSIZE)
    finally:
        os.close(descriptor)


def _archive(members: Iterator[_Found]) -> Iterator[bytes]:
    pending = bytearray()
    for found in members:
        for piece in _member(found):
            pending += piece
            if len(pending) >= PIECE:
                yield bytes(pending)
                pending.clear()
    yield bytes(pending) + bytes(2 * tarfile.BLOCKSIZE)


def archive_of(source: HostPath) -> Iterator[bytes]:
    """A file, or a folder's contents, as a build's `copy` takes them."""
    real = os.path.realpath(source, strict=True)
    status = os.stat(real)
    if not stat.S_ISDIR(status.st_mode):
        return _archive(iter([_Found(None, real, os.path.basename(source), status)]))

    def members() -> Iterator[_Found]:
        yield _Found(None, real, ".", status)
        yield from _walk_path(real)

    return _archive(members())


class _Survey:
    """Names a state of a folder. Folders' own times are left out, as `git status` changes them and nothing else."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        #: From then on, a write changes the digest. Before, it might get the same time as the last one.
        self.settled = 0.0

    def over(self, folder: HostPath) -> Iterator[_Found]:
        for found in _walk_path(folder):
            status = found.status
            facts: tuple[object, ...] = (found.path, status.st_mode)
            if not stat.S_ISDIR(status.st_mode):
                facts += (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                tick = 0.02 if status.st_ctime_ns % 1_000_000_000 else 2
                self.settled = max(self.settled, min(status.st_ctime, time.time()) + tick)
            self.digest.update(repr(facts).encode())
            yield found


class _Changed(Exception):
    pass


async def send_workspace(channel: Channel, folder: HostPath) -> str:
    """Sends it only if the daemon lacks this version, and gives its name there."""
    own, survey = os.stat(folder), _Survey()
    await channel.link().offload(lambda: all(survey.over(folder)))
    family = f"{own.st_dev}-{own.st_ino}/"
    name = family + survey.digest.hexdigest()[:32]

    def as_surveyed() -> Iterator[_Found]:
        time.sleep(max(survey.settled - time.time(), 0))
        yield from (again := _Survey()).over(folder)
        if again.digest.digest() != survey.digest.digest():
            raise _Changed

    while True:
        try:
            await channel.call("find_workspace", {"workspace": name})
            return name
        except NotFound:
            pass
        try:
            await pour(channel, "put_workspace", {"workspace": name}, _archive(as_surveyed()))
            return name
        except Conflict as error:  # of callers who come together, one sends it and the others wait for that
            if error.errno:
                raise
        except _Changed:  # it may come back to the surveyed state, so it gets a name that nobody will ask for
            name = family + secrets.token_hex(12)
            await pour(channel, "put_workspace", {"workspace": name}, _archive(_walk_path(folder)))
            return name
