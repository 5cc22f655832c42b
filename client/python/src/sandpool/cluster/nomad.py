"""Finds the nodes among Nomad's services."""

from __future__ import annotations

import os
import ssl
from contextlib import suppress
from operator import itemgetter
from urllib.parse import quote, urlencode

from .._core import Map
from .._urls import web_address
from ..errors import PermissionDenied, Unavailable
from ._web import fetch

_PATIENCE = 2


def _url_of(registration: Map) -> str:
    host = registration["Address"]
    return f"https://{f'[{host}]' if ':' in host else host}:{registration['Port']}"


class Nomad:
    """What is left out comes from the variables that Nomad's own command reads, such as NOMAD_ADDR."""

    def __init__(
        self,
        address: str | None = None,
        *,
        service: str = "sandpool",
        namespace: str | None = None,
        token: str | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        setting = os.environ.get
        address = address or setting("NOMAD_ADDR") or "http://127.0.0.1:4646"
        token = token or setting("NOMAD_TOKEN")
        self._address = web_address(address, "Nomad", secret=bool(token)).geturl().rstrip("/")
        query = urlencode({"namespace": namespace or setting("NOMAD_NAMESPACE") or "default", "stale": "true"})
        self._service = service
        self._url = f"{self._address}/v1/service/{quote(service, safe='')}?{query}"
        self._headers = {"X-Nomad-Token": token} if token else {}
        self._tls = tls or ssl.create_default_context(cafile=setting("NOMAD_CACERT") or None)
        if not tls and (certificate := setting("NOMAD_CLIENT_CERT")):
            self._tls.load_cert_chain(certificate, setting("NOMAD_CLIENT_KEY"))

    def __call__(self) -> dict[str, str]:
        """Each gateway's address, under the start of its node's id."""
        remedy = "set NOMAD_ADDR to a Nomad agent"
        status, found = fetch("GET", self._url, self._headers, self._tls, _PATIENCE, remedy)
        if status == 403:
            raise PermissionDenied(f"Nomad at {self._address} refuses; set NOMAD_TOKEN to a token with read-job")
        if status == 200 and isinstance(found, list):
            with suppress(TypeError, KeyError):
                return {
                    one["NodeID"][:13]: _url_of(one)
                    for one in sorted(found, key=itemgetter("CreateIndex"))
                    if one["Address"] and one["Port"]
                }
        raise Unavailable(f"{self._address} gives no list of services (status {status}); {remedy}")

    def __str__(self) -> str:
        return f"the service {self._service!r} of Nomad at {self._address}"
