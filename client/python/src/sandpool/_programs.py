"""The entry points of the programs whose dependencies are optional."""

from __future__ import annotations

import importlib
import sys


def _run(part: str) -> None:
    try:
        program = importlib.import_module(f"sandpool.{part}.main")
    except ModuleNotFoundError as error:
        sys.exit(f"sandpool-{part} needs the module {error.name!r}; install sandpool with its extra [{part}]")
    program.main()


def mcp() -> None:
    _run("mcp")


def gateway() -> None:
    _run("gateway")
