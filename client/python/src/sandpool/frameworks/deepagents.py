"""A sandbox back end for LangChain's Deep Agents, which builds its file tools on these commands and transfers."""

from __future__ import annotations

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from ..blocking import Sandbox
from ..errors import BadRequest, IoError, NoSpace, NotFound, PermissionDenied, SandpoolError, TooLarge
from ._notes import notes_on

_NAMES = {"ENOENT": "file_not_found", "EISDIR": "is_directory", "ENOTDIR": "invalid_path"}


def _error_of(error: SandpoolError) -> str:
    """What is wrong with one file goes to the model. What is wrong with the sandbox is raised."""
    if error.errno in _NAMES:
        return _NAMES[error.errno]
    if isinstance(error, PermissionDenied):
        return "permission_denied"
    if isinstance(error, BadRequest | IoError | NoSpace | TooLarge) or (isinstance(error, NotFound) and error.errno):
        return str(error)
    raise error


class SandpoolBackend(BaseSandbox):
    """It works in your sandbox, which you release. `timeout` is for commands that the model gives none."""

    def __init__(self, sandbox: Sandbox, *, timeout: float = 120) -> None:
        if not isinstance(sandbox, Sandbox):
            raise TypeError(f"give a blocking Sandbox, also to an async agent, and not a {type(sandbox).__name__}")
        self.sandbox = sandbox
        self._timeout = timeout

    @property
    def id(self) -> str:
        return self.sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """A `timeout` of 0 means none."""
        limit = self._timeout if timeout is None else timeout
        try:
            # One pipe keeps the two streams in order. The shell's complaint about its first line comes by the other.
            result = self.sandbox.run(f"exec 2>&1; {command}", timeout=limit or None)
        except (BadRequest, TooLarge) as error:  # an exception would end the agent's run
            return ExecuteResponse(f"[The command did not start: {error}]", 126)
        output = result.stdout + result.stderr + "".join(f"\n[{note}]" for note in notes_on(result, limit))
        return ExecuteResponse(output, result.exit_code, result.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, data) for path, data in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, data: bytes) -> FileUploadResponse:
        if not path.startswith("/"):
            return FileUploadResponse(path, error="invalid_path")
        try:
            self.sandbox.files.write(path, data)
        except SandpoolError as error:
            return FileUploadResponse(path, error=_error_of(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path, error="invalid_path")
        try:
            return FileDownloadResponse(path, self.sandbox.files.read(path))
        except SandpoolError as error:
            return FileDownloadResponse(path, error=_error_of(error))
