"""What requests give back. docs/protocol.md defines the fields."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

if TYPE_CHECKING:
    from .options import HostHeaders

Isolation = Literal["kvm", "gvisor", "emulated"]


def _name(value: Any) -> Any:
    """A name that is not UTF-8 comes as bytes. It is escaped as `os.listdir` does, so it can be given back."""
    if isinstance(value, list):
        return [_name(item) for item in value]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


@dataclass(frozen=True, kw_only=True)
class _Record:
    @classmethod
    def parse(cls, result: dict[str, Any], **given: object) -> Self:
        known = {one.name: _name(result[one.name]) for one in fields(cls) if one.name in result}
        return cls(**known | given)


@dataclass(frozen=True, kw_only=True)
class _Printed(_Record):
    stdout_bytes: bytes
    stderr_bytes: bytes
    #: Some output was dropped.
    truncated: bool = False

    @cached_property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    @staticmethod
    def _output(result: dict[str, Any]) -> dict[str, object]:
        return {"stdout_bytes": result.get("stdout", b""), "stderr_bytes": result.get("stderr", b"")}


@dataclass(frozen=True, kw_only=True)
class _Ended(_Printed):
    timed_out: bool = False
    #: What it cost. A sandbox from a checkpoint of release 0.1.0 does not say.
    duration_ms: int | None = None
    cpu_ms: int | None = None
    peak_memory_bytes: int | None = None
    #: The hosts that the sandbox's rules kept it from meanwhile.
    network_refused: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Result(_Ended):
    """How a command ended."""

    exit_code: int
    signal: int | None = None
    oom_killed: bool = False

    @classmethod
    def of(cls, result: dict[str, Any]) -> Self:
        return cls.parse(result, **cls._output(result))

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    def check(self) -> Self:
        """Raises `CommandFailed` unless it exited with 0."""
        if not self.ok:
            raise CommandFailed(self)
        return self


@dataclass(frozen=True, kw_only=True)
class Logs(_Printed):
    """The latest output of a background process."""

    @classmethod
    def of(cls, result: dict[str, Any]) -> Self:
        return cls.parse(result, **cls._output(result))


class CommandFailed(Exception):
    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        result = self.result
        how = "timed out" if result.timed_out else "ran out of memory" if result.oom_killed else "failed"
        text = f"the command {how}, with the exit code {result.exit_code} and the stderr {result.stderr[-1000:]!r}"
        if refused := ", ".join(result.network_refused):
            text += f". The sandbox was not allowed to reach {refused}; give it a `network` rule for that"
        return text


@dataclass(frozen=True, kw_only=True)
class Shown(_Record):
    """One object that code showed, in each form that it offers."""

    text: str
    is_value: bool = False
    png: bytes | None = field(default=None, repr=False)
    jpeg: bytes | None = field(default=None, repr=False)
    pdf: bytes | None = field(default=None, repr=False)
    javascript: str | None = field(default=None, repr=False)
    svg: str | None = field(default=None, repr=False)
    html: str | None = field(default=None, repr=False)
    markdown: str | None = field(default=None, repr=False)
    latex: str | None = field(default=None, repr=False)
    table_json: str | None = field(default=None, repr=False)
    #: These two are JSON: a list or a dict itself, and the data in a figure.
    json: str | None = field(default=None, repr=False)
    chart: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, entry: dict[str, Any]) -> Self:
        binary = {form: entry.get(form) for form in ("png", "jpeg", "pdf")}
        return cls.parse(entry, **binary, table_json=entry.get("table"))

    @property
    def table(self) -> dict[str, Any] | None:
        """For a DataFrame or a Series: `columns`, `index`, `data` and `rows`."""
        return json.loads(self.table_json) if self.table_json else None


@dataclass(frozen=True, kw_only=True)
class Raised(_Record):
    name: str
    message: str
    traceback: str = ""


@dataclass(frozen=True, kw_only=True)
class CodeResult(_Ended):
    results: list[Shown]
    exception: Raised | None
    fresh: bool = False
    state_lost: bool = False
    #: 1 for an interpreter's first code, and so on.
    execution_count: int | None = None

    @classmethod
    def of(cls, result: dict[str, Any]) -> Self:
        shown = list(map(Shown.of, result["results"]))
        raised = result["exception"] and Raised.parse(result["exception"])
        return cls.parse(result, results=shown, exception=raised, **cls._output(result))

    @property
    def value(self) -> str | None:
        """The `repr` of the last expression."""
        return next((one.text for one in self.results if one.is_value), None)


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of a stream. `text` holds only whole characters, so it may lag `data` by three bytes."""

    stream: Literal["stdout", "stderr", "data", "progress", "result"]
    data: bytes
    text: str
    #: Only for the stream "result", whose `text` is that of this result and a line's end.
    result: Shown | None = None


