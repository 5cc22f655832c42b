"""Blocking requests for JSON, with no proxy and no redirect, so that a key goes only where it was meant to."""

from __future__ import annotations

import json
import ssl
from collections.abc import Mapping
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from ..errors import Unavailable

_LARGEST_ANSWER = 16 << 20
_LONGEST_DIAL = 5


def fetch(
    method: str, url: str, headers: Mapping[str, str], tls: ssl.SSLContext, patience: float, remedy: str
) -> tuple[int, Any]:
    """The status, and the body, which is None unless it is JSON."""
    parts = urlsplit(url)
    dial = min(patience, _LONGEST_DIAL)
    secure = parts.scheme == "https"
    connection = (
        HTTPSConnection(parts.netloc, timeout=dial, context=tls)
        if secure
        else HTTPConnection(parts.netloc, timeout=dial)
    )
    try:
        with closing(connection):
            connection.connect()
            connection.sock.settimeout(patience)
            connection.request(method, f"{parts.path}?{parts.query}", headers=dict(headers))
            with connection.getresponse() as response:
                status, body = response.status, response.read(_LARGEST_ANSWER)
    except (OSError, HTTPException) as error:
        raise Unavailable(f"cannot reach {parts.scheme}://{parts.netloc} ({error}); {remedy}") from None
    try:
        return status, json.loads(body)
    except ValueError:
        return status, None
