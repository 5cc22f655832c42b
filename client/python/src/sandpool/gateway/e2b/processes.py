"""E2B's commands and terminals, which are background processes."""

from __future__ import annotations

import base64
import shlex
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Annotated, Literal

from fastapi import APIRouter, Header, Request, Response
from pydantic import BeforeValidator, Field

from ... import AsyncProcess, Conflict, NotFound
from ...options import ProcessOptions
from ..answers import STREAM_TYPE, Map, Refusal, envelope, unless_client_leaves
from . import rpc
from .guest import Guest, Visit
from .unserved import Fields

router = APIRouter(prefix="/process.Process", tags=["E2B, in a sandbox"])


def _decoded(text: object) -> object:
    return base64.b64decode(text + "==", altchars="-_") if isinstance(text, str) else text


Binary = Annotated[bytes, BeforeValidator(_decoded)]


class Config(Fields):
    cmd: str
    args: list[str] = Field(default_factory=list)
    envs: dict[str, str] = Field(default_factory=dict)
    cwd: str | None = None


class Size(Fields):
    cols: int = 80
    rows: int = 24


class Terminal(Fields):
    size: Size = Size()


class Start(Fields):
    process: Config
    pty: Terminal | None = None
    stdin: bool = True


class Selector(Fields):
    pid: int


class Selected(Fields):
    process: Selector


class Resize(Selected):
    pty: Terminal


class Input(Fields):
    stdin: Binary = b""
    pty: Binary = b""


class SendInput(Selected):
    input: Input


class SendSignal(Selected):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM", 9, 15]


class MoreInput(Fields):
    input: Input


class StreamedInput(Fields):
    start: Selected | None = None
    data: MoreInput | None = None


async def _find(guest: Visit, selected: Selected) -> AsyncProcess:
    for process in await guest.box.processes():
        if process.info.running and process.info.pid == selected.process.pid:
            return process
    raise Refusal(404, f"no command with the pid {selected.process.pid} is running; list them")


async def _follow(guest: Visit, process: AsyncProcess, replay: bool) -> AsyncGenerator[Map, None]:
    async with process.attach(replay=replay) as output:
        yield {"event": {"start": {"pid": process.info.pid}}}
        with suppress(StopAsyncIteration):
            while True:
                if not (chunk := await rpc.until_keepalive(anext(output))):
                    yield {"event": {"keepalive": {}}}
                elif chunk.data:
                    stream = "pty" if process.info.terminal else chunk.stream
                    yield {"event": {"data": {stream: base64.b64encode(chunk.data).decode()}}}
        result = await output.result()
    status = f"signal {result.signal}" if result.signal else f"exit status {result.exit_code}"
    status += ", out of memory" if result.oom_killed else ""
    if replay:
        guest.caller.note(guest.box.id, f"process {process.info.pid} ended: {status}", "info" if result.ok else "warn")
    if result.timed_out:
        raise Refusal(408, "the command reached its timeout, and was killed")
    end = {"exitCode": -1 if result.signal else result.exit_code, "exited": not result.signal, "status": status}
    yield {"event": {"end": end if result.ok else end | {"error": status}}}


@router.post("/Start")
async def start(
    guest: Guest, request: Request, connect_timeout_ms: Annotated[int | None, Header(ge=1, le=365 * 86400_000)] = None
) -> Response:
    """A Connect stream. The command is killed at the call's timeout, and lives on if its client leaves."""
    order = await rpc.only_message(request, Start)

    async def events() -> AsyncGenerator[Map, None]:
        config, terminal = order.process, order.pty
        options: ProcessOptions = {
            "user": guest.user,
            "env": config.envs,
            "cwd": await guest.absolute(config.cwd) if config.cwd else None,
            "timeout": connect_timeout_ms and connect_timeout_ms / 1000,
        }
        argv = [config.cmd, *config.args]
        try:
            if terminal:
                size = terminal.size
                process = await guest.box.terminal(argv, rows=size.rows, columns=size.cols, lossless=True, **options)
            else:
                process = await guest.box.spawn(argv, lossless=True, **options)
        except NotFound as error:
            raise Refusal(400, str(error)) if error.errno else error from None
        guest.caller.note(
            guest.box.id, f"process {process.info.pid} started: {shlex.join(one[:200] for one in argv[:8])}"
        )
        try:
            if not terminal and not order.stdin:
                with suppress(Conflict):
                    await process.close_stdin()
        except BaseException:
            process.attach().close()  # or it would wait for its first reader for ever
            raise
        async with aclosing(_follow(guest, process, True)) as following:
            async for event in following:
                yield event

    return rpc.stream_of(events())


@router.post("/Connect")
async def connect(guest: Guest, request: Request) -> Response:
    """A Connect stream of its output from now on."""
    return rpc.stream_of(_follow(guest, await _find(guest, await rpc.only_message(request, Selected)), False))


@router.post("/List")
async def list_processes(guest: Guest) -> Map:
    running = [process.info for process in await guest.box.processes() if process.info.running]
    configs = [
        {
            "cmd": one.argv[0],
            "args": one.argv[1:],
            "envs": one.env,
            "cwd": None if one.cwd == guest.info.cwd else one.cwd,
        }
        for one in running
    ]
    return {"processes": [{"pid": one.pid, "config": config} for one, config in zip(running, configs, strict=True)]}


@router.post("/Update")
async def resize(guest: Guest, body: Resize) -> Map:
    await (await _find(guest, body)).resize(body.pty.size.rows, body.pty.size.cols)
    return {}


@router.post("/SendInput")
async def send_input(guest: Guest, request: Request, body: SendInput) -> Map:
    process = await _find(guest, body)
    await unless_client_leaves(request.receive, process.write(body.input.stdin or body.input.pty))
    return {}


@router.post("/StreamInput")
async def stream_input(guest: Guest, request: Request) -> Response:
    """A Connect stream from the client."""
    process = None
    async for message in rpc.messages(request, StreamedInput):
        if message.start:
            process = await _find(guest, message.start)
        elif message.data and process:
            await process.write(message.data.input.stdin or message.data.input.pty)
        elif message.data:
            raise Refusal(400, "name the process before you send it input")
    return Response(envelope({}) + envelope({}, last=True), media_type=STREAM_TYPE)


@router.post("/CloseStdin")
async def close_stdin(guest: Guest, request: Request, body: Selected) -> Map:
    await unless_client_leaves(request.receive, (await _find(guest, body)).close_stdin())
    return {}


@router.post("/SendSignal")
async def send_signal(guest: Guest, body: SendSignal) -> Map:
    await (await _find(guest, body)).signal(9 if body.signal in ("SIGNAL_SIGKILL", 9) else 15)
    return {}
