"""An environment for Harbor: `harbor run --env sandpool.frameworks.harbor:SandpoolEnvironment`."""

from __future__ import annotations

import asyncio
import posixpath
import tarfile
import tempfile
from pathlib import Path
from typing import BinaryIO, cast
from weakref import WeakValueDictionary

from harbor.environments import definition
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.options import EnvironmentOptions
from harbor.environments.tar_transfer import extract_dir, tar_pack_succeeded
from harbor.models.task.config import NetworkMode, NetworkPolicy
from pydantic import Field

from .._copying import save
from ..client import shared_client
from ..errors import TooLarge
from ..options import Recipe, RunOptions, Terms
from ..sandbox import AsyncSandbox
from ._errors import as_os_errors
from ._templates import build_in_turn, build_network, template_name

_MOST_OUTPUT = 64 << 20
_LARGEST_FOLDER = 4 << 30
#: Harbor's own timeouts end a trial long before these.
_WAIT = 24 * 3600
_TTL = 7 * 24 * 3600

_building: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()


def _too_large(folder: str) -> TooLarge:
    return TooLarge(f"{folder!r} has more than 4 GiB; leave its large files out")


def _unpack(archive: BinaryIO, source_dir: str, target_dir: Path | str) -> list[str]:
    """The agent can replace tar, so a small archive may be compressed or sparse, and stand for any size."""
    archive.seek(0)
    room = _LARGEST_FOLDER
    with tarfile.open(fileobj=archive) as members:
        for member in members:
            room -= tarfile.BLOCKSIZE + abs(member.size)
            if room < 0:
                raise _too_large(source_dir)
    archive.seek(0)
    return extract_dir(archive, target_dir)


class SandpoolOptions(EnvironmentOptions):
    internet: bool = Field(
        default=False, description="Give the public internet to builds, and to tasks that state no network_mode."
    )
    build_network: list[str] | None = Field(default=None, description="The network rules for a Dockerfile's steps.")


