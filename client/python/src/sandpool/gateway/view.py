"""A desktop's live view. The page and noVNC come from the host, as a guest's scripts must never run at this origin."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Request, WebSocket, WebSocketDisconnect
from fastapi.responses import FileResponse, HTMLResponse, Response
from pydantic import BaseModel

from .. import AsyncSandbox, AsyncTunnel, SandpoolError
from ..desktop import VNC_PORT
from .answers import Refusal, first_of
from .credentials import view_expiry, view_token
from .state import Caller, Tenant

router = APIRouter(tags=["gateway"])

_POLICY = "default-src 'none'; script-src 'self'; connect-src 'self'; img-src data:; style-src 'unsafe-inline'"
_PAGE = """<!doctype html>
<meta charset="utf-8">
<title>sandpool desktop</title>
<body style="margin: 0; background: #222; color: #ddd; font: 14px sans-serif">
<p id="status" style="position: fixed; margin: 1em">Connecting…</p>
<div id="screen" style="height: 100vh"></div>
<script type="module" src="view.js"></script>
"""
_SCRIPT = """import RFB from "./novnc/core/rfb.js";

const status = document.getElementById("status");
let failures = 0;

// A restore cuts the connection.
function connect() {
  const address = new URL("socket", location.href).href.replace(/^http/, "ws");
  const view = new RFB(document.getElementById("screen"), address);
  view.scaleViewport = true;
  view.addEventListener("connect", () => { failures = 0; status.textContent = ""; });
  view.addEventListener("disconnect", () => {
    const again = ++failures < 10;
    status.textContent = again ? "Reconnecting…" : "The sandbox has ended or is paused, or this link has expired.";
    if (again) setTimeout(connect, 1000);
  });
}
connect();
"""


class View(BaseModel):
    url: str
    expires: int


@router.post("/desktops/{sandbox}/view")
async def open_view(
    caller: Tenant, request: Request, sandbox: str, seconds: Annotated[int, Query(ge=1, le=86400)] = 3600
) -> View:
    """A link with which a browser can see and use this desktop, until it expires."""
    novnc = caller.gateway.settings.novnc
    if not (novnc / "core/rfb.js").is_file():
        raise Refusal(501, f"noVNC is not in {novnc}; install Debian's package novnc, or give --novnc")
    box = await AsyncSandbox.attach(sandbox, client=caller.client)
    await box.desktop.size()
    expires = int(time.time()) + seconds
    return View(url=f"{request.base_url}view/{view_token(caller, box.id, expires)}/", expires=expires)


@router.get("/view/{token}/", include_in_schema=False)
async def page() -> Response:
    return HTMLResponse(_PAGE, headers={"Content-Security-Policy": _POLICY})


@router.get("/view/{token}/view.js", include_in_schema=False)
async def script() -> Response:
    return Response(_SCRIPT, media_type="text/javascript")


@router.get("/view/{token}/novnc/{path:path}", include_in_schema=False)
async def library(request: Request, path: str) -> Response:
    plain = path.endswith(".js") and len(path) < 200 and all(part[:1].isalnum() for part in path.split("/"))
    file = request.state.caller.gateway.settings.novnc / path
    if not plain or not file.is_file():
        raise Refusal(404, "noVNC has no such script")
    return FileResponse(file, media_type="text/javascript")


async def _inwards(browser: WebSocket, tunnel: AsyncTunnel) -> None:
    while (message := await browser.receive())["type"] == "websocket.receive":
        await tunnel.send(message.get("bytes") or b"")


async def _outwards(browser: WebSocket, tunnel: AsyncTunnel) -> None:
    while data := await tunnel.receive():
        await browser.send_bytes(data)


@router.websocket("/view/{token}/socket")
async def carry(browser: WebSocket, token: str) -> None:
    caller: Caller = browser.state.caller
    with suppress(SandpoolError, WebSocketDisconnect), caller.gateway.count_socket(caller.tenant):
        box = await AsyncSandbox.attach(caller.only or "", client=caller.client)
        info = await box.info()
        if info.state == "running":  # a page that reconnects must not undo a pause
            await browser.accept("binary" if "binary" in browser.scope["subprotocols"] else None)
            async with box.connect(VNC_PORT) as tunnel:
                expiry = asyncio.sleep(view_expiry(token) - time.time())
                await first_of(_inwards(browser, tunnel), _outwards(browser, tunnel), expiry)
    with suppress(RuntimeError, WebSocketDisconnect):  # the browser has closed it
        await browser.close()
