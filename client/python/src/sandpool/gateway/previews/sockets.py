"""Passes a WebSocket between a browser and a guest."""

from __future__ import annotations

import asyncio
from contextlib import suppress

import h11
from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets.exceptions import InvalidState, ProtocolError
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side, State

from ...errors import SandpoolError
from ..answers import Refusal, first_of
from .visit import Guest, Visit

LARGEST_MESSAGE = 16 << 20
_GOING_AWAY = 1001


class _Carrier:
    def __init__(self, browser: WebSocket, guest: Guest) -> None:
        self._browser, self._guest = browser, guest
        self.protocol = Protocol(Side.CLIENT, state=State.OPEN, max_size=LARGEST_MESSAGE)
        self._writing = asyncio.Lock()

    async def _flush(self) -> None:
        if data := b"".join(self.protocol.data_to_send()):
            async with self._writing:
                await self._guest.write(data)

    async def inwards(self) -> None:
        while (message := await self._browser.receive())["type"] == "websocket.receive":
            if (text := message.get("text")) is not None:
                self.protocol.send_text(text.encode())
            else:
                self.protocol.send_binary(message["bytes"])
            await self._flush()
        try:
            self.protocol.send_close(message["code"], message.get("reason") or "")
        except ProtocolError:  # a code that only says that there was none
            self.protocol.send_close()
        await self._flush()

    async def outwards(self) -> None:
        data = self._guest.http.trailing_data[0] or await self._guest.tunnel.receive()
        is_text, message = False, bytearray()
        while data:
            self.protocol.receive_data(data)
            for frame in self.protocol.events_received():
                if not isinstance(frame, Frame) or frame.opcode not in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
                    continue
                is_text = frame.opcode == Opcode.TEXT or (frame.opcode == Opcode.CONT and is_text)
                message += frame.data
                if frame.fin:
                    await (
                        self._browser.send_text(message.decode(errors="replace"))
                        if is_text
                        else self._browser.send_bytes(bytes(message))
                    )
                    message.clear()
            await self._flush()
            data = await self._guest.tunnel.receive() if self.protocol.state is State.OPEN else b""


async def pass_socket(visit: Visit, browser: WebSocket) -> None:
    async with visit.connect() as guest:
        headers = [header for header in visit.headers if header[0] != b"sec-websocket-extensions"]
        headers += [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]
        await guest.send(h11.Request(method="GET", target=visit.target, headers=headers))
        await guest.send(h11.EndOfMessage())
        response = await guest.response()
        if response.status_code != 101:
            status = response.status_code if 400 <= response.status_code < 600 else 502
            raise Refusal(status, "The server in the sandbox refused the WebSocket.")
        given = visit.for_browser(response)
        chosen = next((value.decode("latin-1") for name, value in given if name == b"sec-websocket-protocol"), None)
        cookies = [header for header in given if header[0] == b"set-cookie"]
        await browser.accept(chosen if chosen in browser.scope["subprotocols"] else None, cookies)
        carrier = _Carrier(browser, guest)
        with suppress(SandpoolError, WebSocketDisconnect, InvalidState):
            await first_of(carrier.inwards(), carrier.outwards())
    closing = carrier.protocol.close_rcvd
    with suppress(RuntimeError, WebSocketDisconnect):  # the browser has closed it
        await (
            browser.close(closing.code, closing.reason)
            if closing and closing.code != 1005
            else browser.close(_GOING_AWAY)
        )
