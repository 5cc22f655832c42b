"""One state of a folder, and the archive that takes a daemon or a sandbox there from an earlier state."""

from __future__ import annotations

import hashlib
import os
import posixpath
import stat
import time
from collections.abc import Iterator
from itertools import accumulate, chain, groupby
from pathlib import Path

from ._folders import Found, archive, found_in, open_folder, open_path, walk_path
from ._git import write_file
from ._selection import Selection

#: What a client has sent of a folder. Each path has a stamp, which is empty if it is to be sent again anyway. A key
#: that starts with a slash is no path. docs/protocol.md has the format.
Listing = dict[str, str]

CHOICE_KEY = "/choice/"
_LISTING_PATH = ".git/sandpool-files"
_LISTING_VERSION = "sandpool files 1\n"
_GONE = os.stat_result((stat.S_IFCHR, *[0] * 9))
_PLAIN_FOLDER = os.stat_result((stat.S_IFDIR | 0o755, *[0] * 9))


def parse_listing(encoded: bytes) -> Listing:
    """It is empty for a later format. The text may come from a guest."""
    text = os.fsdecode(encoded)
    fields = text.removeprefix(_LISTING_VERSION).split("\0") if text.startswith(_LISTING_VERSION) else []
    return dict(zip(fields[::2], fields[1::2], strict=False))


def revisions_of(listing: Listing) -> int:
    """How many versions in a row have been made of their changes."""
    count = listing.get("/revisions", "")
    return int(count) if count.isdecimal() and len(count) < 10 else 0


def _encoded(listing: Listing) -> bytes:
    return os.fsencode("\0".join([*chain.from_iterable(listing.items()), ""]))


def _stamp_of(status: os.stat_result) -> str:
    """A folder's own times are left out, as files that are not sent change them too."""
    if stat.S_ISDIR(status.st_mode):
        return str(status.st_mode)
    return f"{status.st_mode} {status.st_ino} {status.st_size} {status.st_mtime_ns // 10**9} {status.st_ctime_ns}"


class Survey:
    """Looks at each file that is to be sent, and reads none."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        own = os.stat(selection.root)
        self.folder_id = f"{own.st_dev}-{own.st_ino}"
        self.choices: Listing = {CHOICE_KEY + one: "" for one in sorted(selection.choices)}
        self.statuses: dict[str, os.stat_result] = {}
        statuses = self.statuses
        for _, _, path, status in selection.walk():
            if path.rpartition("/")[0] not in statuses:  # an ignored folder is not sent itself, even if a file in it is
                for folder in accumulate(path.split("/")[:-1], posixpath.join):
                    statuses.setdefault(folder, _PLAIN_FOLDER)
            statuses[path] = status
        self.stamps: Listing = {path: _stamp_of(status) for path, status in statuses.items()}
        #: Names this state.
        self.version = hashlib.sha256(_encoded(self.choices | self.stamps) + selection.state()).hexdigest()[:32]
        newest = max((one.st_ctime_ns for one in statuses.values() if not stat.S_ISDIR(one.st_mode)), default=0)
        #: From then on, a write changes the version. Before, it might get the same time as the last one.
        self.settled = min(newest / 1e9, time.time()) + (0.02 if newest % 10**9 else 2)


class FolderChanged(Exception):
    pass


class Shipment:
    """With an empty `earlier`, it has everything. Making one runs git, which can take a while."""

    def __init__(self, survey: Survey, earlier: Listing, *, keeps_old_objects: bool = False) -> None:
        self._survey, self._earlier = survey, earlier
        #: What is sent besides the folder's own files: each folder here, and its path in the workspace.
        self._made: list[tuple[Path, str]] = []
        #: The entries of the listing for all but the folder's own files.
        self._others = {".git": "", "/revisions": str(revisions_of(earlier) + 1 if earlier else 0)}
        self._others |= {"/folder": survey.folder_id} | survey.choices
        for path, repository, history in survey.selection.make_git_folders(earlier, keeps_old_objects):
            git_folder = path if repository.bare else path + ".git/"
            self._made.append((repository.scratch / "out", git_folder))
            self._others["/history/" + path] = history.summary
            if not path:
                self._others["/prefix"] = repository.prefix
            if not repository.bare:
                self._others[path + ".git"] = ""
            if history.needs_earlier_packs:
                self._others |= {name: "" for name in earlier if name.startswith(git_folder + "objects/pack/pack-")}
        self._made.append((survey.selection.make_notes(), ".git/"))
        self._others |= {found.path: "" for made in self._made for found in walk_path(*made)}
        self._unsettled: Listing = {}

    def listing(self) -> bytes:
        """As it is if no file has changed since the survey."""
        entries = {"/version": self._survey.version} | self._others | self._survey.stamps | self._unsettled
        return _LISTING_VERSION.encode() + _encoded(entries)

    def archive(self, *, exact: bool) -> Iterator[bytes]:
        """A file that has changed since the survey is sent as it is now. If `exact`, it raises `FolderChanged`."""
        made = chain.from_iterable(walk_path(*one) for one in self._made)
        return archive(chain(self._gone(), self._changed(exact), made, self._listing_file()))

    def _gone(self) -> Iterator[Found]:
        paths = self._earlier.keys() - self._survey.stamps.keys() - self._others.keys() - {_LISTING_PATH}
        return (Found(None, "", path, _GONE) for path in sorted(paths, reverse=True) if not path.startswith("/"))

    def _changed(self, exact: bool) -> Iterator[Found]:
        time.sleep(max(self._survey.settled - time.time(), 0))
        stamps = self._survey.stamps
        changed = [path for path, stamp in stamps.items() if self._earlier.get(path) != stamp]
        with open_path(self._survey.selection.root) as root:
            for parent, paths in groupby(changed, os.path.dirname):
                with open_folder(root, parent or ".") as folder:
                    for path in paths:
                        found: Found | None = Found(None, "", path, self._survey.statuses[path])
                        if (kind := stat.S_IFMT(self._survey.statuses[path].st_mode)) != stat.S_IFDIR:
                            found = None if folder is None else found_in(folder, os.path.basename(path), path)
                        if found and stat.S_IFMT(found.status.st_mode) == kind:
                            yield found
                        if not found or _stamp_of(found.status) != stamps[path]:
                            if exact:
                                raise FolderChanged
                            self._unsettled[path] = ""

    def _listing_file(self) -> Iterator[Found]:
        file = self._survey.selection.scratch / "listing"
        write_file(file, self.listing())
        yield Found(None, str(file), _LISTING_PATH, file.stat())
