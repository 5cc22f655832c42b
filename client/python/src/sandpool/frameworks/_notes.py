"""What a model should be told about a command, and cannot see in its output."""

from __future__ import annotations

from ..results import Result


def notes_on(result: Result, timeout: float | None) -> list[str]:
    notes = []
    if result.timed_out:
        notes.append(f"The command was killed at its timeout of {timeout:g} seconds.")
    if result.oom_killed:
        notes.append("The sandbox ran out of memory.")
    if result.network_refused and not result.ok:
        notes.append(f"The sandbox is not allowed to reach {', '.join(result.network_refused)}.")
    return notes
