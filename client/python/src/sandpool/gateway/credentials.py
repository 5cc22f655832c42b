"""Who a request is from: the holder of a key, or of a token for one sandbox, volume or upload."""

from __future__ import annotations

import base64
import hashlib
import hmac
import time

from starlette.requests import HTTPConnection

from .answers import Refusal
from .state import Caller, Gateway

_MOST_RECENT = 1024


def basic_credentials(request: HTTPConnection) -> tuple[str, str]:
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    try:
        user, _, password = base64.b64decode(value).decode().partition(":") if scheme.lower() == "basic" else ("",) * 3
    except ValueError:
        raise Refusal(401, "the Authorization header is not base64 of UTF-8; send the key in X-API-Key") from None
    return user, password


def sandbox_token(caller: Caller, sandbox: str) -> str:
    recent = caller.gateway.recent
    recent.pop(sandbox, None)
    recent[sandbox] = caller.tenant
    if len(recent) > _MOST_RECENT:
        del recent[next(iter(recent))]
    return caller.gateway.keys.token(caller.tenant, f"sandbox {sandbox}")


def view_token(caller: Caller, sandbox: str, expires: int) -> str:
    return f"{sandbox}.{expires}.{caller.gateway.keys.token(caller.tenant, f'view {sandbox} {expires}')}"


def view_expiry(token: str) -> int:
    return int(token.split(".")[1])


def _viewer(gateway: Gateway, whole: str) -> Caller:
    sandbox, expires, token = [*whole.split(".", 2), "", ""][:3]
    tenant = gateway.keys.bearer_of(token, f"view {sandbox} {expires}")
    if not tenant or int(expires) < time.time():
        raise Refusal(401, "this link is wrong or has expired; get a new one with POST /desktops/ID/view")
    return Caller(gateway, tenant, sandbox)


def _signer(gateway: Gateway, request: HTTPConnection) -> Caller:
    query = request.query_params
    expires = query.get("signature_expiration")
    signed = f"{query.get('path', '')}:{'read' if request.scope['method'] == 'GET' else 'write'}"
    # Without a path, an upload could name any file. A colon in the user would let another path have the signature.
    sound = query.get("path") and ":" not in query.get("username", "") and len(signed) < 8192
    if sound and (expires is None or (expires.isdecimal() and len(expires) < 20 and int(expires) >= time.time())):
        for sandbox, tenant in reversed(gateway.recent.items()):
            token = gateway.keys.token(tenant, f"sandbox {sandbox}")
            text = f"{signed}:{query.get('username', '')}:{token}" + ("" if expires is None else f":{expires}")
            signature = b"v1_" + base64.b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=")
            if hmac.compare_digest(signature, query["signature"].encode()):
                return Caller(gateway, tenant, sandbox)
    raise Refusal(401, "this URL's signature is wrong or has expired; connect to the sandbox, and make a new URL")


def _bearer(gateway: Gateway, token: str, kind: str, which: str) -> Caller:
    if not (tenant := gateway.keys.bearer_of(token, f"{kind} {which}")):
        raise Refusal(401, f"this token is not that {kind}'s, or its key has gone; connect again for a new one")
    return Caller(gateway, tenant, which or "?")


def identify(gateway: Gateway, request: HTTPConnection) -> Caller:
    gateway.keys.refresh()
    headers, path = request.headers, request.scope["path"]
    if path.startswith("/view/"):
        return _viewer(gateway, path.split("/")[2])
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    if path.startswith("/template-files/") and "token" in request.query_params:
        return _bearer(gateway, request.query_params["token"], "upload", path)
    if path.startswith("/volumecontent/") and "." in bearer:  # which no key has
        return _bearer(gateway, bearer, "volume", path.split("/")[2])
    token = headers.get("x-access-token") or headers.get("e2b-traffic-access-token")
    if token and not path.startswith(("/template-files/", "/volumecontent/")):
        return _bearer(gateway, token, "sandbox", headers.get("e2b-sandbox-id", ""))
    key = headers.get("x-api-key") or (bearer if scheme.lower() == "bearer" else basic_credentials(request)[1])
    if not key and path == "/files" and "signature" in request.query_params:
        return _signer(gateway, request)
    if key and (tenant := gateway.keys.tenant_of(key.strip())):
        return Caller(gateway, tenant)
    raise Refusal(
        401,
        f"{'this gateway does not know that API key' if key else 'the request has no API key'}. Its operator makes one "
        "with `sandpool-gateway key add NAME`; put that in E2B_API_KEY or SANDPOOL_API_KEY, or in the header X-API-Key",
    )
