"""Runs the three steps of the script that fetches a sandbox's commits."""

from __future__ import annotations

import os
import posixpath
import subprocess
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from . import _git
from ._channel import Channel
from ._core import Map
from ._shipment import Listing
from ._workspace import listing_in
from .errors import Conflict, NotFound, Timeout, TooLarge, Unsupported
from .options import HostPath, fields_of
from .results import Fetched, SandboxInfo
from .streams import AsyncStream, streamed

_LARGEST_PACK = 4 << 30
_LONGEST_COMPLAINT = 4096
_WORKSPACE = "/workspace"


def _step(*arguments: str) -> list[str]:
    return ["/bin/sh", "-c", Path(__file__).with_name("fetch.sh").read_text(), "fetch", *arguments]


def _run_on_host(repository: HostPath, input: IO[bytes], *arguments: str) -> str:
    input.seek(0)
    try:
        ran = subprocess.run(
            _step(*arguments),
            cwd=repository,
            env=_git.users_environment(),
            stdin=input,
            capture_output=True,
            timeout=_git.LONGEST_RUN,
        )
    except subprocess.TimeoutExpired:
        raise Timeout(f"git did not finish in {_git.LONGEST_RUN // 60} minutes; fetch fewer commits") from None
    if ran.returncode:
        complaint = os.fsdecode(ran.stderr[:_LONGEST_COMPLAINT]).strip()
        raise Conflict(f"cannot fetch into {os.fspath(repository)!r}: {complaint!r}")
    return os.fsdecode(ran.stdout)


async def _receive_pack(channel: Channel, fields: Map, into: IO[bytes]) -> None:
    complaint = ""
    async with AsyncStream(channel, "exec", streamed(fields), dict) as stream:
        async for chunk in stream:
            if chunk.stream != "stdout":
                complaint += chunk.text[: _LONGEST_COMPLAINT - len(complaint)]
            elif into.write(chunk.data) and into.tell() > _LARGEST_PACK:
                raise TooLarge(f"the commits take more than {_LARGEST_PACK >> 30} GiB; fetch fewer")
        ended = await stream.result()
    if ended["exit_code"] != 0:
        raise NotFound(
            f"git failed in the sandbox: {'it took too long' if ended['timed_out'] else complaint.strip()!r}"
        )


async def fetch_commits(
    channel: Channel,
    sandbox: SandboxInfo,
    repository: HostPath,
    branch: str | None,
    *,
    revision: str,
    cwd: str | None,
    force: bool,
) -> Fetched:
    branch = f"sandpool/{sandbox.name or sandbox.id[:11]}" if branch is None else branch
    listing: Listing = {}
    with suppress(NotFound, Unsupported):  # with no listing, all of the history comes
        listing = await listing_in(channel, sandbox.id)
        cwd = posixpath.normpath(posixpath.join(_WORKSPACE, cwd or ""))
    history = listing.get("/history" + f"{cwd}/".removeprefix(_WORKSPACE), "")
    prefix = listing.get("/prefix", "") if cwd == _WORKSPACE else ""
    offload = channel.link().offload
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as pack:
        given.write(os.fsencode(history.replace(" ", "\n") + "\n"))
        known = await offload(partial(_run_on_host, repository, given, "known"))
        command = {"argv": _step("pack", revision), "cwd": cwd, "stdin": known.encode(), "timeout": _git.LONGEST_RUN}
        await _receive_pack(channel, fields_of({"sandbox": sandbox.id, **command}), pack)
        arguments = ("take", branch, str(force).lower(), prefix, prefix and history)
        commit, count = (await offload(partial(_run_on_host, repository, pack, *arguments))).split()
    return Fetched(branch=branch, commit=commit, commits=int(count))
