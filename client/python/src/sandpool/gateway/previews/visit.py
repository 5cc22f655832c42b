"""One request to a preview: whether it may go on, and its connection to the guest."""

from __future__ import annotations

import asyncio
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import h11
from starlette.requests import HTTPConnection

from ... import AsyncClient, AsyncTunnel, NotFound, PermissionDenied
from ..answers import Refusal
from .site import TOKEN, TOKEN_HEADER, Headers, Preview, cookies_in
from .tls import TlsTunnel

#: All previews share one connection to the daemon, so guests that do not read must hold little of it.
_PIECE = 32 << 10
_LARGEST_HEAD = 256 << 10
_LONGEST_WAIT = 600
_LONGEST_HANDSHAKE = 60


class Guest:
    """An HTTP/1.1 connection to a port in a sandbox."""

    def __init__(self, tunnel: AsyncTunnel | TlsTunnel) -> None:
        self.tunnel = tunnel
        self.http = h11.Connection(h11.CLIENT, max_incomplete_event_size=_LARGEST_HEAD)

    async def write(self, data: bytes) -> None:
        for at in range(0, len(data), _PIECE):
            await self.tunnel.send(data[at : at + _PIECE])

    async def send(self, event: h11.Event) -> None:
        await self.write(self.http.send(event) or b"")

    async def next(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.tunnel.receive())
        return event

    async def response(self) -> h11.Response | h11.InformationalResponse:
        """The final one, or else a change of protocols."""
        try:
            async with asyncio.timeout(_LONGEST_WAIT):
                while isinstance(event := await self.next(), h11.InformationalResponse) and event.status_code != 101:
                    pass
        except TimeoutError:
            raise Refusal(504, f"The server in the sandbox did not answer in {_LONGEST_WAIT // 60} minutes.") from None
        if not isinstance(event, h11.Response | h11.InformationalResponse):
            raise h11.RemoteProtocolError("it closed the connection")
        return event


@dataclass(frozen=True)
class Visit:
    client: AsyncClient
    preview: Preview
    #: None if the preview is public.
    token: str | None
    expires_ms: int
    #: With no token in it.
    target: bytes
    has_token_in_url: bool
    headers: Headers
    #: The server in the guest speaks HTTPS.
    has_tls: bool = False

    @classmethod
    async def admit(cls, client: AsyncClient, preview: Preview, request: HTTPConnection) -> Visit:
        headers: Headers = request.scope["headers"]
        prefix = f"{TOKEN}=".encode()
        query: list[bytes] = request.scope["query_string"].split(b"&")
        in_url = [one.removeprefix(prefix) for one in query if one.startswith(prefix)]
        given = in_url or [value for name, value in headers if name == TOKEN_HEADER]
        prefix = f"{preview.cookie}=".encode()
        cookies = [one.removeprefix(prefix) for one in cookies_in(headers) if one.startswith(prefix)]
        token = (given or cookies or [b""])[-1][:100]
        try:
            found = await client.call("check_preview", preview=preview.name, token=token if token.isalnum() else None)
        except NotFound:
            raise Refusal(410, "The sandbox has ended.") from None
        except PermissionDenied as error:
            raise Refusal(401, f"{str(error).capitalize()}.") from None
        if found["token"] and not given and _is_from_another_page(preview, request):
            raise Refusal(403, "This preview is private, and the request came from another site's page.")
        if found["token"] and "service-worker" in request.headers:  # it would see the token in the next link
            raise Refusal(403, "A private preview cannot have a service worker. Use a public one.")
        rest = b"&".join(one for one in query if not one.startswith(f"{TOKEN}=".encode()))
        target = request.scope["raw_path"] + (b"?" + rest if rest else b"")
        for_guest = preview.for_guest(headers, found["token"])
        return cls(client, preview, found["token"], found["expires_ms"], target, bool(in_url), for_guest)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Guest]:
        port = self.preview.port
        if self.preview.is_e2b_host:
            tunnel = AsyncTunnel(self.client._channel, "connect", {"sandbox": self.preview.sandbox, "port": port})
        else:
            fields = {"preview": self.preview.name, "token": self.token}
            tunnel = AsyncTunnel(self.client._channel, "connect_preview", fields)
        try:
            async with tunnel:
                yield Guest(
                    await asyncio.wait_for(TlsTunnel(tunnel).shake_hands(), _LONGEST_HANDSHAKE)
                    if self.has_tls
                    else tunnel
                )
        except NotFound:
            raise Refusal(
                502, f"Nothing listens on port {port} in the sandbox. Start its server on 127.0.0.1, and reload."
            ) from None
        except (ssl.SSLError, TimeoutError):
            if not self.has_tls:
                raise
            raise Refusal(502, f"The server on port {port} in the sandbox did not answer in HTTPS.") from None
        except h11.ProtocolError:
            raise Refusal(502, f"The server on port {port} in the sandbox did not answer in HTTP.") from None

    def for_browser(self, response: h11.Response | h11.InformationalResponse) -> Headers:
        return self.preview.for_browser(list(response.headers), private=self.token is not None) + self.cookie()

    def cookie(self) -> Headers:
        """It stands in for a token in the URL from now on."""
        if not (self.token and self.has_token_in_url):
            return []
        return [
            (b"set-cookie", self.preview.set_cookie(self.token, max(self.expires_ms // 1000 - int(time.time()), 1)))
        ]


def _is_from_another_page(preview: Preview, request: HTTPConnection) -> bool:
    """Previews under one domain are one site to a browser, which sends each one's cookies with the others' requests."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        follows_link = headers.get("sec-fetch-mode") == "navigate" and request.scope.get("method") == "GET"
        return site not in ("same-origin", "none") and not follows_link
    return headers.get("origin", preview.origin) != preview.origin
