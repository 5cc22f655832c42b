"""X11's numbers for characters and named keys."""

from __future__ import annotations

_SHIFT = 0xFFE1
_NAMED = {
    name: keysym
    for names, keysym in {
        "backspace": 0xFF08,
        "tab": 0xFF09,
        "enter return": 0xFF0D,
        "escape esc": 0xFF1B,
        "home": 0xFF50,
        "left arrowleft": 0xFF51,
        "up arrowup": 0xFF52,
        "right arrowright": 0xFF53,
        "down arrowdown": 0xFF54,
        "pageup": 0xFF55,
        "pagedown": 0xFF56,
        "end": 0xFF57,
        "insert": 0xFF63,
        "menu": 0xFF67,
        "delete del": 0xFFFF,
        "space": 0x20,
        "plus": 0x2B,
        "minus": 0x2D,
        "shift": _SHIFT,
        "ctrl control": 0xFFE3,
        "alt": 0xFFE9,
        "super meta cmd win": 0xFFEB,
        **{f"f{number}": 0xFFBD + number for number in range(1, 13)},
    }.items()
    for name in names.split()
}


def keysym_of(character: str) -> int:
    point = ord(character)
    if character in "\n\t":
        return _NAMED["enter" if character == "\n" else "tab"]
    if point < 0x20 or 0x7F <= point < 0xA0 or 0xD800 <= point < 0xE000:
        raise ValueError(f"{character!r} cannot be typed; press it as a key, such as 'ctrl+c' or 'Escape'")
    return point if point < 0x100 else 0x1000000 + point


def chord_of(keys: str) -> list[int]:
    """Such as "ctrl+shift+t". With other keys, a letter's case follows Shift alone."""
    names = [
        name.strip() or name for name in (keys[:-1] + "plus" if keys == "+" or keys[-2:] == "++" else keys).split("+")
    ]
    chord: list[int] = []
    for name in names:
        if len(name) == 1:
            cased = name.upper() if _SHIFT in chord else name.lower()
            chord.append(keysym_of(cased if chord and len(cased) == 1 else name))
        elif keysym := _NAMED.get(name.lower().replace("_", "")):
            chord.append(keysym)
        else:
            raise ValueError(f"there is no key {name!r}; give a character, or one of: {', '.join(_NAMED)}")
    return chord