@dataclass(frozen=True, kw_only=True)
class Entry(_Record):
    name: str
    type: Literal["file", "dir", "symlink", "other"]
    size: int
    mode: int
    uid: int
    gid: int
    mtime_ms: int
    target: str | None = None
    atime_ms: int | None = field(default=None, compare=False)
    ctime_ms: int | None = field(default=None, compare=False)
    #: Its extended attributes under "user.", without that.
    attributes: dict[str, str] = field(default_factory=dict, compare=False)


@dataclass(frozen=True, kw_only=True)
class Change(_Record):
    kind: Literal["created", "written", "attributes", "removed", "missed"]
    path: str
    dir: bool = False
    cause: Literal["direct", "move", "write_file"] | None = field(default=None, compare=False)


@dataclass(frozen=True, kw_only=True)
class ProcessInfo(_Record):
    process: str
    pid: int
    argv: list[str]
    running: bool
    exit_code: int | None
    terminal: bool = False
    #: Only in a list. `env` has the variables that the sandbox's other commands do not have.
    env: dict[str, str] = field(default_factory=dict, compare=False)
    cwd: str | None = field(default=None, compare=False)


@dataclass(frozen=True, kw_only=True)
class InterpreterInfo(_Record):
    name: str
    language: Literal["python", "bash", "javascript"]
    user: str
    #: None until its first code, and after a restart.
    pid: int | None
    busy: bool
    #: If it was started with one of its own.
    cwd: str | None = None

    @classmethod
    def of(cls, result: dict[str, Any]) -> Self:
        return cls.parse(result, name=result["interpreter"])


@dataclass(frozen=True, kw_only=True)
class Synced(_Record):
    written: int
    removed: int


@dataclass(frozen=True, kw_only=True)
class Fetched:
    branch: str
    commit: str
    #: How many were new to the repository.
    commits: int


@dataclass(frozen=True, kw_only=True)
class Checkpoint(_Record):
    id: str
    name: str | None
    parent: str | None
    labels: dict[str, str]
    sandbox: str
    template: str
    backend: str
    isolation: Isolation
    created_ms: int
    size: int
    pause_us: int | None = None

    @classmethod
    def of(cls, result: dict[str, Any]) -> Self:
        return cls.parse(result, id=result["checkpoint"])


@dataclass(frozen=True, kw_only=True)
class SandboxInfo(_Record):
    id: str
    template: str
    state: Literal["running", "paused"]
    on_disk: bool
    checkpoint: str | None
    isolation: Isolation
    detached: bool
    labels: dict[str, str]
    network: list[str]
    user: str
    cwd: str | None
    vcpus: int | None
    memory: int | None
    disk: int | None
    age_ms: int
    ttl_ms: int
    cpu_ms: int
    cpu_percent: int
    memory_bytes: int
    host_pid: int | None
    reclaim_ms: int | None = None
    name: str | None = None
    #: Each has `volume`, `path` and `read_only`.
    volumes: Sequence[dict[str, Any]] = ()
    secrets: Sequence[str] = ()
    network_sent_bytes: int = 0
    network_received_bytes: int = 0
    headers: Sequence[HostHeaders] = ()
    has_idempotency_key: bool = False

    @classmethod
    def of(cls, result: dict[str, Any]) -> Self:
        return cls.parse(result, id=result["sandbox"])


@dataclass(frozen=True, kw_only=True)
class Volume(_Record):
    name: str
    #: The most that it can hold, in bytes.
    size: int
    used_bytes: int
    created_ms: int
    #: How many sandboxes read it, or else the id of the one that may write to it.
    readers: int
    writer: str | None

    @classmethod
    def of(cls, result: dict[str, Any]) -> Self:
        return cls.parse(result, name=result["volume"])


@dataclass(frozen=True, kw_only=True)
class Secret(_Record):
    name: str
    hosts: list[str]
    #: What its variable holds in a sandbox.
    placeholder: str
    changed_ms: int
    labels: dict[str, str]

    @classmethod
    def of(cls, result: dict[str, Any]) -> Self:
        return cls.parse(result, name=result["secret"])


@dataclass(frozen=True, kw_only=True)
class Preview(_Record):
    id: str
    port: int
    #: It has the token in it.
    url: str
    #: None if it is public. A program can send it in the header X-Sandpool-Token.
    token: str | None
    expires_ms: int

    @classmethod
    def of(cls, result: dict[str, Any]) -> Self:
        return cls.parse(result, id=result["preview"])
