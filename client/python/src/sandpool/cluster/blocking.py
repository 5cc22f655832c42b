"""The cluster for threads."""

from __future__ import annotations

from collections.abc import Callable

from .._thread_link import drive
from ..blocking import Client, Sandbox, _blocking, _Closing, _giving, _Over, _plain, _ThreadClient
from ..client import AsyncClient
from ..options import HostPath
from .cluster import AsyncCluster, Directory, T


class _ThreadCluster(AsyncCluster):
    _client_type = _ThreadClient

    async def _offload(self, work: Callable[[], T]) -> T:
        return work()


def _client(twin: AsyncClient) -> Client:
    client = Client()
    client._twin = twin
    return client


def _id_of(sandbox: Sandbox | str) -> str:
    return sandbox if isinstance(sandbox, str) else sandbox.id


class Cluster(_Over[AsyncCluster], _Closing):
    __doc__ = AsyncCluster.__doc__

    def __init__(
        self,
        nodes: Directory | None = None,
        *,
        key: str | None = None,
        ca: HostPath | None = None,
        patience: float = 20,
    ) -> None:
        self._twin = _ThreadCluster(nodes, key=key, ca=ca, patience=patience)

    def save(self, sandbox: Sandbox | str) -> str:
        """Takes a checkpoint into the shared store, and gives an id that works on every node until it is deleted."""
        return drive(self._twin.save(_id_of(sandbox)))

    def restore(self, sandbox: Sandbox | str, saved: str, *, from_disk: bool = False) -> None:
        """Rolls it back, wherever that was saved."""
        drive(self._twin.restore(_id_of(sandbox), saved, from_disk=from_disk))

    def move(self, sandbox: Sandbox | str) -> Sandbox:
        """Goes on with it on another node, under a new id. Nothing else should use it meanwhile."""
        return Sandbox._over(drive(self._twin.move(_id_of(sandbox))))

    sandbox = _giving(Sandbox._over, _blocking(AsyncCluster.sandbox))
    attach = _giving(Sandbox._over, _blocking(AsyncCluster.attach))
    client = _giving(_client, _blocking(AsyncCluster.client))
    nodes = _blocking(AsyncCluster.nodes)
    sandboxes = _blocking(AsyncCluster.sandboxes)
    saved = _blocking(AsyncCluster.saved)
    delete = _blocking(AsyncCluster.delete)
    create_volume = _blocking(AsyncCluster.create_volume)
    volumes = _blocking(AsyncCluster.volumes)
    delete_volume = _blocking(AsyncCluster.delete_volume)
    add_secret = _blocking(AsyncCluster.add_secret)
    secrets = _blocking(AsyncCluster.secrets)
    delete_secret = _blocking(AsyncCluster.delete_secret)
    close = _plain(AsyncCluster.close)
