"""The routes of `e2b-code-interpreter`, on `run_code`."""

from __future__ import annotations

import base64
import json
import time
from collections.abc import AsyncGenerator

from fastapi import APIRouter, Response

from ... import Shown
from ..answers import Map, Streamed, encoded
from .guest import Guest
from .unserved import Fields, unserved, why_unserved

router = APIRouter(tags=["E2B, in a sandbox"])

CONTEXT = "default"


class Code(Fields):
    code: str
    language: str | None = None
    context_id: str | None = None
    env_vars: dict[str, str] | None = None


def _columns(shown: Shown) -> Map | None:
    """The table is the guest's word, and may be anything."""
    try:
        table = json.loads(shown.table_json or "", parse_constant=lambda _: None)
        return {str(name): [row[at] for row in table["data"]] for at, name in enumerate(table["columns"])}
    except (ValueError, TypeError, LookupError, RecursionError):
        return None


def _result(shown: Shown) -> Map:
    images = {form: base64.b64encode(data).decode() for form in ("png", "jpeg") if (data := getattr(shown, form))}
    texts = {form: getattr(shown, form) for form in ("text", "html", "markdown", "svg", "latex")}
    return {"type": "result", "is_main_result": shown.is_value, "data": _columns(shown), **images, **texts}


def _line(**fields: object) -> bytes:
    # The SDK also takes these for the ends of lines.
    text = encoded(fields).decode().translate({point: f"\\u{point:04x}" for point in (0x85, 0x2028, 0x2029)})
    return text.encode() + b"\n"


@router.post("/execute")
async def execute(guest: Guest, body: Code) -> Response:
    """A line of JSON for each output, result and error. If the client leaves, the code is interrupted."""
    if (body.language or "python").lower() != "python":
        raise unserved("code in other languages than Python", "run it as a command")
    if body.context_id not in (None, CONTEXT):
        raise why_unserved("POST", "/contexts")

    async def lines() -> AsyncGenerator[bytes, None]:
        async with guest.box.stream_code(body.code, env=body.env_vars, user=guest.code_user) as stream:
            async for chunk in stream:
                if chunk.text:
                    yield _line(type=chunk.stream, text=chunk.text, timestamp=time.time_ns())
            result = await stream.result()
        for shown in result.results:
            yield _line(**_result(shown))
        if error := result.exception:
            yield _line(type="error", name=error.name, value=error.message, traceback=error.traceback)

    return Streamed(lines(), "application/x-ndjson")


@router.get("/contexts")
async def list_contexts(guest: Guest) -> list[Map]:
    """There is one."""
    return [{"id": CONTEXT, "language": "python", "cwd": await guest.absolute(".")}]


@router.post(f"/contexts/{CONTEXT}/restart")
async def restart_context(guest: Guest) -> Map:
    await guest.box.run_code("", reset=True, user=guest.code_user)
    return {}
