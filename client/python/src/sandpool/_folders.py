"""Reads and packs this host's folders. No link is followed, even while the folder changes."""

from __future__ import annotations

import errno
import os
import stat
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import IO, NamedTuple

from ._input import PIECE
from .errors import TooLarge
from .options import HostPath

DEEPEST = 128
#: An index of some millions of files.
_LARGEST_READ = 1 << 30
_KINDS = (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR)
_CHANGED = (errno.ENOENT, errno.ELOOP, errno.ENOTDIR, errno.EINVAL, errno.ENXIO)


class Found(NamedTuple):
    """A plain file, a link or a folder, by its name in a folder that is open. A device means "gone"."""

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
        if error.errno not in _CHANGED:
            error.filename = path
            raise


@contextmanager
def open_path(path: HostPath, flags: int = os.O_RDONLY) -> Iterator[int]:
    """A folder that the user has named, so its path may have links."""
    descriptor = os.open(path, flags | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _open_inside(folder: int | None, path: str, flags: int) -> Iterator[int | None]:
    with ExitStack() as opened:
        *way, last = path.split("/")
        descriptor = None
        with _unless_changed(path):
            for name in way:
                folder = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                opened.callback(os.close, folder)
            descriptor = os.open(last, flags | os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder)
            opened.callback(os.close, descriptor)
        yield descriptor


def open_folder(folder: int | None, path: str) -> AbstractContextManager[int | None]:
    """None if the path is missing, is of another kind, or has a link anywhere in it."""
    return _open_inside(folder, path, os.O_DIRECTORY)


@contextmanager
def open_file(folder: int | None, path: str) -> Iterator[IO[bytes] | None]:
    """Likewise for a plain file."""
    with _open_inside(folder, path, os.O_NONBLOCK | os.O_NOCTTY) as descriptor:
        if descriptor is None or not stat.S_ISREG(os.fstat(descriptor).st_mode):
            yield None
            return
        os.set_blocking(descriptor, True)
        with open(descriptor, "rb", closefd=False) as file:
            yield file


def read_file(folder: int | None, path: str) -> bytes | None:
    """None if the path is missing, is of another kind, or has a link anywhere in it."""
    with open_file(folder, path) as file:
        if not file:
            return None
        if (size := os.fstat(file.fileno()).st_size) > _LARGEST_READ:
            raise TooLarge(f"{path!r} has more than 1 GiB; move it out")
        return file.read(size)


def read_named_file(path: HostPath) -> bytes:
    """Likewise for a path that may have links. It is empty if there is no such file."""
    if not os.path.isfile(path):
        return b""
    folder, name = os.path.split(os.path.realpath(path))
    with open_path(folder, os.O_PATH) as opened:
        return read_file(opened, name) or b""


def path_of(folder: int) -> str:
    """Where it is now, with no links."""
    return os.readlink(f"/proc/self/fd/{folder}")


def found_in(folder: int, name: str, path: str) -> Found | None:
    """None if it is missing, or of another kind."""
    try:
        status = os.stat(name, dir_fd=folder, follow_symlinks=False)
    except OSError:
        with _unless_changed(path):  # only now, as this takes longer than the call
            raise
        return None
    return Found(folder, name, path, status) if stat.S_IFMT(status.st_mode) in _KINDS else None


def listing(folder: int, prefix: str) -> Iterator[Found]:
    """By name, and with `prefix` before each path."""
    if prefix.count("/") >= DEEPEST:
        raise TooLarge(f"{prefix!r} is more than {DEEPEST} folders deep; move it out")
    for name in sorted(os.listdir(folder)):
        if found := found_in(folder, name, prefix + name):
            yield found


def walk(starts: Iterable[Found]) -> Iterator[Found]:
    """Each of them, and all that is in it."""
    for found in starts:
        yield found
        if stat.S_ISDIR(found.status.st_mode):
            with open_folder(found.folder, found.name) as inner:
                if inner is not None:
                    yield from walk(listing(inner, found.path + "/"))


def walk_path(folder: HostPath, prefix: str = "") -> Iterator[Found]:
    with open_path(folder) as opened:
        yield from walk(listing(opened, prefix))


def _member(found: Found) -> Iterator[bytes]:
    member = tarfile.TarInfo(found.path)
    member.mode, member.mtime = found.status.st_mode & 0o777, max(int(found.status.st_mtime), 0)
    if stat.S_IFMT(found.status.st_mode) in (stat.S_IFDIR, stat.S_IFCHR):
        member.type = tarfile.DIRTYPE if stat.S_ISDIR(found.status.st_mode) else tarfile.CHRTYPE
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


def archive(members: Iterator[Found]) -> Iterator[bytes]:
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
        return archive(iter([Found(None, real, os.path.basename(source), status)]))

    def members() -> Iterator[Found]:
        yield Found(None, real, ".", status)
        yield from walk_path(real)

    return archive(members())
