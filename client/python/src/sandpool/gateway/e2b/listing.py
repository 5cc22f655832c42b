"""Pages, times, metadata and logs, as E2B's lists have them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Annotated, Literal, TypeVar, get_args

from fastapi import Query, Response

from ..answers import Map, Refusal
from .labels import PREFIX

T = TypeVar("T")

#: The SDK decides by this what it may ask for.
GUEST_SERVER_VERSION = "0.6.4"

Level = Literal["debug", "info", "warn", "error"]
Limit = Annotated[int, Query(ge=1, le=1000)]
NextToken = Annotated[str | None, Query(alias="nextToken")]


def timestamp(seconds: float) -> str:
    """A guest's file may have any time."""
    within = min(max(seconds, 0), 253402300799)
    return datetime.fromtimestamp(within, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def number_in(labels: Mapping[str, str], name: str, default: int = 0) -> int:
    """Its owner may have changed the label."""
    return int(text) if (text := labels.get(name, "")).isdecimal() and len(text) < 16 else default


def metadata_in(labels: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in labels.items() if not name.startswith(PREFIX)}


def require_metadata(metadata: dict[str, str] | None) -> dict[str, str]:
    if any(name.startswith(PREFIX) for name in metadata or ()):
        raise Refusal(400, f"names that start with {PREFIX!r} are sandpool's own; rename that metadata")
    return metadata or {}


def at_level(entries: Iterable[Map], least: Level) -> list[Map]:
    levels = get_args(Level)
    return [entry for entry in entries if entry["level"] in levels[levels.index(least) :]]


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
