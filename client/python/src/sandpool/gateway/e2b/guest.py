"""The sandbox and the user that a request for E2B's in-guest server means. The gateway answers in its place."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Header, Request

from ... import AsyncSandbox, NotFound, SandboxInfo, SandboxLost, SandpoolError
from ..answers import Refusal, not_running
from ..credentials import basic_credentials, sandbox_token
from ..state import Caller
from . import lifetime
from .starting import HOME

_LARGEST_TABLE = 1 << 20


@dataclass(frozen=True)
class Visit:
    caller: Caller
    box: AsyncSandbox
    info: SandboxInfo
    user: str | None

    @property
    def code_user(self) -> str | None:
        """In E2B's own templates code runs as root, which also has the interpreter that is ready."""
        return "root" if self.info.cwd == HOME else None

    async def table(self, path: str) -> list[list[str]]:
        """The lines of /etc/passwd or /etc/group, which an image need not have."""
        try:
            text = (await self.box.files.read(path, length=_LARGEST_TABLE, cwd="/")).decode(errors="replace")
        except SandpoolError as error:
            if not error.errno:
                raise
            return []
        return [fields for line in text.splitlines() if len(fields := line.split(":")) >= 3]

    async def _home(self) -> str:
        if self.info.cwd == HOME and not self.user:
            return HOME
        user = (self.user or self.info.user).partition(":")[0]
        return next((one[5] for one in await self.table("/etc/passwd") if len(one) > 5 and user in one[:3:2]), "/")

    async def absolute(self, path: str) -> str:
        if path == "~" or path.startswith("~/"):
            path = await self._home() + path[1:]
        elif not path.startswith("/"):
            base = self.info.cwd or ""
            path = posixpath.join(base if base.startswith("/") else posixpath.join(await self._home(), base), path)
        # ".." is left for the guest, which knows what is a link.
        return "/" + "/".join(part for part in path.split("/") if part not in ("", "."))


async def _visit(request: Request, e2b_sandbox_id: Annotated[str, Header()] = "") -> Visit:
    caller: Caller = request.state.caller
    if not (sandbox := caller.only or e2b_sandbox_id):
        raise Refusal(400, "name the sandbox in the header E2b-Sandbox-Id")
    try:
        info = SandboxInfo.of((await caller.client.call("list", sandbox=sandbox))["sandboxes"][0])
    except (NotFound, SandboxLost) as error:
        raise not_running(error) from None
    box = AsyncSandbox.from_info(info, client=caller.client)
    if lifetime.is_paused(info) and (request.scope["path"] == "/health" or not await lifetime.wake(caller, box, info)):
        raise not_running(f"sandbox {box.id} is paused; connect to it, which resumes it")
    sandbox_token(caller, box.id)
    # A signature covers the query's user, so no header may choose another.
    by_query = request.scope["path"] == "/files"
    user, password = (request.query_params.get("username", ""), "") if by_query else basic_credentials(request)
    return Visit(caller, box, info, user if user and not password else None)


Guest = Annotated[Visit, Depends(_visit)]
