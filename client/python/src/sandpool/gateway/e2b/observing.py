"""E2B's routes for a sandbox's metrics and logs. A sandbox is measured only once somebody has asked."""

from __future__ import annotations

import asyncio
import re
import time
from contextlib import suppress
from typing import Annotated, Literal

from fastapi import APIRouter, Query

from ... import AsyncSandbox, NotFound, SandpoolError
from ..answers import Map, Refusal
from ..state import Caller, Gateway, Tenant
from .history import History
from .listing import Level, Limit, at_level, timestamp

router = APIRouter(tags=["E2B"])

_EVERY = 5
_MEASURED_FOR = 15 * 60
_MOST_AT_ONCE = 100
_NEVER = 2**62
_LONGEST_PROBE = 20
_PROBE = ["/bin/sh", "-c", "cat /proc/meminfo; stat -f -c 'Disk: %S %b %f' /"]


def _usage(report: str) -> Map:
    """The report is the guest's word, and may be anything."""

    def numbers(name: str, count: int) -> list[int]:
        found = re.search(rf"^{name}:" + r" +(\d{1,15})" * count, report, re.MULTILINE)
        if not found:
            raise Refusal(500, f"the sandbox did not report its {name}; its image needs sh, cat and stat")
        return [int(number) for number in found.groups()]

    total, free, cache = (numbers(name, 1)[0] << 10 for name in ("MemTotal", "MemAvailable", "Cached"))
    block, blocks, unused = numbers("Disk", 3)
    return {"memUsed": max(total - free, 0), "memCache": cache, "diskUsed": max(blocks - unused, 0) * block}


async def _measure(caller: Caller, sandbox: str) -> History:
    """A paused sandbox is left alone."""
    box = await AsyncSandbox.attach(sandbox, client=caller.client)
    history = caller.gateway.histories.of(caller.tenant, box.id)
    async with caller.lock(box.id):
        info, now = await box.info(), time.time()
        if info.state == "running" and not (history.samples and history.samples[-1]["timestampUnix"] == int(now)):
            report = await box.run(_PROBE, cwd="/", user="root", timeout=_LONGEST_PROBE, max_output=1 << 16)
            if report.timed_out:
                raise Refusal(504, f"the sandbox did not report its usage in {_LONGEST_PROBE} seconds; try again")
            when = {"timestamp": timestamp(int(now)), "timestampUnix": int(now)}
            processor = {"cpuCount": info.vcpus or 1, "cpuUsedPct": min(info.cpu_percent / (info.vcpus or 1), 100)}
            size = {"memTotal": info.memory or 0, "diskTotal": info.disk or 0}
            history.samples.append(when | processor | size | _usage(report.stdout))
    return history


async def keep_measuring(gateway: Gateway) -> None:
    async def measure(tenant: str, sandbox: str, history: History) -> None:
        with suppress(SandpoolError, Refusal, TimeoutError):
            try:
                await asyncio.wait_for(_measure(Caller(gateway, tenant), sandbox), 2 * _EVERY)
            except NotFound:
                history.measured_until = 0

    while True:
        due = [(*key, one) for key, one in gateway.histories.items() if one.measured_until > time.monotonic()]
        await asyncio.gather(asyncio.sleep(_EVERY), *(measure(*one) for one in due))


@router.get("/sandboxes/metrics")
async def latest_metrics(caller: Tenant, sandbox_ids: Annotated[list[str], Query()]) -> Map:
    if len(ids := set(",".join(sandbox_ids).split(","))) > _MOST_AT_ONCE:
        raise Refusal(400, f"ask for at most {_MOST_AT_ONCE} sandboxes at once")
    latest = {}
    for sandbox in ids:
        with suppress(NotFound, IndexError):
            latest[sandbox] = (await _measure(caller, sandbox)).samples[-1]
    return {"sandboxes": latest}


@router.get("/sandboxes/{sandbox}/metrics")
async def metrics(caller: Tenant, sandbox: str, start: int = 0, end: int = _NEVER) -> list[Map]:
    history = await _measure(caller, sandbox)
    history.measured_until = time.monotonic() + _MEASURED_FOR
    return [sample for sample in history.samples if start <= sample["timestampUnix"] <= end]


async def _history(caller: Caller, sandbox: str) -> History:
    """It outlasts the sandbox."""
    if (caller.tenant, sandbox) not in caller.gateway.histories:
        sandbox = (await AsyncSandbox.attach(sandbox, client=caller.client)).id
    return caller.gateway.histories.of(caller.tenant, sandbox)


@router.get("/sandboxes/{sandbox}/logs")
async def lines_and_entries(caller: Tenant, sandbox: str, start: int = 0, limit: Limit = 1000) -> Map:
    entries = (await _history(caller, sandbox)).log(start, _NEVER)[:limit]
    return {"logs": [{"timestamp": one["timestamp"], "line": one["message"]} for one in entries], "logEntries": entries}


@router.get("/v2/sandboxes/{sandbox}/logs")
async def logs(
    caller: Tenant,
    sandbox: str,
    cursor: int | None = None,
    limit: Limit = 1000,
    direction: Literal["forward", "backward"] = "forward",
    level: Level = "debug",
    search: str = "",
) -> Map:
    history = await _history(caller, sandbox)
    entries = history.log(cursor or 0, _NEVER) if direction == "forward" else history.log(0, cursor or _NEVER)[::-1]
    return {"logs": [one for one in at_level(entries, level) if search in one["message"]][:limit]}
