"""What the gateway does not serve of E2B's API, and what to use instead. docs/e2b.md has a list of them."""

from __future__ import annotations

import re
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from ..answers import Refusal

_ROUTES = (
    (r"/(teams|api-keys|access-tokens|nodes|admin)(/.*)?", "accounts", "use `sandpool-gateway key`"),
    (r"/unstable/sandboxes/[^/]+/record", "the records of sandboxes", "use the daemon's audit log"),
)
_FIELDS = {
    "fromImageRegistry": "have the operator put the registry's login in builds.auth_file",
    "egressProxy": "allow the proxy's address, and set HTTPS_PROXY in envs",
    "iam": "put a secret in a transform rule",
    "mcp": "start the servers as commands",
}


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
                raise unserved(f"the field {name[:100]!r}", _FIELDS.get(name, "leave it out"))
        return self


class Size(Fields):
    cpu_count: int | None = Field(default=None, ge=1)
    memory_mb: int | None = Field(default=None, alias="memoryMB", ge=1, le=1 << 30)
