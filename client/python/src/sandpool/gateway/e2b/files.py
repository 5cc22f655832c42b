"""E2B's uploads and downloads."""

from __future__ import annotations

import posixpath
from collections.abc import AsyncGenerator, AsyncIterator

from fastapi import APIRouter, Request, Response
from python_multipart.multipart import parse_options_header

from ... import AsyncStream
from ..answers import Map, Refusal, Streamed
from .filesystem import ATTRIBUTE
from .guest import Guest, Visit
from .privileges import Repeatable, with_sudo
from .uploads import Form, inflated

router = APIRouter(tags=["E2B, in a sandbox"])

_HEADER = "x-metadata-"


@router.get("/health", status_code=204)
async def health(_guest: Guest) -> None:
    """502 unless the sandbox is running."""


@router.get("/files")
async def download(guest: Guest, path: str, username: str | None = None) -> Response:
    async def begin(user: str | None) -> tuple[AsyncStream[int], bytes]:
        stream = guest.box.files.stream(await guest.absolute(path), user=user)
        return stream, await stream.read()

    async def contents() -> AsyncGenerator[bytes, None]:
        stream, data = await with_sudo(guest, begin)
        async with stream:
            while data:
                yield data
                data = await stream.read()

    return Streamed(contents(), "application/octet-stream", {"Content-Disposition": "attachment"})


async def _write(guest: Visit, path: str | None, data: AsyncIterator[bytes], metadata: dict[str, str]) -> Map:
    if not path:
        raise Refusal(400, "the file has no name; give `path` in the query")
    target = await guest.absolute(path)
    attributes = {ATTRIBUTE + name: value for name, value in metadata.items()}
    body, files = Repeatable(data), guest.box.files
    await with_sudo(guest, lambda user: files.write(target, body, attributes=attributes or None, user=user), target)
    return {"name": posixpath.basename(target), "type": "file", "path": target, "metadata": metadata}


@router.post("/files")
async def upload(guest: Guest, request: Request, path: str | None = None, username: str | None = None) -> list[Map]:
    """One file as the body, or a multipart form. `path` wins over the form's names."""
    metadata = {name.removeprefix(_HEADER): one for name, one in request.headers.items() if name.startswith(_HEADER)}
    body: AsyncIterator[bytes] = request.stream()
    match request.headers.get("content-encoding", "identity"):
        case "gzip":
            body = inflated(body, guest.caller.gateway.settings.max_upload)
        case other if other != "identity":
            raise Refusal(400, "the body has an unknown encoding; use gzip, or none")
    kind, parameters = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data":
        return [await _write(guest, path, body, metadata)]
    if not 0 < len(boundary := parameters.get(b"boundary", b"")) <= 200:
        raise Refusal(400, "the form's Content-Type needs a boundary of up to 200 bytes")
    form, written = Form(body, boundary), list[Map]()
    while (name := await form.next_name()) is not None:
        if path and written:
            raise Refusal(400, "`path` names one file, and the form has more; only the first is written")
        written.append(await _write(guest, path or name, form.contents(), metadata))
    return written
