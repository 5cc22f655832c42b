"""The same API for threads. Each class runs its asyncio twin's code, over a link that blocks and never suspends."""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

from ._loop_link import LoopLink
from ._thread_link import ThreadLink, drive
from .client import AsyncClient
from .desktop import AsyncDesktop
from .files import AsyncFiles, AsyncWatch
from .options import HostPath, Terms
from .ports import AsyncForward, AsyncTunnel
from .processes import AsyncProcess
from .results import Chunk, CodeResult, Isolation, ProcessInfo, Result, SandboxInfo
from .sandbox import AsyncSandbox
from .sessions import AsyncSession
from .streams import AsyncStream

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")
Twin = TypeVar("Twin")


def _blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]) -> Callable[Concatenate[Any, P], R]:
    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def call(self: Any, /, *arguments: P.args, **options: P.kwargs) -> R:
        return drive(method(self._twin, *arguments, **options))

    return call


def _plain(method: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], R]:
    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def call(self: Any, /, *arguments: P.args, **options: P.kwargs) -> R:
        return method(self._twin, *arguments, **options)

    return call


def _giving(wrap: Callable[[R], S], method: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], S]:
    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def call(self: Any, /, *arguments: P.args, **options: P.kwargs) -> S:
        return wrap(method(self, *arguments, **options))

    return call


class _Over(Generic[Twin]):
    def __init__(self, twin: Twin) -> None:
        self._twin = twin

    def __repr__(self) -> str:
        return repr(self._twin)


class _Closing:
    close: Any

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()


