"""Responses: JSON, streams, and errors in the form that each API's clients expect."""

from __future__ import annotations

import asyncio
import json
import struct
from collections.abc import AsyncGenerator, Coroutine, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi.responses import JSONResponse, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..errors import SandboxLost, SandpoolError

T = TypeVar("T")
Map = dict[str, Any]

STREAM_TYPE = "application/connect+json"
_STREAMS = ("/Start", "/Connect", "/StreamInput", "/WatchDir")
_NO_USER = "has no user "
_STATUS = {
    "bad_request": 400,
    "permission_denied": 403,
    "not_found": 404,
    "sandbox_lost": 404,
    "cancelled": 409,
    "conflict": 409,
    "incompatible": 409,
    "interrupted": 409,
    "too_large": 413,
    "overloaded": 429,
    "quota_exceeded": 429,
    "unsupported": 501,
    "shutting_down": 503,
    "timeout": 503,
    "unavailable": 503,
    "no_space": 507,
}
_RPC_CODE = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    408: "deadline_exceeded",
    409: "failed_precondition",
    413: "resource_exhausted",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    503: "unavailable",
    507: "resource_exhausted",
}


class Refusal(Exception):
    def __init__(self, status: int, message: str, rpc_code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.rpc_code = rpc_code or _RPC_CODE.get(status, "internal")

    def for_rpc(self) -> Map:
        return {"code": self.rpc_code, "message": str(self)}


def not_running(why: object) -> Refusal:
    """E2B's SDK knows a sandbox that has ended by this status and these words."""
    return Refusal(502, f"the running sandbox was not found: {why}")


def api_of(path: str) -> str:
    if path.startswith("/v1/"):
        return "arrakis"
    if path.startswith(("/process.", "/filesystem.")):
        return "e2b_rpc"
    if path.startswith(("/files", "/health", "/execute", "/contexts")):
        return "e2b_guest"
    if path.startswith(("/cluster/", "/ready")):
        return "cluster"
    return "own" if path.startswith(("/metrics", "/openapi", "/view", "/desktops")) else "e2b"


def refusal_of(error: Refusal | SandpoolError, api: str) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, SandboxLost) and api in ("e2b_rpc", "e2b_guest"):
        return not_running(error)
    if api in ("e2b_rpc", "e2b_guest") and not error.errno and _NO_USER in str(error):
        return Refusal(401, str(error))
    return Refusal(400 if error.errno in ("EISDIR", "ENOTDIR") else _STATUS.get(error.code, 500), str(error))


def encoded(value: object) -> bytes:
    """A guest's file name need not be UTF-8."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


class Json(JSONResponse):
    def render(self, content: object) -> bytes:
        return encoded(content)


def envelope(message: Map, last: bool = False) -> bytes:
    """One message of a stream in the Connect protocol."""
    body = encoded(message)
    return struct.pack(">BI", 2 if last else 0, len(body)) + body


def error_response(error: Refusal | SandpoolError, path: str) -> Response:
    refusal = refusal_of(error, api := api_of(path))
    if api == "e2b_rpc" and path.endswith(_STREAMS) and refusal.status != 401:  # their clients read no other body
        return Response(envelope({"error": refusal.for_rpc()}, last=True), media_type=STREAM_TYPE)
    if api == "arrakis":
        body: Map = {"error": {"message": str(refusal)}}
    elif api == "cluster":
        known = (
            code for code, status in _STATUS.items() if status == (403 if refusal.status == 401 else refusal.status)
        )
        body = {
            "code": error.code if isinstance(error, SandpoolError) else next(known, "bad_request"),
            "message": str(error),
        }
    else:
        body = refusal.for_rpc() if api == "e2b_rpc" else {"code": refusal.status, "message": str(refusal)}
    return Json(body, refusal.status, {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else None)


async def first_of(*works: Coroutine[Any, Any, T]) -> T:
    """The others are cancelled."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def unless_client_leaves(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    async def leaving() -> T:
        while (await receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    return await first_of(work, leaving())


class Streamed(Response):
    """The status waits for the first piece, so that an early failure is an ordinary error. A later one cuts it off."""

    def __init__(
        self, pieces: AsyncGenerator[bytes, None], media_type: str, headers: Mapping[str, str] | None = None
    ) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers(headers)
        self._pieces = pieces

    async def _send_all(self, send: Send) -> None:
        async with aclosing(self._pieces) as pieces:
            piece = await anext(pieces, None)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while piece is not None:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                piece = await anext(pieces, None)
        await send({"type": "http.response.body"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await unless_client_leaves(receive, self._send_all(send))
