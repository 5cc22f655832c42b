"""A link for threads. It has none of its own: one of those that wait reads for them all, which saves a handover."""

from __future__ import annotations

import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from ._core import Call
from ._holdings import Holdings
from ._link import Endpoint, Link, T
from ._watcher import TICK, watch

# An interrupt can cost a sleeper its bell, so each looks for itself this often.
_LONGEST_SLEEP = 1.0


def drive(steps: Coroutine[Any, Any, T]) -> T:
    try:
        steps.send(None)
    except StopIteration as end:
        value: T = end.value
        return value
    steps.close()
    raise TypeError("an async callback or iterable needs AsyncSandbox or AsyncClient")


class ThreadLink(Link):
    def __init__(self, path: Endpoint, tenant: str | None, patience: float, holdings: Holdings) -> None:
        super().__init__(path, tenant, patience, holdings)
        self.socket.setblocking(self.connected)
        half = struct.pack("ll", *divmod(max(int(patience * 500_000), 1), 1_000_000))
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, half)
        self._writing = threading.Lock()
        self._reader: dict[int, object] = {}  # `setdefault` takes the turn in one step
        self._sleepers: dict[Call, None] = {}
        self._is_watched = False
        self._failed_at: float | None = None

    def begin(self) -> None:
        if self.holdings.ids:
            self.on_held()
            self._flush_if_free()

    def on_held(self) -> None:
        if not self._is_watched:
            self._is_watched = True
            watch(self)

    def look_after(self) -> bool:
        if self.failure:
            self._failed_at = self._failed_at or time.monotonic()
            delay = self.renewal_delay()
            if delay is not None and time.monotonic() - self._failed_at < delay:
                return True
            return delay is not None and not self.renew()
        if not self.connected:
            self._connect_now()
        if self.connected:
            self._flush_if_free()
            self._read_unless_taken()
        if self.failure or not self.connected or self.outbox:
            return True
        watch(self)
        return False

    def _connect_now(self) -> None:
        with self._writing:
            if not self.connected and not self.failure:
                self.try_to_connect()
                self.socket.setblocking(self.connected)

    def flush(self) -> None:
        while not self.connected:
            self._connect_now()
            if self.failure:
                return
            if not self.connected:
                time.sleep(TICK / 2)
        while self.outbox:
            with self._writing:
                if not self.write_some():
                    self._write_slowly()

    def _write_slowly(self) -> None:
        room = select.poll()
        room.register(self.socket, select.POLLOUT)
        written, since = self.written, time.monotonic()
        while not self.write_some():
            # The daemon may be waiting for its replies to be read.
            if self._read_unless_taken() or self.written > written:
                written, since = self.written, time.monotonic()
            elif time.monotonic() - since > self.patience:
                self.lose(f"has read nothing for {self.patience:g} seconds")
            room.poll(20)

    def _read_unless_taken(self) -> bool:
        me, heard = object(), False
        try:
            if self._reader.setdefault(0, me) is me:
                while not self.failure and self.read_some(socket.MSG_DONTWAIT):
                    heard = True
            return heard
        finally:
            if 0 in self._reader and self._reader[0] is me:
                del self._reader[0]
            self._pass_turn()

    def on_broken(self) -> None:
        self._read_unless_taken()
        self.lose_to_peer()

    async def wait(self, call: Call) -> None:
        reader = self._reader
        try:
            while not call.inbox and not call.abandoned:
                if self.failure:
                    self.fail(self.failure)
                    time.sleep(0.001)  # another thread may be halfway through that
                elif reader.setdefault(0, call) is not call:
                    self._sleep(call)
                else:
                    self._read(call)
        finally:
            if 0 in reader and reader[0] is call:
                del reader[0]
            if self._sleepers:
                self._pass_turn()

    def _read(self, call: Call) -> None:
        if self.received:  # an interrupt may have left whole frames
            self.take_in()
        if not call.inbox and (call.deadline is None or self._readable(call)) and not self.read_some():
            self.on_silence()
        self._flush_if_free()

    def _readable(self, call: Call) -> bool:
        news = select.poll()
        news.register(self.socket, select.POLLIN)
        return bool(news.poll(1000 * self.time_left(call, _LONGEST_SLEEP)))

    def _flush_if_free(self) -> None:
        """Never waits. What is left goes with the next `flush`."""
        for taken in map(self._writing.acquire, (False,) if self.outbox and self.connected else ()):
            if taken:
                try:
                    self.write_some()
                finally:
                    self._writing.release()

    def _sleep(self, call: Call) -> None:
        rings: SimpleQueue[None] = SimpleQueue()
        try:
            call.bell = partial(rings.put, None)
            self._sleepers[call] = None
            if self._reader and not call.inbox and not call.abandoned:
                with suppress(Empty):
                    rings.get(timeout=self.time_left(call, _LONGEST_SLEEP))
        finally:
            call.bell = None
            self._sleepers.pop(call, None)

    def _pass_turn(self) -> None:
        """If the one that is woken leaves instead of reading, it calls this in turn."""
        for call in () if self._reader else self._sleepers.copy():
            if bell := call.bell:
                bell()
                return

    def drop(self, call: Call) -> None:
        self.abandon(call)
        self._flush_if_free()

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    def alongside(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        threading.Thread(target=drive, args=(work,), name="sandpool-stdin", daemon=True).start()
        return lambda: None
