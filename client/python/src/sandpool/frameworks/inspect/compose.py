"""Reads the one service of a Compose file as a configuration."""

from __future__ import annotations

import math
import os
import re
import shlex
from pathlib import Path
from typing import Any

from inspect_ai.util import ComposeConfig, ComposeService

from .config import SandpoolConfig

_HONOURED = {"image", "build", "command", "working_dir", "environment", "user", "network_mode", "mem_limit", "cpus"}
#: Every sandbox has an init, stops at once, and stays up without a terminal.
_ALWAYS_SO = {"init", "stop_grace_period", "tty", "stdin_open", "x_default"}
_NETWORKS = {None: None, "none": [], "bridge": ["public"]}


def _refuse(what: str, remedy: str) -> ValueError:
    return ValueError(f"sandpool cannot honour {what} in a Compose file; {remedy}")


def _bytes_of(size: str) -> int:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmg]?)i?b?", size.lower())):
        raise _refuse(f"the size {size!r}", "write it as 512m or 2g")
    return int(float(found[1]) * {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}[found[2]])


def _literal(value: Any) -> Any:
    """Compose writes a dollar sign as two. One alone would have it insert a variable."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    if not isinstance(value, str):
        return value
    if re.search(r"\$[{A-Za-z_]", value.replace("$$", "")):
        raise _refuse(f"the variable in {value!r}", "write its value, or give each sample a SandpoolConfig")
    return value.replace("$$", "$")


def _variables_of(service: ComposeService) -> dict[str, str]:
    given = service.environment or {}
    if isinstance(given, list):
        given = {name: value if has else None for name, has, value in (one.partition("=") for one in given)}
    # As in Compose, a name with no value passes on this process's.
    values = {name: os.environ.get(name) if value is None else value for name, value in given.items()}
    return {name: value for name, value in values.items() if value is not None}


def _source_of(service: ComposeService, folder: Path) -> dict[str, Any]:
    if not (build := service.build):
        return {"image": service.image}
    if isinstance(build, str):
        return {"context": str(folder / build), "dockerfile": str(folder / build / "Dockerfile")}
    if build.no_cache or build.pull:
        raise _refuse("`no_cache` or `pull`", "build with `sandpool template build --no-cache`, and name that template")
    context = folder / (build.context or ".")
    return {"context": str(context), "dockerfile": str(context / (build.dockerfile or "Dockerfile"))}


def from_compose(compose: ComposeConfig, folder: Path) -> SandpoolConfig:
    """The service's `x-sandpool` may have any field of `SandpoolConfig`, and wins over its other keys."""
    if len(compose.services) != 1:
        raise _refuse(f"{len(compose.services)} services", "keep one, as sandboxes cannot reach each other")
    if "x-sandpool" in compose.extensions:
        raise _refuse("`x-sandpool` at the top level", "move it into the service")
    (written,) = compose.services.values()
    service = ComposeService.model_validate(_literal(written.model_dump(exclude_none=True, by_alias=True)))
    keys = service.model_dump(exclude_none=True).keys() - service.extensions.keys()
    if unknown := sorted(keys - _HONOURED - _ALWAYS_SO):
        raise _refuse(", ".join(f"`{key}`" for key in unknown), "remove that, or use `x-sandpool` in its place")
    if service.network_mode not in _NETWORKS:
        raise _refuse(f"the network_mode {service.network_mode!r}", "give none, bridge, or rules in `x-sandpool`")
    fields = _source_of(service, folder) | {
        "command": shlex.split(service.command) if isinstance(service.command, str) else service.command,
        "cwd": service.working_dir,
        "env": _variables_of(service),
        "user": service.user,
        "network": _NETWORKS[service.network_mode],
        "memory": _bytes_of(service.mem_limit) if service.mem_limit else None,
        "vcpus": math.ceil(service.cpus) if service.cpus else None,
    }
    config = SandpoolConfig.model_validate(fields | service.extensions.get("x-sandpool", {}))
    paths = {name: str(folder / path) for name in ("dockerfile", "context") if (path := getattr(config, name))}
    return config.model_copy(update=paths)
