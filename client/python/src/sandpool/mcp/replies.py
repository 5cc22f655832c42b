"""Turns results into what a model can read: short text, and images."""

from __future__ import annotations

from mcp.server.mcpserver import Image

from .. import AsyncStream, CodeResult, Result
from ..streams import T

MOST_IMAGES = 8


class Trimmed:
    """Keeps the start and the end of a text, as errors tend to come last."""

    def __init__(self, limit: int, text: str = "") -> None:
        self._half = limit // 2
        self._head = self._tail = ""
        self._size = 0
        self.add(text)

    def add(self, text: str) -> None:
        room = self._half - len(self._head)
        self._head += text[:room]
        self._tail = (self._tail + text[room:])[-self._half :]
        self._size += len(text)

    def __str__(self) -> str:
        left_out = self._size - len(self._head) - len(self._tail)
        gap = f"\n[... {left_out} characters left out; to see them, write the output to a file and read that ...]\n"
        return self._head + (gap if left_out else "") + self._tail


def clean(text: str) -> str:
    """JSON has no form for a file name's stray bytes."""
    return text.encode(errors="backslashreplace").decode()


async def drain(stream: AsyncStream[T], limit: int) -> tuple[T, list[str]]:
    """Its result, and a section for each of its streams that had any output. What code displays is in stdout."""
    outputs = {"stdout": Trimmed(limit), "stderr": Trimmed(limit)}
    images = 0
    async with stream:
        async for chunk in stream:
            if not (shown := chunk.result):
                outputs[chunk.stream].add(chunk.text)
            elif image_of(shown.png or shown.jpeg):
                outputs["stdout"].add(f"[image {(images := images + 1)}]\n")
            elif not shown.is_value:
                outputs["stdout"].add(chunk.text)
        return await stream.result(), [f"{name}:\n{text}" for name in outputs if (text := str(outputs[name]))]


def _refusals(result: Result | CodeResult) -> list[str]:
    hosts = ", ".join(result.network_refused)
    return [f"The sandbox is not allowed to reach: {hosts}. Only the user can allow that."] if hosts else []


def of_command(result: Result, sections: list[str]) -> str:
    lines = [f"exit code: {result.exit_code}"]
    if result.peak_memory_bytes is not None:
        megabytes = result.peak_memory_bytes / 2**20
        lines.append(f"cost: {result.duration_ms} ms, {result.cpu_ms} ms of CPU, {megabytes:.0f} MiB at most")
    if result.timed_out:
        lines.append("It reached its timeout and was killed. Give it a longer one, or start it in the background.")
    if result.oom_killed:
        lines.append("It ran out of memory.")
    return clean("\n".join(lines + _refusals(result) + sections))


def image_of(data: bytes | None) -> Image | None:
    for start, form in ((b"\x89PNG\r\n\x1a\n", "png"), (b"\xff\xd8\xff", "jpeg")):
        if data and data.startswith(start):
            return Image(data=data, format=form)
    return None


def of_code(result: CodeResult, sections: list[str], limit: int) -> list[str | Image]:
    images: list[Image] = []
    shown = Trimmed(limit)
    for one in result.results:
        if image := image_of(one.png or one.jpeg):
            images.append(image)
        elif one.is_value:
            shown.add(one.text + "\n")
    lines = [*sections, *([f"result:\n{shown}"] if str(shown) else [])]
    if error := result.exception:
        lines.append(f"exception:\n{Trimmed(limit, error.traceback or f'{error.name}: {error.message}')}")
    if result.timed_out:
        lines.append("It reached its timeout and was interrupted.")
    if result.state_lost:
        lines.append("The interpreter has ended, so its variables are gone. Files are as they were.")
    lines += _refusals(result)
    if images:
        lines.append(f"{min(len(images), MOST_IMAGES)} of {len(images)} images follow.")
    return [clean("\n".join(lines)) or "It ran, and showed nothing.", *images[:MOST_IMAGES]]
