"""Acquires a sandbox, with a folder of this host as its workspace if one is given."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, cast

from ._channel import Channel
from ._core import Map
from ._workspace import send_changes, send_workspace, surveyed
from .errors import BadRequest, SandpoolError
from .options import Choices, Data, HostPath, RunOptions, fields_of, mounts_of
from .results import Checkpoint
from .streams import collect

_CHOICES = tuple(Choices.__annotations__)
_OF_COMMAND = RunOptions.__annotations__.keys() - {"user", "cwd", "env"}


def id_of(checkpoint: Checkpoint | str) -> str:
    return checkpoint.id if isinstance(checkpoint, Checkpoint) else checkpoint


async def _prepare(channel: Channel, template: str | None, terms: Mapping[str, Any]) -> tuple[Map, Map | None]:
    """Gives the request's fields. If its source has a workspace already, it also gives the arguments for a sync."""
    fields = fields_of(terms) if terms else {}
    if template is not None:
        fields["template"] = template
    if "checkpoint" in fields:
        fields["checkpoint"] = id_of(fields["checkpoint"])
    if "volumes" in fields:
        fields["volumes"] = mounts_of(fields["volumes"])
    chosen = {name: fields.pop(name) for name in _CHOICES if name in fields}
    if "workspace" not in fields:
        if given := next((name for name, value in chosen.items() if value), None):
            raise ValueError(f"`{given}` chooses the files of a workspace; give `workspace` too")
        return fields, None
    # The daemon would refuse a misspelt one too, but only once it has the files.
    for name in fields:
        if close := difflib.get_close_matches(name, _CHOICES, 1, 0.75):
            raise TypeError(f"unknown argument `{name}`; did you mean `{close[0]}`?")
    folder = fields.pop("workspace")
    source = fields_of({"template": template, "checkpoint": fields.get("checkpoint")})
    if "image" in fields or not (await channel.call("has_workspace", source))["has_workspace"]:
        return fields | {"workspace": await send_workspace(channel, folder, **chosen)}, None
    if fields.pop("read_only", False):
        raise BadRequest("its checkpoint or template has a workspace, which keeps its mode; leave `read_only` out")
    return fields, {"folder": folder, "choices": chosen}


async def _acquire_and_sync(channel: Channel, fields: Map, sync: Map) -> Map:
    # A retry may find a sandbox that is in use. It must not overwrite that with other files, or release it.
    may_be_retry = "idempotency_key" in fields
    acquired: Map = {}
    try:
        async with surveyed(channel, **sync) as survey:
            if may_be_retry:
                fields["labels"] = {**fields.get("labels", {}), "sandpool.workspace": survey.version}
            acquired = await channel.call("acquire", fields)
            await send_changes(channel, acquired["sandbox"], survey, force=True)
    except BaseException:
        if acquired and not may_be_retry:
            _release_soon(channel, acquired["sandbox"])
        raise
    return acquired


def _release_soon(channel: Channel, sandbox: str) -> None:
    """It does not wait, as its caller may have been cancelled."""
    with suppress(SandpoolError):
        link = channel.link()
        link.tell("release", sandbox=sandbox)
        link.flush()


def workspace_of(terms: Mapping[str, Any]) -> tuple[HostPath, Choices]:
    """What a later sync sends by default."""
    folder = terms.get("workspace")
    choices = cast(Choices, {name: terms[name] for name in _CHOICES if name in terms})
    return ("." if folder is None else os.path.abspath(folder)), choices


async def acquire(channel: Channel, template: str | None, terms: Mapping[str, Any]) -> Map:
    fields, sync = await _prepare(channel, template, terms)
    return await (_acquire_and_sync(channel, fields, sync) if sync else channel.call("acquire", fields))


async def run_once(
    channel: Channel, template: str | None, options: Mapping[str, Any], command: Map, stdin: Data | None
) -> Map:
    fields, sync = await _prepare(channel, template, {name: options[name] for name in options.keys() - _OF_COMMAND})
    command |= fields_of({name: options[name] for name in options.keys() & _OF_COMMAND})
    if not sync:
        return await collect(channel, "run", fields | command, stdin)
    sandbox = (await _acquire_and_sync(channel, fields, sync))["sandbox"]
    try:
        return await collect(channel, "exec", command | {"sandbox": sandbox}, stdin)
    finally:
        _release_soon(channel, sandbox)
