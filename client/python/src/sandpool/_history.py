"""Makes the .git that a sandbox gets. It starts empty, so it has only what is named here."""

from __future__ import annotations

import os
import re
import shutil
import struct
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ._folders import read_named_file
from ._git import Config, records, write_file
from ._repository import Repository
from .errors import IoError, Unsupported

_LARGEST_TEXT_IN_PATCH = 4 << 20
_SKIP_WORK_TREE = 1 << 30
_REFS = ("refs/heads", "refs/tags", "refs/remotes", "refs/notes", "refs/pull", "refs/merge-requests")
_LISTED = re.compile(
    r"(\d+) (\w+) \d\t([^\0]+)\0 +ctime: .*\n +mtime: (\d+):(\d+)\n.*\n.*\n +size: (\d+)\tflags: (\w+)\n"
)


@dataclass(slots=True)
class IndexEntry:
    path: str
    id: str
    mode: int
    flags: int
    #: The file as git last saw it. With zeros, git compares its contents.
    seconds: int
    nanoseconds: int
    size: int

    def describes(self, file: os.stat_result) -> bool:
        seconds, nanoseconds = divmod(file.st_mtime_ns, 10**9)
        return (self.seconds, self.size) == (seconds % 2**32, file.st_size % 2**32) and self.nanoseconds in (
            0,
            nanoseconds,
        )

    def encoded(self) -> bytes:
        """As in version 3 of gitformat-index(5). No command of git's can put a time of our choosing there."""
        path = os.fsencode(self.path)
        more_flags = self.flags >> 16 & 0x6000  # skip-worktree and intent-to-add
        flags = self.flags & 0xB000 | (0x4000 if more_flags else 0)  # assume-unchanged and the stage
        data = struct.pack(">8xI12xI8xI", self.seconds, self.mode, self.size) + bytes.fromhex(self.id)
        data += (flags | min(len(path), 0xFFF)).to_bytes(2) + (more_flags.to_bytes(2) if more_flags else b"") + path
        return data + bytes(8 - len(data) % 8)


def index_entries(repository: Repository) -> list[IndexEntry]:
    listed, prefix = _LISTED.findall(repository.index), repository.prefix
    if len(listed) != repository.index.count("\0"):
        raise Unsupported("this version of git lists its index in an unknown form; use another")
    return [
        IndexEntry(path[len(prefix) :], id, int(mode, 8), int(flags, 16), int(seconds), int(nanoseconds), int(size))
        for mode, id, path, seconds, nanoseconds, size, flags in listed
        if path.startswith(prefix)
    ]


class History(NamedTuple):
    #: For the listing: a word for its kind, and then the id of each ref.
    summary: str
    #: Its packs have only what the earlier history lacked.
    needs_earlier_packs: bool


def make_git_folder(
    repository: Repository, entries: list[IndexEntry], earlier: str, keeps_old_objects: bool
) -> History:
    """Makes `out` in its scratch folder. `earlier` is the summary of what was last sent.

    A sandbox may keep objects that no ref leads to any more, but a stored version must have nothing that was removed.
    """
    out, config = repository.scratch / "out", repository.config
    shutil.rmtree(out, ignore_errors=True)
    for folder in ("objects/pack", "objects/info", "refs/heads", "refs/tags", "hooks"):
        (out / folder).mkdir(parents=True)
    write_file(out / "info/exclude", repository.sent_rules.text())
    settings = config.format() + f"[core]\n\tbare = {str(repository.bare).lower()}\n"
    if repository.first_attributes.rules:
        write_file(out / "info/attributes", repository.first_attributes.text())
    if repository.attributes.rules:
        write_file(out / "info/outer-attributes", repository.attributes.text())
        settings += "\tattributesFile = .git/info/outer-attributes\n"
    if any(entry.seconds for entry in entries):
        settings += "\tcheckStat = minimal\n"
    write_file(out / "config", settings + config.for_sandbox(not repository.prefix))
    if not repository.bare:
        _write_index(repository, entries, Path(f"{repository.stand_in}/index"), out)
    head = repository.ask("rev-list", "--ignore-missing", "--no-walk", "HEAD", "--").strip()
    if head and repository.prefix:
        head = _rewrite_history(repository, head)
    return _write_objects(repository, _write_refs(repository, head, out), head, earlier, keeps_old_objects)


