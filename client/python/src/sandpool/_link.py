"""One connection to the daemon. The API is written once, as coroutines, over either kind of link."""

from __future__ import annotations

import errno
import os
import socket
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from ._core import Call, Map, Session
from ._holdings import Holdings
from .errors import Cancelled, Overloaded, SandpoolError, Timeout, Unavailable

T = TypeVar("T")

#: A request waits this many seconds for a daemon that has crashed, if the client has sandboxes to reclaim.
_RESTART_PATIENCE = 10
#: A daemon that was stopped has no socket, but nor has a new one for a moment.
_SOCKET_PATIENCE = 0.1
READ_SIZE = 64 << 10
SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


class Remote(ABC):
    """A daemon on another host. The ids of its sandboxes end in `@` and its name."""

    name: str

    @abstractmethod
    def dial(self) -> socket.socket:
        """Never waits. A failure comes as a frame without an id."""


Endpoint = str | Remote


def _refusal(path: str, error: OSError) -> SandpoolError:
    if error.errno == errno.EAGAIN:
        return Overloaded(f"sandpoold at {path} is not taking connections as fast as they come; try again")
    if error.errno == errno.EACCES:
        remedy = "join the socket's group, or have its operator widen socket_mode"
    else:
        remedy = "start `sandpoold`, wait if it is restarting, or set SANDPOOL_SOCKET to its socket"
    return Unavailable(f"cannot reach sandpoold at {path} ({error.strerror or error}); {remedy}")


