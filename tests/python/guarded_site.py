"""A site on the loopback, with TLS, HTTP/2 and WebSockets, that answers only to those who send its key."""

import asyncio
import base64
import gzip
import hashlib
import socket
import threading
from contextlib import contextmanager

import hypercorn.asyncio
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.staticfiles import StaticFiles

from mirrors import Mirrors
from services import certify

KEY = "the-real/key+1"
_CREDENTIALS = (f"Bearer {KEY}", "Basic " + base64.b64encode(f"me:{KEY}".encode()).decode())


def _app(folder):
    turns = asyncio.Semaphore(0)

    async def repeat(request):
        return PlainTextResponse(f"{request.scope['http_version']} {KEY}", headers={"X-Key": KEY})

    async def headers(request):
        return JSONResponse(dict(request.headers))

    async def packed(_request):
        return Response(gzip.compress(KEY.encode() * 10_000), headers={"Content-Encoding": "gzip"})

    async def digest(request):
        return PlainTextResponse(hashlib.md5(await request.body()).hexdigest())

    async def events(_request):
        async def parts():
            yield f"first\n{KEY[:6]}"
            await turns.acquire()
            yield f"{KEY[6:]}\n"

        return StreamingResponse(parts())

    async def go_on(_request):
        turns.release()
        return Response()

    async def talk(peer):
        await peer.accept()
        async for text in peer.iter_text():
            await peer.send_text(text + KEY)

    routes = [
        Route(f"/{one.__name__}", one, methods=["GET", "POST"])
        for one in (repeat, headers, packed, digest, events, go_on)
    ]
    site = Starlette(
        routes=[*routes, WebSocketRoute("/talk", talk), Mount("/", StaticFiles(directory=folder, html=True))]
    )

    async def guarded(scope, receive, send):
        allowed = scope["type"] == "lifespan" or Headers(scope=scope).get("authorization") in _CREDENTIALS
        await (site if allowed else Response("", 401, {"WWW-Authenticate": 'Basic realm="site"'}))(scope, receive, send)

    return guarded


@contextmanager
def guarded_site(folder):
    """Gives its files as `Mirrors`. A daemon trusts it if it is started with the command in `trusting`."""
    certify(folder)
    listener = socket.create_server(("127.0.0.1", 0))
    site = Mirrors(folder, listener.getsockname()[1], "https")
    site.trusting = ["env", f"SSL_CERT_FILE={folder}/ca.pem"]
    config = hypercorn.Config.from_mapping(
        bind=f"fd://{listener.detach()}", certfile=f"{folder}/cert.pem", keyfile=f"{folder}/key.pem", graceful_timeout=0
    )
    config.keep_alive_timeout = 300  # an emulated guest is slow to send its request
    ended = threading.Event()
    serving = hypercorn.asyncio.serve(_app(folder), config, shutdown_trigger=lambda: asyncio.to_thread(ended.wait))
    threading.Thread(target=asyncio.run, args=(serving,), daemon=True).start()
    try:
        yield site
    finally:
        ended.set()
