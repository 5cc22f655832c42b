"""Inspect's sandbox type "sandpool". Inspect finds it through this package's entry point."""

from .config import SandpoolConfig
from .environment import SandpoolEnvironment

__all__ = ["SandpoolConfig", "SandpoolEnvironment"]
