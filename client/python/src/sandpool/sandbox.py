"""One sandbox."""

from __future__ import annotations

import os
import secrets
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, Unpack

from ._channel import Channel
from ._core import Map
from ._fetch import fetch_commits
from ._leases import acquire, id_of, workspace_of
from ._workspace import send_changes, surveyed
from .client import AsyncClient, shared_client
from .desktop import AsyncDesktop
from .errors import NotFound, ShuttingDown, Unavailable
from .files import LARGEST_READ, AsyncFiles, gather
from .options import (
    Choices,
    CodeOptions,
    Command,
    Data,
    HostHeaders,
    HostPath,
    InInterpreter,
    Language,
    ProcessOptions,
    RunOptions,
    Surroundings,
    Terms,
    command_fields,
    fields_of,
)
from .ports import AsyncForward, AsyncTunnel
from .processes import AsyncProcess
from .results import (
    Checkpoint,
    CodeResult,
    Fetched,
    InterpreterInfo,
    Isolation,
    Preview,
    ProcessInfo,
    Result,
    SandboxInfo,
    Synced,
)
from .sessions import AsyncSession
from .streams import AsyncStream, collect, streamed


class AsyncSandbox:
    """`async with AsyncSandbox() as box`, or `box = await AsyncSandbox()`, acquires a clean machine.

    It ends with the `with` block, at `release`, at its `ttl`, or, unless it is `detached`, with its client.
    """

    id: str
    isolation: Isolation
    #: Whether it was ready when it was asked for.
    warm = False

    _channel: Channel
    _workspace = workspace_of({})

    def __init__(self, template: str | None = None, *, client: AsyncClient | None = None, **terms: Unpack[Terms]):
        self._wanted: tuple[AsyncClient | None, str | None, Terms] | None = (client, template, terms)

    async def _acquire(self) -> Self:
        if self._wanted:
            client, template, terms = self._wanted
            channel = (client or shared_client())._channel
            result = await acquire(channel, template, terms)
            self._bind(channel, result["sandbox"], result["isolation"])
            self.warm = result["warm"]
            if "workspace" in terms:
                self._workspace = workspace_of(terms)
        return self

    def _bind(self, channel: Channel, sandbox: str, isolation: Isolation) -> Self:
        self._wanted, self._channel, self.id, self.isolation = None, channel, channel.full_id(sandbox), isolation
        return self

    @classmethod
    def from_info(cls, info: SandboxInfo, *, client: AsyncClient | None = None) -> Self:
        """One that `sandboxes` has listed."""
        return cls()._bind((client or shared_client())._channel, info.id, info.isolation)

    @classmethod
    async def attach(cls, id: str, *, client: AsyncClient | None = None) -> Self:
        """One of yours, by its id or name. Its time to live stays as it is, and a paused one stays paused."""
        listed = await (client or shared_client()).call("list", sandbox=str(id))
        return cls.from_info(SandboxInfo.of(listed["sandboxes"][0]), client=client)

    def __await__(self) -> Generator[Any, None, Self]:
        return self._acquire().__await__()

    async def __aenter__(self) -> Self:
        return await self._acquire()

    async def __aexit__(self, *_error: object) -> None:
        with suppress(Unavailable, ShuttingDown):  # it will not be reclaimed, or its time to live will end it
            await self.release()

    def __repr__(self) -> str:
        return "<sandbox, not yet acquired>" if self._wanted else f"<sandbox {self.id}, {self.isolation}>"

    def _fields(self, options: Mapping[str, object], **more: object) -> Map:
        if self._wanted:
            raise RuntimeError("the sandbox is not acquired yet; use `async with AsyncSandbox()`, or await it")
        return fields_of({**options, **more, "sandbox": self.id})

    async def _call(self, op: str, **options: object) -> Map:
        fields = self._fields(options)
        return await self._channel.call(op, fields)

    @property
    def files(self) -> AsyncFiles:
        sandbox = self._fields({})["sandbox"]
        return AsyncFiles(self._channel, sandbox)

    @property
    def desktop(self) -> AsyncDesktop:
        return AsyncDesktop(self)

    async def run(self, command: Command, *, stdin: Data | None = None, **options: Unpack[RunOptions]) -> Result:
        """Waits for its end. A failure or a timeout is in the result. Cancelling kills all that it started."""
        fields = self._fields(options, **command_fields(command))
        return Result.of(await collect(self._channel, "exec", fields, stdin))

    def stream(
        self, command: Command, *, stdin: Data | None = None, **options: Unpack[ProcessOptions]
    ) -> AsyncStream[Result]:
        """Runs a command, and gives its output as it comes. It blocks while you do not read."""
        fields = streamed(self._fields(options, **command_fields(command), stdin_open=stdin is not None))
        return AsyncStream(self._channel, "exec", fields, Result.of, stdin)

    async def run_code(self, code: str, *, reset: bool = False, **options: Unpack[CodeOptions]) -> CodeResult:
        """Runs a notebook's cell. A timeout or a cancellation interrupts it, and the interpreter keeps its state."""
        fields = self._fields(options, code=code, reset=reset)
        return CodeResult.of(await collect(self._channel, "run_code", fields))

    def stream_code(
        self, code: str, *, reset: bool = False, results: bool = False, **options: Unpack[InInterpreter]
    ) -> AsyncStream[CodeResult]:
        """With `results`, each result is a chunk too, in order with the output."""
        fields = streamed(self._fields(options, code=code, reset=reset, stream_results=results))
        return AsyncStream(self._channel, "run_code", fields, CodeResult.of)

    async def start_interpreter(
        self, name: str, language: Language | None = None, **surroundings: Unpack[Surroundings]
    ) -> InterpreterInfo:
        """For `run_code(interpreter=name)`, with a folder and variables of its own. One that exists stays as it is."""
        started = await self._call("start_interpreter", interpreter=name, language=language, **surroundings)
        return InterpreterInfo.of(started)

    async def interpreters(self) -> list[InterpreterInfo]:
        """Those of all users, oldest first. Sessions are among them."""
        return list(map(InterpreterInfo.of, (await self._call("interpreters"))["interpreters"]))

    async def restart_interpreter(self, name: str = "python", *, user: str | None = None) -> None:
        """Ends its process and all that this started. Its next code runs in a new one."""
        await self._call("restart_interpreter", interpreter=name, user=user)

    async def remove_interpreter(self, name: str, *, user: str | None = None) -> None:
        await self._call("remove_interpreter", interpreter=name, user=user)

    async def session(self, name: str | None = None, **surroundings: Unpack[Surroundings]) -> AsyncSession:
        """A shell that keeps its folder, variables and functions. It is a new one, unless one has that name."""
        name = f"session-{secrets.token_hex(4)}" if name is None else name
        await self.start_interpreter(name, "bash", **surroundings)
        return AsyncSession(self._channel, self.id, name, surroundings.get("user"))

    def _process(self, result: Map) -> AsyncProcess:
        return AsyncProcess(self._channel, self.id, ProcessInfo.parse(result))

    async def spawn(
        self, command: Command, *, lossless: bool = False, **options: Unpack[ProcessOptions]
    ) -> AsyncProcess:
        """Starts a background process. If `lossless`, it blocks rather than drop output before you attach."""
        return self._process(await self._call("spawn", **command_fields(command), lossless=lossless or None, **options))

    async def terminal(
        self,
        command: Command | None = None,
        *,
        rows: int = 24,
        columns: int = 80,
        lossless: bool = False,
        **options: Unpack[ProcessOptions],
    ) -> AsyncProcess:
        """As `spawn`, on a terminal. By default it runs the user's login shell."""
        more = command_fields(command or []) | {"rows": rows, "columns": columns, "lossless": lossless or None}
        return self._process(await self._call("terminal", **more, **options))

    async def processes(self) -> list[AsyncProcess]:
        return [self._process(one) for one in (await self._call("processes"))["processes"]]

    def connect(self, port: int, *, timeout: float | None = None) -> AsyncTunnel:
        """Dials a port on the guest's loopback, which needs no network. `timeout` is for the whole connection."""
        return AsyncTunnel(self._channel, "connect", self._fields({}, port=port), timeout)

    async def forward(self, port: int, local: int | HostPath = 0) -> AsyncForward:
        """Serves that port on a loopback port, which any user of this host can reach, or on a private Unix socket."""
        await self.info()
        return AsyncForward(self._channel, self.id, port, local)

    async def preview(self, port: int, *, public: bool = False, ttl: float | None = None) -> Preview:
        """A new URL at which the gateway serves that port, for an hour by default."""
        fields = self._fields({}, port=port, public=public, ttl=ttl)
        return Preview.of(await self._channel.call("add_preview", fields))

    async def previews(self) -> list[Preview]:
        return [Preview.of(one) for one in (await self._channel.call("list_previews", self._fields({})))["previews"]]

    async def revoke_previews(self, which: Preview | int | None = None) -> None:
        """One, those of a port, or all. Their open connections are cut."""
        chosen = {"preview": which.id} if isinstance(which, Preview) else {"port": which}
        await self._channel.call("revoke_previews", self._fields(chosen))

    async def diff(self, *, ignored: bool = False) -> bytes:
        """The changes in its workspace, as a patch for `git apply` of up to 256 MiB. `ignored` adds ignored files."""
        fields = streamed(self._fields({}, ignored=ignored))
        return await gather(AsyncStream(self._channel, "diff", fields, dict), LARGEST_READ, "use `sandpool diff`")

    async def sync(self, folder: HostPath | None = None, *, force: bool = False, **choices: Unpack[Choices]) -> Synced:
        """Puts your folder's changes into its workspace, and leaves the rest. `force` overwrites its own changes.

        The folder and the choices are by default those that it was acquired with, or last synced with.
        """
        sandbox = self._fields({})["sandbox"]
        folder, choices = (
            os.path.abspath(self._workspace[0] if folder is None else folder),
            self._workspace[1] | choices,
        )
        async with surveyed(self._channel, folder, choices) as survey:
            synced = await send_changes(self._channel, sandbox, survey, force)
        self._workspace = folder, choices
        return Synced.parse(synced)

    async def fetch(
        self,
        repository: HostPath = ".",
        branch: str | None = None,
        *,
        revision: str = "HEAD",
        cwd: str | None = None,
        force: bool = False,
    ) -> Fetched:
        """Brings its commits into your repository as a branch, and changes nothing else there."""
        info = await self.info()
        return await fetch_commits(self._channel, info, repository, branch, revision=revision, cwd=cwd, force=force)

    async def checkpoint(self, name: str | None = None, *, labels: Mapping[str, str] | None = None) -> Checkpoint:
        """Saves memory, processes and disk, and goes on. The checkpoint lasts until it is deleted."""
        return Checkpoint.of(await self._call("checkpoint", name=name, labels=labels))

    async def restore(
        self, checkpoint: Checkpoint | str, *, from_disk: bool = False, wait: float | None = None
    ) -> None:
        """Rolls it back. Its open requests end with `Interrupted`."""
        result = await self._call("restore", checkpoint=id_of(checkpoint), from_disk=from_disk, wait=wait)
        self.isolation = result["isolation"]

    async def fork(self, count: int = 1, *, wait: float | None = None) -> list[AsyncSandbox]:
        """Running copies: all that were asked for, or none. Release each by itself."""
        result = await self._call("fork", count=count, wait=wait)
        copies = [AsyncSandbox()._bind(self._channel, copy, result["isolation"]) for copy in result["sandboxes"]]
        for copy in copies:
            copy._workspace = self._workspace
        return copies

    async def pause(self) -> bool:
        """Stops its processes until the next command or file op. Gives whether its state is also in the store."""
        return bool((await self._call("pause"))["saved"])

    async def resume(self, *, from_disk: bool = False, wait: float | None = None) -> None:
        await self._call("resume", from_disk=from_disk, wait=wait)

    async def info(self) -> SandboxInfo:
        return SandboxInfo.of((await self._call("list"))["sandboxes"][0] | {"sandbox": self.id})

    async def set_ttl(self, ttl: float) -> None:
        """Its time to live, counted from now."""
        await self._call("set_ttl", ttl=ttl)

    async def set_labels(self, labels: Mapping[str, str] | None = None, *, remove: Sequence[str] = ()) -> None:
        """Adds or replaces these, and leaves the rest."""
        await self._call("set_labels", labels=labels, remove=remove)

    async def set_network(self, rules: Sequence[str], *, headers: Sequence[HostHeaders] | None = None) -> None:
        """Replaces its rules, and its `headers` if you give any, and cuts its connections to the network."""
        await self._call("set_network", network=rules, headers=headers)

    async def release(self) -> None:
        """Destroys it. One that has already ended is no error."""
        with suppress(NotFound):
            await self._call("release")