class SandpoolEnvironment(BaseEnvironment):
    options_model = SandpoolOptions
    options: SandpoolOptions

    _sandbox: AsyncSandbox | None = None
    _cwd = "/"

    @staticmethod
    def type() -> str:
        return "sandpool"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            network_allowlist_ipv6_cidrs=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True)

    @property
    def sandbox(self) -> AsyncSandbox:
        if self._sandbox is None:
            raise RuntimeError("the environment has no sandbox now; await its `start` first")
        return self._sandbox

    def _validate_definition(self) -> None:
        if (self.environment_dir / definition.COMPOSE_FILE_NAME).exists():
            raise ValueError("sandpool cannot run a task's docker-compose.yaml; give the task only a Dockerfile")
        if self._host_mounts:
            raise ValueError("sandpool mounts no host folder; leave the mounts out, and COPY the files in instead")
        image = self.task_env_config.docker_image
        definition.require_agent_environment_definition(self.environment_dir, docker_image=image)

    def _rules_of(self, policy: NetworkPolicy) -> list[str]:
        if policy.network_mode != NetworkMode.PUBLIC:
            # To sandpool, one word is `public` or the name of a set of rules.
            if words := [host for host in policy.allowed_hosts if "." not in host and ":" not in host]:
                raise ValueError(f"sandpool cannot allow the host {words[0]!r}; give its full name or its address")
            return list(policy.allowed_hosts)
        if self.options.internet or "network_mode" in self.task_env_config.model_fields_set:
            return ["public"]
        self.logger.warning(
            f"{self.environment_name} states no network_mode, so sandpool gives it no network. "
            "For Harbor's usual public internet, add: --ek internet=true"
        )
        return []

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self.sandbox.set_network(self._rules_of(network_policy))

    def _size(self) -> dict[str, int]:
        cpus, memory, disk = self._effective_cpus, self._effective_memory_mb, self._effective_storage_mb
        size = {"vcpus": cpus and int(cpus), "memory": memory and memory << 20, "disk": disk and disk << 20}
        return {name: value for name, value in size.items() if value}

    async def _template(self, fresh: bool) -> str:
        """The trials of a task share one build."""
        name = template_name("harbor", [self.environment_id, self._size()])
        rules = build_network(self.options.build_network) or (["public"] if self.options.internet else [])
        async with _building.setdefault(name, asyncio.Lock()):
            if fresh or all(pool["template"] != name for pool in (await shared_client().stats())["pools"]):
                dockerfile = self.environment_dir / definition.DOCKERFILE_NAME
                recipe = Recipe(dockerfile=dockerfile, build_network=rules, fresh=fresh, warm=0)
                await build_in_turn(name, recipe | cast(Recipe, self._size()))
        return name

    async def start(self, force_build: bool) -> None:
        image, workdir = self.task_env_config.docker_image, self.task_env_config.workdir
        terms = cast(Terms, self._size()) | Terms(
            network=self._rules_of(self.network_policy),
            env=self._startup_env(),
            labels={"harbor.session": self.session_id[:64]},
            wait=_WAIT,
            ttl=_TTL,
        )
        if definition.should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=image, force_build=force_build
        ):
            self._sandbox = await AsyncSandbox(**terms | Terms(image=image))
        else:
            self._sandbox = await AsyncSandbox(await self._template(force_build), **terms)
        try:
            # All users share one folder, as in Docker. Left to itself, sandpool would give each their home.
            self._cwd = workdir or (await self.sandbox.info()).cwd or "/"
            await self.sandbox.files.mkdir(self._cwd, user="root")
            made = await self.ensure_dirs(self._mount_targets(writable_only=True))
            if made and made.return_code:
                raise RuntimeError(f"cannot make Harbor's folders for logs: {made.stderr}")
            await self._upload_environment_dir_after_start()
        except BaseException:
            await self.stop(delete=True)
            raise

    async def stop(self, delete: bool) -> None:
        """A sandbox ends with this process, so one that the user wants to keep becomes a checkpoint."""
        sandbox, self._sandbox = self._sandbox, None
        if sandbox is None:
            return
        async with sandbox:
            if not delete:
                kept = await sandbox.checkpoint(labels={"harbor.session": self.session_id[:64]})
                self.logger.info(f"Kept the sandbox of {self.session_id}: sandpool shell --checkpoint {kept.id}")

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user = self._resolve_user(user)
        options = RunOptions(
            cwd=posixpath.join(self._cwd, cwd or ""),
            env=self._merge_env(env),
            user=None if user is None else str(user),
            timeout=timeout_sec or None,
            max_output=_MOST_OUTPUT,
        )
        if listener := self._output_callback():
            options["on_stdout"] = lambda text: listener(text, "stdout")
            options["on_stderr"] = lambda text: listener(text, "stderr")
        result = await self.sandbox.run(command, **options)
        if result.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")  # as Harbor's Docker environment does
        if result.truncated:
            self.logger.warning("A command printed over 64 MiB, of which the rest is dropped")
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        with as_os_errors(target_path):
            files = self.sandbox.files
            if Path(source_path).is_file() and await files.exists(target_path + "/.", user="root", cwd=self._cwd):
                target_path = posixpath.join(target_path, Path(source_path).name)
            await files.upload(source_path, target_path, user="root", cwd=self._cwd)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.upload_file(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        with as_os_errors(source_path):
            await save(self.sandbox.files.stream(source_path, user="root", cwd=self._cwd), target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        """Harbor opens what it downloads, so its own unpacking must drop any link that leads to this host's files."""
        complaints = ""
        with tempfile.TemporaryFile() as archive, as_os_errors(source_dir):
            folder = posixpath.join(self._cwd, source_dir)
            async with self.sandbox.stream(["tar", "-cf", "-", "."], cwd=folder, user="root") as stream:
                async for chunk in stream:
                    if chunk.stream == "stderr":
                        complaints = (complaints + chunk.text)[:65536]
                    elif archive.write(chunk.data) and archive.tell() > _LARGEST_FOLDER:
                        raise _too_large(source_dir)
                code = (await stream.result()).exit_code
            if not tar_pack_succeeded(code, stderr=complaints, logger=self.logger):
                raise RuntimeError(f"cannot pack {source_dir!r} with tar: {complaints}")
            for reason in await asyncio.to_thread(_unpack, archive, source_dir, target_dir):
                self.logger.warning(f"Left out of {source_dir}: {reason}")
