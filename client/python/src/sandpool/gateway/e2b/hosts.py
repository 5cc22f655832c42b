"""Admits a visitor to a name that E2B's `get_host` gives. From there on it is served as a preview is."""

from __future__ import annotations

from starlette.requests import HTTPConnection

from ... import AsyncSandbox, NotFound, SandboxInfo
from ..answers import Refusal
from ..previews.site import E2B_TOKEN_HEADER, Preview
from ..previews.visit import Visit
from ..state import Caller, Gateway
from . import lifetime
from .labels import HIDES_LOOPBACK, HOST_MASK, HTTPS_PORTS, TRAFFIC
from .listeners import addresses_at


async def _find(gateway: Gateway, sandbox: str) -> tuple[Caller, SandboxInfo]:
    try:
        caller = Caller(gateway, (await gateway.preview_client.call("find_tenant", of=sandbox))["tenant"], sandbox)
        listed = await gateway.preview_client.call("list", tenant=caller.tenant, sandbox=sandbox)
    except NotFound:
        raise Refusal(502, "The sandbox was not found.") from None
    return caller, SandboxInfo.of(listed["sandboxes"][0])


async def admit_to_host(gateway: Gateway, preview: Preview, request: HTTPConnection) -> Visit:
    caller, info = await _find(gateway, preview.sandbox)
    gateway.keys.refresh()
    traffic, token = info.labels.get(TRAFFIC), request.headers.get(E2B_TOKEN_HEADER.decode(), "")
    if traffic not in ("public", "private") or not gateway.keys.has_key(caller.tenant) or not 0 < preview.port < 65536:
        raise Refusal(403, "This sandbox's ports are closed. Its owner can open one with `sandpool preview`.")
    if traffic == "private" and gateway.keys.bearer_of(token, f"sandbox {info.id}") != caller.tenant:
        raise Refusal(403, "This sandbox is private. Send its traffic token in the header E2B-Traffic-Access-Token.")
    client = gateway.client(caller.tenant, "visitors")
    if not await lifetime.wake(caller, box := AsyncSandbox.from_info(info, client=client), info):
        raise Refusal(502, "The sandbox is paused. Connect to it, which resumes it.")
    if HIDES_LOOPBACK in info.labels and await addresses_at(box, preview.port, ("tcp", "tcp6")) != {0}:
        raise Refusal(502, f"Nothing listens on port {preview.port} of all the sandbox's interfaces.")
    headers = preview.for_guest(request.scope["headers"], None)
    if mask := info.labels.get(HOST_MASK):
        host = mask.replace("${PORT}", str(preview.port)).encode()
        headers = [(name, host if name == b"host" else value) for name, value in headers]
    target = request.scope["raw_path"] + (b"?" + query if (query := request.scope["query_string"]) else b"")
    has_tls = str(preview.port) in info.labels.get(HTTPS_PORTS, "").split()
    return Visit(client, preview, None, 0, target, False, headers, has_tls)
