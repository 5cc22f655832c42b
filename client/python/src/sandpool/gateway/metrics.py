"""`/metrics`: the figures of `sandpool stats --prometheus` that operators alert on, and the gateway's own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse

from ..errors import SandpoolError
from .answers import Map
from .state import Tenant

router = APIRouter(tags=["gateway"])

_OF_POOLS = (
    ("warm_target", "warm_target", "The size that the reserve should have now."),
    ("machines_max", "max", "The most machines at once."),
    ("waiting", "waiting", "Callers in the queue."),
    ("memory_bytes", "memory_bytes", "The machines' private memory."),
    ("hits_total", "hits", "Acquires that found a warm sandbox."),
    ("misses_total", "misses", "Acquires that did not."),
    ("failures_total", "failures", "Failed builds, and machines that died before they were leased."),
)


def _family(name: str, about: str, samples: Iterable[tuple[str, object]], kind: str = "gauge") -> Iterator[str]:
    """No label needs escaping: each is a fixed word or a template's name."""
    yield f"# HELP sandpool_{name} {about}\n# TYPE sandpool_{name} {'counter' if name.endswith('_total') else kind}\n"
    for rest, value in samples:
        yield f"sandpool_{name}{rest} {value}\n"


def _latencies(pools: list[Map], what: str) -> Iterator[tuple[str, object]]:
    for pool in pools:
        times, label = pool[f"{what}_us"], f'template="{pool["template"]}"'
        for quantile, field in (("0.5", "p50"), ("0.9", "p90"), ("0.99", "p99"), ("1", "max")):
            yield f'{{{label},quantile="{quantile}"}}', "NaN" if times[field] is None else times[field] / 1e6
        yield f"_sum{{{label}}}", times["sum"] / 1e6
        yield f"_count{{{label}}}", times["count"]


def _of_daemon(stats: Map) -> Iterator[str]:
    pools = stats["pools"]
    labelled = [(f'template="{pool["template"]}"', pool) for pool in pools]
    yield from _family("uptime_seconds", "Time since the daemon started.", [("", stats["uptime_ms"] / 1000)])
    yield from _family("connections", "Open connections.", [("", stats["connections"])])
    yield from _family("store_bytes", "The space that counts against the quota.", [("", stats["store"]["bytes"])])
    yield from _family("store_quota_bytes", "The store's quota.", [("", stats["store"]["quota_bytes"])])
    yield from _family("disk_free_bytes", "Free space under the state folder.", [("", stats["disk_free_bytes"])])
    yield from _family("disk_full", "Whether that disk is full.", [("", int(stats["disk_full"]))])
    phases = ("spare", "starting", "warm", "leased", "stopping")
    machines = [(f'{{{label},phase="{phase}"}}', pool[phase]) for label, pool in labelled for phase in phases]
    yield from _family("machines", "Machines in each phase.", machines)
    ready = [(f"{{{label}}}", int(pool["state"] in ("ready", "asleep"))) for label, pool in labelled]
    yield from _family("template_ready", "Whether the template has been built.", ready)
    for name, field, about in _OF_POOLS:
        yield from _family(name, about, [(f"{{{label}}}", pool[field]) for label, pool in labelled])
    for what in ("acquire", "restore", "exec"):
        yield from _family(f"{what}_seconds", f"The time of each {what}.", _latencies(pools, what), "summary")


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(caller: Tenant) -> PlainTextResponse:
    """In Prometheus's text format."""
    try:
        lines = list(_of_daemon(await caller.client.stats()))
    except SandpoolError:
        lines = []
    lines += _family("up", "Whether the daemon answers.", [("", int(bool(lines)))])
    counts = [(f'{{api="{api}",status="{status}"}}', n) for (api, status), n in sorted(caller.gateway.answered.items())]
    lines += _family("gateway_requests_total", "Requests that the gateway has answered.", counts)
    return PlainTextResponse("".join(lines), media_type="text/plain; version=0.0.4")
