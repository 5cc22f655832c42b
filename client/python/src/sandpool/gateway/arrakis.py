"""Arrakis's REST API. A VM is a detached sandbox with its name in a label."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from .. import AsyncSandbox, NotFound, SandboxInfo, SandpoolError, Unsupported
from .answers import Refusal, unless_client_leaves
from .e2b.lifetime import reboot
from .state import Caller, Tenant

router = APIRouter(prefix="/v1", tags=["Arrakis"])

NAME, STATUS = "sandpool.arrakis.name", "sandpool.arrakis.status"
FOLDER = "/tmp/server_files"
LIFE = 365 * 86400
LONGEST_COMMAND = 3600
MOST_FILES = 1000


class _Fields(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, extra="forbid")


class Start(_Fields):
    vm_name: str = Field(pattern=r"^[^/\x00-\x1f]+$", max_length=64)
    snapshot_id: str | None = None
    entry_point: str | None = None
    kernel: str | None = Field(None, description="Refused, as it names a path on the host.")
    initramfs: str | None = Field(None, description="Refused, as it names a path on the host.")
    rootfs: str | None = Field(None, description="Refused, as it names a path on the host.")


class Vm(_Fields):
    vm_name: str
    status: str
    ip: str = ""
    tap_device_name: str = ""
    port_forwards: list[dict[str, str]] = []


class Vms(_Fields):
    vms: list[Vm]


class Done(_Fields):
    success: bool = True


class Change(_Fields):
    status: Literal["stopped", "paused", "resume"]


class Snapshot(_Fields):
    snapshot_id: str | None = None


class Command(_Fields):
    cmd: str = Field(pattern=r"\S")
    blocking: bool | None = True


class Output(_Fields):
    output: str
    error: str = ""


class File(_Fields):
    path: str = Field(min_length=1)
    content: str


class Upload(_Fields):
    files: list[File] = Field(max_length=MOST_FILES)


class Fetched(_Fields):
    path: str
    content: str = ""
    error: str = ""


class Download(_Fields):
    files: list[Fetched]


def _status(info: SandboxInfo) -> str:
    """Not the daemon's own state, as that also pauses sandboxes that it wakes by itself."""
    return info.labels.get(STATUS, "RUNNING")


async def _all(caller: Caller) -> list[SandboxInfo]:
    return [info for info in await caller.client.sandboxes() if NAME in info.labels]


async def _find(caller: Caller, name: str) -> tuple[AsyncSandbox, str]:
    for info in await caller.client.sandboxes({NAME: name}):
        return AsyncSandbox.from_info(info, client=caller.client), _status(info)
    raise Refusal(404, f"there is no VM {name!r}; GET /v1/vms lists yours, and POST starts one")


def _not_running(name: str, status: str) -> Refusal:
    remedy = 'PATCH it with {"status": "resume"}' if status == "PAUSED" else "start it again with POST /v1/vms"
    return Refusal(409, f"the VM {name!r} is {status.lower()}; {remedy}")


async def _running(caller: Caller, name: str) -> AsyncSandbox:
    box, status = await _find(caller, name)
    if status != "RUNNING":
        raise _not_running(name, status)
    return box


async def _reboot(caller: Caller, box: AsyncSandbox) -> None:
    try:
        await reboot(caller, box)
    except Unsupported:  # gVisor has no disk
        await box.resume()
    await box.set_labels(remove=[STATUS])


