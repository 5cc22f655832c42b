"""The patterns of git's ignore and attributes files, as they apply in one folder."""

from __future__ import annotations

import os
import re
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

_ANY_FOLDERS = b"**"
_TOKEN = re.compile(rb"\*+|\\.|\[(?:[!^]|(?![!^]))(?:\]|(?!\]))(?:\[:\w*:\]|\\.|[^]\\])*\]|.", re.DOTALL)
_IN_BRACKETS = re.compile(rb"\[:(\w*):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_GRAPHIC = string.ascii_letters + string.digits + string.punctuation
_CLASSES = {
    b"alnum": string.ascii_letters + string.digits,
    b"alpha": string.ascii_letters,
    b"blank": " \t",
    b"cntrl": "".join(map(chr, [*range(32), 127])),
    b"digit": string.digits,
    b"graph": _GRAPHIC,
    b"lower": string.ascii_lowercase,
    b"print": _GRAPHIC + " ",
    b"punct": string.punctuation,
    b"space": string.whitespace,
    b"upper": string.ascii_uppercase,
    b"xdigit": string.hexdigits,
}


def _one_letter(token: bytes) -> bytes:
    if token in (b"[", b"\\"):  # it is never closed, so git matches nothing
        return b"(?!)"
    if not token.startswith(b"["):
        return b"." if token == b"?" else re.escape(token[-1:])
    negated, letters = token[1:2] in b"!^", b""
    for name, first, last in _IN_BRACKETS.findall(token[1 + negated : -1]):
        letters += (
            first + bytes(range(first[0], last[0] + 1) if last else ()) if first else _CLASSES.get(name, "").encode()
        )
    return b"[" + b"^" * negated + re.escape(letters) + b"]" if letters else b"(?!)"


@lru_cache(maxsize=16384)
def _matcher(part: bytes, any_case: bool) -> Callable[[bytes], object]:
    """Python's fnmatch knows neither backslashes nor classes. No group is tried twice, so stars cost little."""
    runs = [b""]
    for token in _TOKEN.findall(part):
        if token.startswith(b"*"):
            runs.append(b"")
        else:
            runs[-1] += _one_letter(token)
    middle = b"".join(b"(?=(?P<g%d>.*?%s))(?P=g%d)" % (at, run, at) for at, run in enumerate(runs[1:-1]))
    whole = runs[0] + (middle + b".*" + runs[-1] if len(runs) > 1 else b"")
    return re.compile(whole, re.DOTALL | (re.IGNORECASE if any_case else 0)).fullmatch


class _Rule(NamedTuple):
    parts: tuple[bytes, ...]
    negated: bool
    only_folders: bool
    attributes: bytes


def _lines(text: bytes) -> Iterator[bytes]:
    for line in text.removeprefix(b"\xef\xbb\xbf").split(b"\n"):
        if not line.startswith(b"#"):
            yield line.removesuffix(b"\r").partition(b"\0")[0]


def _rule(line: bytes, attributes: bytes = b"") -> Iterator[_Rule]:
    pattern = line.removeprefix(b"!").removesuffix(b"/")
    parts = [] if b"/" in pattern else [_ANY_FOLDERS]
    for part in pattern.removeprefix(b"/").split(b"/"):
        if not part:
            return
        if part.strip(b"*") or part == b"*":
            parts.append(part)
        elif parts[-1:] != [_ANY_FOLDERS]:
            parts.append(_ANY_FOLDERS)
    yield _Rule(tuple(parts), line.startswith(b"!"), line.endswith(b"/"), attributes)


@dataclass(frozen=True, slots=True)
class Ignores:
    rules: tuple[_Rule, ...] = ()
    any_case: bool = False

    def plus(self, text: bytes) -> Ignores:
        """With the lines of an ignore file in this folder. Later ones come first."""
        lines = (re.sub(rb"(\\.)| +\Z", rb"\1", line) for line in _lines(text))
        return replace(self, rules=self.rules + tuple(rule for line in lines for rule in _rule(line)))

    def plus_attributes(self, text: bytes) -> Ignores:
        """Likewise for an attributes file, whose lines go on after their patterns."""
        found = (re.fullmatch(rb"([^#\s]\S*)([ \t].*)", line.strip()) for line in _lines(text))
        return replace(self, rules=self.rules + tuple(rule for one in found if one for rule in _rule(*one.groups())))

    def covers(self, name: str, is_folder: bool) -> bool:
        encoded = os.fsencode(name) if self.rules else b""
        for parts, negated, only_folders, _ in reversed(self.rules):
            ends_here = len(parts) == 1 or (len(parts) == 2 and parts[0] == _ANY_FOLDERS)
            if ends_here and (is_folder or not only_folders) and _matcher(parts[-1], self.any_case)(encoded):
                return not negated
        return False

    def inside(self, name: str) -> Ignores:
        """The patterns that can still match in the folder `name`, whether or not that is covered itself."""
        below = []
        for rule in self.rules:
            parts = rule.parts
            if parts[0] == _ANY_FOLDERS:
                below.append(rule)
                parts = parts[1:]
            if len(parts) > 1 and _matcher(parts[0], self.any_case)(os.fsencode(name)):
                below.append(rule._replace(parts=parts[1:]))
        # A pattern with several ** can reach one of its parts in many ways. Of equal rules, the last one counts.
        return Ignores(tuple(dict.fromkeys(reversed(below)))[::-1], self.any_case)

    def text(self) -> bytes:
        """A file that would say the same if it were in this folder."""
        lines = []
        for parts, negated, only_folders, attributes in self.rules:
            bare = len(parts) == 2 and parts[0] == _ANY_FOLDERS and parts[1][:1] not in b"#!"
            pattern = parts[1] if bare else b"/" + b"/".join(parts)
            lines.append(b"!" * negated + pattern + b"/" * only_folders + attributes + b"\n")
        return b"".join(lines)
