"""API keys, each with the name of its tenant. The file holds only their hashes."""

from __future__ import annotations

import fcntl
import hashlib
import hmac
import logging
import os
import re
import secrets
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MOST_KEYS = 1000
_LARGEST_FILE = 1 << 20
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
# Such a tenant's sandboxes must still be paused at their timeouts.
_REVOKED = "revoked"
_HASH = re.compile(rf"sha256:[0-9a-f]{{64}}|{_REVOKED}")

log = logging.getLogger("sandpool.gateway")


class KeysError(Exception):
    pass


def default_file() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME", "")
    return (Path(folder) if folder.startswith("/") else Path.home() / ".config") / "sandpool/gateway-keys.toml"


def _hash(key: str) -> str:
    return "sha256:" + hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise KeysError(f"{name!r} cannot name a tenant; use up to 64 letters, digits, _ and -")


def in_force(hashes: dict[str, str]) -> dict[str, str]:
    return {name: digest for name, digest in hashes.items() if digest != _REVOKED}


def _parse(data: bytes) -> dict[str, str]:
    if len(data) > _LARGEST_FILE:
        raise KeysError("it is larger than 1 MiB, so it is some other file")
    settings = tomllib.loads(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    hashes = settings.pop("keys", {})
    if (version := settings.pop("version", 1)) != 1:
        raise KeysError(f"it has version {version!r}, and this gateway reads version 1; upgrade sandpool")
    if settings or not isinstance(hashes, dict):
        raise KeysError(f"{next(iter(settings), 'keys')!r} is unknown; the file has `version` and a table [keys]")
    for name, digest in hashes.items():
        _check_name(name)
        if not isinstance(digest, str) or not _HASH.fullmatch(digest):
            raise KeysError(f"{name} does not have the hash of a key; delete that line, and use `key add {name}`")
    if len(set(in_force(hashes).values())) < len(in_force(hashes)):
        raise KeysError("two tenants have the same key; delete one's line, and use `key add`")
    if len(hashes) > MOST_KEYS:
        raise KeysError(f"it has more than {MOST_KEYS} keys; remove some")
    return hashes


def read(file: Path) -> dict[str, str]:
    """Each tenant's hash. A missing file has none."""
    try:
        with file.open("rb") as opened:
            return _parse(opened.read(_LARGEST_FILE + 1))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeysError) as error:
        raise KeysError(f"cannot read the keys in {file}: {error}") from None


@contextmanager
def _edited(file: Path) -> Iterator[dict[str, str]]:
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield (hashes := read(file))
        draft = file.with_name(file.name + ".new")
        draft.unlink(missing_ok=True)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as out:
            out.write("version = 1\n\n[keys]\n" + "".join(f'{name} = "{one}"\n' for name, one in hashes.items()))
            if file.exists() and os.geteuid() == 0:  # the gateway's user must still be able to read it
                os.fchown(out.fileno(), file.stat().st_uid, file.stat().st_gid)
                os.fchmod(out.fileno(), file.stat().st_mode & 0o660)
            out.flush()
            os.fsync(out.fileno())
        draft.replace(file)
        os.fsync(folder)
    finally:
        os.close(folder)


def add(file: Path, name: str) -> str:
    _check_name(name)
    key = "e2b_" + secrets.token_hex(20)  # some versions of E2B's SDK take no other form
    with _edited(file) as hashes:
        if name in in_force(hashes):
            raise KeysError(f"{name} has a key; to replace it, use `key rm {name}` first")
        if len(in_force(hashes)) >= MOST_KEYS:
            raise KeysError(f"there are {MOST_KEYS} keys already; remove some")
        if len(hashes) >= MOST_KEYS and name not in hashes:
            del hashes[next(one for one in hashes if hashes[one] == _REVOKED)]
        hashes[name] = _hash(key)
    return key


def remove(file: Path, name: str) -> None:
    with _edited(file) as hashes:
        if name not in in_force(hashes):
            raise KeysError(f"{name!r} has no key in {file}; `key ls` shows who has")
        hashes[name] = _REVOKED


class Keys:
    """Follows the file, so that a key works, or stops working, at once."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._stamp = self._read_stamp()
        self._take(read(file))

    def _read_stamp(self) -> object:
        try:
            status = self._file.stat()
        except OSError:
            return None
        return status.st_ino, status.st_ctime_ns, status.st_size

    def _take(self, hashes: dict[str, str]) -> None:
        self._names, self._hashes = list(hashes), in_force(hashes)
        self._tenants = {digest: name for name, digest in self._hashes.items()}

    def refresh(self) -> None:
        if (stamp := self._read_stamp()) != self._stamp:
            self._stamp = stamp
            try:
                self._take(read(self._file))
            except KeysError as error:
                log.error("%s; the old keys stay in force", error)

    def tenants(self) -> list[str]:
        """Also those whose keys are revoked."""
        return self._names

    def has_key(self, tenant: str) -> bool:
        return bool(self._hashes.get(tenant))

    def tenant_of(self, key: str) -> str | None:
        return self._tenants.get(_hash(key))

    def token(self, tenant: str, purpose: str) -> str:
        """Stands for the tenant in that one matter, for as long as its key does."""
        secret = self._hashes.get(tenant) or secrets.token_hex()
        return f"{tenant}.{hmac.digest(secret.encode(), purpose.encode(errors='replace'), 'sha256')[:20].hex()}"

    def bearer_of(self, token: str, purpose: str) -> str | None:
        tenant = token.partition(".")[0]
        return tenant if token.isascii() and hmac.compare_digest(token, self.token(tenant, purpose)) else None
