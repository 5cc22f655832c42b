"""The logs and the metrics of the sandboxes that were used last. They are only in the gateway's memory."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass, field

from ..answers import Map
from .listing import timestamp

_MOST_SANDBOXES = 1024
_MOST_ENTRIES = 256
_LONGEST_MESSAGE = 300
_MOST_SAMPLES = 180


@dataclass
class History:
    #: Each with its time in milliseconds.
    entries: deque[tuple[int, str, str]] = field(default_factory=lambda: deque(maxlen=_MOST_ENTRIES))
    samples: deque[Map] = field(default_factory=lambda: deque(maxlen=_MOST_SAMPLES))
    #: On the monotonic clock.
    measured_until: float = 0

    def note(self, message: str, level: str) -> None:
        self.entries.append((time.time_ns() // 10**6, level, message[:_LONGEST_MESSAGE]))

    def log(self, first_ms: int, last_ms: int) -> list[Map]:
        return [
            {"timestamp": timestamp(when / 1000), "level": level, "message": message, "fields": {}}
            for when, level, message in self.entries
            if first_ms <= when <= last_ms
        ]


class Histories(dict[tuple[str, str], History]):
    """By tenant and sandbox."""

    def of(self, tenant: str, sandbox: str) -> History:
        self[tenant, sandbox] = history = self.pop((tenant, sandbox), None) or History()
        if len(self) > _MOST_SANDBOXES:
            del self[next(iter(self))]
        return history
