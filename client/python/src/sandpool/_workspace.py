"""Sends a folder to the daemon as a workspace, or to a sandbox that has one. Only what is missing there is sent."""

from __future__ import annotations

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Unpack

from ._channel import Channel
from ._core import Map
from ._selection import Selection
from ._shipment import CHOICE_KEY, FolderChanged, Listing, Shipment, Survey, parse_listing, revisions_of
from .errors import Conflict, Corrupt, NotFound, Unsupported
from .files import LARGEST_READ, gather
from .options import Choices, HostPath
from .streams import AsyncStream, pour, streamed

#: Each leaves a little unused room, and a pack of git's.
_MOST_REVISIONS = 100
#: It must fit in a frame, and in the daemon's reply.
_LARGEST_STORED_LISTING = 15 << 20


@asynccontextmanager
async def surveyed(channel: Channel, folder: HostPath, choices: Choices) -> AsyncIterator[Survey]:
    selection = Selection(folder, **choices)
    # Not in a `finally`: after a cancellation, a thread may still be at work in the selection's folder.
    try:
        yield await channel.link().offload(partial(Survey, selection))
    except Exception:
        selection.close()
        raise
    await channel.link().offload(selection.close)


class _Sender:
    def __init__(self, channel: Channel, survey: Survey) -> None:
        self._channel, self._survey, self._family = channel, survey, survey.folder_id + "/"
        self._name = self._family + survey.version

    async def _is_missing(self) -> bool:
        try:
            await self._channel.call("find_workspace", {"workspace": self._name})
        except NotFound:
            return True
        return False

    async def find_or_send(self) -> str:
        if not await self._is_missing():
            return self._name
        with suppress(NotFound, Unsupported, Corrupt):  # there is no earlier version to build on
            latest = await self._channel.call("latest_workspace", {"workspace": self._name})
            earlier = parse_listing(latest["listing"])
            if earlier and revisions_of(earlier) < _MOST_REVISIONS:
                return await self._put(earlier, {"base": latest["workspace"]})
        return await self._put({}, {})

    async def _put(self, earlier: Listing, fields: Map) -> str:
        # Now, as the daemon does not wait long for a client that sends nothing.
        shipment = await self._channel.link().offload(partial(Shipment, self._survey, earlier))
        listing = await self._channel.link().offload(shipment.listing)
        listed = fields | ({"listing": listing} if len(listing) <= _LARGEST_STORED_LISTING else {})
        while await self._is_missing():
            try:
                await pour(
                    self._channel, "put_workspace", listed | {"workspace": self._name}, shipment.archive(exact=True)
                )
                break
            except Conflict as error:  # of callers who come together, one sends it and the others wait for that
                if error.errno:
                    raise
            except FolderChanged:  # it may come back to the surveyed state, so it gets a name that nobody will ask for
                name = self._family + secrets.token_hex(12)
                await pour(self._channel, "put_workspace", fields | {"workspace": name}, shipment.archive(exact=False))
                return name
        return self._name


async def send_workspace(channel: Channel, folder: HostPath, **choices: Unpack[Choices]) -> str:
    """Gives its name there."""
    async with surveyed(channel, folder, choices) as survey:
        return await _Sender(channel, survey).find_or_send()


async def listing_in(channel: Channel, sandbox: str) -> Listing:
    """Of the files that the sandbox's workspace was last given."""
    stream = AsyncStream(channel, "workspace_files", streamed({"sandbox": sandbox}), dict)
    return parse_listing(await gather(stream, LARGEST_READ, "the sandbox's list of its files is too long to be true"))


async def send_changes(channel: Channel, sandbox: str, survey: Survey, force: bool) -> Map:
    # The listing comes from the guest, so it can only stop a sync, and never chooses what is sent.
    earlier = await listing_in(channel, sandbox)
    if not force and earlier.get("/folder", survey.folder_id) != survey.folder_id:
        raise Conflict(
            "the workspace came from another folder; name that one, or put this one in its place with `force`"
        )
    for key in earlier.keys() - survey.choices.keys():
        if key.startswith(CHOICE_KEY):
            raise Conflict(f"the workspace was sent with {key.removeprefix(CHOICE_KEY)[:200]!r}; give that again")
    shipment = await channel.link().offload(partial(Shipment, survey, earlier, keeps_old_objects=True))
    fields = {"sandbox": sandbox, "since": earlier.get("/version", ""), "force": force}
    return await pour(channel, "update_workspace", fields, shipment.archive(exact=False))
