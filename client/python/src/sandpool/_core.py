"""The protocol with no I/O: frames, and which open request each belongs to.

KeyboardInterrupt is raised only at a call or a loop's next turn. Statements that must happen together therefore have
neither between them, so that Ctrl-C never costs the connection, and with it the sandboxes.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any

import msgpack

from ._holdings import Holdings
from .errors import BadRequest, SandpoolError, TooLarge, error_from

Map = dict[str, Any]

LARGEST_FRAME = 16 << 20


class Call:
    """A request. Its inbox gets its events, and then its reply."""

    __slots__ = ("abandoned", "bell", "deadline", "id", "inbox", "reply", "request")

    def __init__(self, request: Map) -> None:
        self.id: int = request["id"]
        self.request = request
        self.inbox: deque[Map] = deque()
        self.reply: Map | None = None
        self.bell: Callable[[], object] | None = None
        self.abandoned = False
        #: On the monotonic clock. Waiting for a frame beyond it raises `Timeout`.
        self.deadline: float | None = None


def result_of(reply: Map) -> Map:
    if "error" in reply:
        raise error_from(reply["error"])
    result: Map = reply["result"]
    return result


def framed(message: Map) -> bytes:
    body: bytes = msgpack.packb(message)
    return len(body).to_bytes(4, "big") + body


def farewell(error: SandpoolError) -> bytes:
    """All that a connection gets if it never reaches the daemon."""
    return framed({"id": None, "error": {"code": error.code, "message": str(error), "may_have_started": False}})


class Session:
    """One connection's state. Any thread may open or abandon a call, and one at a time may `deliver`."""

    def __init__(self, tenant: str | None, holdings: Holdings) -> None:
        self.holdings = holdings
        self.outbox: deque[bytes | memoryview] = deque()
        self.received = bytearray()
        self.calls: dict[int, Call] = {}
        self.failure: Map | None = None
        self._tenant = tenant
        self._ids = count(1)

    def request(self, op: str, fields: Map) -> Call:
        """Nothing is sent until `post`, so the caller holds the call before there is anything to undo."""
        return Call({**fields, "id": next(self._ids), "op": op})

    def post(self, call: Call) -> None:
        request = call.request
        if request["op"] == "release":
            self.holdings.forget(request)
        if self._tenant is not None:
            request["tenant"] = self._tenant
        try:
            body = msgpack.packb(request, unicode_errors="surrogateescape")
        except UnicodeEncodeError as error:
            raise BadRequest(f"some text has half a character, {error.object[error.start]!a}; remove it") from None
        if len(body) > LARGEST_FRAME:
            raise TooLarge(f"this {request['op']} takes {len(body)} bytes, and a frame has 16 MiB; send less at once")
        frame = len(body).to_bytes(4, "big") + body
        self.calls[call.id] = call
        self.outbox += (frame,)
        if self.failure:
            self.fail(self.failure)

    def tell(self, op: str, **fields: object) -> None:
        """For a request whose reply nobody wants."""
        call = self.request(op, fields)
        call.abandoned = True
        self.post(call)

    def deliver(self) -> None:
        received = self.received
        while len(received) >= 4:
            end = 4 + int.from_bytes(received[:4], "big")
            if end > 4 + LARGEST_FRAME:
                raise ValueError("a frame is too long")
            if len(received) < end:
                return
            frame = msgpack.unpackb(received[4:end], unicode_errors="surrogateescape")
            number = frame["id"]
            if number is None:  # nothing says which request it means, so none can go on
                return self.fail(frame["error"])
            call = self.calls.get(number)
            del received[:end]
            if call is None:
                continue
            if "event" not in frame:
                if number in self.calls:
                    del self.calls[number]
                call.reply = frame
                if self.holdings.note(call.request, frame):
                    self.on_held()
            if not call.abandoned:
                call.inbox += (frame,)
            if call.abandoned and frame is call.reply:
                self._undo(call)
            elif bell := call.bell:
                bell()

    def on_held(self) -> None:
        """A sandbox now ends with this connection."""

    def abandon(self, call: Call) -> None:
        """Its caller has left without the reply, so the work stops, and what it has made is given back."""
        if call.abandoned:
            return
        call.abandoned = True
        call.inbox.clear()
        if call.reply:
            self._undo(call)
        elif call.id in self.calls:
            self.tell("cancel", request=call.id)
        if bell := call.bell:
            bell()

    def _undo(self, call: Call) -> None:
        request, result = call.request, (call.reply or {}).get("result")
        if result is None:
            return
        match request["op"]:
            case "acquire" if request.get("idempotency_key") is None:  # a retry with that key wants it
                self.tell("release", sandbox=result["sandbox"])
            case "fork":
                for copy in result["sandboxes"]:
                    self.tell("release", sandbox=copy)
            case "spawn" | "terminal":
                self.tell("signal", sandbox=request["sandbox"], process=result["process"], signal=9)
            case "watch":
                self.tell("unwatch", sandbox=request["sandbox"], watch=result["watch"])

    def fail(self, error: Map) -> None:
        """Answers every open call, and all later ones, with this error."""
        self.failure = error = self.failure or error
        started = error.get("may_have_started") is not False
        for number, call in self.calls.copy().items():
            if self.calls.pop(number, None) and not call.reply:
                runs = call.request["op"] in ("exec", "run", "spawn", "terminal", "run_code")
                call.reply = {"id": number, "error": {**error, "may_have_started": started if runs else None}}
                call.inbox.append(call.reply)
                if bell := call.bell:
                    bell()