@router.get("/health")
async def health(caller: Tenant) -> dict[str, str]:
    await caller.client.ping()
    return {"status": "healthy", "timestamp": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")}


@router.get("/vms")
async def list_vms(caller: Tenant) -> Vms:
    return Vms(vms=[Vm(vm_name=info.labels[NAME], status=_status(info)) for info in await _all(caller)])


@router.post("/vms")
async def start_vm(caller: Tenant, body: Start) -> Vm:
    """A new one, one from a snapshot, or one that was stopped."""
    for field in ("kernel", "initramfs", "rootfs"):
        if getattr(body, field):
            raise Refusal(400, f"{field!r} names a path on the host; leave it out, and see --arrakis-template")
    name, settings = body.vm_name, caller.gateway.settings
    async with caller.lock(name):
        if is_new := not await caller.client.sandboxes({NAME: name}):
            box = await AsyncSandbox(
                None if body.snapshot_id else settings.arrakis_template,
                client=caller.client,
                checkpoint=body.snapshot_id or None,
                network=settings.internet,
                cwd=FOLDER,
                detached=True,
                ttl=LIFE,
                labels={NAME: name},
            )
        else:
            box, status = await _find(caller, name)
            if status != "STOPPED" or body.snapshot_id:
                raise Refusal(409, f"there is a VM {name!r} already; delete it, or choose another name")
            await _reboot(caller, box)
        try:
            await box.files.mkdir(FOLDER, cwd="/")
            if body.entry_point:
                await box.spawn(["bash", "-c", body.entry_point])
        except SandpoolError:
            if is_new:
                await box.release()
            raise
    return Vm(vm_name=name, status="RUNNING")


@router.delete("/vms")
async def destroy_vms(caller: Tenant) -> Done:
    for info in await _all(caller):
        await AsyncSandbox.from_info(info, client=caller.client).release()
    return Done()


@router.get("/vms/{name}")
async def get_vm(caller: Tenant, name: str) -> Vm:
    return Vm(vm_name=name, status=(await _find(caller, name))[1])


@router.patch("/vms/{name}")
async def change_vm(caller: Tenant, name: str, body: Change) -> Done:
    async with caller.lock(name):
        box, status = await _find(caller, name)
        if status == "STOPPED" and body.status != "stopped":
            raise _not_running(name, status)
        if body.status == "resume":
            await box.resume()
            await box.set_labels(remove=[STATUS])
        else:
            await box.pause()
            await box.set_labels({STATUS: body.status.upper()})
    return Done()


@router.delete("/vms/{name}")
async def destroy_vm(caller: Tenant, name: str) -> Done:
    await (await _find(caller, name))[0].release()
    return Done()


@router.post("/vms/{name}/snapshots")
async def snapshot_vm(caller: Tenant, name: str, body: Snapshot) -> Snapshot:
    checkpoint = await (await _find(caller, name))[0].checkpoint(body.snapshot_id or None)
    return Snapshot(snapshot_id=checkpoint.name or checkpoint.id)


@router.post("/vms/{name}/cmd", response_model_exclude_defaults=True)
async def run_command(caller: Tenant, request: Request, name: str, body: Command) -> Output:
    """Runs it in bash, with both of its streams in `output`."""
    box = await _running(caller, name)
    await box.files.mkdir(FOLDER, cwd="/")  # an earlier command may have removed it
    if body.blocking is False:
        process = await box.spawn(["bash", "-c", body.cmd])
        await process.close_stdin()
        return Output(output=f"Started in the background, with the pid {process.info.pid}")
    running = box.run(["bash", "-c", "exec 2>&1; " + body.cmd], timeout=LONGEST_COMMAND)
    result = await unless_client_leaves(request.receive, running)
    faults = {
        f"exit status {result.exit_code}": not result.ok,
        f"killed after {LONGEST_COMMAND} seconds": result.timed_out,
        "the output is cut at 4 MiB": result.truncated,
    }
    return Output(output=result.stdout + result.stderr, error="; ".join(text for text in faults if faults[text]))


@router.post("/vms/{name}/files")
async def upload_files(caller: Tenant, name: str, body: Upload) -> dict[str, str]:
    box = await _running(caller, name)
    for file in body.files:
        await box.files.write(file.path, file.content.encode(errors="replace"))
    return {}


@router.get("/vms/{name}/files", response_model_exclude_unset=True)
async def download_files(caller: Tenant, name: str, paths: str) -> Download:
    """`paths` has commas between them. A file that cannot be read gets an `error`."""
    box, room, files = await _running(caller, name), caller.gateway.settings.max_body, []
    if not paths or paths.count(",") >= MOST_FILES:
        raise Refusal(400, f"give 1 to {MOST_FILES} paths, with commas between them")
    for path in paths.split(","):
        try:
            data = await box.files.read(path, length=room + 1)
        except SandpoolError as error:
            if isinstance(error, NotFound) and not error.errno:
                raise
            files.append(Fetched(path=path, error=str(error)))
            continue
        if len(data) > room:
            files.append(Fetched(path=path, error="it does not fit within the gateway's --max-body; ask for less"))
        else:
            room -= len(data)
            files.append(Fetched(path=path, content=data.decode(errors="replace")))
    return Download(files=files)
