"""Pages and times, as E2B's lists have them."""

from __future__ import annotations

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, TypeVar

from fastapi import Query, Response

from ..answers import Refusal

T = TypeVar("T")

Limit = Annotated[int, Query(ge=1, le=1000)]
NextToken = Annotated[str | None, Query(alias="nextToken")]


def timestamp(seconds: float) -> str:
    """A guest's file may have any time."""
    within = min(max(seconds, 0), 253402300799)
    return datetime.fromtimestamp(within, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def page_of(
    items: list[T], key: Callable[[T], tuple[str, int]], limit: int, token: str | None, response: Response
) -> list[T]:
    """`key` gives an item's id, and a number that rises along the list, for when that item has gone."""
    if token:
        last, _, rank = token.partition(":")
        if not rank.removeprefix("-").isdecimal() or len(rank) > 20:
            raise Refusal(400, "nextToken is not from a page of this list; start again without it")
        ids = [key(item)[0] for item in items]
        items = items[ids.index(last) + 1 :] if last in ids else [one for one in items if key(one)[1] >= int(rank)]
    if len(items) > limit:
        response.headers["X-Next-Token"] = "{}:{}".format(*key(items[limit - 1]))
    return items[:limit]
