"""A sandbox client for OpenAI's Agents SDK."""

from .client import SandpoolSandboxClient
from .session import SandpoolSandboxSession
from .snapshot import CheckpointSnapshot, CheckpointSnapshotSpec
from .state import SandpoolSandboxClientOptions, SandpoolSandboxSessionState

__all__ = [
    "CheckpointSnapshot",
    "CheckpointSnapshotSpec",
    "SandpoolSandboxClient",
    "SandpoolSandboxClientOptions",
    "SandpoolSandboxSession",
    "SandpoolSandboxSessionState",
]
