"""Reads an upload's body as it comes, so that none of it lies in the gateway's memory or on its disk."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import AsyncIterator

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from ..._input import PIECE
from ..answers import Refusal
from ..guard import too_large

MOST_PARTS = 10_000
_LONGEST_HEADERS = 16 << 10


async def inflated(body: AsyncIterator[bytes], limit: int) -> AsyncIterator[bytes]:
    inflater, size = zlib.decompressobj(zlib.MAX_WBITS | 16), 0
    try:
        async for piece in body:
            while data := inflater.decompress(piece, PIECE):
                if (size := size + len(data)) > limit:
                    raise too_large(limit, "--max-upload")
                yield data
                piece = inflater.unconsumed_tail
            if inflater.unused_data:
                raise zlib.error("more follows its end")
        if not inflater.eof:
            raise zlib.error("it is cut short")
    except zlib.error as error:
        raise Refusal(400, f"the body is not one gzip stream ({error}); send it again") from None


class Form:
    """The files of a multipart body. Read each one's `contents` to the end before the next."""

    def __init__(self, body: AsyncIterator[bytes], boundary: bytes) -> None:
        self._body = body
        #: For each part its headers, its data, and None.
        self._parsed: deque[bytes | None] = deque()
        self._headers = bytearray()
        self._parts = 0
        self._ended = False
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header,
                "on_header_value": self._on_header,
                "on_header_end": lambda: self._on_header(b"\n", 0, 1),
                "on_headers_finished": self._on_headers_end,
                "on_part_data": lambda data, start, end: self._parsed.append(data[start:end]),
                "on_part_end": lambda: self._parsed.append(None),
                "on_end": lambda: setattr(self, "_ended", True),
            },
        )

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]
        if len(self._headers) > _LONGEST_HEADERS:
            raise Refusal(400, "a part of the form has more than 16 KiB of headers; shorten its name")

    def _on_headers_end(self) -> None:
        self._parts += 1
        if self._parts > MOST_PARTS:
            raise Refusal(413, f"the form has more than {MOST_PARTS} files; send them in several requests")
        self._parsed.append(bytes(self._headers))
        self._headers.clear()

    async def _next(self) -> bytes | None:
        while not self._parsed and not self._ended:
            if (piece := await anext(self._body, None)) is None:
                raise Refusal(400, "the form is cut short; send it again")
            try:
                self._parser.write(piece)
            except FormParserError as error:
                raise Refusal(400, f"the body is not a multipart form: {error}") from None
        return self._parsed.popleft() if self._parsed else None

    async def next_name(self) -> str | None:
        """The file name of the next part, which may be empty, or None after the last."""
        if (headers := await self._next()) is None:
            return None
        line = next((one for one in headers.split(b"\n") if one.lower().startswith(b"content-disposition")), b"")
        name = parse_options_header(line[len("content-disposition") :])[1].get(b"filename", b"")
        # The only escapes that senders of forms apply.
        return name.replace(b"%22", b'"').replace(b"%0D", b"\r").replace(b"%0A", b"\n").decode(errors="surrogateescape")

    async def contents(self) -> AsyncIterator[bytes]:
        while (data := await self._next()) is not None:
            yield data
