"""Requests to the daemon, over a link that is made when it is first needed and again after it is lost."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from ._core import Call, Map, result_of
from ._daemon import default_socket, may_start_daemon, start_daemon
from ._holdings import Holdings
from ._link import Endpoint, Link, Remote
from .errors import SandpoolError, Unavailable

_connecting = threading.RLock()
os.register_at_fork(before=_connecting.acquire, after_in_parent=_connecting.release)
os.register_at_fork(after_in_child=_connecting._at_fork_reinit)  # type: ignore[attr-defined]


async def answer(link: Link, call: Call) -> Map:
    try:
        while call.reply is None:
            await link.wait(call)
            call.inbox.clear()
    except BaseException:
        link.drop(call)
        raise
    return result_of(call.reply)


def _renew(reference: weakref.ref[Channel]) -> bool:
    with _connecting, suppress(SandpoolError, OSError):
        if (channel := reference()) and channel.current:
            channel.link()
        return True
    return False


@dataclass(slots=True, weakref_slot=True, eq=False)
class Channel:
    make_link: Callable[[Endpoint, str | None, float, Holdings], Link]
    path: Endpoint | None
    tenant: str | None
    patience: float
    current: Link | None = None
    holdings: Holdings = field(default_factory=Holdings)

    def link(self) -> Link:
        link = self.current
        if link is not None and link.usable():
            return link
        with _connecting:
            if self.current is None or self.current is link:
                # Sandboxes are reclaimed where they were acquired, even if the default has changed since.
                endpoint = link.path if link and self.holdings.ids else self.path or default_socket()
                self.current = self._connect(endpoint)
                self.current.renew = partial(_renew, weakref.ref(self))
                self.current.begin()
            return self.current

    def _connect(self, endpoint: Endpoint) -> Link:
        try:
            return self.make_link(endpoint, self.tenant, self.patience, self.holdings)
        except Unavailable:
            if self.path or not may_start_daemon():
                raise
        start_daemon()
        return self.make_link(endpoint, self.tenant, self.patience, self.holdings)

    def apart(self) -> Channel:
        """For the ops that have no window, and so must not share a connection."""
        return replace(self, current=None, holdings=Holdings())

    def full_id(self, sandbox: str) -> str:
        return f"{sandbox}@{self.path.name}" if isinstance(self.path, Remote) and "@" not in sandbox else sandbox

    def open(self, op: str, fields: Map) -> tuple[Link, Call]:
        if self.path and not isinstance(self.path, str) and isinstance(sandbox := fields.get("sandbox"), str):
            fields = fields | {"sandbox": sandbox.removesuffix(f"@{self.path.name}")}
        tries = 0
        while True:
            link = self.link()
            written = link.written
            call = link.request(op, fields)
            try:
                link.post(call)
                link.flush()
            except BaseException:
                link.drop(call)
                raise
            # A daemon that has restarted since the link was made got nothing of this request.
            tries += 1
            if tries == 3 or not (link.failure and link.connected and link.written == written):
                return link, call

    async def call(self, op: str, fields: Map) -> Map:
        return await answer(*self.open(op, fields))

    def close(self) -> None:
        self.holdings.ids.clear()
        if link := self.current:
            self.current, self.holdings = None, Holdings()
            link.end()