class Stream(_Over[AsyncStream[R]], _Closing):
    """Iterate for its chunks, then take its `result`. Closing it early cancels the request. It has one reader."""

    read = _blocking(AsyncStream.read)
    close = _plain(AsyncStream.close)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            return drive(self._twin.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def result(self) -> R:
        """Waits for the end, and drops the chunks that have not been taken."""
        return drive(self._twin.result())


class Tunnel(_Over[AsyncTunnel], _Closing):
    """A TCP connection in the guest. One thread may send while another receives."""

    send = _blocking(AsyncTunnel.send)
    send_eof = _blocking(AsyncTunnel.send_eof)
    receive = _blocking(AsyncTunnel.receive)
    wait = _blocking(AsyncTunnel.wait)
    close = _plain(AsyncTunnel.close)


class Forward(_Closing):
    """Serves a guest's port on this host, from a thread of its own, until it is closed."""

    def __init__(self, box: AsyncSandbox, port: int, local: int | HostPath) -> None:
        channel = replace(box._channel.apart(), make_link=LoopLink, path=box._channel.link().path)
        started: Future[AsyncForward] = Future()
        self._stop: Future[None] = Future()

        async def serve() -> None:
            try:
                forward = AsyncForward(channel, box.id, port, local)
            except Exception as error:
                return started.set_exception(error)
            with closing(channel):
                async with forward:
                    started.set_result(forward)
                    await asyncio.wrap_future(self._stop)

        self._thread = threading.Thread(target=asyncio.run, args=(serve(),), name="sandpool-forward", daemon=True)
        self._thread.start()
        #: The loopback port, or 0 for a Unix socket.
        self.port = started.result().port
        self.url = started.result().url

    def close(self) -> None:
        if not self._stop.done():
            self._stop.set_result(None)
        self._thread.join()


class Process(_Over[AsyncProcess]):
    """It belongs to its sandbox, so it outlives this object, and checkpoints carry it."""

    attach = _giving(Stream[Result], _plain(AsyncProcess.attach))
    wait = _blocking(AsyncProcess.wait)
    logs = _blocking(AsyncProcess.logs)
    write = _blocking(AsyncProcess.write)
    close_stdin = _blocking(AsyncProcess.close_stdin)
    signal = _blocking(AsyncProcess.signal)
    kill = _blocking(AsyncProcess.kill)
    resize = _blocking(AsyncProcess.resize)

    @property
    def info(self) -> ProcessInfo:
        """As it was when it was started or listed."""
        return self._twin.info


class Session(_Over[AsyncSession]):
    __doc__ = AsyncSession.__doc__

    run = _blocking(AsyncSession.run)
    stream = _giving(Stream[Result], _plain(AsyncSession.stream))
    restart = _blocking(AsyncSession.restart)
    close = _blocking(AsyncSession.close)

    @property
    def name(self) -> str:
        return self._twin.name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        drive(self._twin.__aexit__())


class Watch(_Over[AsyncWatch], _Closing):
    changes = _blocking(AsyncWatch.changes)
    close = _blocking(AsyncWatch.close)


class Files(_Over[AsyncFiles]):
    write = _blocking(AsyncFiles.write)
    stream = _giving(Stream[int], _plain(AsyncFiles.stream))
    read = _blocking(AsyncFiles.read)
    read_text = _blocking(AsyncFiles.read_text)
    upload = _blocking(AsyncFiles.upload)
    download = _blocking(AsyncFiles.download)
    stat = _blocking(AsyncFiles.stat)
    exists = _blocking(AsyncFiles.exists)
    list_dir = _blocking(AsyncFiles.list_dir)
    mkdir = _blocking(AsyncFiles.mkdir)
    move = _blocking(AsyncFiles.move)
    remove = _blocking(AsyncFiles.remove)
    symlink = _blocking(AsyncFiles.symlink)
    watch = _giving(Watch, _blocking(AsyncFiles.watch))


class Desktop(_Over[AsyncDesktop]):
    """Positions are pixels from the top left. An action returns once the X server has it; programs react later."""

    size = _blocking(AsyncDesktop.size)
    screenshot = _blocking(AsyncDesktop.screenshot)
    move = _blocking(AsyncDesktop.move)
    click = _blocking(AsyncDesktop.click)
    drag = _blocking(AsyncDesktop.drag)
    scroll = _blocking(AsyncDesktop.scroll)
    key = _blocking(AsyncDesktop.key)
    type = _blocking(AsyncDesktop.type)


class _ThreadClient(AsyncClient):
    _link_type = ThreadLink


class Client(_Over[AsyncClient], _Closing):
    __doc__ = AsyncClient.__doc__

    def __init__(self, socket: HostPath | None = None, *, tenant: str | None = None, patience: float = 60) -> None:
        self._twin = _ThreadClient(socket, tenant=tenant, patience=patience)

    call = _blocking(AsyncClient.call)
    ping = _blocking(AsyncClient.ping)
    stats = _blocking(AsyncClient.stats)
    drain = _blocking(AsyncClient.drain)
    run = _blocking(AsyncClient.run)
    sandboxes = _blocking(AsyncClient.sandboxes)
    checkpoints = _blocking(AsyncClient.checkpoints)
    label_checkpoint = _blocking(AsyncClient.label_checkpoint)
    delete_checkpoint = _blocking(AsyncClient.delete_checkpoint)
    export_checkpoint = _blocking(AsyncClient.export_checkpoint)
    import_checkpoint = _blocking(AsyncClient.import_checkpoint)
    promote = _blocking(AsyncClient.promote)
    build_template = _blocking(AsyncClient.build_template)
    delete_template = _blocking(AsyncClient.delete_template)
    create_volume = _blocking(AsyncClient.create_volume)
    volumes = _blocking(AsyncClient.volumes)
    delete_volume = _blocking(AsyncClient.delete_volume)
    add_secret = _blocking(AsyncClient.add_secret)
    secrets = _blocking(AsyncClient.secrets)
    delete_secret = _blocking(AsyncClient.delete_secret)
    close = _plain(AsyncClient.close)


_shared = Client()


def _processes(twins: list[AsyncProcess]) -> list[Process]:
    return [Process(twin) for twin in twins]


def _sandboxes(twins: list[AsyncSandbox]) -> list[Sandbox]:
    return [Sandbox._over(twin) for twin in twins]


class Sandbox(_Over[AsyncSandbox]):
    """Acquires a clean machine.

    It ends with its `with` block, at `release`, at its `ttl`, or, unless it is `detached`, with its client.
    """

    def __init__(self, template: str | None = None, *, client: Client | None = None, **terms: Unpack[Terms]) -> None:
        self._twin = drive(AsyncSandbox(template, client=(client or _shared)._twin, **terms)._acquire())

    @classmethod
    def _over(cls, twin: AsyncSandbox) -> Self:
        box = cls.__new__(cls)
        box._twin = twin
        return box

    @classmethod
    def from_info(cls, info: SandboxInfo, *, client: Client | None = None) -> Self:
        """One that `sandboxes` has listed."""
        return cls._over(AsyncSandbox.from_info(info, client=(client or _shared)._twin))

    @classmethod
    def attach(cls, id: str, *, client: Client | None = None) -> Self:
        """One of yours, by its id or name. Its time to live stays as it is, and a paused one stays paused."""
        return cls._over(drive(AsyncSandbox.attach(id, client=(client or _shared)._twin)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        drive(self._twin.__aexit__())

    @property
    def id(self) -> str:
        return self._twin.id

    @property
    def isolation(self) -> Isolation:
        return self._twin.isolation

    @property
    def warm(self) -> bool:
        """Whether it was ready when it was asked for."""
        return self._twin.warm

    @property
    def files(self) -> Files:
        return Files(self._twin.files)

    @property
    def desktop(self) -> Desktop:
        return Desktop(self._twin.desktop)

    def forward(self, port: int, local: int | HostPath = 0) -> Forward:
        """Serves that port on a loopback port, which any user of this host can reach, or on a private Unix socket."""
        self.info()
        return Forward(self._twin, port, local)

    preview = _blocking(AsyncSandbox.preview)
    previews = _blocking(AsyncSandbox.previews)
    revoke_previews = _blocking(AsyncSandbox.revoke_previews)
    run = _blocking(AsyncSandbox.run)
    stream = _giving(Stream[Result], _plain(AsyncSandbox.stream))
    run_code = _blocking(AsyncSandbox.run_code)
    stream_code = _giving(Stream[CodeResult], _plain(AsyncSandbox.stream_code))
    start_interpreter = _blocking(AsyncSandbox.start_interpreter)
    interpreters = _blocking(AsyncSandbox.interpreters)
    restart_interpreter = _blocking(AsyncSandbox.restart_interpreter)
    remove_interpreter = _blocking(AsyncSandbox.remove_interpreter)
    session = _giving(Session, _blocking(AsyncSandbox.session))
    spawn = _giving(Process, _blocking(AsyncSandbox.spawn))
    terminal = _giving(Process, _blocking(AsyncSandbox.terminal))
    processes = _giving(_processes, _blocking(AsyncSandbox.processes))
    connect = _giving(Tunnel, _plain(AsyncSandbox.connect))
    diff = _blocking(AsyncSandbox.diff)
    sync = _blocking(AsyncSandbox.sync)
    fetch = _blocking(AsyncSandbox.fetch)
    checkpoint = _blocking(AsyncSandbox.checkpoint)
    restore = _blocking(AsyncSandbox.restore)
    fork = _giving(_sandboxes, _blocking(AsyncSandbox.fork))
    pause = _blocking(AsyncSandbox.pause)
    resume = _blocking(AsyncSandbox.resume)
    info = _blocking(AsyncSandbox.info)
    set_ttl = _blocking(AsyncSandbox.set_ttl)
    set_labels = _blocking(AsyncSandbox.set_labels)
    set_network = _blocking(AsyncSandbox.set_network)
    release = _blocking(AsyncSandbox.release)
