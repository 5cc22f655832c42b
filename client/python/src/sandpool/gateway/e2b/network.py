"""Turns E2B's lists of what is allowed and denied into sandpool's rules, which only allow."""

from __future__ import annotations

from .unserved import Fields, unserved

_EVERYTHING = ("0.0.0.0/0", "::/0", "*")


class Network(Fields):
    # These are about traffic to a sandbox's ports, of which the gateway carries none.
    moot = ("allowPublicTraffic", "exposeLocalhostPorts", "maskRequestHost", "httpsPorts")

    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    allow_internet_access: bool | None = None


def rules_of(network: Network, has_internet: bool | None, internet: list[str]) -> list[str]:
    allowed, denied = network.allow_out or [], network.deny_out or []
    closed = False in (has_internet, network.allow_internet_access) or "0.0.0.0/0" in denied
    if denied and not closed:
        raise unserved("denying only some addresses", "deny 0.0.0.0/0, and allow what is needed")
    named = [rule for rule in allowed if rule not in _EVERYTHING]
    return named if closed and named == allowed else list(dict.fromkeys(internet + named))
