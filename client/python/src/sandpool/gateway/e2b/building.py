"""Runs the steps of one of E2B's templates in a sandbox. A checkpoint after each step is its cache."""

from __future__ import annotations

import asyncio
import hashlib
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Literal, Self

from pydantic import Field, model_validator

from ... import AsyncSandbox, NotFound, SandpoolError
from ...options import Command, Data, Terms
from ..answers import Refusal
from ..state import Caller
from . import builds, commands
from .jobs import Archive, Job
from .labels import BUILD, BUILD_OF, DISK_MB, MEMORY_MB, STEP, STEP_OF, VCPUS, WORKER
from .listeners import addresses_at
from .starting import HOME, acquire, size_terms
from .unserved import Fields

LONGEST_BUILD = 3600
LONGEST_START = 600
#: After a failure, as the next build may go back to them.
_SPARE_STEPS = 32
_USUAL_FREE_MB = 4096
_WAIT_FOR_PORT = re.compile(r'\[ -n "\$\(ss -Htuln sport = :(\d{1,5})\)" \]')


class Step(Fields):
    moot = ("forceUpload",)

    type: Literal["RUN", "COPY", "ENV", "ARG", "WORKDIR", "USER"]
    args: list[str] = Field(min_length=1)
    files_hash: str = ""
    force: bool | None = None

    @model_validator(mode="after")
    def _require_arguments(self) -> Self:
        if (self.type == "COPY" and len(self.args) < 2) or (self.type in ("ENV", "ARG") and len(self.args) % 2):
            raise ValueError(f"{self.type} lacks an argument")
        return self


class Recipe(Fields):
    from_image: str | None = None
    from_template: str | None = None
    force: bool | None = None
    steps: list[Step] = Field(default_factory=list, max_length=256)
    start_cmd: str | None = None
    ready_cmd: str | None = None


