"""The sandboxes that end with a client's connection, and that it must reclaim if the daemon restarts."""

from __future__ import annotations

from typing import Any

#: Those that reach their time to live end unseen, so beyond this many the oldest are forgotten.
_MOST = 16384


class Holdings:
    __slots__ = ("ids",)

    def __init__(self) -> None:
        self.ids: dict[str, None] = {}

    def note(self, request: dict[str, Any], reply: dict[str, Any]) -> bool:
        """Gives whether the reply has added any."""
        op, result = request["op"], reply.get("result")
        if op == "reclaim":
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
