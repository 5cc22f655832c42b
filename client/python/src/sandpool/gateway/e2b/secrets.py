"""E2B's secrets. They have no hosts, and go wherever a sandbox's transform rules put their placeholders."""

from __future__ import annotations

import hashlib
import re
import secrets
import time
from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import Field

from ... import Secret
from ..answers import Map, Refusal
from ..state import Caller, Tenant
from .labels import CREATED, NAME, VERSION
from .listing import Limit, NextToken, metadata_in, number_in, page_of, require_metadata, timestamp
from .unserved import Fields

router = APIRouter(prefix="/secrets", tags=["E2B"])

_STORED = "e2b_"
_RANDOM = "v2."
_LONGEST_STORED = 128

Metadata = Annotated[dict[str, str] | None, Field(max_length=32)]


class SecretUpdate(Fields):
    value: str
    metadata: Metadata = None


class NewSecret(SecretUpdate):
    name: str
    randomized_placeholder: bool = False


def _stored_name(key: str) -> str:
    """`key` is what a placeholder has. sandpool's names have only letters, digits and underscores."""
    return _STORED + re.sub(rb"[^a-z0-9]", lambda other: b"_%02x" % other[0][0], key.lower().encode()).decode()


def _placeholder(stored: str) -> str:
    key = re.sub(r"_([0-9a-f]{2})", lambda other: chr(int(other[1], 16)), stored.removeprefix(_STORED))
    return f"${{e2b.secrets.{key}}}"


def with_references(text: str) -> str:
    """A header's value, as the daemon takes it."""
    if "${e2b.identity." in text:
        raise Refusal(501, "sandpool does not serve identity tokens; put a secret in that header")
    return re.sub(r"\$\{e2b\.secrets\.([ -z|~]+)\}", lambda found: f"${{secret:{_stored_name(found[1])}}}", text)


def with_placeholders(text: str) -> str:
    return re.sub(rf"\$\{{secret:({_STORED}\w+)\}}", lambda found: _placeholder(found[1]), text)


def has_random_placeholder(text: str) -> bool:
    return "${e2b.secrets." + _RANDOM in text.lower()


def _id_of(secret: Secret) -> str:
    return "sec_" + hashlib.sha256(f"{secret.name} {secret.labels.get(CREATED)}".encode()).hexdigest()[:24]


def _described(secret: Secret, with_placeholder: bool) -> Map:
    described = {
        "secretID": _id_of(secret),
        "name": secret.labels[NAME],
        "currentVersion": number_in(secret.labels, VERSION),
        "metadata": metadata_in(secret.labels),
        "createdAt": timestamp(number_in(secret.labels, CREATED) / 1000),
        "updatedAt": timestamp(secret.changed_ms / 1000),
        "randomizedPlaceholder": has_random_placeholder(_placeholder(secret.name)),
    }
    return described | {"placeholder": _placeholder(secret.name)} if with_placeholder else described


async def _all(caller: Caller) -> list[Secret]:
    return [one for one in await caller.client.secrets() if NAME in one.labels]


async def _find(caller: Caller, which: str) -> Secret:
    for secret in await _all(caller):
        if which.lower() in (_id_of(secret), secret.labels[NAME]):
            return secret
    raise Refusal(404, f"there is no secret {which[:200]!r}; list them")


@router.post("", status_code=201)
async def create_secret(caller: Tenant, body: NewSecret) -> Map:
    name = body.name.lower()
    fits = re.fullmatch(r"[a-z0-9_.-]+", name) and len(_stored_name(name)) <= _LONGEST_STORED
    if not fits or name.startswith(("sec_", _RANDOM)):
        raise Refusal(400, "a secret's name has up to 40 letters, digits, '_', '-' or '.', and no sec_ or v2. first")
    stored = _stored_name(_RANDOM + secrets.token_hex(16) if body.randomized_placeholder else name)
    labels = require_metadata(body.metadata) | {NAME: name, VERSION: "1", CREATED: str(time.time_ns() // 10**6)}
    async with caller.lock("/secrets"):
        if any(one.labels.get(NAME) == name or one.name == stored for one in await caller.client.secrets()):
            raise Refusal(409, f"there is a secret {name!r} already; update it, or choose another name")
        return _described(await caller.client.add_secret(stored, body.value, for_headers=True, labels=labels), True)


@router.get("")
async def list_secrets(caller: Tenant, response: Response, limit: Limit = 100, token: NextToken = None) -> list[Map]:
    def place(secret: Secret) -> tuple[str, int]:
        return _id_of(secret), -number_in(secret.labels, CREATED)

    listed = sorted(await _all(caller), key=lambda one: place(one)[1])
    return [_described(one, True) for one in page_of(listed, place, limit, token, response)]


@router.get("/{secret}")
async def describe_secret(
    caller: Tenant, secret: str, with_placeholder: Annotated[bool, Query(alias="includePlaceholder")] = True
) -> Map:
    return _described(await _find(caller, secret), with_placeholder)


@router.post("/{secret}")
async def update_secret(caller: Tenant, secret: str, body: SecretUpdate) -> Map:
    async with caller.lock("/secrets"):
        old = await _find(caller, secret)
        labels = metadata_in(old.labels) if body.metadata is None else require_metadata(body.metadata)
        labels |= {NAME: old.labels[NAME], CREATED: old.labels.get(CREATED, "0")}
        labels[VERSION] = str(number_in(old.labels, VERSION) + 1)
        return _described(await caller.client.add_secret(old.name, body.value, labels=labels), False)


@router.delete("/{secret}", status_code=204)
async def delete_secret(caller: Tenant, secret: str) -> None:
    async with caller.lock("/secrets"):
        await caller.client.delete_secret((await _find(caller, secret)).name)
