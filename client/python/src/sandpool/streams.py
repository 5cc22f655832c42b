"""Requests whose input or output comes in pieces."""

from __future__ import annotations

import codecs
import inspect
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import msgpack

from ._channel import Channel
from ._core import Map, result_of
from ._input import PIECE, Feeder, Pieces, whole
from .errors import Cancelled
from .options import Data
from .results import Chunk, Shown

T = TypeVar("T", covariant=True)

WINDOW = 1 << 20
_MOST_OUTPUT = 4 << 20


class AsyncStream(Generic[T]):
    """Iterate for its chunks, then take its `result`. Closing it early cancels the request. It has one reader."""

    def __init__(
        self, channel: Channel, op: str, fields: Map, parse: Callable[[Map], T], data: Data | None = None
    ) -> None:
        self._over = True
        pieces = None if data is None else Pieces(data)
        self._parse = parse
        self._owed = 0
        self._decoders: dict[Any, codecs.IncrementalDecoder] = {}
        self._link, self._call = channel.open(op, fields)
        self._feeder = self._unfed = pieces and Feeder(self._link, self._call, pieces)
        self._stop_feeder: Callable[[], object] = tuple
        self._over = False
        if self._feeder and "stdin_open" in fields:  # a command's input may depend on its output, or never come
            self._unfed, self._stop_feeder = None, self._link.alongside(self._feeder.feed())

    async def _event(self) -> Map | None:
        link, call = self._link, self._call
        if feeder := self._unfed:
            self._unfed = None
            await feeder.feed()
        while not self._over:
            try:
                frame = await link.next(call)
            except Cancelled as closed:
                raise (self._feeder and self._feeder.failure) or closed from None
            if "event" not in frame:
                self._over = True
                self._stop_feeder()
            elif frame["event"] == "result":
                return frame
            elif frame["event"] in ("stdout", "stderr", "data", "progress"):
                self._owed += len(frame["data"])
                if self._owed >= WINDOW // 2 and "window" in call.request and not call.reply:
                    owed, self._owed = self._owed, 0
                    link.tell("credit", request=call.id, bytes=owed)
                    link.flush()
                return frame
        return None

    def _outcome(self) -> Map:
        if self._call.abandoned or not self._call.reply:
            raise Cancelled("the stream was closed before its end")
        return result_of(self._call.reply)

    async def read(self) -> bytes:
        """The next bytes, with no decoding, or b"" at the end."""
        while frame := await self._event():
            if frame["event"] != "result" and (data := whole(frame["data"])):
                return data
        self._outcome()
        return b""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        if frame := await self._event():
            name, data = frame["event"], whole(frame["data"]) or b""
            if name == "result":
                shown = Shown.of(msgpack.unpackb(data))
                return Chunk(name, (shown.text + "\n").encode(errors="replace"), shown.text + "\n", shown)
            if name not in self._decoders:
                self._decoders[name] = codecs.getincrementaldecoder("utf-8")("replace")
            return Chunk(name, data, self._decoders[name].decode(data))
        while self._decoders:
            name, decoder = self._decoders.popitem()
            if tail := decoder.decode(b"", True):
                return Chunk(name, b"", tail)
        self._outcome()
        raise StopAsyncIteration

    async def result(self) -> T:
        """Waits for the end, and drops the chunks that have not been taken."""
        while await self._event():
            pass
        return self._parse(self._outcome())

    def close(self) -> None:
        if not self._over:
            self._over = True
            self._link.drop(self._call)
            self._stop_feeder()

    __del__ = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        self.close()


def streamed(fields: Map) -> Map:
    if fields.keys() & {"on_stdout", "on_stderr", "on_result"}:
        raise TypeError("a stream takes no callbacks; iterate over it, or use `run`")
    return {**fields, "stream": True, "window": WINDOW}


async def pour(channel: Channel, op: str, fields: Map, data: Data) -> Map:
    if data is None:
        raise TypeError("data is text, bytes, a binary file or an iterable of bytes, not None")
    async with AsyncStream(channel, op, {**fields, "stream": True}, dict, data) as stream:
        return await stream.result()


async def notify(listener: Callable[[Any], object] | None, news: object) -> None:
    if listener and news and inspect.isawaitable(pending := listener(news)):
        await pending


async def collect(channel: Channel, op: str, fields: Map, stdin: Data | None = None) -> Map:
    """Runs a command or code, with its output in the result. `fields` may have the listeners of `Output`."""
    listeners = {name: fields.pop(f"on_{name}", None) for name in ("stdout", "stderr")}
    if on_result := fields.pop("on_result", None):
        fields["stream_results"] = True
    if stdin is not None and (short := whole(stdin)) is not None and len(short) <= PIECE:
        fields["stdin"], stdin = short, None
    if stdin is not None:
        fields["stdin_open"] = True
    room = fields.get("max_output", _MOST_OUTPUT)
    beyond_one_reply = isinstance(room, int) and room > _MOST_OUTPUT
    if beyond_one_reply:
        del fields["max_output"]
    if not on_result and not any(listeners.values()) and not beyond_one_reply:
        if stdin is None:
            return await channel.call(op, fields)
        async with AsyncStream(channel, op, fields, dict, stdin) as stream:
            return await stream.result()
    kept, dropped = {name: bytearray() for name in listeners}, False
    async with AsyncStream(channel, op, streamed(fields), dict, stdin) as stream:
        async for chunk in stream:
            if chunk.result:
                await notify(on_result, chunk.result)
                continue
            left = room - len(kept[chunk.stream])
            kept[chunk.stream] += chunk.data[:left]
            dropped |= len(chunk.data) > left
            await notify(listeners[chunk.stream], chunk.text)
        result = await stream.result()
    return result | {name: bytes(data) for name, data in kept.items()} | {"truncated": result["truncated"] or dropped}
