"""E2B's file calls run as root, and give what they create to their user. Here that is so for a user who has sudo."""

from __future__ import annotations

import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from ... import AsyncSandbox, PermissionDenied
from ..answers import Refusal
from .commands import give
from .guest import Visit

T = TypeVar("T")

#: Far more than is on its way when a write is refused.
_MOST_KEPT = 16 << 20


class Repeatable:
    """A body that can be read again, for as long as only its start has been."""

    def __init__(self, body: AsyncIterator[bytes]) -> None:
        self._body, self._size = body, 0
        self._start: list[bytes] = []

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self._size > _MOST_KEPT:
            raise Refusal(403, "the user may not write that file; write it as root")
        for piece in self._start.copy():
            yield piece
        while (more := await anext(self._body, None)) is not None:
            self._size += len(more)
            if self._size <= _MOST_KEPT:
                self._start.append(more)
            else:
                self._start.clear()
            yield more


async def create_for(box: AsyncSandbox, user: str, path: str, create_as: Callable[[str], Awaitable[T]]) -> T:
    """The user gets all of the path that is new."""
    top = None
    while path != "/" and not await box.files.exists(path, user="root", cwd="/"):
        top, path = path, posixpath.dirname(path)
    result = await create_as("root")
    if top and not (done := await box.run(give(top, user), user="root", cwd="/")).ok:
        raise Refusal(500, f"{top!r} was made, but belongs to root: {done.stderr[-500:].strip()}")
    return result


async def _has_sudo(guest: Visit, user: str) -> bool:
    """A build gives `user` the rule even in an image that lacks the program."""
    if await guest.box.files.exists(f"/etc/sudoers.d/e2b-{user}", user="root", cwd="/"):
        return True
    return (await guest.box.run(["sudo", "-n", "true"], user=user, cwd="/", timeout=60)).ok


async def with_sudo(guest: Visit, work: Callable[[str | None], Awaitable[T]], creates: str | None = None) -> T:
    """`work` takes the user to act as. It is tried again as root if it was not permitted."""
    user = guest.user or guest.info.user
    try:
        return await work(guest.user)
    except PermissionDenied as error:
        if not error.errno or not await _has_sudo(guest, user):
            raise
    return await (create_for(guest.box, user, creates, work) if creates else work("root"))
