"""One sandbox, as the Agents SDK's tools and manifests use it."""

from __future__ import annotations

import asyncio
import io
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from agents.sandbox import errors
from agents.sandbox.session import BaseSandboxSession, pty_types
from agents.sandbox.session.tar_workspace import workspace_tar_exclude_args
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User
from agents.sandbox.util.tar_utils import UnsafeTarMemberError, validate_tar_bytes

from ...errors import Conflict, NotFound, SandpoolError
from ...options import ProcessOptions, Terms
from ...ports import AsyncForward
from ...results import CommandFailed
from ...sandbox import AsyncSandbox
from .archive import pack
from .processes import PolledProcesses
from .snapshot import CheckpointSnapshot
from .state import SandpoolSandboxSessionState

_MOST_OUTPUT = 64 << 20


def _name_of(user: str | User | None) -> str | None:
    return user.name if isinstance(user, User) else user


@contextmanager
def _as_transport_error(command: Sequence[str | Path]) -> Iterator[None]:
    try:
        yield
    except SandpoolError as error:
        raise errors.ExecTransportError(command=command, message=str(error), cause=error) from error


class SandpoolSandboxSession(BaseSandboxSession):
    state: SandpoolSandboxSessionState

    def __init__(self, state: SandpoolSandboxSessionState) -> None:
        self.state = state
        self._sandbox: AsyncSandbox | None = None
        self._acquired_at_start = False
        self._processes = PolledProcesses()
        #: Each command makes room for the next, so a model's parallel calls start one by one.
        self._starting = asyncio.Lock()
        self._forwards: dict[int, AsyncForward] = {}

    @property
    def sandbox(self) -> AsyncSandbox:
        if self._sandbox is None:
            raise RuntimeError("the session has no sandbox now; use it in `async with`, or await its `start`")
        return self._sandbox

    def _refuse_what_cannot_be_honoured(self) -> None:
        manifest = self.state.manifest
        if manifest.mount_targets():
            raise ValueError("sandpool mounts no bucket; use a LocalDir entry, or the option `volumes`")
        if any(grant.host_path for grant in manifest.extra_path_grants):
            raise ValueError("sandpool mounts no host folder; leave `host_path` out, and copy it with a LocalDir entry")
        if isinstance(self.state.snapshot, CheckpointSnapshot) and (paths := self._persist_workspace_skip_relpaths()):
            raise ValueError(
                f"a checkpoint would keep the ephemeral {', '.join(sorted(map(str, paths)))}; use a LocalSnapshot"
            )

    async def _find_sandbox(self) -> AsyncSandbox | None:
        with suppress(NotFound):
            return await AsyncSandbox.attach(self.state.sandbox_id) if self.state.sandbox_id else None
        return None

    async def _ensure_backend_started(self) -> None:
        self._refuse_what_cannot_be_honoured()
        self._acquired_at_start = False
        self._sandbox = await self._find_sandbox()
        if self._sandbox:
            self._set_start_state_preserved(True)
            return
        snapshot, options = self.state.snapshot, self.state.options
        checkpoint = await snapshot.checkpoint() if isinstance(snapshot, CheckpointSnapshot) else None
        terms = Terms(
            checkpoint=checkpoint.id if checkpoint else None,
            image=None if checkpoint else options.image,
            network=options.network,
            secrets=options.secrets,
            volumes=options.volumes,
            vcpus=options.vcpus,
            memory=options.memory,
            disk=options.disk,
            ttl=options.ttl,
            wait=options.wait,
        )
        self._sandbox = await AsyncSandbox(None if checkpoint else options.template, **terms)
        self.state.sandbox_id, self._acquired_at_start = self._sandbox.id, True
        self._set_start_state_preserved(checkpoint is not None)

    async def _prepare_backend_workspace(self) -> None:
        root = self.state.manifest.root
        if not await self.sandbox.files.exists(root):
            await self.sandbox.files.mkdir(root, user="root")
            owner = (await self.sandbox.info()).user
            (await self.sandbox.run(["chown", "--", owner, root], user="root")).check()

    async def _start_workspace(self) -> None:
        if not isinstance(self.state.snapshot, CheckpointSnapshot):
            await super()._start_workspace()
        elif not self._workspace_state_preserved_on_start():
            await self._apply_manifest()

    async def _after_start_failed(self) -> None:
        if self._acquired_at_start:
            await self._shutdown_backend()

    async def _persist_snapshot(self) -> None:
        if self._sandbox is None:  # it never started, or is being closed for a second time
            return
        if isinstance(self.state.snapshot, CheckpointSnapshot):
            self._refuse_what_cannot_be_honoured()
            await self.state.snapshot.save(self.sandbox)
        else:
            await super()._persist_snapshot()

    async def _shutdown_backend(self) -> None:
        while self._forwards:
            await self._forwards.popitem()[1].close()
        if sandbox := self._sandbox or await self._find_sandbox():
            await sandbox.release()
        self._sandbox = self.state.sandbox_id = None

    async def running(self) -> bool:
        return self._sandbox is not None and await self._find_sandbox() is not None

    def _current_runtime_helper_cache_key(self) -> str | None:
        return self.state.sandbox_id

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def _process_options(self, user: str | User | None, timeout: float | None) -> ProcessOptions:
        """The variables go with each command, so that no checkpoint keeps them as its defaults."""
        manifest = self.state.manifest
        env = await manifest.environment.resolve()
        return ProcessOptions(cwd=manifest.root, env=env, user=_name_of(user), timeout=timeout)

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
    ) -> ExecResult:
        """The base class would change the user with sudo, which most images lack."""
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        with _as_transport_error(argv):
            options = await self._process_options(user, timeout)
            result = await self.sandbox.run(argv, max_output=_MOST_OUTPUT, **options)
        if result.timed_out:
            raise errors.ExecTimeoutError(command=argv, timeout_s=timeout)
        if result.truncated:
            raise errors.ExecTransportError(command=argv, message="its output is over 64 MiB; send it to a file")
        return ExecResult(stdout=result.stdout_bytes, stderr=result.stderr_bytes, exit_code=result.exit_code)

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        return await self.exec(*command, timeout=timeout, shell=False)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        options = await self._process_options(user, timeout)
        wait_ms = pty_types.clamp_pty_yield_time_ms(10_000 if yield_time_s is None else int(yield_time_s * 1000))
        with _as_transport_error(argv):
            async with self._starting:
                start = self.sandbox.terminal if tty else self.sandbox.spawn
                process = await start(argv, lossless=True, **options)
                number = await self._processes.add(process, timeout)
            if not tty:
                with suppress(Conflict):  # it has already ended
                    await process.close_stdin()
            return await self._processes.poll(number, wait_ms, max_output_tokens)

    async def pty_write_stdin(
        self, *, session_id: int, chars: str, yield_time_s: float | None = None, max_output_tokens: int | None = None
    ) -> pty_types.PtyExecUpdate:
        asked_ms = int((yield_time_s or 0) * 1000)
        wait_ms = pty_types.resolve_pty_write_yield_time_ms(yield_time_ms=asked_ms, input_empty=not chars)
        with _as_transport_error(["write_stdin"]):
            if chars:
                await self._processes.type(session_id, chars)
            return await self._processes.poll(session_id, wait_ms, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        await self._processes.end_all()

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        if port not in self._forwards:
            forward = await self.sandbox.forward(port)
            if self._forwards.setdefault(port, forward) is not forward:
                await forward.close()
        return ExposedPortEndpoint(host="127.0.0.1", port=self._forwards[port].port)

    async def _read_file(self, path: Path, user: str | User | None, length: int | None = None) -> bytes:
        target = await self._validate_path_access(path)
        try:
            return await self.sandbox.files.read(target, length=length, user=_name_of(user))
        except SandpoolError as error:
            kind = errors.WorkspaceReadNotFoundError if error.errno == "ENOENT" else errors.WorkspaceArchiveReadError
            raise kind(path=path, context={"reason": str(error)}, cause=error) from error

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        return io.BytesIO(await self._read_file(path, user))

    async def _read_bounded(self, path: Path, *, max_bytes: int) -> bytes:
        return await self._read_file(path, None, max_bytes)

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        target = await self._validate_path_access(path, for_write=True)
        source = coerce_write_payload(path=path, data=data).stream
        try:
            await self.sandbox.files.write(target, iter(lambda: source.read(1 << 20), b""), user=_name_of(user))
        except SandpoolError as error:
            raise errors.WorkspaceArchiveWriteError(path=path, message=str(error), cause=error) from error

    async def persist_workspace(self) -> io.IOBase:
        root = self._workspace_root_path()
        try:
            return await pack(self.sandbox, str(root), workspace_tar_exclude_args(self))
        except (SandpoolError, CommandFailed, tarfile.TarError) as error:
            raise errors.WorkspaceArchiveReadError(path=root, context={"reason": str(error)}, cause=error) from error

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root = self._workspace_root_path()
        archive = coerce_write_payload(path=root, data=data).stream.read()
        try:
            validate_tar_bytes(archive)
            (await self.sandbox.run(["tar", "-xf", "-"], stdin=archive, cwd=root, user="root")).check()
        except (SandpoolError, CommandFailed, UnsafeTarMemberError) as error:
            raise errors.WorkspaceArchiveWriteError(path=root, message=str(error), cause=error) from error
