"""One thread for the whole process, which notices the end of a connection that no other thread is using.

A program may leave its sandboxes alone for minutes while a model thinks, and they must be reclaimed within seconds.
"""

from __future__ import annotations

import os
import select
import socket
import threading
import weakref
from contextlib import suppress
from typing import Protocol

TICK = 0.05


class Watched(Protocol):
    socket: socket.socket

    def look_after(self) -> bool:
        """Its socket has hung up, or is not connected. Never waits. Gives whether to call it again after a tick."""


class _Watcher:
    def __init__(self) -> None:
        # Unlike poll, epoll keeps no socket open that its owner has closed.
        self.hangups = select.epoll()
        self.links: weakref.WeakValueDictionary[int, Watched] = weakref.WeakValueDictionary()
        threading.Thread(target=self._run, name="sandpool-reclaim", daemon=True).start()

    def _run(self) -> None:
        due: set[int] = set()
        while True:
            due.update(number for number, _events in self.hangups.poll(TICK if due else None))
            due = set(filter(self._look_after, due))

    def _look_after(self, number: int) -> bool:
        link = self.links.get(number)
        return link is not None and link.look_after()


_watchers: list[_Watcher] = []


def watch(link: Watched) -> None:
    """It hears once, the next time that its socket hangs up. One that is not connected counts as hung up."""
    if not _watchers:
        _watchers.append(_Watcher())
    watcher, number = _watchers[0], link.socket.fileno()
    watcher.links[number] = link
    with suppress(FileNotFoundError):
        watcher.hangups.unregister(number)
    with suppress(FileExistsError):
        watcher.hangups.register(number, select.EPOLLRDHUP | select.EPOLLONESHOT)


os.register_at_fork(after_in_child=_watchers.clear)
