"""Chooses what of a folder is sent as a workspace."""

from __future__ import annotations

import os
import re
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from . import _git
from ._folders import Found, listing, open_folder, open_path, path_of, read_file
from ._history import History, IndexEntry, index_entries, make_git_folder, note_conversions
from ._ignores import Ignores
from ._repository import Repository, has_entry, is_bare_repository, is_git_folder
from .errors import SandpoolError
from .options import HostPath

_NOTES_VERSION = "sandpool workspace 1\n"
_NO_RULES = Ignores()


def _meant_by_host_path(root: HostPath, given: str) -> str | None:
    """If the pattern is a path as a shell would complete it, the one that was meant."""
    wild = re.search(r"[*?[\\]", given)
    plain = given[: wild.start()].rpartition("/")[0] if wild else given.rstrip("/")
    top = os.path.join(os.path.realpath(root), "")
    if "/" not in given.rstrip("/") or os.path.lexists(top + plain) or not os.path.exists(plain):
        return None
    on_host = os.path.realpath(plain)
    return on_host[len(top) - 1 :] + given[len(plain) :] if (on_host + "/").startswith(top) else None


def _as_list(patterns: HostPath | Sequence[HostPath]) -> list[str]:
    return [os.fsdecode(one) for one in ([patterns] if isinstance(patterns, str | os.PathLike) else patterns)]


def patterns_of(root: HostPath, patterns: HostPath | Sequence[HostPath]) -> Ignores:
    """An `exclude` that matches nothing by mistake would send what it was meant to keep back."""
    lines = []
    for given in _as_list(patterns):
        pattern = given[1:] if given.startswith("./") else given
        why = None
        if not pattern.strip("/ ") or "\n" in pattern or ".." in pattern.split("/"):
            why = "names nothing in the workspace; write it like a line of .gitignore"
        elif meant := _meant_by_host_path(root, given):
            why = f"is a path on the host, but patterns start from the workspace's folder; write {meant!r}"
        elif "," in re.sub(r"\\.", "", pattern):
            why = "has a comma; give each pattern by itself, or write \\, for a comma in a name"
        if why:
            raise ValueError(f"the pattern {given!r} {why}")
        lines.append("\\" + pattern if pattern.startswith("#") else pattern)
    return _NO_RULES.plus(os.fsencode("\n".join(lines)))


@contextmanager
def _in_repository(repository: Repository) -> Iterator[None]:
    try:
        yield
    except SandpoolError as error:
        raise type(error)(f"cannot send the git repository {repository.work_tree!r}: {error}") from None


@dataclass(slots=True)
class _Folder:
    #: Empty, or it ends with a slash.
    path: str
    includes: Ignores
    excludes: Ignores
    included: bool
    repository: Repository | None = None
    #: How much of the path leads to that.
    repository_start: int = 0
    rules: Ignores = _NO_RULES
    #: Those that the sandbox may see.
    sent_rules: Ignores = _NO_RULES
    ignored: bool = False
    #: Otherwise it is only searched for what `includes` names.
    sent: bool = True
    #: It is among the ignored paths of the notes, or a folder above it is.
    noted: bool = False


