"""Passes an HTTP request to a guest, and its response back, both as streams."""

from __future__ import annotations

import asyncio
from contextlib import suppress

import h11
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.responses import Response
from starlette.types import Receive, Send

from ...errors import Conflict
from ..answers import Refusal, first_of
from ..guard import LONGEST_SILENCE, too_large
from .visit import Guest, Visit


def exchange_token(visit: Visit, request: HTTPConnection) -> Response | None:
    """A page must never be shown at a URL with the token in it, so a browser gets that as a cookie instead."""
    is_page = request.headers.get("sec-fetch-mode") == "navigate" or "html" in request.headers.get("accept", "")
    if not (visit.token and visit.has_token_in_url and is_page):
        return None
    response = Response(status_code=307, headers={"Cache-Control": "no-store", "Referrer-Policy": "no-referrer"})
    response.raw_headers += [(b"location", visit.preview.origin.encode() + visit.target), *visit.cookie()]
    return response


async def _upload(guest: Guest, receive: Receive, limit: int) -> None:
    size, more = 0, True
    with suppress(Conflict):  # the server has answered without it
        while more:
            try:
                message = await asyncio.wait_for(receive(), LONGEST_SILENCE)
            except TimeoutError:
                raise Refusal(408, f"The request's body stopped for {LONGEST_SILENCE} seconds.") from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            if (size := size + len(message["body"])) > limit:
                raise too_large(limit, "--max-upload")
            await guest.send(h11.Data(message["body"]))
            more = message.get("more_body", False)
        await guest.send(h11.EndOfMessage())
    while (await receive())["type"] != "http.disconnect":
        pass


async def _download(guest: Guest, visit: Visit, send: Send) -> None:
    response = await guest.response()
    if not 200 <= response.status_code < 600:
        raise h11.RemoteProtocolError("no such status")
    headers = visit.for_browser(response)
    if any(name == b"transfer-encoding" for name, _ in response.headers):
        headers = [header for header in headers if header[0] != b"content-length"]
    await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
    while isinstance(event := await guest.next(), h11.Data):
        await send({"type": "http.response.body", "body": bytes(event.data), "more_body": True})
    await send({"type": "http.response.body"})


async def pass_request(visit: Visit, method: str, receive: Receive, send: Send, most_upload: int) -> None:
    async with visit.connect() as guest:
        headers = [*visit.headers, (b"connection", b"close")]
        await guest.send(h11.Request(method=method, target=visit.target, headers=headers))
        await first_of(_download(guest, visit, send), _upload(guest, receive, most_upload))
