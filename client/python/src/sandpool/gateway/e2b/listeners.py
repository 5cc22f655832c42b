"""Finds out what listens in a sandbox, with no program of its image."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress

from ... import AsyncSandbox, NotFound

_LARGEST_TABLE = 4 << 20


async def addresses_at(box: AsyncSandbox, port: int, tables: Iterable[str]) -> set[int]:
    """Those that are bound with that port. 0 stands for all interfaces. A table is "tcp", "udp6" or the like."""
    found = set()
    for table in tables:
        with suppress(NotFound):
            text = await box.files.read(f"/proc/net/{table}", length=_LARGEST_TABLE, cwd="/")
            state = b"0A" if table.startswith("tcp") else b"07"
            found |= {int(one, 16) for one in re.findall(rb" ([0-9A-F]{8,32}):%04X 0+:0000 %b " % (port, state), text)}
    return found
