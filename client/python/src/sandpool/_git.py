"""Runs the host's git, and reads a repository's settings."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from ._folders import read_named_file
from .errors import IoError, Timeout, Unsupported

LONGEST_RUN = 15 * 60
_ISOLATED = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": "/dev/null",
    "GIT_LITERAL_PATHSPECS": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
}
_FOR_FILES = {"core.autocrlf", "core.eol", "core.filemode", "core.symlinks", "core.ignorecase"}
_URLS = {"remote.*.url", "branch.*.remote", "submodule.*.url"}
_FOR_REMOTES = _URLS | {"remote.*.fetch", "remote.*.promisor", "branch.*.merge"}
_FOR_REMOTES |= {"submodule.active", "submodule.*.active", "submodule.*.ignore"}


def program() -> str | None:
    """Only in the PATH's absolute folders, as another could be the repository."""
    return shutil.which("git", path=os.pathsep.join(filter(os.path.isabs, os.get_exec_path())))


def users_environment() -> dict[str, str]:
    """Git finds the user's configuration with it, and no other repository than the one that it is shown."""
    return {name: value for name, value in os.environ.items() if not re.match("GIT_(?!CONFIG_)", name)}


def run(folder: str, *arguments: str, input: str = "", as_user: bool = False) -> str:
    """Of this process's variables, git sees only PATH, unless `as_user` lets it find the user's configuration."""
    if not (git := program()):
        raise Unsupported(
            'that needs the program git; install it, or give ignored=True, exclude=[".git"] to send every file and no '
            "history"
        )
    env = users_environment() if as_user else _ISOLATED | {"PATH": os.pathsep.join(os.get_exec_path())}
    try:
        ran = subprocess.run(
            [git, *arguments], cwd=folder, env=env, input=os.fsencode(input), capture_output=True, timeout=LONGEST_RUN
        )
    except subprocess.TimeoutExpired:
        raise Timeout(f"git did not finish in {LONGEST_RUN // 60} minutes; exclude .git") from None
    if ran.returncode:
        raise IoError(f"git exited with code {ran.returncode}: {os.fsdecode(ran.stderr[-4096:]).strip()!r}")
    return os.fsdecode(ran.stdout)


def records(output: str, end: str) -> list[str]:
    """Splits what git has ended with `end`."""
    return output.removesuffix(end).split(end) if output else []


def write_file(path: Path, data: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(os.fsencode(data))


def without_credentials(url: str) -> str | None:
    """With no user, password or query. None, if it has a form in which those cannot be told from the rest."""
    found = re.fullmatch(r"(?s)([^:]*://)?([^/]*@)?([^?#]*)(.*)", url)
    if not found or "@" in found[3] + found[4] or re.match("[^:]*::", url):  # the last is a helper's command line
        return None
    return (found[1] or "") + ("git@" if found[2] == "git@" else "") + found[3]


def _in_quotes(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", "\\n") + '"'


class _Setting(NamedTuple):
    #: The repository's, and not the user's or the system's.
    own: bool
    key: str
    value: str


class Config:
    """A repository's settings, the user's, the system's, and all that they include. Reading them runs nothing."""

    def __init__(self, git_folder: str | None = None) -> None:
        self._git_folder = git_folder
        self._settings = []
        fields = records(self._ask("--list", "--show-scope"), "\0")
        for scope, pair in zip(fields[::2], fields[1::2], strict=True):
            key, has_value, value = pair.partition("\n")
            self._settings.append(
                _Setting(scope not in ("system", "global", "command"), key, value if has_value else "true")
            )
        self._last = {setting.key: setting for setting in self._settings}

    def _ask(self, *arguments: str) -> str:
        """Git does not ask who owns a folder that is named."""
        return (
            run("/", "--git-dir", self._git_folder, "config", "-z", *arguments, as_user=True)
            if self._git_folder
            else ""
        )

    def get(self, key: str) -> str:
        return self._last[key].value if key in self._last else ""

    def is_on(self, key: str) -> bool:
        return self.get(key).lower() not in ("", "false", "no", "off", "0")

    def is_partial_clone(self) -> bool:
        return any(key.endswith(".promisor") or key == "extensions.partialclone" for key in self._last)

    def file(self, key: str, usual: str, work_tree: str) -> tuple[bytes, bool]:
        """The file that `key` names, and whether it may be sent: a repository could name a private key."""
        home = os.environ.get("XDG_CONFIG_HOME") or os.environ.get("HOME", "") + "/.config"
        path = self.get(key) if key in self._last else f"{home}/git/{usual}"
        if key in self._last and path.startswith(("~", "%")):
            path = self._ask("--type=path", key).removesuffix("\0")
        real = Path(os.path.realpath(os.path.join(work_tree, path)))
        if not os.path.isfile(real):
            return b"", False
        own = key in self._last and self._last[key].own
        may_be_sent = not own or any(word in real.name for word in ("ignore", "exclude", "attributes"))
        return read_named_file(real), may_be_sent

    def format(self) -> str:
        """The lines of a configuration file for how objects are named."""
        if self.get("extensions.objectformat") == "sha256":
            return "[core]\n\trepositoryformatversion = 1\n[extensions]\n\tobjectformat = sha256\n"
        return "[core]\n\trepositoryformatversion = 0\n"

    def for_sandbox(self, remotes: bool) -> str:
        """Those for how files are compared and who commits, and with `remotes` for where branches are from."""
        text = ""
        for own, key, given in self._settings:
            section, _, rest = key.partition(".")
            subsection, has_subsection, name = rest.rpartition(".")
            kind = f"{section}.*.{name}" if has_subsection else key
            of_remotes = remotes and kind in _FOR_REMOTES and ":" not in subsection  # a remote's name can be a URL too
            allowed = kind in _FOR_FILES or (own and (of_remotes or kind in ("user.name", "user.email")))
            if allowed and (value := without_credentials(given) if kind in _URLS else given) is not None:
                title = f"{section} {_in_quotes(subsection)}" if has_subsection else section
                text += f"[{title}]\n\t{name} = {_in_quotes(value)}\n"
        return text