class Link(Session, ABC):
    """One that has sandboxes to reclaim keeps trying to connect. Its requests wait meanwhile."""

    def __init__(self, path: Endpoint, tenant: str | None, patience: float, holdings: Holdings) -> None:
        super().__init__(tenant, holdings)
        self.path = path
        self.patience = patience
        self.written = 0
        self.pinged = False
        #: Makes the next link, once this one has been lost. Gives false if that is to be tried again.
        self.renew: Callable[[], bool] = lambda: True
        self._waiting_since: float | None = None
        self._missing_since: float | None = None
        self.connected = isinstance(path, Remote)
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        self.socket = path.dial() if isinstance(path, Remote) else socket.socket(socket.AF_UNIX, kind)
        # Not before then, as another thread might be just about to use the descriptor's number.
        weakref.finalize(self, self.socket.close).atexit = False
        if not self.connected and (error := self._connect()) and not holdings.may_wait():
            self.socket.close()
            refusal = _refusal(str(path), error)
            refusal.may_have_started = False
            raise refusal
        _links.add(self)
        for sandbox in list(holdings.ids):
            self.tell("reclaim", sandbox=sandbox)

    def _connect(self) -> OSError | None:
        try:
            self.socket.connect(str(self.path))
        except OSError as error:
            return error.with_traceback(None)
        self.connected = True
        return None

    def try_to_connect(self) -> None:
        if not (error := self._connect()):
            return
        now = time.monotonic()
        is_awaited = not all(call.abandoned for call in self.calls.copy().values())
        self._waiting_since = (self._waiting_since or now) if is_awaited else None
        self._missing_since = (self._missing_since or now) if is_awaited and error.errno != errno.ECONNREFUSED else None
        is_late = now - (self._waiting_since or now) > min(self.patience, _RESTART_PATIENCE)
        is_gone = now - (self._missing_since or now) > _SOCKET_PATIENCE
        if is_late or is_gone or not (is_awaited or self.holdings.may_wait()):
            refusal = _refusal(str(self.path), error)
            self.fail({"code": refusal.code, "message": str(refusal), "may_have_started": False})

    def renewal_delay(self) -> float | None:
        """For one that has failed. None if no link is to follow before the next request."""
        code = self.failure and self.failure["code"]
        if code not in ("unavailable", "overloaded", "quota_exceeded") or not self.holdings.may_wait():
            return None
        return 0.02 if code == "unavailable" and not isinstance(self.path, Remote) else 1

    @abstractmethod
    def begin(self) -> None:
        """Once, when it has its `renew`."""

    @abstractmethod
    def flush(self) -> None:
        """Sends what has been posted."""

    @abstractmethod
    async def wait(self, call: Call) -> None:
        """Until its inbox has a frame, or it has been abandoned."""

    @abstractmethod
    async def offload(self, work: Callable[[], T]) -> T:
        """Runs something that blocks."""

    @abstractmethod
    def alongside(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        """Starts it, and gives a way to stop it if it can be stopped."""

    @abstractmethod
    def drop(self, call: Call) -> None:
        """As `abandon`, from anywhere, a finalizer included."""

    @staticmethod
    def time_left(call: Call, most: float) -> float:
        left = most if call.deadline is None else call.deadline - time.monotonic()
        if left <= 0:
            raise Timeout("the connection in the guest has reached its timeout")
        return min(left, most)

    def usable(self) -> bool:
        return self.failure is None

    async def next(self, call: Call) -> Map:
        if not call.inbox:
            await self.wait(call)
        try:
            return call.inbox.popleft()
        except IndexError:
            raise Cancelled("the stream has been closed") from None

    def write_some(self) -> bool:
        """Whether all has gone. `map` makes the system call, so that no interrupt comes before it is noted."""
        outbox = self.outbox
        try:
            while outbox:
                piece = outbox[0]
                size, view = len(piece), memoryview(piece)
                for sent in map(self.socket.send, (piece,), (SEND_FLAGS,)):
                    self.written += sent
                    if sent == size:
                        del outbox[0]
                    else:
                        outbox[0] = view[sent:]
        except BlockingIOError:
            return False
        except ConnectionError:
            outbox.clear()
            self.on_broken()
        except OSError as error:
            if error.errno != errno.EBADF:  # else it is the parent process's
                raise
            outbox.clear()
        return True

    @abstractmethod
    def on_broken(self) -> None:
        """Takes in the daemon's last words, and so finds the end of the connection."""

    def read_some(self, flags: int = 0) -> bool:
        """Whether anything happened."""
        data = b""
        try:
            for data in map(self.socket.recv, (READ_SIZE,), (flags,)):
                self.received += data
        except BlockingIOError:
            return False
        except ConnectionError:
            pass
        except OSError:
            if not self.failure:
                raise
        self.pinged = False
        self.take_in()
        if not data:
            self.lose_to_peer()
        return True

    def take_in(self) -> None:
        try:
            self.deliver()
        except (ValueError, TypeError, KeyError):
            self.received.clear()
            self.lose("does not speak sandpool's protocol, so that is some other program's socket")

    def on_silence(self) -> None:
        """Half of `patience` has passed without a byte."""
        if self.pinged:
            self.lose(f"has not answered for {self.patience:g} seconds")
        else:
            self.pinged = True
            self.tell("ping")

    def lose_to_peer(self) -> None:
        more = ", or your key is revoked" if isinstance(self.path, Remote) else ""
        self.lose(f"closed the connection, so it has stopped or is restarting{more}")

    def lose(self, what: str) -> None:
        self.end(
            "unavailable",
            f"sandpoold at {self.path} {what}. Check that it runs, and try again: the next call reconnects. "
            "After a crash or an upgrade, sandboxes go on, and `processes` lists the commands that were running.",
        )

    def end(self, code: str = "cancelled", message: str = "the client has been closed") -> None:
        self.fail({"code": code, "message": message})

    def fail(self, error: Map) -> None:
        super().fail(error)
        try:  # noqa: SIM105
            self.socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass


_links: weakref.WeakSet[Link] = weakref.WeakSet()


def _leave_to_parent() -> None:
    """A forked child must neither read its parent's replies nor keep its parent's sandboxes alive."""
    for link in list(_links):
        link.socket.close()
        link.holdings.ids.clear()
        link.failure = {"code": "unavailable", "message": "this request belongs to the parent process"}
    _links.clear()


os.register_at_fork(after_in_child=_leave_to_parent)
