"""The daemon's protocol over a WebSocket, and the scheduler's probe.

The daemon binds the connection to the key's tenant, so the gateway never reads the client's frames.
"""

from __future__ import annotations

import asyncio
from contextlib import ExitStack, suppress

import msgpack
from fastapi import APIRouter, Request, WebSocket, WebSocketDisconnect

from ..._core import farewell, framed, result_of
from ...errors import SandpoolError, Unavailable
from ..answers import Json, first_of
from ..state import Caller

router = APIRouter(tags=["cluster"])

_PIECE = 256 << 10
_PATIENCE = 10
_PROBE_PATIENCE = 2
_KEY_CHECK = 1


@router.get("/ready")
async def ready(request: Request) -> Json:
    """200 if the daemon's templates work, its disk has room and it is not draining, or else 503. It needs no key."""
    try:
        async with asyncio.timeout(_PROBE_PATIENCE):
            stats = await request.state.gateway.own_client.stats()
        well = not (stats["draining"] or stats["disk_full"]) and all(
            one["state"] == "ready" and not one["blocked"] for one in stats["pools"] if one["kind"] == "configured"
        )
    except (SandpoolError, TimeoutError):
        well = False
    return Json({"ready": well}, 200 if well else 503)


async def _bind(daemon: asyncio.StreamReader, to_daemon: asyncio.StreamWriter, tenant: str) -> None:
    to_daemon.write(framed({"id": 0, "op": "bind_tenant", "tenant": tenant}))
    size = int.from_bytes(await daemon.readexactly(4), "big")
    result_of(msgpack.unpackb(await daemon.readexactly(size)))


async def _inwards(client: WebSocket, to_daemon: asyncio.StreamWriter) -> None:
    while (message := await client.receive())["type"] == "websocket.receive":
        to_daemon.write(message.get("bytes") or b"")
        await to_daemon.drain()


async def _outwards(client: WebSocket, daemon: asyncio.StreamReader) -> None:
    while data := await daemon.read(_PIECE):
        await client.send_bytes(data)


async def _revocation(caller: Caller) -> None:
    keys = caller.gateway.keys
    proof = keys.token(caller.tenant, "connection")
    while keys.bearer_of(proof, "connection"):
        await asyncio.sleep(_KEY_CHECK)
        keys.refresh()


async def _serve(client: WebSocket, caller: Caller) -> None:
    with ExitStack() as held:
        try:
            held.enter_context(caller.gateway.count_socket(caller.tenant))
            async with asyncio.timeout(_PATIENCE):
                daemon, to_daemon = await asyncio.open_unix_connection(caller.gateway.settings.socket)
                held.callback(to_daemon.transport.abort)
                await _bind(daemon, to_daemon, caller.tenant)
        except SandpoolError as error:
            return await client.send_bytes(farewell(error))
        except (OSError, EOFError):
            down = Unavailable(
                f"the daemon behind {client.url.netloc} is down or restarting; wait, or use another node"
            )
            return await client.send_bytes(farewell(down))
        await first_of(_inwards(client, to_daemon), _outwards(client, daemon), _revocation(caller))


@router.websocket("/cluster/socket")
async def carry(client: WebSocket) -> None:
    caller: Caller = client.state.caller
    with suppress(OSError, WebSocketDisconnect):
        if not caller.only:
            await client.accept()
            await _serve(client, caller)
    with suppress(RuntimeError, WebSocketDisconnect):  # the client has closed it
        await client.close()
