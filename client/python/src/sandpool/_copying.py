"""Copies folders in and out. No link in them is followed, and what a guest lists is never trusted with a host path."""

from __future__ import annotations

import os
import posixpath
import secrets
import stat
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from ._folders import DEEPEST, open_file, open_folder, open_path, walk_path
from .errors import Internal, TooLarge
from .options import Actor, HostPath
from .results import Entry
from .streams import AsyncStream

if TYPE_CHECKING:
    from .files import AsyncFiles


async def save(stream: AsyncStream[Any], path: HostPath, mode: int = 0o666, folder: int | None = None) -> int:
    """Any file that is there is replaced only by a whole new one. It keeps the old mode, unless `folder` is given."""
    async with stream:
        draft = os.path.join(os.path.dirname(path), f".sandpool-{secrets.token_hex(8)}")
        try:
            with open(draft, "xb", opener=partial(os.open, mode=mode, dir_fd=folder)) as file:
                with suppress(FileNotFoundError):
                    if folder is None:
                        os.fchmod(file.fileno(), os.stat(path).st_mode & (mode | 0o111 if mode & 0o077 else mode))
                while piece := await stream.read():
                    file.write(piece)
                size = file.tell()
            os.replace(draft, path, src_dir_fd=folder, dst_dir_fd=folder)
            return size
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        finally:
            with suppress(OSError):
                os.unlink(draft, dir_fd=folder)


async def upload_folder(files: AsyncFiles, source: HostPath, path: str, actor: Actor) -> int:
    await files.mkdir(path, **actor)
    size = 0
    for found in walk_path(source):
        target, mode = posixpath.join(path, found.path), found.status.st_mode & 0o777
        if stat.S_ISDIR(found.status.st_mode):
            await files.mkdir(target, mode=mode | 0o700, **actor)
        elif stat.S_ISLNK(found.status.st_mode):
            await files.symlink(target, os.readlink(found.name, dir_fd=found.folder), **actor)
        else:
            with open_file(found.folder, found.name) as file:
                size += await files.write(target, file, mode=mode, **actor) if file else 0
    return size


async def download_folder(files: AsyncFiles, path: str, destination: HostPath, actor: Actor) -> int:
    async def get_all(path: str, folder: int, depth: int) -> int:
        if depth > DEEPEST:
            raise TooLarge(f"{path!r} is more than {DEEPEST} folders deep; pack it with tar")
        size = 0
        for entry in await files.list_dir(path, **actor):
            if entry.name in ("", ".", "..") or "/" in entry.name:
                raise Internal(f"the sandbox listed the impossible name {entry.name!r}; do not trust it")
            size += await get(posixpath.join(path, entry.name), entry, folder, depth)
        return size

    async def get(path: str, entry: Entry, folder: int, depth: int) -> int:
        if entry.type == "file":
            return await save(files.stream(path, **actor), entry.name, entry.mode & 0o777, folder)
        if entry.type == "symlink":
            with suppress(FileNotFoundError):
                os.unlink(entry.name, dir_fd=folder)
            os.symlink(entry.target or "", entry.name, dir_fd=folder)
        if entry.type != "dir":
            return 0
        with suppress(FileExistsError):
            os.mkdir(entry.name, entry.mode & 0o777 | 0o700, dir_fd=folder)
        with open_folder(folder, entry.name) as inner:
            if inner is None:
                raise NotADirectoryError(f"cannot copy the folder {path!r} onto a file or link; remove that first")
            return await get_all(path, inner, depth + 1)

    os.makedirs(destination, exist_ok=True)
    with open_path(destination) as top:
        return await get_all(path, top, 0)
