"""Requests to the daemon, over a link that is made when it is first needed and again after it is lost."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from ._core import Call, Map, result_of
from ._link import Link, Place, Remote, default_socket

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


@dataclass(slots=True, eq=False)
class Channel:
    make_link: Callable[[Place, str | None, float], Link]
    path: Place | None
    tenant: str | None
    patience: float
    current: Link | None = None

    def link(self) -> Link:
        link = self.current
        if link is not None and link.usable():
            return link
        with _connecting:
            if self.current is None or self.current is link:
                self.current = self.make_link(self.path or default_socket(), self.tenant, self.patience)
            return self.current

    def apart(self) -> Channel:
        """For the ops that have no window, and so must not share a connection."""
        return replace(self, current=None)

    def full_id(self, sandbox: str) -> str:
        return f"{sandbox}@{self.path.name}" if isinstance(self.path, Remote) and "@" not in sandbox else sandbox

    def open(self, op: str, fields: Map) -> tuple[Link, Call]:
        if self.path and not isinstance(self.path, str) and isinstance(sandbox := fields.get("sandbox"), str):
            fields = fields | {"sandbox": sandbox.removesuffix(f"@{self.path.name}")}
        was = self.current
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
            # A daemon that has restarted since the last request got nothing of this one.
            if not (link.failure and link is was and link.written == written):
                return link, call

    async def call(self, op: str, fields: Map) -> Map:
        return await answer(*self.open(op, fields))

    def close(self) -> None:
        if link := self.current:
            self.current = None
            link.end()
