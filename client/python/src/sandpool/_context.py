"""Chooses the files of a Dockerfile's context, by Docker's rules for .dockerignore, and archives them."""

from __future__ import annotations

import fnmatch
import os
import posixpath
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_ANY_FOLDERS = "**"


def _as_fnmatch(part: str) -> str:
    """It has no backslash, and writes [^a] as [!a]."""
    return re.sub(
        r"\\(.)|\[\^", lambda found: f"[{found[1]}]" if found[1] and found[1] in "*?[" else found[1] or "[!", part
    )


class _Rule:
    def __init__(self, line: str) -> None:
        self.keeps = line.startswith("!")
        self.parts: list[str] = []
        for part in posixpath.normpath(line.removeprefix("!").strip()).split("/"):
            if part.startswith(_ANY_FOLDERS) and part != _ANY_FOLDERS:
                self.parts.append(_ANY_FOLDERS)
            if part:
                self.parts.append(_as_fnmatch(part))
        if self.parts[-1:] == [_ANY_FOLDERS]:
            self.parts.append("*")

    def follow(self, path: str) -> set[int]:
        """How many of its parts may have been used up after the path. All of them, once that has been so."""
        reached = {0}
        for part in path.split("/"):
            following = set()
            for at in range(len(self.parts) + 1):
                if at not in reached:
                    continue
                if at == len(self.parts):
                    return {at}
                if self.parts[at] == _ANY_FOLDERS:
                    following.add(at)
                    reached.add(at + 1)
                elif fnmatch.fnmatchcase(part, self.parts[at]):
                    following.add(at + 1)
            reached = following
        return reached


def _rules_for(folder: Path, dockerfile: Path) -> list[_Rule]:
    own = dockerfile.with_name(dockerfile.name + ".dockerignore")
    file = own if own.exists() else folder / ".dockerignore"
    text = file.read_text("utf-8-sig", "replace") if file.exists() else ""
    if "\0" in text or "\ufffd" in text:
        raise ValueError(".dockerignore is in UTF-16 or another encoding; save it as UTF-8")
    rules = [_Rule(line.strip()) for line in text.split("\n") if line.strip() and not line.startswith("#")]
    return [rule for rule in rules if rule.parts]


def _kept(root: Path, folder: str, rules: list[_Rule]) -> Iterator[str]:
    for entry in sorted(os.scandir(root / folder), key=lambda entry: entry.name):
        path = folder + entry.name
        last = next((rule for rule in reversed(rules) if len(rule.parts) in rule.follow(path)), None)
        ignored = last is not None and not last.keeps
        enters = entry.is_dir(follow_symlinks=False) and (
            not ignored or any(rule.keeps and rule.follow(path) for rule in rules)
        )
        within = list(_kept(root, path + "/", rules)) if enters else []
        if within or not ignored:
            yield path
            yield from within


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def write_context(folder: Path, dockerfile: Path, to: IO[bytes]) -> None:
    """It has no files if the Dockerfile copies nothing."""
    copies = re.search(b"copy|add|--mount", dockerfile.read_bytes(), re.IGNORECASE)
    with tarfile.open(fileobj=to, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path in _kept(folder, "", _rules_for(folder, dockerfile)) if copies else ():
            archive.add(folder / path, "./" + path, recursive=False, filter=_anonymous)
