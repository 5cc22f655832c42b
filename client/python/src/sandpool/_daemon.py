"""Finds the daemon's socket, and has a daemon started if there is none."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys

from .errors import Unavailable

_SERVICE_SOCKET = "/run/sandpool/sandpool.sock"


def default_socket() -> str:
    """SANDPOOL_SOCKET, or else this user's daemon, or else the system service."""
    if path := os.environ.get("SANDPOOL_SOCKET"):
        return path
    own = _own_socket()
    return _SERVICE_SOCKET if not os.path.exists(own) and os.path.exists(_SERVICE_SOCKET) else own


def _own_socket() -> str:
    for variable in ("XDG_RUNTIME_DIR", "XDG_STATE_HOME"):
        if (folder := os.environ.get(variable, "")).startswith("/"):
            return f"{folder}/sandpool/sandpool.sock"
    return os.path.expanduser("~/.local/state/sandpool/sandpool.sock")


def may_start_daemon() -> bool:
    """For a client that was given no socket."""
    return not os.environ.get("SANDPOOL_SOCKET") and default_socket() == _own_socket()


def start_daemon() -> None:
    """Returns once one listens. sandpoold sees to it that clients who come together get the same one."""
    program = shutil.which("sandpoold", path=os.pathsep.join(filter(os.path.isabs, os.get_exec_path())))
    said = "no daemon is running, and there is no `sandpoold` on the PATH to start; add it, or set SANDPOOL_SOCKET"
    if program:
        ran = subprocess.run([program, "--on-demand"], stdin=subprocess.DEVNULL, capture_output=True)
        said = ran.stderr.decode(errors="replace")
        if ran.returncode == 0:
            return print(said, end="", file=sys.stderr)
    refusal = Unavailable(said.strip())
    refusal.may_have_started = False
    raise refusal
