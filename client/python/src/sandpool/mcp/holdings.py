"""The sandboxes and checkpoints that the model has made. It can reach no others of its user's."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from mcp.server.mcpserver.exceptions import ToolError

from .. import AsyncClient, AsyncSandbox, Checkpoint, NotFound, SandboxLost, SandpoolError, Unavailable
from ..options import Terms

#: A sandbox ends this long after its last use.
IDLE_LIFE = 4 * 3600
MOST_CHECKPOINTS = 100


@dataclass(frozen=True)
class Settings:
    socket: str | None
    template: str
    network: list[str] | None
    workspace: str | None
    ignored: bool
    include: list[str]
    exclude: list[str]
    max_sandboxes: int
    max_output: int


class Holdings:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.client = AsyncClient(settings.socket)
        self.boxes: dict[str, AsyncSandbox] = {}
        self.checkpoints: dict[str, tuple[Checkpoint, str]] = {}
        self._growing = asyncio.Lock()

    async def use(self, sandbox: str) -> AsyncSandbox:
        if sandbox not in self.boxes:
            yours = ", ".join(self.boxes) or "none"
            raise ToolError(
                f"there is no sandbox {sandbox[:100]!r}; you have {yours}. Call start_sandbox for a new one"
            )
        try:
            await self.boxes[sandbox].set_ttl(IDLE_LIFE)
        except (NotFound, SandboxLost) as error:
            self.boxes.pop(sandbox, None)
            raise ToolError(f"{error}. Call start_sandbox, with a checkpoint if you took one") from None
        return self.boxes[sandbox]

    def checkpoint(self, checkpoint: str) -> str:
        if checkpoint not in self.checkpoints:
            raise ToolError(f"there is no checkpoint {checkpoint[:100]!r}; list_sandboxes shows yours")
        return checkpoint

    async def forget_ended(self) -> None:
        known = set(self.boxes)
        for ended in known - {info.id for info in await self.client.sandboxes()}:
            self.boxes.pop(ended, None)

    async def _require_room(self, count: int) -> None:
        await self.forget_ended()
        if len(self.boxes) + count > (most := self.settings.max_sandboxes):
            raise ToolError(f"you have {len(self.boxes)} sandboxes, and may have {most}; call destroy_sandbox first")

    async def start(self, template: str | None, checkpoint: str | None) -> AsyncSandbox:
        settings = self.settings
        terms = Terms(network=settings.network, ttl=IDLE_LIFE)
        if checkpoint:
            terms["checkpoint"] = self.checkpoint(checkpoint)
        else:
            terms |= Terms(
                workspace=settings.workspace,
                ignored=settings.ignored,
                include=settings.include,
                exclude=settings.exclude,
            )
        async with self._growing:
            await self._require_room(1)
            box = await AsyncSandbox(
                template or (None if checkpoint else settings.template), client=self.client, **terms
            )
            self.boxes[box.id] = box
            return box

    async def fork(self, box: AsyncSandbox, count: int) -> list[str]:
        async with self._growing:
            await self._require_room(count)
            copies = {copy.id: copy for copy in await box.fork(count)}
            self.boxes |= copies
            return list(copies)

    async def save(self, box: AsyncSandbox, note: str) -> str:
        if len(self.checkpoints) >= MOST_CHECKPOINTS:
            raise ToolError(f"you have {MOST_CHECKPOINTS} checkpoints; call delete_checkpoint first")

        async def take() -> str:
            checkpoint = await box.checkpoint(labels={"sandpool.mcp": "1"})
            self.checkpoints[checkpoint.id] = checkpoint, note
            return checkpoint.id

        return await asyncio.shield(take())  # the daemon takes it regardless, so it must be noted

    async def close(self) -> None:
        with suppress(Unavailable):
            for checkpoint in list(self.checkpoints):
                with suppress(SandpoolError):
                    await self.client.delete_checkpoint(checkpoint)
        self.client.close()