class Builder:
    def __init__(self, caller: Caller, job: Job, recipe: Recipe, archives: dict[str, Archive]) -> None:
        self._caller, self._job, self._recipe, self._archives = caller, job, recipe, archives
        self._terms: Terms = {"network": caller.gateway.settings.internet, "labels": {WORKER: "1"}}
        self._terms |= {"ttl": LONGEST_BUILD + 60}
        self._box: AsyncSandbox | None = None
        #: The checkpoints of the steps so far, and a digest of all that has led to the last.
        self._steps: list[str] = []
        self._key = ""
        self._may_reuse = not recipe.force
        self._env: dict[str, str] = {}
        self._user = "user"
        self._workdir: str | None = None

    @property
    def _cwd(self) -> str:
        return self._workdir or ("/root" if self._user == "root" else f"/home/{self._user.partition(':')[0]}")

    async def _sandbox(self, terms: Terms | None = None) -> AsyncSandbox:
        if not self._box:
            start: Terms = {"checkpoint": self._steps[-1]}
            self._box = await AsyncSandbox(client=self._caller.client, **self._terms | start | (terms or {}))
        return self._box

    async def _release(self) -> None:
        box, self._box = self._box, None
        if box:
            await box.release()

    async def _run(self, command: Command, user: str, cwd: str, stdin: Data | None = None) -> None:
        box, log = await self._sandbox(), self._job.log
        result = await box.run(command, user=user, cwd=cwd, env=self._env, stdin=stdin, on_stdout=log, on_stderr=log)
        if not result.ok:
            how = "ran out of memory" if result.oom_killed else f"ended with the code {result.exit_code}"
            refused = f"; it was not allowed to reach {', '.join(result.network_refused)}" * bool(
                result.network_refused
            )
            raise Refusal(400, f"the command {how}{refused}: {(result.stderr or result.stdout)[-1000:].strip()}")

    async def _change(self, command: Command, user: str = "root", cwd: str = "/", files: str = "") -> None:
        what = (self._key, command, user, cwd, files, self._env)
        self._key = hashlib.sha256(repr(what).encode()).hexdigest()
        labels = {STEP_OF: self._job.name, STEP: self._key}
        if self._may_reuse and (cached := await self._caller.client.checkpoints(labels)):
            self._job.log("CACHED")
            await self._release()
            return self._steps.append(cached[-1].id)
        self._may_reuse = False
        await self._run(command, user, cwd, self._archives.get(files))
        self._steps.append((await (await self._sandbox()).checkpoint(labels=labels)).id)

    async def _snapshots(self) -> dict[str, str | None]:
        return {name: pool["snapshot"] for name, pool in (await builds.pools_of(self._caller)).items()}

    async def _begin(self) -> None:
        job, image = self._job, self._recipe.from_image
        before = await self._snapshots()
        terms = self._terms | size_terms(job.most_vcpus or job.vcpus, job.most_memory_mb or job.memory_mb)
        if job.free_disk_mb > _USUAL_FREE_MB:
            terms["disk"] = (job.free_disk_mb + _USUAL_FREE_MB) << 20
        if is_image := (image or "e2bdev/base").removesuffix(":latest") != "e2bdev/base":
            job.log(f"FROM {image}")
            of_image: Terms = {"image": image}
            self._box = await AsyncSandbox(client=self._caller.client, **terms | of_image)
        else:
            job.log(f"FROM {(name := self._recipe.from_template or 'base')}")
            self._box = await acquire(self._caller, name, terms)
        info = await self._box.info()
        base = info.checkpoint or (await self._snapshots()).get(info.template)
        # If the template was replaced meanwhile, the sandbox may be of either version, and matches no other build's.
        if not info.checkpoint and (not base or before.get(info.template) not in (None, base)):
            base = job.id
        self._key = repr((info.template, base, info.vcpus, info.memory, info.disk))
        if self._recipe.from_template:
            self._user, self._workdir = info.user, None if info.cwd == HOME else info.cwd
        await self._change(commands.add_user("user", with_sudo=is_image))
        if is_image:
            await self._change(commands.keep_path())

    async def _expanded(self, value: str) -> str:
        """As in double quotes, but no command runs."""
        if "$" not in value:
            return value
        quoted = re.sub(r'[\\"`]|\$\(', lambda special: "\\" + special[0], value)
        printed = await (await self._sandbox()).run(f'printf %s "{quoted}"', env=self._env, cwd="/", user=self._user)
        if not printed.ok:
            raise Refusal(400, f"the value cannot be expanded: {printed.stderr[-200:].strip()}")
        return printed.stdout

    async def _copy(self, args: Sequence[str], files: str) -> None:
        source, target, user, mode = [*args, "", ""][:4]
        # The SDK has matched any wildcards, so what it has sent lies below the folder before the first.
        parts = takewhile(lambda part: not re.search(r"[*?\[{]", part), posixpath.normpath(source).split("/"))
        arguments = "/".join(parts), posixpath.join(self._cwd, await self._expanded(target)), user or self._user, mode
        await self._change(commands.copy(*arguments, is_packed=self._archives[files].is_packed), files=files)

    async def _take(self, step: Step) -> None:
        first, second = [*step.args, ""][:2]
        self._may_reuse &= not step.force
        if step.type == "RUN":
            await self._change(commands.in_login_shell(first), second or self._user, self._cwd)
        elif step.type == "COPY":
            await self._copy(step.args, step.files_hash)
        elif step.type == "WORKDIR":
            self._workdir = posixpath.normpath(posixpath.join(self._cwd, await self._expanded(first)))
            await self._change(commands.make_folder(self._workdir, self._user))
        elif step.type == "USER":
            if not re.fullmatch(r"\w[\w.-]*(:[\w.-]+)?", first):
                raise Refusal(400, f"{first[:100]!r} is not the name of a user; give NAME, UID or NAME:GROUP")
            if not (name := first.partition(":")[0]).isdecimal():
                await self._change(commands.add_user(name, with_sudo=second == "true"))
            self._user = first
            await self._change(commands.make_folder(self._cwd, first))
        else:
            for name, value in zip(step.args[::2], step.args[1::2], strict=True):
                self._env = self._env | {name: await self._expanded(value)}
            if "PATH" in step.args[::2]:
                await self._change(commands.keep_path())

    async def _is_ready(self, box: AsyncSandbox, command: str) -> bool:
        if not (port := _WAIT_FOR_PORT.fullmatch(command)):
            return (await box.run(commands.in_login_shell(command))).ok
        return bool(await addresses_at(box, int(port[1]), ("tcp", "tcp6", "udp", "udp6")))  # few images have `ss`

    async def _start_service(self, box: AsyncSandbox) -> None:
        service, ready = None, self._recipe.ready_cmd
        if self._recipe.start_cmd:
            if await box.processes():  # the base's start command may have left others behind it
                await box.run(["/bin/sh", "-c", "kill -9 -1; sleep 0.2"], user="root", cwd="/")
            service = await box.spawn(commands.in_login_shell(self._recipe.start_cmd))
        try:
            async with asyncio.timeout(LONGEST_START):
                while True:
                    is_ready = not ready or await self._is_ready(box, ready)
                    ends = [
                        one.info.exit_code
                        for one in await box.processes()
                        if service and one.info.process == service.info.process
                    ]
                    if any(ends):
                        raise Refusal(400, f"the start command ended with the code {ends[0]}")
                    if is_ready:
                        return
                    await asyncio.sleep(0.2)
        except TimeoutError:
            raise Refusal(400, f"the ready command did not succeed in {LONGEST_START // 60} minutes") from None
        finally:
            if service:
                output = await service.logs()
                self._job.log(output.stdout + output.stderr)

    async def _finish(self) -> None:
        job = self._job
        await self._release()
        box = await self._sandbox({"env": self._env, "user": self._user, "cwd": self._cwd})
        if not await box.files.exists("/bin/bash", cwd="/", user="root"):
            raise Refusal(400, "E2B's SDK runs commands with /bin/bash, which the image lacks; install it in a step")
        await self._start_service(box)
        info = await box.info()
        size = {VCPUS: job.vcpus or info.vcpus, MEMORY_MB: job.memory_mb or (info.memory or 0) >> 20}
        labels = {name: str(value) for name, value in size.items()} | {DISK_MB: str((info.disk or 0) >> 20)}
        await box.checkpoint(labels=labels | {BUILD_OF: job.name, BUILD: job.id} | builds.tag_labels(job.tags))
        await self._release()
        async with self._caller.lock(f"/tags/{job.name}"):
            await builds.tidy(self._caller, job.name)

    async def _forget_steps(self, spare: int) -> None:
        cached = await self._caller.client.checkpoints({STEP_OF: self._job.name})
        for unused in [one for one in reversed(cached) if one.id not in self._steps][spare:]:
            with suppress(NotFound):
                await self._caller.client.delete_checkpoint(unused)

    async def run(self) -> None:
        """The outcome is in the job."""
        job, failure = self._job, "the build was stopped"
        async with self._caller.lock(f"/templates/{job.name}"), self._caller.gateway.jobs[self._caller.tenant].running:
            try:
                async with asyncio.timeout(LONGEST_BUILD):
                    await self._begin()
                    for number, step in enumerate(self._recipe.steps, 1):
                        job.step = str(number)
                        job.log(f"[{number}/{len(self._recipe.steps)}] {step.type} {' '.join(step.args).strip()}"[:500])
                        await self._take(step)
                    job.step = "finalize"
                    await self._finish()
                failure = ""
            except (Refusal, SandpoolError) as error:
                failure = str(error)
            except TimeoutError:
                failure = f"the build took more than {LONGEST_BUILD // 60} minutes"
            finally:
                with suppress(SandpoolError):
                    await self._release()
                    await self._forget_steps(_SPARE_STEPS if failure else 0)
                job.failure = failure and f"step {job.step}: {failure}"
                job.log(job.failure or "the template is ready", "error" if failure else "info")
                job.status, job.task = "error" if failure else "ready", None
