"""The keyword arguments that several methods share. Durations are seconds, and None means the default."""

from __future__ import annotations

import os
import shlex
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from typing import IO, Any, Literal, NotRequired, TypedDict

from .results import Shown

#: A script for bash (or for sh, if the image has no bash), or a program and its arguments, which no shell sees.
Command = str | Sequence[str]
GuestPath = str | os.PathLike[str]
HostPath = str | os.PathLike[str]
#: Text is sent as UTF-8. Only asyncio takes an async iterable.
Data = str | bytes | bytearray | memoryview | IO[bytes] | Iterable[bytes] | AsyncIterable[bytes]
#: Gets text as it comes. Under asyncio it may be a coroutine function.
OnText = Callable[[str], object]
OnResult = Callable[[Shown], object]
Language = Literal["python", "bash", "javascript"]


class Actor(TypedDict, total=False):
    user: str | None
    cwd: GuestPath | None


class Surroundings(Actor, total=False):
    env: Mapping[str, str] | None


class ProcessOptions(Surroundings, total=False):
    timeout: float | None


class Output(TypedDict, total=False):
    on_stdout: OnText | None
    on_stderr: OnText | None
    #: How many bytes of each stream the result keeps: 4 MiB by default.
    max_output: int | None


class RunOptions(ProcessOptions, Output, total=False):
    pass


class InSession(TypedDict, total=False):
    cwd: GuestPath | None
    env: Mapping[str, str] | None
    timeout: float | None


class SessionOptions(InSession, Output, total=False):
    pass


class InInterpreter(ProcessOptions, total=False):
    #: Its name. It is made at its first use. By default it is the one that is named after the language.
    interpreter: str | None
    #: By default the interpreter's, or Python for a new one.
    language: Language | None


class CodeOptions(InInterpreter, Output, total=False):
    #: Gets each result as it is made, in order with the output.
    on_result: OnResult | None


class Choices(TypedDict, total=False):
    """Which of a folder's files are in a workspace."""

    #: Whether the workspace has all the files that git ignores too.
    ignored: bool | None
    #: Patterns, as in a .gitignore, for the ignored files that it has too.
    include: Sequence[str] | None
    #: Patterns for files that it never has. ".git" leaves out the history.
    exclude: Sequence[str] | None


class HostHeaders(TypedDict):
    """What is set in a sandbox's requests to one host, on their way out. A value may have `${secret:NAME}` in it."""

    host: str
    set: Mapping[str, str]
    #: A header that is named here is set only in a request that has it with this value.
    only_if: NotRequired[Mapping[str, str]]


class Terms(Surroundings, Choices, total=False):
    """What a sandbox is acquired with."""

    #: Stands for its id. No other sandbox of yours may have it.
    name: str | None
    #: Start from this checkpoint, by its id or name, instead of a template.
    checkpoint: str | None
    from_disk: bool | None
    #: Or from this container image. Its first use makes a template of it.
    image: str | None
    #: By default the template's. Sizes are bytes.
    vcpus: int | None
    memory: int | None
    disk: int | None
    #: Each is "NAME:/path", or "NAME:/path:ro" to only read it. By default those of its checkpoint.
    volumes: Sequence[str] | None
    #: A folder of yours, which the sandbox has at /workspace. Of a git repository, it has no ignored files.
    workspace: HostPath | None
    read_only: bool | None
    #: Rules such as "example.com:443" or "public". By default the template's.
    network: Sequence[str] | None
    #: The names of secrets that it can use. By default those of its checkpoint.
    secrets: Sequence[str] | None
    headers: Sequence[HostHeaders] | None
    #: The most bytes that it may send, and receive, in a second.
    bandwidth: int | None
    wait: float | None
    ttl: float | None
    #: Whether it outlives this process.
    detached: bool | None
    labels: Mapping[str, str] | None
    idempotency_key: str | None


class OneShot(Terms, RunOptions, total=False):
    pass


class Step(TypedDict, total=False):
    """One step of a template's build: `run` or `copy`."""

    run: Command
    copy: HostPath
    to: str
    user: str
    timeout: float
    network: Sequence[str]


class Recipe(Surroundings, total=False):
    """The keys of a template's file. Sizes are bytes."""

    image: str
    dockerfile: HostPath
    #: The folder that the Dockerfile copies from. By default its own.
    context: HostPath
    target: str
    build_args: Mapping[str, str]
    #: Rules for the Dockerfile's steps, in place of `network`.
    build_network: Sequence[str]
    #: Whether the ENTRYPOINT and CMD are running in each sandbox.
    service: bool
    packages: Sequence[str]
    start: Command
    ready: Command | int
    ready_timeout: float
    after_copy: Command
    warmup: Sequence[str]
    prime: Sequence[str]
    python: str
    python_prime: Sequence[str]
    network: Sequence[str]
    #: A URL for "pip", "npm" or "apt".
    mirrors: Mapping[str, str]
    backend: str
    warm: int
    warm_max: int
    spare: int
    max: int
    vcpus: int
    memory: int
    disk: int
    fresh: bool


def command_fields(command: Command) -> dict[str, Any]:
    return {"command": command} if isinstance(command, str) else {"argv": [os.fspath(word) for word in command]}


def script_of(command: Command) -> str:
    return command if isinstance(command, str) else shlex.join(map(os.fspath, command))


def milliseconds(seconds: float) -> int:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"a duration is a number of seconds, not {seconds!r}")
    if not 0 <= seconds <= 365 * 86400:
        raise ValueError(f"a duration is from 0 seconds to 365 days, not {seconds!r}")
    return max(round(seconds * 1000), 1) if seconds else 0


def mount_of(text: str) -> dict[str, object]:
    name, *rest = text.split(":")
    if not rest or rest[1:] not in ([], ["ro"], ["rw"]):
        raise ValueError(f"the volume {text!r} will not do; give a list of 'NAME:/path' or 'NAME:/path:ro'")
    return {"volume": name, "path": rest[0], "read_only": rest[1:] == ["ro"]}


def mounts_of(volumes: Sequence[str]) -> list[dict[str, object]]:
    if isinstance(volumes, str):
        raise TypeError("volumes is one string; give a list of them")
    return [mount_of(text) for text in volumes]


def fields_of(options: Mapping[str, Any]) -> dict[str, Any]:
    """As the protocol has them. The daemon refuses unknown ones by name."""
    fields: dict[str, Any] = {}
    for name, value in options.items():
        if value is None:
            continue
        if name in ("timeout", "ttl", "wait", "ready_timeout"):
            fields[name + "_ms"] = milliseconds(value)
        elif isinstance(value, str | int | bytes | dict | list):
            fields[name] = value
        elif isinstance(value, Mapping):
            fields[name] = dict(value)
        else:
            fields[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return fields


def secret_fields(
    name: str, value: str, hosts: Sequence[str], for_headers: bool, labels: Mapping[str, str] | None
) -> dict[str, Any]:
    fields = {"secret": name, "value": value, "hosts": [hosts] if isinstance(hosts, str) else list(hosts)}
    return fields | fields_of({"for_headers": for_headers, "labels": labels})
