"""The commands that outlast one call of the shell tool, whose output the model polls."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress

from agents.sandbox.errors import PtySessionNotFoundError
from agents.sandbox.session import pty_types

from ...errors import Conflict, SandpoolError
from ...processes import AsyncProcess
from ...results import Result
from .._notes import notes_on

#: Characters of each process's output that wait for the next poll. Older ones are dropped.
_MOST_UNREAD = 1 << 20
#: A sandbox has room for 64 background processes, and its template may have a service.
_MOST_PROCESSES = 60


class _Polled:
    def __init__(self, process: AsyncProcess, timeout: float | None) -> None:
        self.process = process
        self.last_used = time.monotonic()
        self.unread = ""
        self.dropped = False
        self.ended = asyncio.create_task(self._read(timeout))

    async def _read(self, timeout: float | None) -> Result:
        async with self.process.attach() as stream:
            async for chunk in stream:
                self.dropped |= len(self.unread) + len(chunk.text) > _MOST_UNREAD
                self.unread = (self.unread + chunk.text)[-_MOST_UNREAD:]
            result = await stream.result()
        self.unread += "".join(f"\n[{note}]" for note in notes_on(result, timeout))
        return result

    def take(self) -> str:
        text = "[Earlier output was dropped.]\n" * self.dropped + self.unread
        self.unread, self.dropped, self.last_used = "", False, time.monotonic()
        return text

    async def end(self) -> None:
        if not self.ended.done():
            with suppress(SandpoolError):  # it has ended with its sandbox
                await self.process.kill()
        self.ended.cancel()
        await asyncio.gather(self.ended, return_exceptions=True)


class PolledProcesses:
    def __init__(self) -> None:
        self._by_id: dict[int, _Polled] = {}

    async def add(self, process: AsyncProcess, timeout: float | None) -> int:
        number = pty_types.allocate_pty_process_id(set(self._by_id))
        self._by_id[number] = _Polled(process, timeout)
        if len(self._by_id) > _MOST_PROCESSES:
            uses = [(key, one.last_used, one.ended.done()) for key, one in self._by_id.items()]
            if (stale := pty_types.process_id_to_prune_from_meta(uses)) is not None:
                await self._by_id.pop(stale).end()
        return number

    def _find(self, number: int) -> _Polled:
        if number not in self._by_id:
            raise PtySessionNotFoundError(session_id=number)
        return self._by_id[number]

    async def type(self, number: int, text: str) -> None:
        polled = self._find(number)
        if not polled.process.info.terminal:
            raise RuntimeError("stdin is not available for this process")  # the shell tool looks for these very words
        # A program that reads nothing must not hold up the model for ever, and one that has ended says so at the poll.
        with suppress(Conflict, TimeoutError):
            async with asyncio.timeout(pty_types.PTY_YIELD_TIME_MS_MAX / 1000):
                await polled.process.write(text)

    async def poll(self, number: int, wait_ms: int, max_tokens: int | None) -> pty_types.PtyExecUpdate:
        polled = self._find(number)
        await asyncio.wait([polled.ended], timeout=wait_ms / 1000)
        text, tokens = pty_types.truncate_text_by_tokens(polled.take(), max_tokens)
        if not polled.ended.done():
            return pty_types.PtyExecUpdate(number, text.encode(), None, tokens)
        if self._by_id.pop(number, None) is None:
            raise PtySessionNotFoundError(session_id=number)
        return pty_types.PtyExecUpdate(None, text.encode(), polled.ended.result().exit_code, tokens)

    async def end_all(self) -> None:
        while self._by_id:
            await self._by_id.popitem()[1].end()
