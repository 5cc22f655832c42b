"""The screen, mouse and keyboard of a sandbox that runs a VNC server on its port 5900."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Literal

from ._keys import chord_of, keysym_of
from ._screen import Screen, key_event, png_of, pointer_event
from .errors import NotFound, Timeout, Unsupported

if TYPE_CHECKING:
    from .sandbox import AsyncSandbox

VNC_PORT = 5900
LONGEST_TEXT = 10_000
Button = Literal["left", "middle", "right"]

_BUTTONS = {"left": 1, "middle": 2, "right": 4}
_UP, _DOWN, _LEFT, _RIGHT = 8, 16, 32, 64
_MOST_STEPS = 100
_LONGEST_ACTION = 60
# The server gives each character that the keyboard lacks one of its few unused keys, and never takes that back.
_SPARE_KEYS = 8
_TIME_TO_READ_KEYS = 1.0


def _batches(text: str) -> Iterator[str]:
    start, foreign = 0, set[str]()
    for at, character in enumerate(text):
        if not character.isascii() and character not in foreign:
            if len(foreign) == _SPARE_KEYS:
                yield text[start:at]
                start, foreign = at, set()
            foreign.add(character)
    yield text[start:]


class AsyncDesktop:
    """Positions are pixels from the top left. An action returns once the X server has it; programs react later."""

    def __init__(self, box: AsyncSandbox) -> None:
        self._box = box

    @asynccontextmanager
    async def _screen(self) -> AsyncIterator[Screen]:
        """Each action has a connection of its own, as a restore would cut one that was kept."""
        try:
            async with self._box.connect(VNC_PORT, timeout=_LONGEST_ACTION) as tunnel:
                screen = Screen(tunnel)
                await screen.greet()
                yield screen
        except NotFound as error:
            if error.errno != "ECONNREFUSED":
                raise
            raise Unsupported("this sandbox has no desktop; acquire one from the `desktop` template") from None
        except Timeout:
            raise Timeout(f"the desktop has not answered in {_LONGEST_ACTION} seconds; try again") from None

    async def _point(self, *steps: tuple[int, int, int]) -> None:
        async with self._screen() as screen:
            for x, y, _ in steps:
                if not (0 <= x < screen.width and 0 <= y < screen.height):
                    raise ValueError(f"({x}, {y}) is off the screen, which is {screen.width} by {screen.height}")
            await screen.capture(1, 1, b"".join(pointer_event(int(x), int(y), held) for x, y, held in steps))

    async def _press(self, events: bytes) -> None:
        async with self._screen() as screen:
            await screen.capture(1, 1, events)

    async def size(self) -> tuple[int, int]:
        """The width and the height."""
        async with self._screen() as screen:
            return screen.width, screen.height

    async def screenshot(self) -> bytes:
        """The whole screen, as a PNG file's bytes."""
        async with self._screen() as screen:
            pixels = await screen.capture(screen.width, screen.height)
        return await self._box._channel.link().offload(partial(png_of, screen.width, screen.height, pixels))

    async def move(self, x: int, y: int) -> None:
        await self._point((x, y, 0))

    async def click(self, x: int, y: int, *, button: Button = "left", count: int = 1) -> None:
        if button not in _BUTTONS or not 1 <= count <= 3:
            raise ValueError("a click has the button 'left', 'middle' or 'right', and a count of 1 to 3")
        await self._point((x, y, 0), *[(x, y, _BUTTONS[button]), (x, y, 0)] * count)

    async def drag(self, x: int, y: int, to_x: int, to_y: int) -> None:
        halfway = (x + to_x) // 2, (y + to_y) // 2
        await self._point((x, y, 0), (x, y, 1), (*halfway, 1), (to_x, to_y, 1), (to_x, to_y, 0))

    async def scroll(self, x: int, y: int, *, down: int = 0, right: int = 0) -> None:
        """Turns the wheel over that point by so many notches. Negative ones go up and left."""
        if max(abs(down), abs(right)) > _MOST_STEPS:
            raise ValueError(f"a scroll has at most {_MOST_STEPS} notches each way")
        notches = [_DOWN if down > 0 else _UP] * abs(down) + [_RIGHT if right > 0 else _LEFT] * abs(right)
        await self._point((x, y, 0), *[(x, y, held) for notch in notches for held in (notch, 0)])

    async def key(self, keys: str) -> None:
        """Presses one key, or several together: "Enter", "ctrl+l", "ctrl+shift+t"."""
        chord = chord_of(keys)
        events = [key_event(key, True) for key in chord] + [key_event(key, False) for key in reversed(chord)]
        await self._press(b"".join(events))

    async def type(self, text: str) -> None:
        """Types up to 10,000 characters of any script. A newline is Enter."""
        if len(text) > LONGEST_TEXT:
            raise ValueError(f"at most {LONGEST_TEXT} characters can be typed at once; write a file instead")
        text = text.replace("\r\n", "\n")
        keysyms = {character: keysym_of(character) for character in text}
        for batch in _batches(text):
            if not batch.isascii():  # as late as can be, since a slow program reads its keys by the layout of now
                await self._box._channel.link().offload(partial(time.sleep, _TIME_TO_READ_KEYS))
                (await self._box.run(["setxkbmap", "-display", ":0", "us"], timeout=_LONGEST_ACTION)).check()
            await self._press(b"".join(key_event(keysyms[one], down) for one in batch for down in (True, False)))
