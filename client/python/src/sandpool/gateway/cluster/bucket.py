"""Requests to an S3-compatible bucket, with time limits, and with errors that a tenant may see."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from obstore.store import S3Store

from ..._urls import web_address
from ...errors import IoError
from ..answers import T
from ..keys import log

_PIECE = 1 << 20
_LONGEST_SILENCE = 20
_LONGEST_OBJECT = 60


@contextmanager
def _explained() -> Iterator[None]:
    """The library's own words may name the bucket and other secrets of the operator, so they go to the log."""
    try:
        yield
    except Exception as error:
        log.error("the shared store failed: %s", str(error).partition("\n\nDebug source")[0] or "it is silent")
        raise IoError("the shared store failed; try again, or have the operator read the gateway's log") from None


def _soon(step: Awaitable[T]) -> Awaitable[T]:
    return asyncio.wait_for(step, _LONGEST_SILENCE)


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[object]], at_once: int) -> None:
    """The first failure stops the rest, and is raised as it is."""
    left = iter(items)

    async def worker() -> None:
        for item in left:
            await work(item)

    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(at_once):
                workers.create_task(worker())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


@dataclass(frozen=True)
class Listed:
    size: int
    written: datetime


@dataclass(frozen=True)
class Folder:
    """The objects under one prefix. `folder / "name"` is the one inside it."""

    _bucket: S3Store
    path: str

    def __truediv__(self, name: str) -> Folder:
        return Folder(self._bucket, f"{self.path}/{name}".lstrip("/"))

    async def put(self, name: str, data: bytes) -> None:
        with _explained():
            request = self._bucket.put_async((self / name).path, data, use_multipart=False)
            await asyncio.wait_for(request, _LONGEST_OBJECT)

    async def has(self, name: str) -> bool:
        with _explained(), suppress(FileNotFoundError):
            await _soon(self._bucket.head_async((self / name).path))
            return True
        return False

    async def get(self, name: str, first_bytes: int | None = None) -> bytes | None:
        """None if it is missing."""
        with _explained(), suppress(FileNotFoundError):
            path = (self / name).path
            found = await _soon(
                self._bucket.get_async(path, options={"range": (0, first_bytes)} if first_bytes else {})
            )
            return bytes(await asyncio.wait_for(found.bytes_async(), _LONGEST_OBJECT))
        return None

    async def stream(self, name: str) -> AsyncIterator[bytes]:
        with _explained():
            pieces = aiter((await _soon(self._bucket.get_async((self / name).path))).stream(_PIECE))
            while (piece := await _soon(anext(pieces, None))) is not None:
                yield bytes(piece)

    async def delete(self, name: str) -> None:
        """One that has gone already is no error."""
        with _explained(), suppress(FileNotFoundError):
            await _soon(self._bucket.delete_async((self / name).path))

    async def objects(self) -> dict[str, Listed]:
        found: dict[str, Listed] = {}
        with _explained():
            pages = aiter(self._bucket.list(self.path))
            while page := await _soon(anext(pages, None)):
                found |= {one["path"].rpartition("/")[2]: Listed(one["size"], one["last_modified"]) for one in page}
        return found

    async def folders(self) -> list[str]:
        with _explained():
            listed = await _soon(self._bucket.list_with_delimiter_async(self.path))
        return [path.rpartition("/")[2] for path in listed["common_prefixes"]]


def open_bucket(url: str) -> Folder:
    """Raises ValueError. Nothing is dialled yet."""
    parts = web_address(url, "the store")
    name, _, prefix = parts.path.strip("/").partition("/")
    if not name:
        raise ValueError(f"{url} names no bucket; write it as https://HOST/BUCKET")
    # Without them, the library would ask a cloud's metadata service.
    if not (os.environ.get("AWS_ACCESS_KEY_ID") and os.environ.get("AWS_SECRET_ACCESS_KEY")):
        raise ValueError("it needs a key; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    bucket = S3Store(
        name,
        endpoint=f"{parts.scheme}://{parts.netloc}",
        virtual_hosted_style_request=False,
        client_options={"allow_http": parts.scheme == "http", "timeout": timedelta(minutes=10)},
        retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=30)},
    )
    return Folder(bucket, prefix)
