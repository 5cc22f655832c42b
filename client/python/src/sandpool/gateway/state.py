"""What all requests share. Whatever must outlast the gateway is in the daemon, as labels."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from weakref import WeakValueDictionary

from fastapi import Depends, Request

from .. import AsyncClient, Overloaded
from .answers import Refusal
from .e2b.history import Histories
from .e2b.jobs import Jobs
from .keys import Keys
from .previews.site import Site

if TYPE_CHECKING:  # its packages are an extra
    from .cluster.store import Store

MOST_SOCKETS = 1024


@dataclass(frozen=True)
class Settings:
    socket: str
    #: The network rules of a sandbox that is to have the internet.
    internet: list[str]
    arrakis_template: str
    max_body: int
    max_upload: int
    novnc: Path
    cluster: bool
    store: Store | None
    previews: Site


class Gateway:
    def __init__(self, settings: Settings, keys: Keys) -> None:
        self.settings = settings
        self.keys = keys
        self.own_client = AsyncClient(settings.socket)
        self.preview_client = AsyncClient(settings.socket)
        #: By API and status.
        self.answered: Counter[tuple[str, int]] = Counter()
        #: The tenants of the sandboxes that were used last, since E2B's signed URLs do not name their sandbox.
        self.recent: dict[str, str] = {}
        #: Set when a sandbox has a new time at which to pause.
        self.rescheduled = asyncio.Event()
        #: By tenant.
        self.jobs: defaultdict[str, Jobs] = defaultdict(Jobs)
        self.histories = Histories()
        self._sockets: Counter[str] = Counter()
        self._clients: dict[tuple[str, str], AsyncClient] = {}
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    def client(self, tenant: str, purpose: str = "requests") -> AsyncClient:
        """Each has its own, so that one cannot use up the limits of another's connection."""
        if (tenant, purpose) not in self._clients:
            self._clients[tenant, purpose] = AsyncClient(self.settings.socket, tenant=tenant)
        return self._clients[tenant, purpose]

    @contextmanager
    def count_socket(self, tenant: str) -> Iterator[None]:
        """WebSockets last, so they must leave room for other tenants' and for requests."""
        if self._sockets[tenant] >= MOST_SOCKETS // 2 or self._sockets.total() >= MOST_SOCKETS:
            raise Overloaded("this gateway has too many connections, or too many of yours; share one, or close some")
        self._sockets[tenant] += 1
        try:
            yield
        finally:
            self._sockets[tenant] -= 1

    def lock(self, tenant: str, name: str) -> asyncio.Lock:
        return self._locks.setdefault((tenant, name), asyncio.Lock())

    def close(self) -> None:
        for client in (self.own_client, self.preview_client, *self._clients.values()):
            client.close()


@dataclass(frozen=True)
class Caller:
    gateway: Gateway
    tenant: str
    #: If it has only a token and not the key, the one sandbox, volume or upload that it may use.
    only: str | None = None

    @property
    def client(self) -> AsyncClient:
        return self.gateway.client(self.tenant)

    def lock(self, name: str) -> asyncio.Lock:
        """For changes that take several requests to the daemon."""
        return self.gateway.lock(self.tenant, name)

    def note(self, sandbox: str, message: str, level: str = "info") -> None:
        """For the sandbox's log in E2B's API."""
        self.gateway.histories.of(self.tenant, sandbox).note(message, level)


async def _with_key(request: Request) -> Caller:
    caller: Caller = request.state.caller
    if caller.only:
        raise Refusal(401, "a sandbox's token is not enough here; send the API key in the header X-API-Key")
    return caller


Tenant = Annotated[Caller, Depends(_with_key)]
