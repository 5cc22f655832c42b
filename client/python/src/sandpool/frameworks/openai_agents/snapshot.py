"""A snapshot that is a checkpoint of the whole sandbox, in place of a tar archive of its workspace."""

from __future__ import annotations

import io
from contextlib import suppress
from typing import Literal, NoReturn

from agents.sandbox.session import Dependencies
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec

from ...client import shared_client
from ...errors import NotFound
from ...results import Checkpoint
from ...sandbox import AsyncSandbox

_LABEL = "openai-agents.snapshot"


def _refuse_archive() -> NoReturn:
    raise TypeError("a CheckpointSnapshot holds no archive; use it with SandpoolSandboxClient, or use a LocalSnapshot")


class CheckpointSnapshot(SnapshotBase):
    """It is the newest checkpoint that has its `id` as a label, so a save that fails leaves the last one in place."""

    type: Literal["sandpool"] = "sandpool"

    async def checkpoint(self) -> Checkpoint | None:
        return next(reversed(await self._checkpoints()), None)

    async def save(self, sandbox: AsyncSandbox) -> None:
        older = await self._checkpoints()
        await sandbox.checkpoint(labels={_LABEL: self.id})
        await _delete(older)

    async def delete(self) -> None:
        await _delete(await self._checkpoints())

    async def _checkpoints(self) -> list[Checkpoint]:
        return await shared_client().checkpoints({_LABEL: self.id})

    async def restorable(self, *, dependencies: Dependencies | None = None) -> bool:
        return await self.checkpoint() is not None

    async def persist(self, data: io.IOBase, *, dependencies: Dependencies | None = None) -> None:
        _refuse_archive()

    async def restore(self, *, dependencies: Dependencies | None = None) -> io.IOBase:
        _refuse_archive()


class CheckpointSnapshotSpec(SnapshotSpec):
    """Gives each session a `CheckpointSnapshot` of its own."""

    type: Literal["sandpool"] = "sandpool"

    def build(self, snapshot_id: str) -> CheckpointSnapshot:
        return CheckpointSnapshot(id=snapshot_id)


async def _delete(checkpoints: list[Checkpoint]) -> None:
    for checkpoint in checkpoints:
        with suppress(NotFound):  # another session with this snapshot was quicker
            await shared_client().delete_checkpoint(checkpoint)
