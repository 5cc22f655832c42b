"""One sample's sandbox, and the hooks with which Inspect makes and ends it."""

from __future__ import annotations

import errno
import os
import posixpath
import secrets
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, overload

from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    is_dockerfile,
    parse_compose_yaml,
    sandboxenv,
)

from ...client import shared_client
from ...errors import BadRequest, NotFound, SandboxLost, TooLarge, Unavailable
from ...options import Terms
from ...sandbox import AsyncSandbox
from .._errors import as_os_errors
from .._templates import build_in_turn, template_name
from .compose import from_compose
from .config import SandpoolConfig, built_template_of, recipe_of, terms_of

_KEPT = {"inspect.kept": "true"}
_THIS_PROCESS = secrets.token_hex(8)


def resolve(config: SandboxEnvironmentConfigType | None) -> SandpoolConfig:
    if config is None:
        return SandpoolConfig()
    if isinstance(config, SandpoolConfig):
        return config
    if isinstance(config, ComposeConfig):
        return from_compose(config, Path.cwd())
    if not isinstance(config, str):
        raise TypeError(f"sandpool takes a SandpoolConfig, a file's path or an image, not a {type(config).__name__}")
    if config.endswith((".yaml", ".yml")):
        return from_compose(parse_compose_yaml(config), Path(config).absolute().parent)
    if is_dockerfile(config) or os.path.isfile(config):
        return SandpoolConfig(dockerfile=config)
    return SandpoolConfig(image=config)


def _labels_of(config: SandboxEnvironmentConfigType | None) -> dict[str, str]:
    return {"inspect.run": template_name(_THIS_PROCESS, config)}


@contextmanager
def _as_inspect_errors() -> Iterator[None]:
    try:
        yield
    except (NotFound, SandboxLost, Unavailable) as error:
        if error.errno:
            raise
        raise SandboxUnavailableError(str(error)) from error
    except BadRequest as error:
        if "has no user" in str(error):
            raise SandboxUserUnsupportedError(str(error)) from error
        if "NUL byte" in str(error):  # for these very words, Inspect tells the model and keeps the sample going
            raise ValueError("embedded null byte") from error
        raise


@sandboxenv(name="sandpool")
class SandpoolEnvironment(SandboxEnvironment):
    """For checkpoints, forks and the rest, use `sandbox().as_type(SandpoolEnvironment).sandbox`."""

    def __init__(self, sandbox: AsyncSandbox, cwd: str) -> None:
        super().__init__()
        self.sandbox = sandbox
        self._cwd = cwd

    @classmethod
    def config_files(cls) -> list[str]:
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> SandpoolConfig:
        return SandpoolConfig.model_validate(config)

    @classmethod
    def default_concurrency(cls) -> int:
        return min(2 * (os.cpu_count() or 1), 32)  # a template's default `max`

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        if recipe := recipe_of(resolved := resolve(config)):
            await build_in_turn(built_template_of(resolved), recipe)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        resolved = resolve(config)
        template = built_template_of(resolved) if resolved.dockerfile else resolved.template
        labels = _labels_of(config) | {"inspect.task": task_name[:64]}
        sandbox = await AsyncSandbox(template, **terms_of(resolved) | Terms(labels=labels))
        try:
            # All users share one folder, as in Docker. Left to itself, sandpool would give each their home.
            cwd = (await sandbox.info()).cwd or "/"
            if resolved.cwd:
                await sandbox.files.mkdir(cwd, user="root", cwd="/")
            if resolved.command:
                await sandbox.spawn(resolved.command, cwd=cwd)
        except Exception:  # after a cancellation, `task_cleanup` finds the sandbox by its labels
            await sandbox.release()
            raise
        return {"default": cls(sandbox, cwd)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls).sandbox.release()

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        """Sandboxes end with this process, so those that the user wants to keep become checkpoints."""
        for info in await shared_client().sandboxes(_labels_of(config)):
            async with AsyncSandbox.from_info(info) as sandbox:
                if not cleanup:
                    kept = await sandbox.checkpoint(labels=_KEPT)
                    print(f"Kept a sandbox of {info.labels['inspect.task']}: sandpool shell --checkpoint {kept.id}")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        kept = [one.id for one in await shared_client().checkpoints(_KEPT)]
        if id is not None and id not in kept:
            raise ValueError(f"Inspect has kept no checkpoint {id!r}; `sandpool checkpoints` lists the ids")
        for checkpoint in kept if id is None else [id]:
            await shared_client().delete_checkpoint(checkpoint)
            print(f"Deleted {checkpoint}")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """The last two arguments only permit retries and throttling, and neither is needed."""
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        folder = posixpath.join(self._cwd, cwd) if cwd else self._cwd
        try:
            with as_os_errors(folder), _as_inspect_errors():
                result = await self.sandbox.run(
                    cmd, stdin=input, cwd=folder, env=env, user=user, timeout=timeout, max_output=limit
                )
        except TooLarge as error:  # as a shell reports arguments that are too long
            return ExecResult(False, 126, "", f"{error}\n")
        if result.timed_out:
            output = result.stdout + result.stderr
            raise SandboxTimeoutError(f"the command timed out after {timeout} seconds", output, reason="command")
        if result.truncated:
            output = result.stdout + result.stderr
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, output)
        if result.exit_code == 126 and result.stderr == f"{cmd[0]}: Permission denied\n":
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        return ExecResult(result.ok, result.exit_code, result.stdout, result.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with as_os_errors(file), _as_inspect_errors():
            await self.sandbox.files.write(posixpath.join(self._cwd, file), contents, user=user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with as_os_errors(file), _as_inspect_errors():
            data = await self.sandbox.files.read(posixpath.join(self._cwd, file), length=limit + 1, user=user)
        if len(data) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        try:
            await self.sandbox.info()
        except (NotFound, Unavailable) as error:
            raise ConnectionError(str(error)) from error
        words = ["sandpool", "shell", self.sandbox.id, "--cwd", self._cwd, *(["--user", user] if user else [])]
        return SandboxConnection(type="sandpool", command=shlex.join(words))