def note_conversions(repository: Repository, entries: list[IndexEntry], applier: Config) -> dict[str, str]:
    """For each file that `git apply` converts before it compares, gives the id that it comes to, or "lfs".

    The drivers in `applier` are those that the patch meets. The sandbox has no filters, so its git can tell that a
    filtered file is unchanged only by its time and size. Other entries lose those.
    """
    if repository.bare or not repository.stand_in:
        return {}
    files = repository.sent_files
    paths = "".join(f"{repository.prefix}{path}\0" for path in files)
    fields = records(
        repository.ask("check-attr", "-z", "--stdin", "filter", "ident", "working-tree-encoding", input=paths), "\0"
    )
    values = ["" if value in ("unspecified", "unset") else value for value in fields[2::3]]
    cleaned, filtered, converted = {}, set(), set()
    for path, driver, ident, encoding in zip(files, values[::3], values[1::3], values[2::3], strict=True):
        runs = driver and (applier.get(f"filter.{driver}.clean") or applier.get(f"filter.{driver}.process"))
        if driver:
            filtered.add(path)
        if runs and driver == "lfs":
            cleaned[path] = "lfs"
        # Git converts the ends of a large text's lines too, since its patch is a binary one.
        if (runs or ident or (files[path].st_size > _LARGEST_TEXT_IN_PATCH and not driver)) and not encoding:
            converted.add(path)
    for entry in entries:
        if entry.path in converted and entry.describes(files[entry.path]):
            cleaned[entry.path] = entry.id
        if entry.path not in filtered or not entry.describes(files[entry.path]):
            entry.seconds = entry.size = 0
    # Git trusts a time only if its index is from a later second.
    newest = max((entry.seconds for entry in entries), default=0)
    time.sleep(max(min(newest - time.time(), 0) + 1.02, 0))
    return cleaned


def _write_index(repository: Repository, entries: list[IndexEntry], index: Path, out: Path) -> None:
    for entry in entries if repository.excluded else ():
        path = entry.path
        while path and path not in repository.excluded:
            path = path.rpartition("/")[0]
        entry.flags |= _SKIP_WORK_TREE if path else 0
    checksum = bytes(32 if repository.config.get("extensions.objectformat") == "sha256" else 20)
    write_file(
        index, b"".join([b"DIRC", struct.pack(">II", 3, len(entries)), *map(IndexEntry.encoded, entries), checksum])
    )
    repository.ask("update-index", "--force-write-index")
    shutil.copyfile(index, out / "index")


def _write_refs(repository: Repository, head: str, out: Path) -> str:
    """Stashes and tools' own refs are no part of the history, and may hold ignored files. Gives a line for each id."""
    branch = repository.ask("branch", "--show-current").removesuffix("\n")
    write_file(out / "HEAD", f"ref: refs/heads/{branch}\n" if branch else head + "\n")
    tips = head + "\n" if head else ""
    if repository.prefix:
        if branch and head:
            write_file(out / "refs/heads" / branch, tips)
        return tips
    packed = ""
    for line in records(repository.ask("for-each-ref", "--format=%(objectname) %(refname) %(symref)", *_REFS), "\n"):
        id, name, target = line.split(" ")
        if target:
            write_file(out / name, f"ref: {target}\n")
        else:
            packed += f"{id} {name}\n"
            tips += id + "\n"
    write_file(out / "packed-refs", packed)
    if os.path.exists(f"{repository.stand_in}/MERGE_HEAD"):
        merging = repository.ask("rev-list", "--ignore-missing", "--no-walk", "MERGE_HEAD", "--")
        write_file(out / "MERGE_HEAD", merging)
        tips += merging
    if (shallow := repository.scratch / "in/shallow").exists():
        shutil.copyfile(shallow, out / "shallow")
    return tips


