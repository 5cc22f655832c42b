"""What every request passes before it is routed: its credentials, and the limits on its body."""

from __future__ import annotations

import asyncio
import re

from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import SandpoolError
from .answers import Refusal, api_of, error_response
from .credentials import identify
from .state import Gateway

LONGEST_SILENCE = 60
_UPLOADS = re.compile(r"/files|/process\.Process/StreamInput|/template-files/.*|/volumecontent/[^/]*/file")
# `curl -d` says this of JSON too.
_CURLS_TYPE = (b"content-type", b"application/x-www-form-urlencoded")
_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]


def too_large(limit: int, option: str) -> Refusal:
    return Refusal(413, f"the request is larger than {limit} bytes; send less, or have the operator raise {option}")


class _Exchange:
    def __init__(self, gateway: Gateway, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        upload = _UPLOADS.fullmatch(scope["path"])
        self._limit = gateway.settings.max_upload if upload else gateway.settings.max_body
        self._option = "--max-upload" if upload else "--max-body"
        self._size = 0
        self._complete = False
        self.status = 0
        #: The framework reports a body that it could not read in words of its own.
        self.refusal: Refusal | None = None

    def require_room(self, size: int) -> None:
        if size > self._limit:
            self.refusal = too_large(self._limit, self._option)
            raise self.refusal

    async def receive(self) -> Message:
        try:
            async with asyncio.timeout(None if self._complete else LONGEST_SILENCE):
                message = await self._receive()
        except TimeoutError:
            self.refusal = Refusal(408, f"the request's body stopped for {LONGEST_SILENCE} seconds; send it again")
            raise self.refusal from None
        self._complete = not message.get("more_body")
        self._size += len(message.get("body", b""))
        self.require_room(self._size)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], *_HEADERS]
        await self._send(message)


class Guard:
    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app = app
        self._gateway = gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if not _UPLOADS.fullmatch(scope["path"]):
            scope["headers"] = [header for header in scope["headers"] if header != _CURLS_TYPE]
        request = HTTPConnection(scope)
        if scope["type"] == "websocket":
            try:
                request.state.caller = identify(self._gateway, request)
            except Refusal:
                return await send({"type": "websocket.close"})
            return await self._app(scope, receive, send)
        request.state.exchange = exchange = _Exchange(self._gateway, scope, receive, send)
        try:
            if self._gateway.settings.cluster and scope["path"] == "/ready":
                request.state.gateway = self._gateway
            else:
                request.state.caller = identify(self._gateway, request)
            exchange.require_room(int(request.headers.get("content-length", 0)))
            await self._app(scope, exchange.receive, exchange.send)
        except (Refusal, SandpoolError) as error:
            if not exchange.status:  # else the response is cut short, which its client notices
                await error_response(error, scope["path"])(scope, receive, exchange.send)
        except ClientDisconnect:
            exchange.status = exchange.status or 499
        finally:
            self._gateway.answered[api_of(scope["path"]).partition("_")[0], exchange.status or 500] += 1
