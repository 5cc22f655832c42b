"""Takes the requests for previews' host names before anything else sees them, so none reaches the gateway's API."""

from __future__ import annotations

import asyncio
import html
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from ...errors import SandpoolError
from ..answers import Refusal
from ..e2b.hosts import admit_to_host
from ..state import Gateway
from .requests import exchange_token, pass_request
from .site import Preview
from .sockets import pass_socket
from .visit import Visit

MOST_CONNECTIONS = 768
MOST_OF_SANDBOX = 192
_OFFER_EVERY = 1


async def offer_previews(gateway: Gateway) -> None:
    """For ever, since a daemon forgets it when it restarts."""
    while True:
        with suppress(SandpoolError):
            await gateway.preview_client.call("serve_previews", url=gateway.settings.previews.origin_of("*"))
        await asyncio.sleep(_OFFER_EVERY)


def _page(refusal: Refusal) -> Response:
    page = f'<!doctype html>\n<meta charset="utf-8">\n<title>sandpool preview</title>\n<p>{html.escape(str(refusal))}\n'
    headers = {"Cache-Control": "no-store", "Content-Security-Policy": "default-src 'none'; sandbox"}
    return HTMLResponse(page, refusal.status, headers)


class PreviewServer:
    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app = app
        self._gateway = gateway
        self._open: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope) if scope["type"] != "lifespan" else None
        preview = self._gateway.settings.previews.preview_at(request.headers.get("host", "")) if request else None
        if not request or not preview:
            return await self._app(scope, receive, send)
        status = 0

        async def note_and_send(message: Message) -> None:
            nonlocal status
            status = status or message.get("status", 101)
            await send(message)

        try:
            await self._serve(preview, request, receive, note_and_send)
        except (Refusal, SandpoolError) as error:
            if not status:  # else the response is cut short, which its client notices
                refusal = (
                    error if isinstance(error, Refusal) else Refusal(503, f"The sandbox does not answer: {error}.")
                )
                await _page(refusal)(scope, receive, note_and_send)
        except ClientDisconnect:
            pass
        finally:
            self._gateway.answered["preview", status or 499] += 1

    async def _serve(self, preview: Preview, request: HTTPConnection, receive: Receive, send: Send) -> None:
        scope = request.scope
        if preview.is_e2b_host:
            visit = await admit_to_host(self._gateway, preview, request)
        else:
            visit = await Visit.admit(self._gateway.preview_client, preview, request)
        if scope["type"] == "http" and (redirect := exchange_token(visit, request)):
            return await redirect(scope, receive, send)
        with self._counted(preview.sandbox):
            if scope["type"] == "websocket":
                await pass_socket(visit, WebSocket(scope, receive, send))
            else:
                await pass_request(visit, scope["method"], receive, send, self._gateway.settings.max_upload)

    @contextmanager
    def _counted(self, sandbox: str) -> Iterator[None]:
        if self._open[sandbox] >= MOST_OF_SANDBOX or self._open.total() >= MOST_CONNECTIONS:
            raise Refusal(503, "Too many requests to previews are open. Try again soon.")
        self._open[sandbox] += 1
        try:
            yield
        finally:
            self._open -= Counter([sandbox])
