"""A link for one asyncio loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from ._core import Call, Map
from ._holdings import Holdings
from ._link import Endpoint, Link, T
from ._watcher import TICK


def _ring(rung: asyncio.Future[None]) -> None:
    if not rung.done():
        rung.set_result(None)


class LoopLink(Link):
    def __init__(self, path: Endpoint, tenant: str | None, patience: float, holdings: Holdings) -> None:
        self._loop = asyncio.get_running_loop()
        super().__init__(path, tenant, patience, holdings)
        self._descriptor = self.socket.fileno()
        self._awaits_room = False
        self._heard = False
        self._watchdog: asyncio.TimerHandle | None = None

    def begin(self) -> None:
        if not self.connected and not self.failure:
            self.try_to_connect()
        if self.failure:
            return
        if not self.connected:
            self._loop.call_later(TICK, self.begin)
            return
        self._loop.add_reader(self._descriptor, self._on_readable)
        if self.outbox:
            self.flush()

    def usable(self) -> bool:
        if self.failure is None and self._loop is not asyncio.get_running_loop():
            if not self._loop.is_closed():
                raise RuntimeError("this AsyncClient belongs to another event loop; make one for each loop")
            self.holdings.ids.clear()
            self.end()
        return self.failure is None

    def _on_readable(self) -> None:
        self._heard |= self.read_some()
        if self.outbox:
            self.flush()

    def flush(self) -> None:
        if not self.connected:
            return
        done = self.write_some()
        if self.failure:
            return
        if done and self._awaits_room:
            self._loop.remove_writer(self._descriptor)
        elif not done and not self._awaits_room:
            self._loop.add_writer(self._descriptor, self.flush)
        self._awaits_room = not done
        if self._watchdog is None:
            self._heard = False
            self._watchdog = self._loop.call_later(self.patience / 2, self._check)

    def on_broken(self) -> None:
        while not self.failure and self.read_some():
            pass
        self.lose_to_peer()

    def _check(self) -> None:
        self._watchdog = None
        if self.calls:
            if not self._heard:
                self.on_silence()
            self.flush()

    async def wait(self, call: Call) -> None:
        if call.bell:
            raise RuntimeError("two tasks are reading one stream; give it one reader")
        try:
            while not call.inbox and not call.abandoned:
                rung = self._loop.create_future()
                call.bell = partial(_ring, rung)
                await (asyncio.wait([rung], timeout=self.time_left(call, self.patience)) if call.deadline else rung)
        finally:
            call.bell = None

    def drop(self, call: Call) -> None:
        if asyncio._get_running_loop() is self._loop:
            self.abandon(call)
            self._loop.call_soon(self.flush)  # a finalizer may have interrupted one
        else:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self.drop, call)

    def fail(self, error: Map) -> None:
        is_news = self.failure is None and not self._loop.is_closed()
        if self._loop.is_closed():
            self.calls.clear()
        elif is_news:
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
            if self._watchdog:
                self._watchdog.cancel()
        super().fail(error)
        if is_news:
            self._renew_later()

    def _renew_later(self) -> None:
        if (delay := self.renewal_delay()) is not None:
            self._loop.call_later(delay, self._renew_now)

    def _renew_now(self) -> None:
        if not self.renew():
            self._renew_later()

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    def alongside(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        task = self._loop.create_task(work)
        return lambda: self._loop.is_closed() or self._loop.call_soon_threadsafe(task.cancel)
