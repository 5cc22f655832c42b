"""Where previews are served, and what changes in a request or a response on its way between there and a guest."""

from __future__ import annotations

import re
from dataclasses import dataclass

Headers = list[tuple[bytes, bytes]]

TOKEN = "sandpool_token"
TOKEN_HEADER = b"x-sandpool-token"
E2B_TOKEN_HEADER = b"e2b-traffic-access-token"
_NAME = re.compile(r"\d{1,5}-(sb-[0-9a-f]{24})(-[0-9a-f]{16})?")
#: E2B's SDK asks for these ports when it means the servers that the gateway stands in for.
_E2B_SERVERS = ("49983-", "49999-")
_URL = re.compile(r"(https?)://\*\.([a-z0-9-]+(?:\.[a-z0-9-]+)*)(?::(\d{1,5}))?/?")
_OF_ONE_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"te", b"trailer", b"upgrade"}
_NOT_FOR_GUEST = _OF_ONE_HOP | {
    TOKEN_HEADER,
    E2B_TOKEN_HEADER,
    b"expect",
    b"cookie",
    b"forwarded",
    b"x-forwarded-host",
    b"x-forwarded-proto",
}
# The last two would reach other previews, and the gateway itself.
_NOT_FOR_BROWSER = _OF_ONE_HOP | {
    b"date",
    b"transfer-encoding",
    b"origin-agent-cluster",
    b"clear-site-data",
    b"alt-svc",
}


@dataclass(frozen=True)
class Site:
    scheme: str
    domain: str
    #: With its colon, or empty for the scheme's own.
    port: str

    @classmethod
    def parse(cls, url: str) -> Site:
        if not (match := _URL.fullmatch(url.strip().lower())):
            raise ValueError(f"{url!r} will not do; write it as https://*.preview.example.com, with any :PORT")
        scheme, domain, port = match.groups()
        if scheme == "http" and domain.rpartition(".")[2] != "localhost":
            raise ValueError("a browser keeps previews apart only with https://, or under localhost")
        return cls(scheme, domain, "" if port in (None, "443" if scheme == "https" else "80") else f":{port}")

    def origin_of(self, name: str) -> str:
        return f"{self.scheme}://{name}.{self.domain}{self.port}"

    def preview_at(self, host: str) -> Preview | None:
        name, _, domain = host.lower().partition(":")[0].removesuffix(".").partition(".")
        match = _NAME.fullmatch(name) if domain == self.domain else None
        if not match or (not match[2] and name.startswith(_E2B_SERVERS)):
            return None
        return Preview(self, name, match[1], is_e2b_host=not match[2])


@dataclass(frozen=True)
class Preview:
    site: Site
    name: str
    sandbox: str
    #: It has a name that E2B's `get_host` gives, and the daemon knows nothing of it.
    is_e2b_host: bool = False

    @property
    def origin(self) -> str:
        return self.site.origin_of(self.name)

    @property
    def port(self) -> int:
        return int(self.name.partition("-")[0])

    @property
    def cookie(self) -> str:
        """Its name. With that prefix, no neighbour under the same domain can set it."""
        return f"__Host-{TOKEN}" if self.site.scheme == "https" else TOKEN

    def set_cookie(self, token: str, seconds: int) -> bytes:
        where = "SameSite=None; Secure; Partitioned" if self.site.scheme == "https" else "SameSite=Lax"
        return f"{self.cookie}={token}; Max-Age={seconds}; Path=/; HttpOnly; {where}".encode()

    def for_guest(self, headers: Headers, token: str | None) -> Headers:
        def has_token(text: bytes) -> bool:
            return token is not None and token.encode() in text

        kept = [(name, value) for name, value in headers if name not in _NOT_FOR_GUEST and not has_token(value)]
        if cookies := [one for one in cookies_in(headers) if TOKEN.encode() not in one and not has_token(one)]:
            kept.append((b"cookie", b"; ".join(cookies)))
        if self.site.scheme == "http":
            return kept
        # Development servers refuse other host names, and compare the origin with the host.
        outside, host = self.origin.encode(), b"localhost:%d" % self.port
        for at, (name, value) in enumerate(kept):
            if name == b"host":
                kept[at] = name, host
            elif name in (b"origin", b"referer") and (value + b"/").startswith(outside + b"/"):
                kept[at] = name, b"http://" + host + value[len(outside) :]
        return kept

    def for_browser(self, headers: Headers, *, private: bool) -> Headers:
        inside = rb"^https?://(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\]):%d(?=[/?#]|$)" % self.port
        kept = [(b"origin-agent-cluster", b"?1")]  # or two previews could agree on a `document.domain`
        for name, value in headers:
            if name == b"set-cookie":
                if TOKEN.encode() not in value:
                    kept.append((name, re.sub(rb"(?i);\s*domain\s*=[^;]*", b"", value)))
            elif name in (b"location", b"content-location"):
                kept.append((name, re.sub(inside, self.origin.encode(), value)))
            elif name not in _NOT_FOR_BROWSER:
                kept.append((name, value))
        return [*kept, (b"cache-control", b"private")] if private else kept


def cookies_in(headers: Headers) -> list[bytes]:
    return [one.strip() for name, value in headers if name == b"cookie" for one in value.split(b";") if one.strip()]
