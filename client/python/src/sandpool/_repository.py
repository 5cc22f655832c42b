"""One git repository of a workspace: where its data is, and what it tracks and ignores.

Git never works in the user's own repository. It gets a stand-in, with copies of the refs and the index and none of the
configuration, so there is no command that it could be told to run and nowhere to fetch from. Only objects are read in
place, and those can be reached only by their hashes.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
from contextlib import ExitStack, suppress
from pathlib import Path

from . import _git
from ._folders import listing, open_folder, path_of, read_file, read_named_file, walk
from ._git import Config, records, write_file
from ._ignores import Ignores
from .errors import BadRequest, Unsupported


def has_entry(folder: int, name: str) -> bool:
    return os.access(name, os.F_OK, dir_fd=folder, follow_symlinks=False)


def _is_linked(folder: int) -> bool:
    return has_entry(folder, "commondir") and Path(path_of(folder)).parent.name == "worktrees"


def is_git_folder(folder: int | None) -> bool:
    """Whether it has what git looks for in a .git, or in a bare repository."""
    if folder is None or not has_entry(folder, "HEAD"):
        return False
    return (has_entry(folder, "objects") and has_entry(folder, "refs")) or _is_linked(folder)


def _line_in(folder: int, name: str) -> str:
    return os.fsdecode(read_file(folder, name) or b"").rstrip("\r\n")


def _link_at(path: str) -> Unsupported:
    return Unsupported(f"its {'.git/' + path!r} is a link, and none is followed; use a clone, or exclude .git")


def is_bare_repository(folder: int) -> bool:
    return is_git_folder(folder) and bool(re.match("ref: |[0-9a-f]{40}", _line_in(folder, "HEAD")))


class Repository:
    """`top` has the .git, or is the bare repository. `prefix` leads from there to the part that is sent."""

    def __init__(self, top: int, scratch: Path, *, bare: bool, prefix: str, with_history: bool) -> None:
        self.work_tree, self.scratch = path_of(top), scratch
        self.bare, self.prefix, self.with_history = bare, prefix, with_history
        #: It lies in another repository, whose git takes a .git that leads nowhere for an ordinary file.
        self.nested = False
        #: Otherwise its data could be any repository's, and only decides what stays.
        self._is_vouched_for = True
        self.config = Config()
        self.stand_in: Path | None = None
        #: What `git ls-files --stage --debug` says.
        self.index = ""
        #: Paths from the part that is sent. Those of folders end with a slash.
        self.tracked: set[str] = set()
        #: The rules from outside the part that is sent, and those of them that the sandbox may see.
        self.rules = self.sent_rules = Ignores()
        #: The user's and those of the folders above; and those of info/attributes, which come before all others.
        self.attributes = self.first_attributes = Ignores()
        #: The part that is sent is itself ignored.
        self.ignored = False
        #: It differs whenever the sandbox's .git would.
        self.state = hashlib.sha256()
        # The walk fills these in.
        self.sent_files: dict[str, os.stat_result] = {}
        self.excluded: set[str] = set()

    def read(self, top: int, ask_git: bool) -> None:
        with ExitStack() as opened:
            own = None if not ask_git else top if self.bare else self._find_git_folder(top, opened)
            common = None
            if own is not None:
                common = opened.enter_context(open_folder(own, "../.." if _is_linked(own) else "."))
            if own is not None and common is not None:
                self._make_stand_in(own, common)
                if not self.bare:
                    self._read_index()
            elif ask_git:
                self.config = Config(str(self.scratch))  # which is no repository, so this has the user's settings alone
            self._read_rules(top, common)
        self.with_history &= bool(self.stand_in and (self.tracked or not self.prefix))
        facts = (self.prefix, self.with_history, self.config.format(), self.config.for_sandbox(True))
        self.state.update(repr((facts, self.sent_rules, self.attributes, self.first_attributes)).encode())

    def ask(self, *arguments: str, input: str = "") -> str:
        folders = ("--git-dir", str(self.stand_in), "--work-tree", self.work_tree)
        return _git.run(
            self.work_tree, *folders, "-c", f"core.attributesFile={self.scratch}/attributes", *arguments, input=input
        )

    def _find_git_folder(self, top: int, opened: ExitStack) -> int | None:
        """A folder from a stranger could name any repository of this host, so one elsewhere must name it in turn."""
        if (own := opened.enter_context(open_folder(top, ".git"))) is not None:
            return own if is_git_folder(own) else None
        line = _line_in(top, ".git")
        named = os.path.join(self.work_tree, line[8:] if line.startswith("gitdir: ") else ".git")
        with suppress(OSError, ValueError):
            opened.callback(os.close, own := os.open(named, os.O_RDONLY | os.O_DIRECTORY))
        if own is None or not is_git_folder(own):
            if self.nested or not self.with_history or not line.startswith("gitdir: "):
                return None
            raise BadRequest(
                f"its .git leads to {named!r}, where there is no repository; if that has moved, run `git worktree "
                "repair` in it. Or exclude .git, and whatever only its info/exclude names"
            )
        real, linked = Path(path_of(own)), _is_linked(own)
        if Path(self.work_tree) in (real.parent.parent if linked else real).parents:
            return own
        back = os.path.dirname(_line_in(own, "gitdir")) if linked else Config(str(real)).get("core.worktree")
        with suppress(OSError):
            if back and (real / back).samefile(self.work_tree):
                return own
        self._is_vouched_for = False
        if not self.with_history:
            return own
        remedy = "worktree repair" if linked else 'config core.worktree "$PWD"'
        raise BadRequest(
            f"its .git leads to {str(real)!r}, which does not name it as its work tree; if it is, run `git {remedy}` "
            "in it, or else exclude .git"
        )

    def _make_stand_in(self, own: int, common: int) -> None:
        shared, linked = self.scratch / "in", _is_linked(own)
        self.stand_in = shared / "worktrees/own" if linked else shared
        for folder in ("refs", "objects/pack"):
            (shared / folder).mkdir(parents=True)
        self._copy(common, "packed-refs|refs|reftable|shallow", shared)
        self._copy(own, r"HEAD|MERGE_HEAD|index|sharedindex\..*" + "|reftable" * linked, self.stand_in)
        if linked:
            write_file(self.stand_in / "commondir", "../..\n")
        self.config = Config(path_of(own))
        tables = "[core]\nrepositoryformatversion=1\n[extensions]\nrefstorage=reftable\n"
        write_file(
            shared / "config", self.config.format() + tables * (self.config.get("extensions.refstorage") == "reftable")
        )
        if self.with_history and os.path.islink(path_of(common) + "/objects"):
            raise _link_at("objects")
        (self.scratch / "objects").symlink_to(path_of(common) + "/objects")
        write_file(shared / "objects/info/alternates", "../../objects\n")

    def _copy(self, folder: int, names: str, to: Path) -> None:
        for found in walk(one for one in listing(folder, "") if re.fullmatch(names, one.name)):
            if stat.S_ISLNK(found.status.st_mode) and self.with_history:
                raise _link_at(found.path)
            if (data := read_file(found.folder, found.name)) is not None:
                write_file(to / found.path, data)
                # An index's bytes change at each `git status`, so it is its listing that counts.
                if not found.path.startswith(("index", "sharedindex")):
                    self.state.update(repr((found.path, data)).encode())

    def _read_index(self) -> None:
        self.index = self.ask("ls-files", "-z", "--stage", "--debug", "--", self.prefix or ".")
        self.state.update(os.fsencode(self.index))
        for mode, path in re.findall(rf"(?m)^(\d+) \w+ \d\t{re.escape(self.prefix)}([^\0]+)\0", self.index):
            self.tracked.add(path)
            folder = path if mode == "160000" else path.rpartition("/")[0]
            while folder and folder + "/" not in self.tracked:
                self.tracked.add(folder + "/")
                folder = folder.rpartition("/")[0]

    def _add_rules(self, text: bytes, may_be_sent: bool = True) -> None:
        self.rules = self.rules.plus(text)
        if may_be_sent:
            self.sent_rules = self.sent_rules.plus(text)

    def _read_rules(self, top: int, common: int | None) -> None:
        any_case = self.config.is_on("core.ignorecase")
        self.rules, self.sent_rules = Ignores(self.rules.rules, any_case), Ignores(self.sent_rules.rules, any_case)
        self._add_rules(*self.config.file("core.excludesfile", "ignore", self.work_tree))
        users_attributes, may_be_sent = self.config.file("core.attributesfile", "attributes", self.work_tree)
        if may_be_sent:
            self.attributes = self.attributes.plus_attributes(users_attributes)
        if common is not None:
            if (own_rules := read_file(common, "info/exclude")) is not None:
                self._add_rules(own_rules, self._is_vouched_for)
            else:  # rules behind a link still keep files at home
                self._add_rules(read_named_file(Path(path_of(common), "info/exclude")), False)
            self.first_attributes = Ignores().plus_attributes(read_file(common, "info/attributes") or b"")
            write_file(self.scratch / "in/info/attributes", self.first_attributes.text())
            write_file(self.scratch / "attributes", users_attributes)
        folder = ""
        for name in records(self.prefix, "/"):
            self._add_rules(read_file(top, folder + ".gitignore") or b"")
            self.ignored |= self.rules.covers(name, True)
            self.rules, self.sent_rules = self.rules.inside(name), self.sent_rules.inside(name)
            self.attributes = self.attributes.plus_attributes(read_file(top, folder + ".gitattributes") or b"").inside(
                name
            )
            self.first_attributes = self.first_attributes.inside(name)
            folder += name + "/"
