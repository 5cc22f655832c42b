"""Turns E2B's network settings into sandpool's rules and headers, and back."""

from __future__ import annotations

import ipaddress
from contextlib import suppress

from pydantic import Field

from ... import SandboxInfo
from ...options import HostHeaders
from ..answers import Map, Refusal
from .labels import HIDES_LOOPBACK, HOST_MASK, HTTPS_PORTS, TRAFFIC
from .secrets import has_random_placeholder, with_placeholders, with_references
from .unserved import Fields

Range = ipaddress.IPv4Network | ipaddress.IPv6Network

_EVERYTHING = "0.0.0.0/0"
_DENY = "deny "


class Transform(Fields):
    headers: dict[str, str] = Field(default_factory=dict)


class Rule(Fields):
    transform: Transform = Transform()


class Egress(Fields):
    allow_out: list[str] | None = Field(default=None, max_length=256)
    deny_out: list[str] | None = Field(default=None, max_length=256)
    dns_servers: list[ipaddress.IPv4Address] | None = None
    rules: dict[str, list[Rule]] | None = None
    allow_internet_access: bool | None = None


class Network(Egress):
    allow_public_traffic: bool | None = None
    expose_localhost_ports: bool | None = None
    mask_request_host: str | None = Field(default=None, pattern=r"^[\w.:${}\[\]-]*$")
    https_ports: list[int] | None = None

    def labels(self) -> dict[str, str]:
        """They decide about requests to the names that `get_host` gives."""
        labels = {
            TRAFFIC: "private" if self.allow_public_traffic is False else "public",
            HIDES_LOOPBACK: "1" if self.expose_localhost_ports is False else "",
            HOST_MASK: self.mask_request_host or "",
            HTTPS_PORTS: " ".join(map(str, self.https_ports or ())),
        }
        return {name: value for name, value in labels.items() if value}


def _ranges_in(texts: list[str]) -> list[Range]:
    found: list[Range] = []
    for text in texts:
        with suppress(ValueError):
            found.append(ipaddress.ip_network(text, strict=False))
    return found


def _without(ranges: list[Range], hole: Range) -> list[Range]:
    """Two ranges that overlap lie one within the other."""
    left: list[Range] = []
    for one in ranges:
        if one.version != hole.version or not one.overlaps(hole):
            left.append(one)
        elif one.prefixlen < hole.prefixlen:
            left += one.address_exclude(hole)  # type: ignore[arg-type]
    return left


def rules_of(network: Egress, has_internet: bool | None, internet: list[str]) -> list[str]:
    allowed, denied = network.allow_out or [], network.deny_out or []
    # In sandpool, ::/0 covers IPv4 too.
    named = ["2000::/3" if rule == "::/0" else rule for rule in allowed if rule not in (_EVERYTHING, "*")]
    if len(named) < len(allowed):
        return list(dict.fromkeys(internet + named))
    if len(_ranges_in(named)) < len(named):
        named += map(str, network.dns_servers or ())
    is_closed = False in (has_internet, network.allow_internet_access) or _EVERYTHING in denied
    denied = ["2000::/3" if rule == "::/0" else rule for rule in denied if rule != _EVERYTHING]
    if len(ranges := _ranges_in(denied)) < len(denied):
        raise Refusal(
            400, "denyOut takes only addresses and ranges; to keep names out, deny 0.0.0.0/0 and allow others"
        )
    for hole in _ranges_in(named):  # in E2B an allowed address wins, and in sandpool a denied one
        ranges = _without(ranges, hole)
    denials = [_DENY + str(one).removesuffix(f"/{one.max_prefixlen}") for one in ranges]
    rules = named if is_closed else internet + named
    return list(dict.fromkeys(rules and rules + denials))


def headers_of(network: Egress) -> list[HostHeaders]:
    found: list[HostHeaders] = []
    for host, rules in (network.rules or {}).items():
        latest = {name.lower(): (name, value) for rule in rules for name, value in rule.transform.headers.items()}
        values = {name: with_references(value) for name, value in latest.values()}
        sent = {name: value for name, value in latest.values() if has_random_placeholder(value)}
        found.append({"host": host.lower(), "set": values, "only_if": sent})
    return found


def describe_network(info: SandboxInfo, internet: list[str]) -> Map:
    is_open = bool(internet) and set(internet) <= set(info.network)
    own = [rule for rule in info.network if not is_open or rule not in internet]
    denied = [rule.removeprefix(_DENY) for rule in own if rule.startswith(_DENY)]
    rules = {
        one["host"]: [{"transform": {"headers": {name: with_placeholders(text) for name, text in one["set"].items()}}}]
        for one in info.headers
    }
    extras = {
        "denyOut": denied if is_open else [_EVERYTHING, *denied],
        "rules": rules,
        "maskRequestHost": info.labels.get(HOST_MASK),
        "httpsPorts": [int(port) for port in info.labels.get(HTTPS_PORTS, "").split() if port.isdecimal()],
    }
    network = {
        "allowOut": [rule for rule in own if not rule.startswith(_DENY)],
        "allowPublicTraffic": info.labels.get(TRAFFIC) == "public",
        "exposeLocalhostPorts": HIDES_LOOPBACK not in info.labels,
    }
    return {"allowInternetAccess": is_open, "network": network | {name: one for name, one in extras.items() if one}}
