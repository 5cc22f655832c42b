"""What the gateway remembers of one tenant's builds: their state, their logs, and the files that were sent for them."""

from __future__ import annotations

import asyncio
import os
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import IO, Literal

from ..._input import PIECE
from ..answers import Map, Refusal
from .listing import timestamp

MOST_BEGUN = 20
_MOST_REMEMBERED = 64
_LARGEST_LOG = 1 << 20
_MOST_ARCHIVES = 256
_ARCHIVE_LIFE = 3600


@dataclass
class Job:
    name: str
    tags: list[str]
    vcpus: int | None
    memory_mb: int | None
    #: Its machine's, which its sandboxes can grow to.
    most_vcpus: int | None
    most_memory_mb: int | None
    free_disk_mb: int
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    status: Literal["waiting", "building", "ready", "error"] = "waiting"
    created: float = field(default_factory=time.time)
    #: As E2B's SDK numbers them: "base", "1" and so on, and "finalize".
    step: str = "base"
    failure: str | None = None
    entries: list[Map] = field(default_factory=list)
    task: asyncio.Task[None] | None = None
    _logged: int = 0

    def log(self, text: str, level: str = "info") -> None:
        for line in text.splitlines():
            if self._logged > _LARGEST_LOG and level != "error":
                return
            self._logged += len(line) + 200
            message = line if self._logged <= _LARGEST_LOG or level == "error" else "the rest of the log is left out"
            self.entries.append(
                {"timestamp": timestamp(time.time()), "level": level, "message": message, "step": self.step}
            )


class Archive:
    """It takes room in the folder for temporary files until nothing refers to it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size = file.tell()

    @property
    def is_packed(self) -> bool:
        """With gzip, which the SDK lets its user turn off."""
        return os.pread(self._file.fileno(), 2, 0) == b"\x1f\x8b"

    def __iter__(self) -> Iterator[bytes]:
        return (os.pread(self._file.fileno(), PIECE, at) for at in range(0, self.size, PIECE))

    def __del__(self) -> None:
        self._file.close()


class Jobs:
    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}
        self._archives: dict[str, Archive] = {}
        #: The builds that have begun wait for it.
        self.running = asyncio.Semaphore(2)
        self._receiving = asyncio.Semaphore(2)

    def add(self, job: Job) -> None:
        if len(self._jobs) >= _MOST_REMEMBERED:
            del self._jobs[next(one.id for one in self._jobs.values() if one.status != "building")]
        self._jobs[job.id] = job

    def of(self, name: str | None = None) -> list[Job]:
        """Newest first."""
        return [job for job in reversed(self._jobs.values()) if name in (None, job.name)]

    def find(self, name: str, id: str) -> Job | None:
        return job if (job := self._jobs.get(id)) and job.name == name else None

    def forget(self, name: str) -> bool:
        """Stops its builds. Gives whether there were any."""
        for job in (jobs := self.of(name)):
            del self._jobs[job.id]
            if job.task:
                job.task.cancel()
        return bool(jobs)

    def archive(self, digest: str) -> Archive:
        if digest not in self._archives:
            raise Refusal(400, "a COPY's files were not sent, or all together they exceed --max-upload; build again")
        return self._archives[digest]

    async def receive(self, digest: str, body: AsyncIterator[bytes], room: int) -> None:
        async with self._receiving:
            archive = Archive(file := tempfile.TemporaryFile())  # noqa: SIM115 - the archive closes it
            try:
                async for piece in body:
                    archive.size += file.write(piece)
                file.flush()
            except OSError as error:
                raise Refusal(507, f"the gateway cannot keep the files: {error}; tell its operator") from None
        self._archives.pop(digest, None)
        self._archives[digest] = archive
        while len(self._archives) > _MOST_ARCHIVES or sum(one.size for one in self._archives.values()) > room:
            del self._archives[next(iter(self._archives))]
        asyncio.get_running_loop().call_later(_ARCHIVE_LIFE, self._expire, digest, id(archive))

    def _expire(self, digest: str, identity: int) -> None:
        if id(self._archives.get(digest)) == identity:
            del self._archives[digest]
