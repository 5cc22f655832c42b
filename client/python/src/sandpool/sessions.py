"""A shell that keeps its state from one command to the next."""

from __future__ import annotations

from contextlib import suppress
from typing import Self, Unpack

from ._channel import Channel
from ._core import Map
from .errors import NotFound, ShuttingDown, Unavailable
from .options import Command, Data, InSession, SessionOptions, fields_of, script_of
from .results import Result
from .streams import AsyncStream, collect, streamed


class AsyncSession:
    """It belongs to its sandbox, so checkpoints carry it. In a copy, `copy.session(name)` finds it."""

    def __init__(self, channel: Channel, sandbox: str, name: str, user: str | None) -> None:
        self._channel = channel
        self._which = fields_of({"sandbox": sandbox, "user": user})
        self.name = name

    def __repr__(self) -> str:
        return f"<session {self.name} in {self._which['sandbox']}>"

    def _fields(self, command: Command, options: InSession) -> Map:
        if "user" in options:
            raise TypeError("a session has one user; give `user` to `session`")
        return fields_of(options) | self._which | {"session": self.name, "command": script_of(command)}

    async def run(self, command: Command, *, stdin: Data | None = None, **options: Unpack[SessionOptions]) -> Result:
        """As the sandbox's `run`. `env` and `cwd` are for this command only. The session outlasts any failure."""
        return Result.of(await collect(self._channel, "exec", self._fields(command, options), stdin))

    def stream(
        self, command: Command, *, stdin: Data | None = None, **options: Unpack[InSession]
    ) -> AsyncStream[Result]:
        fields = streamed(self._fields(command, options) | {"stdin_open": stdin is not None})
        return AsyncStream(self._channel, "exec", fields, Result.of, stdin)

    async def restart(self) -> None:
        """Ends the shell and its jobs. The next command runs in a new one."""
        await self._channel.call("restart_interpreter", self._which | {"interpreter": self.name})

    async def close(self) -> None:
        """Ends the shell and its jobs, and frees its name."""
        with suppress(NotFound):
            await self._channel.call("remove_interpreter", self._which | {"interpreter": self.name})

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        with suppress(Unavailable, ShuttingDown):
            await self.close()
