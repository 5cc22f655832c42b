"""What the gateway does not serve of E2B's API, and what to use instead. docs/gateway.md has a list of them."""

from __future__ import annotations

import re
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.alias_generators import to_camel

from ..answers import Refusal

_ROUTES = (
    (r"(/v\d)?/(default-)?templates(/.*)?", "managing templates", "use `sandpool template build` and `ls`"),
    (r"/volume(s|content)(/.*)?", "volumes", "keep files in a snapshot"),
    (r"/secrets(/.*)?", "secrets", "pass them as envs"),
    (r"(/v\d)?/sandboxes/([^/]+/)?metrics", "a sandbox's metrics", "use /metrics, or `sandpool ls`"),
    (r"(/v\d|/unstable)?/sandboxes/[^/]+/(logs|record)", "a sandbox's logs", "use the daemon's audit log"),
    (r"/sandboxes/[^/]+/paused-retention", "a retention", "a paused sandbox is kept for 30 days"),
    (r"/(teams|api-keys|access-tokens|nodes|admin)(/.*)?", "accounts", "use `sandpool-gateway key`"),
    (r"/contexts(/.*)?", "more than one context for code", "leave the context out, or fork the sandbox"),
)


def unserved(what: str, instead: str) -> Refusal:
    return Refusal(501, f"sandpool does not serve {what}; {instead}")


def why_unserved(method: str, path: str) -> Refusal:
    """Never 404, which E2B's SDK would take for a sandbox that has ended."""
    for pattern, what, instead in _ROUTES:
        if re.fullmatch(pattern, path):
            return unserved(what, instead)
    return unserved(f"{method} {path[:200]!r}", "/openapi.json lists its routes")


class Fields(BaseModel):
    """A newer SDK may send fields that are not known here. One that asks for anything is refused, never ignored."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, extra="allow")
    moot: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="after")
    def _refuse_unknown(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value and name not in self.moot:
                sizes = name in ("cpuCount", "memoryMB")
                raise unserved(f"the field {name[:100]!r}", "the template sets the size" if sizes else "leave it out")
        return self
