"""Turns a recipe into a `build_template` request and its input."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from ._channel import Channel
from ._context import write_context
from ._core import Map
from ._folders import archive_of
from .options import Command, HostPath, OnText, Step, fields_of
from .streams import AsyncStream, notify


def _argv_of(command: Command) -> list[str]:
    """As in a template's file, a string is for sh."""
    return ["/bin/sh", "-c", command] if isinstance(command, str) else [os.fspath(word) for word in command]


def _take_dockerfile(fields: Map, archives: IO[bytes]) -> None:
    names = {"context": "context", "target": "target", "build_args": "args", "build_network": "network"}
    options = {names[name]: fields.pop(name) for name in names if name in fields}
    if "dockerfile" not in fields:
        if options:
            raise ValueError(f"{', '.join(names)} belong to a Dockerfile; give `dockerfile` too")
        return
    file = Path(fields["dockerfile"])
    write_context(Path(options.get("context", file.parent)), file, archives)
    fields["dockerfile"] = options | {"text": file.read_bytes(), "context": archives.tell()}


def _gather(layers: Sequence[HostPath] | None, steps: Sequence[Step], archives: IO[bytes]) -> Map:
    """The request states each archive's size, so they are all written first."""
    sizes, described = [], []
    for layer in layers or ():
        start = archives.tell()
        with open(layer, "rb") as file:
            shutil.copyfileobj(file, archives)
        sizes.append(archives.tell() - start)
    for step in steps:
        fields = fields_of(step)
        if "run" in step:
            fields["run"] = _argv_of(step["run"])
        if "copy" in step:
            start = archives.tell()
            archives.writelines(archive_of(step["copy"]))
            fields |= {"copy": archives.tell() - start, "title": os.fspath(step["copy"])}
        described.append(fields)
    archives.seek(0)
    return {"layers": None if layers is None else sizes, "steps": described}


async def build(
    channel: Channel,
    name: str,
    layers: Sequence[HostPath] | None,
    steps: Sequence[Step],
    recipe: Mapping[str, Any],
    on_output: OnText | None,
) -> Map:
    fields: Map = fields_of(recipe) | {"template": name, "stream": True}
    if isinstance(fields.get("ready"), int):
        fields["ready_port"] = fields.pop("ready")
    fields |= {key: _argv_of(fields[key]) for key in ("start", "ready", "after_copy") if key in fields}
    with tempfile.TemporaryFile() as archives:
        await channel.link().offload(lambda: _take_dockerfile(fields, archives))
        fields |= await channel.link().offload(lambda: _gather(layers, steps, archives))
        async with AsyncStream(channel, "build_template", fields, dict, archives) as stream:
            async for chunk in stream:
                await notify(on_output, chunk.text + "\n" if chunk.stream == "progress" else chunk.text)
            return await stream.result()
