"""Packs a workspace as an archive that the Agents SDK will unpack."""

from __future__ import annotations

import asyncio
import io
import re
import tarfile

from ...errors import TooLarge
from ...sandbox import AsyncSandbox

_LARGEST = 1 << 30
#: GNU tar exits with 1 after these. Other kinds of tar exit with 1 when they fail.
_CHANGED_MEANWHILE = re.compile("we read it|File shrank")


def _too_large() -> TooLarge:
    return TooLarge("the workspace has more than 1 GiB; use a CheckpointSnapshot")


def _made_plain(archive: bytes) -> io.BytesIO:
    """The SDK refuses a whole archive for one hard link, which becomes a copy, or one pipe, which is left out."""
    plain = io.BytesIO()
    kept: dict[str, tarfile.TarInfo] = {}
    with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as old, tarfile.open(fileobj=plain, mode="w") as new:
        for member in old:
            source = kept.get(member.linkname) if member.islnk() else member
            if source is None or not (source.isreg() or source.isdir() or source.issym()):
                continue
            if plain.tell() + source.size > _LARGEST:
                raise _too_large()
            kept[member.name] = source
            entry = source.replace(name=member.name)
            entry.pax_headers = {}  # they may have the old name
            new.addfile(entry, old.extractfile(source) if source.isreg() else None)
    plain.seek(0)
    return plain


async def pack(sandbox: AsyncSandbox, folder: str, quoted_options: list[str]) -> io.BytesIO:
    script = " ".join(["LC_ALL=C tar", *quoted_options, "-cf - ."])
    result = await sandbox.run(script, cwd=folder, user="root", max_output=_LARGEST)
    if result.truncated:
        raise _too_large()
    if result.exit_code != 1 or not _CHANGED_MEANWHILE.search(result.stderr):
        result.check()
    return await asyncio.to_thread(_made_plain, result.stdout_bytes)