def _rewrite_history(repository: Repository, head: str) -> str:
    """What `git log .` shows in a subfolder, as commits that have nothing but that folder. Gives the last, if any."""
    log = ("log", "-z", "--date=raw", "--format=%H %P%x00author %an <%ae> %ad%ncommitter %cn <%ce> %cd%x00%B")
    try:
        fields = records(
            repository.ask(*log, "--reverse", "--topo-order", "--parents", head, "--", repository.prefix), "\0"
        )
    except IoError:
        if not repository.config.is_partial_clone():
            raise
        fields = records(repository.ask(*log, "-1", head, "--"), "\0")  # it lacks the older trees
    if not fields:
        return ""
    wanted = "".join(f"{ids[: len(head)]}:{repository.prefix}\n" for ids in fields[::3])
    trees = records(repository.ask("cat-file", "--batch-check=%(objecttype) %(objectname)", input=wanted), "\n")
    if 3 * len(trees) != len(fields):
        raise Unsupported("the folder's name has a line break; rename it")
    marks: dict[str, int] = {}
    script = []
    for mark, (ids, people, message, tree) in enumerate(
        zip(fields[::3], fields[1::3], fields[2::3], trees, strict=True), 1
    ):
        script.append(f"reset refs/subfolder\ncommit refs/subfolder\nmark :{mark}\n{people}")
        script.append(f"data {len(os.fsencode(message))}\n{message}")
        parents = [marks[parent] for parent in ids.split() if parent in marks]
        script += [f"{'merge' if number else 'from'} :{parent}" for number, parent in enumerate(parents)]
        script.append(f'M 040000 {tree[5:]} ""\n' if tree.startswith("tree ") else "deleteall\n")
        marks[ids.split()[0]] = mark
    # Unpacking would touch the times of the user's own objects.
    importing = ("-c", "fastimport.unpackLimit=0", "fast-import", "--quiet", "--force", "--date-format=raw-permissive")
    return repository.ask(*importing, input="\n".join([*script, f"get-mark :{len(trees)}\n"])).strip()


def _without(ids: Iterable[str]) -> str:
    return "".join(f"^{id}\n" for id in ids)


def _write_objects(repository: Repository, tips: str, head: str, earlier: str, keeps_old_objects: bool) -> History:
    """Only what the refs and the index lead to. What only the index has goes in a pack that is not kept."""
    # A partial or a shallow history can grow at its far end.
    shallow = os.fsdecode(read_named_file(repository.scratch / "in/shallow")).split()
    kind = "partial" if repository.config.is_partial_clone() else f"shallow-{len(shallow)}-{''.join(shallow[:1])}"
    summary = f"{kind} {' '.join(sorted(set(tips.split())))}"
    had, builds_on = earlier.split()[1:], False
    if kind != "partial" and re.fullmatch(kind + "( [0-9a-f]+)+", earlier):
        with suppress(IoError):  # some of it has gone
            dropped = summary != earlier and _list_objects(repository, "\n".join([*had, _without(tips.split())]))
            builds_on = keeps_old_objects or not dropped
    if not builds_on or summary != earlier:
        _write_pack(repository, "pack", _list_objects(repository, tips + _without(had if builds_on else ())))
    _write_pack(repository, "staged", _list_objects(repository, head and f"^{head}^{{tree}}\n", "--indexed-objects"))
    return History(summary, builds_on)


def _list_objects(repository: Repository, revisions: str, *more: str) -> str:
    missing = "--missing=allow-any" if repository.config.is_partial_clone() else "--missing=error"
    return repository.ask("rev-list", "--objects", "--no-object-names", *more, missing, "--stdin", input=revisions)


def _write_pack(repository: Repository, name: str, objects: str) -> None:
    """A search for new deltas would take most of the time, and old ones are kept."""
    if objects:
        pack = f"{repository.scratch}/out/objects/pack/{name}"
        packing = ("pack-objects", "--quiet", "--window=0", "--compression=1", "--delta-base-offset")
        id = repository.ask(*packing, pack, input=objects).strip()
        if repository.config.is_partial_clone():
            write_file(Path(f"{pack}-{id}.promisor"), "")
