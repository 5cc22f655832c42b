"""E2B's timeouts and pauses. There a paused sandbox has no timeout, and a request does not wake it."""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress

from ... import AsyncSandbox, NotFound, SandboxInfo, SandpoolError, Unavailable, Unsupported
from ..state import Caller, Gateway
from .labels import AUTO_PAUSE, AUTO_REBOOT, AUTO_RESUME, KEPT_UNTIL, PAUSE_AT, PAUSED, REBOOT, RETENTION
from .listing import number_in

DEFAULT_TIMEOUT = 300
#: How long a paused sandbox is kept by default, and the longest timeout.
KEPT = 30 * 86400
LONGEST_KEPT = 100 * 366 * 86400
_LONGEST_TTL = 365 * 86400
_RENEWED_EVERY = 3600
_SWEEP = 30


def is_paused(info: SandboxInfo) -> bool:
    return PAUSED in info.labels


def retention(labels: dict[str, str]) -> int | None:
    """None means for ever."""
    return number_in(labels, RETENTION, KEPT) or None


def seconds_kept(info: SandboxInfo) -> float:
    """Of one that is paused."""
    return max(number_in(info.labels, KEPT_UNTIL) - time.time(), info.ttl_ms / 1000)


async def keep(box: AsyncSandbox, seconds: int | None) -> None:
    """A paused one. Beyond the longest time to live, the sweep renews that."""
    seconds = seconds or LONGEST_KEPT
    if seconds > _LONGEST_TTL:
        await box.set_labels({KEPT_UNTIL: str(int(time.time()) + seconds)})
    else:
        await box.set_labels(remove=[KEPT_UNTIL])
    await box.set_ttl(min(seconds, _LONGEST_TTL))


def seconds_left(info: SandboxInfo) -> float:
    if PAUSE_AT in info.labels and not is_paused(info):
        with suppress(ValueError):  # its owner may have changed the label
            return min(max(int(info.labels[PAUSE_AT]) / 1000 - time.time(), 0), KEPT)
    return info.ttl_ms / 1000


async def set_timeout(caller: Caller, box: AsyncSandbox, labels: dict[str, str], seconds: float) -> None:
    if AUTO_PAUSE not in labels:
        return await box.set_ttl(max(seconds, 0.001))
    await box.set_labels({PAUSE_AT: str(int((time.time() + seconds) * 1000))})
    await box.set_ttl(seconds + KEPT)
    caller.gateway.rescheduled.set()


async def reboot(caller: Caller, box: AsyncSandbox) -> None:
    """It keeps its files, and loses its memory. Raises `Unsupported` on a back end with no disk."""
    checkpoint = await box.checkpoint()
    try:
        await box.restore(checkpoint, from_disk=True)
    finally:
        await caller.client.delete_checkpoint(checkpoint)


def require_disk(info: SandboxInfo) -> None:
    if info.isolation == "gvisor":
        raise Unsupported("a sandbox on gVisor has no disk to boot from; keep its memory, or use another back end")


async def pause(caller: Caller, box: AsyncSandbox, info: SandboxInfo, keeps_memory: bool) -> None:
    """Under the sandbox's lock. The label comes first, so that no new request wakes it again."""
    await box.set_labels({PAUSED: "1"} if keeps_memory else {PAUSED: "1", REBOOT: "1"})
    try:
        await keep(box, retention(info.labels))
        await box.pause()
    except SandpoolError:
        await box.set_ttl(max(info.ttl_ms / 1000, 0.001))
        await box.set_labels(remove=[PAUSED, REBOOT, KEPT_UNTIL])
        raise
    caller.note(box.id, "the sandbox was paused")


async def connect(caller: Caller, box: AsyncSandbox, seconds: float, keeps_memory: bool = True) -> bool:
    """Gives whether it was paused. A running one's life is never shortened."""
    async with caller.lock(box.id):
        info = await box.info()
        if is_paused(info):
            if REBOOT in info.labels or not keeps_memory:
                require_disk(info)
                await reboot(caller, box)
            await box.resume()
        if is_paused(info) or seconds > seconds_left(info):
            await set_timeout(caller, box, info.labels, seconds)
        if is_paused(info):
            await box.set_labels(remove=[PAUSED, REBOOT, KEPT_UNTIL])
            caller.note(box.id, "the sandbox was resumed")
        return is_paused(info)


async def wake(caller: Caller, box: AsyncSandbox, info: SandboxInfo) -> bool:
    """For a request that needs it running. Gives whether it now is."""
    if is_paused(info) and AUTO_RESUME in info.labels and REBOOT not in info.labels:
        await connect(caller, box, DEFAULT_TIMEOUT)
        return True
    return not is_paused(info)


def _needs_renewal(info: SandboxInfo) -> bool:
    return is_paused(info) and min(seconds_kept(info), _LONGEST_TTL) - info.ttl_ms / 1000 > _RENEWED_EVERY


def _due_in(info: SandboxInfo) -> float:
    if is_paused(info):  # a request that was under way at the pause may have woken it
        return 0 if info.state == "running" or _needs_renewal(info) else _SWEEP
    return seconds_left(info) if PAUSE_AT in info.labels else _SWEEP


async def _pause_if_due(caller: Caller, listed: SandboxInfo) -> None:
    box = AsyncSandbox.from_info(listed, client=caller.client)
    async with caller.lock(box.id):
        if _needs_renewal(info := await box.info()):
            await box.set_ttl(min(seconds_kept(info), _LONGEST_TTL))
        elif _due_in(info) <= 0:
            keeps_memory = AUTO_REBOOT not in info.labels
            await (box.pause() if is_paused(info) else pause(caller, box, info, keeps_memory))


async def _sweep(gateway: Gateway) -> float:
    """Gives the time of the next."""
    next_at = time.monotonic() + _SWEEP
    for tenant in gateway.keys.tenants():
        for label in (AUTO_PAUSE, PAUSED):
            listed = await gateway.own_client.call("list", tenant=tenant, labels={label: "1"})
            now = time.monotonic()
            for info, due_in in [(one, _due_in(one)) for one in map(SandboxInfo.of, listed["sandboxes"])]:
                if due_in > 0:
                    next_at = min(next_at, now + due_in)
                    continue
                try:
                    await _pause_if_due(Caller(gateway, tenant), info)
                except NotFound:
                    pass
                except SandpoolError as error:
                    logging.warning("cannot pause %s at its timeout: %r", info.id, str(error))
    return next_at


async def pause_when_due(gateway: Gateway) -> None:
    while True:
        gateway.rescheduled.clear()
        try:
            next_at = await _sweep(gateway)
        except SandpoolError as error:
            next_at = time.monotonic() + (1 if isinstance(error, Unavailable) else _SWEEP)
        await asyncio.sleep(0.25)  # however often timeouts are set
        with suppress(TimeoutError):
            await asyncio.wait_for(gateway.rescheduled.wait(), max(next_at - time.monotonic(), 0))
