"""Makes, resumes and deletes sessions."""

from __future__ import annotations

import uuid

from agents.sandbox import Manifest
from agents.sandbox.session import BaseSandboxClient, Dependencies, Instrumentation, SandboxSession, SandboxSessionState
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot

from .session import SandpoolSandboxSession
from .state import SandpoolSandboxClientOptions, SandpoolSandboxSessionState


class SandpoolSandboxClient(BaseSandboxClient[SandpoolSandboxClientOptions | None]):
    """A session acquires its sandbox when it starts, and releases it when it closes."""

    backend_id = "sandpool"
    supports_default_options = True

    def __init__(
        self, *, instrumentation: Instrumentation | None = None, dependencies: Dependencies | None = None
    ) -> None:
        self._instrumentation = instrumentation
        self._dependencies = dependencies

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: SandpoolSandboxClientOptions | None = None,
    ) -> SandboxSession:
        options, session_id = options or SandpoolSandboxClientOptions(), uuid.uuid4()
        state = SandpoolSandboxSessionState(
            session_id=session_id,
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            manifest=self._validate_manifest_for_create(manifest or Manifest()),
            options=options,
            exposed_ports=options.exposed_ports,
        )
        return await self.resume(state)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        if not isinstance(state, SandpoolSandboxSessionState):
            raise TypeError(f"this state is of the back end {state.type!r}; resume it with that back end's client")
        state.assert_path_grants_rebound()
        return self._wrap_session(SandpoolSandboxSession(state), instrumentation=self._instrumentation)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        """Its snapshot stays, as the runner deletes every session that it may later resume."""
        await session.shutdown()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, SandpoolSandboxSessionState)