class Selection:
    def __init__(
        self,
        root: HostPath,
        ignored: bool | None = None,
        include: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(ignored, bool | None):
            raise TypeError(
                "`ignored` is True or False: whether to send ignored files. To leave files out, use `exclude`"
            )
        self.root = root
        #: As a listing names them.
        self.choices = ["ignored"] if ignored else []
        self.choices += [f"include {one}" for one in _as_list(include or ())]
        self.choices += [f"exclude {one}" for one in _as_list(exclude or ())]
        self._first = _Folder("", patterns_of(root, include or ()), patterns_of(root, exclude or ()), bool(ignored))
        self._repositories: dict[str, Repository] = {}
        self._entries: dict[str, list[IndexEntry]] = {}
        self._cleaned: dict[str, dict[str, str]] = {}
        self._ignored: list[str] = []
        #: By folder, each .gitignore that may not be sent itself.
        self._unsent_rules: dict[str, str] = {}
        self._remove_scratch: weakref.finalize[..., Selection] | None = None

    @cached_property
    def scratch(self) -> Path:
        path = tempfile.mkdtemp(prefix="sandpool-")
        self._remove_scratch = weakref.finalize(self, shutil.rmtree, path, ignore_errors=True)
        return Path(path).absolute()

    def close(self) -> None:
        """Removes its temporary folder, which otherwise goes when this object does."""
        if self._remove_scratch:
            self._remove_scratch()

    def walk(self) -> Iterator[Found]:
        """The folder's own files that are sent. Call it once, before all that follows."""
        with open_path(self.root) as root:
            self._enter_repository_above(root)
            yield from self._walk(root, replace(self._first))

    def state(self) -> bytes:
        """It differs whenever what is made besides would, for the same files."""
        each = [(path, one.state.digest(), sorted(one.excluded)) for path, one in self._repositories.items()]
        return repr((self._notes(), each)).encode()

    def make_git_folders(
        self, earlier: Mapping[str, str], keeps_old_objects: bool
    ) -> Iterator[tuple[str, Repository, History]]:
        """A new .git for each repository that has a history, by its folder. `earlier` is a listing."""
        applier = self._repositories[""].config if "" in self._repositories else _git.Config()
        for path, repository in self._repositories.items():
            with _in_repository(repository):
                if path not in self._cleaned:
                    self._entries[path] = index_entries(repository)
                    self._cleaned[path] = note_conversions(repository, self._entries[path], applier)
                if repository.with_history:
                    history = make_git_folder(
                        repository, self._entries[path], earlier.get("/history/" + path, ""), keeps_old_objects
                    )
                    yield path, repository, history

    def make_notes(self) -> Path:
        """A folder with the notes for the patch. The git folders come first."""
        cleaned = [("cleaned", path + file, id) for path, ids in self._cleaned.items() for file, id in ids.items()]
        text = _NOTES_VERSION + "".join(field + "\0" for note in self._notes() + cleaned for field in note)
        _git.write_file(self.scratch / "notes/sandpool", text)
        return self.scratch / "notes"

    def _notes(self) -> list[tuple[str, str, str]]:
        notes = []
        for path, repository in self._repositories.items():
            if not repository.bare and not path:
                notes.append(("prefix", repository.prefix, repository.config.get("extensions.objectformat")))
            if not repository.bare and (path or not repository.prefix or self._first.repository):
                kind = "repository-any-case" if repository.rules.any_case else "repository"
                notes.append((kind, path, os.fsdecode(repository.sent_rules.text())))
        notes += [("ignored", path, "") for path in self._ignored]
        return notes + [("rules", path, text) for path, text in self._unsent_rules.items()]

    def _enter_repository_above(self, root: int) -> None:
        """As git does, it looks no further than the folder's own file system."""
        if "" in self._repositories or has_entry(root, ".git") or is_bare_repository(root):
            return
        path = Path(path_of(root))
        for parent in path.parents:
            with open_path(parent, os.O_PATH) as above, open_folder(above, ".git") as git_folder:
                if os.stat(above).st_dev != os.stat(root).st_dev:
                    return
                if has_entry(above, ".git") and (git_folder is None or is_git_folder(git_folder)):
                    repository = self._enter_repository(self._first, above, prefix=f"{path.relative_to(parent)}/")
                    # A folder that is ignored as a whole is no part of that repository, and was asked for by name.
                    if repository.ignored and not repository.tracked:
                        self._first.repository = None
                    return

    def _enter_repository(self, folder: _Folder, top: int, *, bare: bool = False, prefix: str = "") -> Repository:
        if not (repository := self._repositories.get(folder.path)):
            with_history = not folder.excludes.covers(".git", True)
            scratch = self.scratch / str(len(self._repositories))
            repository = Repository(top, scratch, bare=bare, prefix=prefix, with_history=with_history)
            if folder.repository and folder.path[folder.repository_start : -1] not in folder.repository.tracked:
                repository.rules, repository.sent_rules, repository.nested = folder.rules, folder.sent_rules, True
            with _in_repository(repository):
                repository.read(top, with_history or not (bare or (self._first.included and not _git.program())))
            self._repositories[folder.path] = repository
        folder.repository, folder.repository_start = repository, len(folder.path)
        folder.rules, folder.sent_rules, folder.ignored = repository.rules, repository.sent_rules, repository.ignored
        return repository

    def _walk(self, opened: int, folder: _Folder) -> Iterator[Found]:
        by_name = {found.name: found for found in listing(opened, folder.path)}
        tracked = folder.repository and folder.path[folder.repository_start :] in folder.repository.tracked
        if "HEAD" in by_name and ".git" not in by_name and not tracked and is_bare_repository(opened):
            if folder.sent:
                self._enter_repository(folder, opened, bare=True)
            return
        if by_name.pop(".git", None) and folder.sent:
            self._enter_repository(folder, opened)
        if folder.repository and not folder.ignored and ".gitignore" in by_name:
            text = read_file(opened, ".gitignore") or b""
            folder.rules, folder.sent_rules = folder.rules.plus(text), folder.sent_rules.plus(text)
            # As in the .venv of newer tools, which ignores itself.
            if folder.rules.covers(".gitignore", False) or folder.excludes.covers(".gitignore", False):
                self._unsent_rules[folder.path] = os.fsdecode(text).partition("\0")[0]
        if self._remove_scratch:  # the temporary folder may lie in the workspace
            by_name.pop(self.scratch.name, None)
        for found in by_name.values():
            yield from self._consider(folder, found)

    def _consider(self, folder: _Folder, found: Found) -> Iterator[Found]:
        repository, name, inner = folder.repository, found.name, found.path[folder.repository_start :]
        is_folder = stat.S_ISDIR(found.status.st_mode)
        if folder.excludes.covers(name, is_folder):
            if repository:
                repository.excluded.add(inner)
            return
        tracked = repository is not None and inner + "/" * is_folder in repository.tracked
        may_be_ignored = repository is not None and (is_folder or not tracked)
        ignored = may_be_ignored and (folder.ignored or folder.rules.covers(name, is_folder))
        included = folder.included or folder.includes.covers(name, is_folder)
        sent = tracked or not ignored or included
        noted = sent and ignored and not tracked
        if noted and not folder.noted:
            self._ignored.append(found.path)
        if sent:
            yield found
        if sent and repository and stat.S_ISREG(found.status.st_mode):
            repository.sent_files[inner] = found.status
        if not is_folder:
            return
        includes = folder.includes.inside(name)
        if not sent and not (includes.rules and os.access(name, os.R_OK | os.X_OK, dir_fd=found.folder)):
            return
        below = _Folder(found.path + "/", includes, folder.excludes.inside(name), included, repository)
        below.rules, below.sent_rules = folder.rules.inside(name), folder.sent_rules.inside(name)
        below.repository_start, below.ignored = folder.repository_start, ignored
        below.sent, below.noted = sent, noted or folder.noted
        with open_folder(found.folder, name) as opened:
            if opened is not None:
                yield from self._walk(opened, below)
