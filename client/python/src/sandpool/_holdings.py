"""The sandboxes that end with a client's connection, and that it must reclaim if the daemon restarts."""

from __future__ import annotations

import time
from typing import Any

#: Those that reach their time to live end unseen, so beyond this many the oldest are forgotten.
_MOST = 16384
#: In seconds. It is well above the daemon's default `limits.downtime`, after which its supervisor ends them.
_LONGEST_DOWNTIME = 6 * 3600


class Holdings:
    __slots__ = ("_lost_at", "ids")

    def __init__(self) -> None:
        self.ids: dict[str, None] = {}
        self._lost_at: float | None = None

    def note(self, request: dict[str, Any], reply: dict[str, Any]) -> bool:
        """Gives whether the reply has added any."""
        op, result = request["op"], reply.get("result")
        if op == "reclaim":
            self._lost_at = None
            if result is None:
                self.forget(request)
            elif "sandbox" in request:
                return self._add([request["sandbox"]])
        elif result is not None and op == "acquire" and not request.get("detached"):
            return self._add([result["sandbox"]])
        elif result is not None and op == "fork" and request.get("sandbox") in self.ids:
            return self._add(result["sandboxes"])
        return False

    def _add(self, ids: list[str]) -> bool:
        for one in ids:
            self.ids[one] = None
        if len(self.ids) > _MOST:
            for oldest in list(self.ids)[: _MOST // 8]:
                self.ids.pop(oldest, None)
        return True

    def forget(self, request: dict[str, Any]) -> None:
        if isinstance(sandbox := request.get("sandbox"), str):
            self.ids.pop(sandbox, None)

    def may_wait(self) -> bool:
        """For a connection that has been lost: whether any may still be waiting to be reclaimed."""
        if not self.ids:
            self._lost_at = None
            return False
        self._lost_at = self._lost_at or time.monotonic()
        return time.monotonic() - self._lost_at < _LONGEST_DOWNTIME
