"""The S3-compatible store through which checkpoints move. An object is an export, at v1/TENANT/ID."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from ..._urls import web_address
from ...errors import IoError, NotFound, SandpoolError
from ..answers import T
from ..keys import log

if TYPE_CHECKING:
    from obstore.store import S3Store

_PIECE = 1 << 20
_PART = 8 << 20
_LONGEST_SILENCE = 20


def _open(url: str) -> S3Store:
    try:
        from obstore.store import S3Store
    except ImportError:
        raise ValueError("it needs the package obstore; install sandpool with its extra [store]") from None
    parts = web_address(url, "the store")
    bucket, _, prefix = parts.path.strip("/").partition("/")
    if not bucket:
        raise ValueError(f"{url} names no bucket; write it as https://HOST/BUCKET")
    # Without them, the library would ask a cloud's metadata service.
    if not (os.environ.get("AWS_ACCESS_KEY_ID") and os.environ.get("AWS_SECRET_ACCESS_KEY")):
        raise ValueError("it needs a key; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    return S3Store(
        bucket,
        prefix=f"{prefix}/v1".lstrip("/"),
        endpoint=f"{parts.scheme}://{parts.netloc}",
        virtual_hosted_style_request=False,
        client_options={"allow_http": parts.scheme == "http", "timeout": timedelta(minutes=10)},
        retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=30)},
    )


@contextmanager
def _explained(saved: str = "") -> Iterator[None]:
    """The library's own words may name the bucket and other secrets of the operator, so they go to the log."""
    try:
        yield
    except SandpoolError:
        raise
    except Exception as error:
        if saved and isinstance(error, FileNotFoundError):
            raise NotFound(f"the shared store has no checkpoint {saved} of yours; `saved()` lists them") from None
        log.error("the shared store failed: %s", str(error).partition("\n\nDebug source")[0] or "it is silent")
        raise IoError("the shared store failed; try again, or have the operator read the gateway's log") from None


def _soon(step: Awaitable[T]) -> Awaitable[T]:
    return asyncio.wait_for(step, _LONGEST_SILENCE)


class Store:
    def __init__(self, url: str) -> None:
        """Raises ValueError. Nothing is dialled yet."""
        self._bucket = _open(url)

    async def put(self, tenant: str, saved: str, pieces: AsyncIterator[bytes]) -> None:
        """It appears whole or not at all."""
        with _explained():
            await self._bucket.put_async(f"{tenant}/{saved}", pieces, chunk_size=_PART, max_concurrency=2)

    async def require(self, tenant: str, saved: str) -> None:
        with _explained(saved):
            await _soon(self._bucket.head_async(f"{tenant}/{saved}"))

    async def get(self, tenant: str, saved: str) -> AsyncIterator[bytes]:
        with _explained(saved):
            pieces = aiter((await _soon(self._bucket.get_async(f"{tenant}/{saved}"))).stream(_PIECE))
            while (piece := await _soon(anext(pieces, None))) is not None:
                yield bytes(piece)

    async def delete(self, tenant: str, saved: str) -> None:
        with _explained():
            await _soon(self._bucket.delete_async(f"{tenant}/{saved}"))

    async def names(self, tenant: str) -> list[str]:
        with _explained():
            return sorted(
                one["path"].rpartition("/")[2] for one in await _soon(self._bucket.list(tenant).collect_async())
            )
