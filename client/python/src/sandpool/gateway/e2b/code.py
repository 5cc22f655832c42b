"""The routes of `e2b-code-interpreter`, on `run_code`."""

from __future__ import annotations

import base64
import json
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from fastapi import APIRouter, Response

from ... import NotFound, Shown, Unsupported
from ...options import InInterpreter, Language
from ..answers import Map, Refusal, Streamed, encoded
from .guest import Guest, Visit
from .unserved import Fields, unserved

router = APIRouter(tags=["E2B, in a sandbox"])

_LANGUAGES: dict[str, Language] = {"python": "python", "bash": "bash", "javascript": "javascript", "js": "javascript"}
#: Exists before its first code does.
_DEFAULT = "python"


class Code(Fields):
    code: str
    language: str | None = None
    context_id: str | None = None
    env_vars: dict[str, str] | None = None


class NewContext(Fields):
    language: str | None = None
    cwd: str | None = None


def _language(name: str | None) -> Language:
    if not (language := _LANGUAGES.get((name or _DEFAULT).strip().lower())):
        raise unserved(f"code in {str(name)[:50]!r}", "use python, javascript or bash, or run it as a command")
    return language


def _parsed(text: str | None) -> Any:
    """It is the guest's word, and may be anything."""
    try:
        value = json.loads(text or "", parse_constant=lambda _: None)
        json.dumps(value, allow_nan=False)  # as 1e999 would be
    except (ValueError, RecursionError):
        return None
    return value


def _columns(shown: Shown) -> Map | None:
    try:
        table = _parsed(shown.table_json)
        return {str(name): [row[at] for row in table["data"]] for at, name in enumerate(table["columns"])}
    except (TypeError, LookupError):
        return None


def _result(shown: Shown) -> Map:
    images = {
        form: base64.b64encode(data).decode() for form in ("png", "jpeg", "pdf") if (data := getattr(shown, form))
    }
    texts = {form: getattr(shown, form) for form in ("html", "markdown", "svg", "latex", "javascript")}
    is_quoted = len(shown.text) > 1 and shown.text[0] == shown.text[-1] and shown.text[0] in "'\""
    texts["text"] = shown.text[1:-1] if is_quoted else shown.text
    data = {"data": _columns(shown), "json": _parsed(shown.json), "chart": _parsed(shown.chart)}
    return {"type": "result", "is_main_result": shown.is_value} | images | texts | data


def _line(**fields: object) -> bytes:
    # The SDK also takes these for the ends of lines.
    text = encoded(fields).decode().translate({point: f"\\u{point:04x}" for point in (0x85, 0x2028, 0x2029)})
    return text.encode() + b"\n"


async def _contexts(guest: Visit) -> dict[str, Map]:
    """Each is an interpreter of the user who runs code, and has that one's name as its id."""
    user, usual = (guest.code_user or guest.info.user).partition(":")[0], await guest.absolute(".")
    found = {_DEFAULT: {"id": _DEFAULT, "language": "python", "cwd": usual}}
    for one in await guest.box.interpreters():
        if one.user == user or user.isdecimal():
            found[one.name] = {"id": one.name, "language": one.language, "cwd": one.cwd or usual}
    return found


async def _interpreter(guest: Visit, context: str) -> str:
    if (name := _DEFAULT if context == "default" else context) != _DEFAULT and name not in await _contexts(guest):
        raise Refusal(404, f"there is no context {context[:100]!r}; create one")
    return name


@router.post("/execute")
async def execute(guest: Guest, body: Code) -> Response:
    """A line of JSON for each output, result and error. If the client leaves, the code is interrupted."""
    if body.context_id and body.language:
        raise Refusal(400, "give a context or a language, and not both")
    name = await _interpreter(guest, body.context_id) if body.context_id else _language(body.language)
    options: InInterpreter = {"env": body.env_vars, "user": guest.code_user}
    if name != _DEFAULT:  # which the agent in a sandbox of any age can run
        options["interpreter"] = name

    async def lines() -> AsyncGenerator[bytes, None]:
        async with guest.box.stream_code(body.code, results=True, **options) as stream:
            async for chunk in stream:
                if chunk.result:
                    yield _line(**_result(chunk.result))
                elif chunk.text:
                    yield _line(type=chunk.stream, text=chunk.text, timestamp=time.time_ns())
            result = await stream.result()
        if result.execution_count:
            yield _line(type="number_of_executions", execution_count=result.execution_count)
        if error := result.exception:
            yield _line(type="error", name=error.name, value=error.message, traceback=error.traceback)

    async def lines_or_reason() -> AsyncGenerator[bytes, None]:
        """An interpreter that cannot start has printed why, after which it is too late for a status."""
        try:
            async with aclosing(lines()) as all_lines:
                async for line in all_lines:
                    yield line
        except Unsupported as error:
            yield _line(type="error", name="Unsupported", value=str(error), traceback="")

    return Streamed(lines_or_reason(), "application/x-ndjson")


@router.post("/contexts")
async def create_context(guest: Guest, body: NewContext) -> Map:
    language, cwd = _language(body.language), await guest.absolute(body.cwd or ".")
    await guest.box.files.stat(cwd + "/", user=guest.code_user)
    started = await guest.box.start_interpreter(str(uuid.uuid4()), language, cwd=cwd, user=guest.code_user)
    return {"id": started.name, "language": language, "cwd": cwd}


@router.get("/contexts")
async def list_contexts(guest: Guest) -> list[Map]:
    return list((await _contexts(guest)).values())


@router.post("/contexts/{context}/restart")
async def restart_context(guest: Guest, context: str) -> Map:
    name = await _interpreter(guest, context)
    with suppress(NotFound):  # the default has not begun
        await guest.box.restart_interpreter(name, user=guest.code_user)
    return {}


@router.delete("/contexts/{context}")
async def remove_context(guest: Guest, context: str) -> Map:
    name = await _interpreter(guest, context)
    with suppress(NotFound):
        await guest.box.remove_interpreter(name, user=guest.code_user)
    return {}
