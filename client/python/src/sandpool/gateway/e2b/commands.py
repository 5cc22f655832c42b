"""The commands with which a build or a file call changes a sandbox. Users' words are only ever their arguments."""

from __future__ import annotations

_FUNCTIONS = """
owner() { case $1 in *:*) echo "$1" ;; *) echo "$1:$(id -g "$1" 2>/dev/null || echo 0)" ;; esac; }
"""
_ADD_USER = """
if ! id -u "$1" >/dev/null 2>&1 && ! useradd -m -s /bin/bash "$1" 2>/dev/null; then
  id=1000
  while grep -qs "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
  echo "$1:x:$id:$id::/home/$1:/bin/bash" >>/etc/passwd
  echo "$1:x:$id:" >>/etc/group
  mkdir -p "/home/$1"
  chown "$id:$id" "/home/$1"
fi
if [ -n "$2" ]; then
  mkdir -p /etc/sudoers.d
  echo "$1 ALL=(ALL:ALL) NOPASSWD: ALL" >"/etc/sudoers.d/e2b-$1"
fi
"""
_KEEP_PATH = """
mkdir -p /etc/profile.d
export -p | grep '^export PATH=' >/etc/profile.d/00-e2b-path.sh
"""
_MAKE_FOLDER = """
top=$1
while [ ! -e "$(dirname "$top")" ]; do top=$(dirname "$top"); done
[ -d "$1" ] || { mkdir -p "$1"; chown -R "$(owner "$2")" "$top"; }
"""
_COPY = """
merge() {
  for inner in "$1"/* "$1"/.[!.]* "$1"/..?*; do
    if [ -d "$inner" ] && [ ! -L "$inner" ] && [ -d "$2/${inner##*/}" ]; then (merge "$inner" "$2/${inner##*/}"); fi
  done
  find "$1" -mindepth 1 -maxdepth 1 -exec sh -c 'mv -f "$@" "$0"' "$2/" {} +
  rmdir "$1"
}
unpacked=$(mktemp -d /.e2b-XXXXXX)
mkdir "$unpacked/files"
tar "-x$5f" - -C "$unpacked/files"
source=$unpacked/files${1:+/$1}
chown -hR "$(owner "$3")" "$source"
if [ -n "$4" ] && [ ! -L "$source" ]; then chmod -R "$4" "$source"; fi
if [ -d "$source" ] && [ ! -L "$source" ]; then
  [ -d "$2" ] || { mkdir -p "$2"; chown "$(owner "$3")" "$2"; }
  merge "$source" "$2"
else
  mkdir -p "$(dirname "$2.")"
  mv -f "$source" "$2"
fi
rm -rf "$unpacked"
"""


def _script(text: str, *arguments: str) -> list[str]:
    return ["/bin/sh", "-ec", _FUNCTIONS + text, "sh", *arguments]


def in_login_shell(command: str) -> list[str]:
    return ["/bin/sh", "-c", 'exec "$(command -v bash || echo sh)" -l -c "$1"', "sh", command]


def add_user(name: str, *, with_sudo: bool) -> list[str]:
    """Unless there is one of that name."""
    return _script(_ADD_USER, name, "yes" * with_sudo)


def keep_path() -> list[str]:
    """E2B's SDK runs commands in a login shell, whose /etc/profile would replace the template's PATH."""
    return _script(_KEEP_PATH)


def give(path: str, user: str) -> list[str]:
    """With all that it holds."""
    return _script('chown -hR "$(owner "$2")" "$1"', path, user)


def make_folder(path: str, user: str) -> list[str]:
    return _script(_MAKE_FOLDER, path, user)


def copy(source: str, target: str, user: str, mode: str, *, is_packed: bool) -> list[str]:
    """From the archive on its stdin. Folders that exist keep their owners and modes."""
    return _script(_COPY, "" if source == "." else source, target, user, mode, "z" * is_packed)
