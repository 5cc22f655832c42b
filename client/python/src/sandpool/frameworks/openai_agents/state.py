"""What a session is made with, and what of it can be saved as JSON."""

from __future__ import annotations

from typing import Literal

from agents.sandbox.session import BaseSandboxClientOptions, SandboxSessionState
from pydantic import ConfigDict


class SandpoolSandboxClientOptions(BaseSandboxClientOptions):
    """The fields mean what they do for `Sandbox`. The manifest has the variables and the working folder."""

    model_config = ConfigDict(extra="forbid")

    type: Literal["sandpool"] = "sandpool"
    template: str | None = None
    image: str | None = None
    network: tuple[str, ...] | None = None
    secrets: tuple[str, ...] | None = None
    volumes: tuple[str, ...] | None = None
    vcpus: int | None = None
    memory: int | None = None
    disk: int | None = None
    ttl: float | None = None
    wait: float | None = None
    #: Those that `resolve_exposed_port` may serve on this host's loopback.
    exposed_ports: tuple[int, ...] = ()


class SandpoolSandboxSessionState(SandboxSessionState):
    type: Literal["sandpool"] = "sandpool"
    options: SandpoolSandboxClientOptions
    #: None until the session starts.
    sandbox_id: str | None = None
