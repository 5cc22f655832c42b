"""The exceptions that frameworks expect of a file system."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import SandpoolError


@contextmanager
def as_os_errors(path: str) -> Iterator[None]:
    """A system call that failed in the guest raises `FileNotFoundError`, `PermissionError` and so on."""
    try:
        yield
    except SandpoolError as error:
        if (number := getattr(errno, error.errno or "", None)) is None:
            raise
        raise OSError(number, os.strerror(number), path) from error
