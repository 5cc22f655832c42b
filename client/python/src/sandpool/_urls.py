"""Addresses of servers that are sent a secret."""

from __future__ import annotations

import ipaddress
from urllib.parse import SplitResult, urlsplit


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def web_address(url: str, what: str, *, secret: bool = True) -> SplitResult:
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        sound = False
    if not sound or parts.query or parts.fragment or not url.isprintable() or " " in url:
        raise ValueError(f"{url!r} is not an address for {what}; write it as https://HOST:PORT")
    if secret and parts.scheme == "http" and not is_loopback(parts.hostname or ""):
        raise ValueError(f"the key for {what} would cross the network in the clear to {url}; use https")
    return parts
