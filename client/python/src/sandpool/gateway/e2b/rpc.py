"""The streams of the Connect protocol, with JSON. Its other calls are plain POSTs."""

from __future__ import annotations

import asyncio
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import aclosing, suppress
from typing import TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError

from ... import SandpoolError
from ..answers import STREAM_TYPE, Map, Refusal, Streamed, envelope, refusal_of
from ..guard import too_large

Message = TypeVar("Message", bound=BaseModel)
T = TypeVar("T")

# Proxies and clients give up a stream that is silent.
_KEEPALIVE = 20


async def messages(request: Request, model: type[Message]) -> AsyncIterator[Message]:
    pending, limit = bytearray(), request.state.caller.gateway.settings.max_body
    async for piece in request.stream():
        pending += piece
        while len(pending) >= 5:
            flags, size = struct.unpack_from(">BI", pending)
            if flags or not request.headers.get("content-type", "").startswith(STREAM_TYPE):
                raise Refusal(400, f"send {STREAM_TYPE}, with no compression")
            if size > limit:
                raise too_large(limit, "--max-body")
            if len(pending) < 5 + size:
                break
            try:
                message = model.model_validate_json(pending[5 : 5 + size])
            except ValidationError as error:
                fault = error.errors()[0]
                raise Refusal(400, f"{'.'.join(map(str, fault['loc'])) or 'the message'}: {fault['msg']}") from None
            del pending[: 5 + size]
            yield message
    if pending:
        raise Refusal(400, "the request ends within a message; send it again")


async def only_message(request: Request, model: type[Message]) -> Message:
    found: Message | None = None
    async for message in messages(request, model):
        if found:
            raise Refusal(400, "this call takes one message")
        found = message
    if not found:
        raise Refusal(400, "this call takes one message")
    return found


def stream_of(replies: AsyncGenerator[Map, None]) -> Streamed:
    async def envelopes() -> AsyncGenerator[bytes, None]:
        try:
            async with aclosing(replies):
                async for reply in replies:
                    yield envelope(reply)
        except (Refusal, SandpoolError) as error:
            yield envelope({"error": refusal_of(error, "e2b_rpc").for_rpc()}, last=True)
        else:
            yield envelope({}, last=True)

    return Streamed(envelopes(), STREAM_TYPE)


async def until_keepalive(waiting: Awaitable[T]) -> T | None:
    """For a wait that loses nothing by being cancelled."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_KEEPALIVE):
            return await waiting
    return None
