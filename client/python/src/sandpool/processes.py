"""Background processes and terminals."""

from __future__ import annotations

import signal as signals

from ._channel import Channel
from ._core import Map
from ._input import Pieces
from .options import Data, fields_of
from .results import Logs, ProcessInfo, Result
from .streams import WINDOW, AsyncStream


class AsyncProcess:
    """It belongs to its sandbox, so it outlives this object, and checkpoints carry it."""

    def __init__(self, channel: Channel, sandbox: str, info: ProcessInfo) -> None:
        self._channel = channel
        self._which = {"sandbox": sandbox, "process": info.process}
        #: As it was when it was started or listed.
        self.info = info

    def __repr__(self) -> str:
        return f"<process {self.info.process} {self.info.argv}>"

    async def _call(self, op: str, **options: object) -> Map:
        return await self._channel.call(op, self._which | fields_of(options))

    def attach(self, *, replay: bool = True, hang_up: bool = False) -> AsyncStream[Result]:
        """Its retained output, and then all that follows. Closing the stream leaves it running, unless `hang_up`."""
        fields = {**self._which, "replay": replay, "hang_up": hang_up, "window": WINDOW}
        return AsyncStream(self._channel, "attach", fields, Result.of)

    async def wait(self, timeout: float | None = None) -> Result:
        """Its end, with the last 256 KiB of output. Raises `Timeout` if it is still running by then."""
        return Result.of(await self._call("wait", timeout=timeout))

    async def logs(self) -> Logs:
        """The last 256 KiB of its output so far. It need not have ended."""
        return Logs.of(await self._call("logs"))

    async def write(self, data: Data) -> None:
        """Returns once the bytes are in its stdin."""
        pieces = Pieces(data)
        while piece := await pieces.next(self._channel.link()):
            await self._call("input", data=piece)

    async def close_stdin(self) -> None:
        """On a terminal, this types Ctrl-D."""
        await self._call("input", eof=True)

    async def signal(self, number: int = signals.SIGTERM) -> None:
        await self._call("signal", signal=int(number))

    async def kill(self) -> None:
        """Ends it and all that it started."""
        await self.signal(signals.SIGKILL)

    async def resize(self, rows: int, columns: int) -> None:
        await self._call("resize", rows=rows, columns=columns)
