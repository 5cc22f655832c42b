"""Tools for commands, code and files. A model reads their docstrings."""

import base64
import binascii
import codecs
from typing import Annotated, Any, Literal

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import AfterValidator, Field

from ..options import Language
from . import replies
from .holdings import Holdings
from .registry import SandboxId, tool

LARGEST_IMAGE = 4 << 20


def _without_tilde(path: str) -> str:
    if path.partition("/")[0] == "~":
        raise ValueError("only a shell knows ~; write the path out, such as /root/notes.txt")
    return path


Path = Annotated[
    str,
    Field(description="A path in the sandbox. A relative one starts where commands do."),
    AfterValidator(_without_tilde),
]
Seconds = Annotated[float, Field(description="In seconds.", gt=0, le=3600)]


def add_work_tools(server: MCPServer[Any], held: Holdings) -> None:
    limit = held.settings.max_output

    @tool(server)
    async def run_command(
        sandbox: SandboxId,
        command: Annotated[str, Field(description="A line or a script for bash, or for sh if there is no bash.")],
        cwd: Annotated[str | None, Field(description="The folder to run it in.")] = None,
        timeout: Seconds = 120,
        session: Annotated[
            str | None, Field(description="Any name, such as main, for a shell that lasts from call to call.")
        ] = None,
    ) -> str:
        """Run a shell command in the sandbox, and get its exit code and output. Long output keeps its start and its
        end. It has no input. Calls with the same `session` share one shell, so `cd`, variables, functions and an
        activated virtual environment carry over, even after a timeout. Without it, each call has a new shell, and only
        files carry over. To leave a server running, end the command with `>log 2>&1 &`."""
        box = await held.use(sandbox)
        stream = (await box.session(session) if session else box).stream(command, cwd=cwd, timeout=timeout)
        return replies.of_command(*await replies.drain(stream, limit))

    @tool(server)
    async def run_code(
        sandbox: SandboxId,
        code: Annotated[str, Field(description="A cell. In Python, `!command` and `%pip install` work too.")],
        timeout: Seconds = 120,
        language: Annotated[Language | None, Field(description="By default python. javascript needs Node.js.")] = None,
        interpreter: Annotated[
            str | None, Field(description="Any name, for an interpreter whose variables are apart from the others'.")
        ] = None,
        reset: Annotated[
            bool, Field(description="Restart the interpreter first, which forgets its variables.")
        ] = False,
    ) -> list[str | Image]:
        """Run code in the sandbox as in a notebook's cell: variables and imports last from call to call. You get what
        it prints, the value of its last expression, any traceback, and matplotlib's charts as images. At the timeout it
        is interrupted, and the variables are kept."""
        stream = (await held.use(sandbox)).stream_code(
            code, timeout=timeout, language=language, interpreter=interpreter, reset=reset, results=True
        )
        return replies.of_code(*await replies.drain(stream, limit), limit)

    @tool(server, reads_only=True)
    async def read_file(
        sandbox: SandboxId,
        path: Path,
        offset: Annotated[int, Field(description="The byte to start from, to go on in a long file.", ge=0)] = 0,
    ) -> str | Image:
        """Read a text file in the sandbox, or look at a PNG or JPEG image. A long text comes in parts, and each says
        which offset is next."""
        files = (await held.use(sandbox)).files
        data = await files.read(path, offset=offset, length=limit + 1)
        if offset == 0 and replies.image_of(data):
            data = await files.read(path, length=LARGEST_IMAGE + 1)
            if len(data) > LARGEST_IMAGE or not (image := replies.image_of(data)):
                raise ToolError("that image is larger than 4 MiB; scale it down first")
            return image
        if b"\0" in data:
            raise ToolError("that file is not text; look into it with run_command, using `file` or `od`")
        if len(data) <= limit:
            return data.decode(errors="replace") or "[nothing: the file ends here]"
        text, used = codecs.utf_8_decode(data[:limit], "replace", False)
        return f"{text}\n[... more follows; read on with offset={offset + used} ...]"

    @tool(server)
    async def write_file(
        sandbox: SandboxId,
        path: Path,
        content: Annotated[str, Field(description="The whole file.")],
        encoding: Annotated[Literal["text", "base64"], Field(description="base64 is for binary files.")] = "text",
    ) -> str:
        """Create or replace a file in the sandbox, and any folders that it needs."""
        try:
            data = base64.b64decode("".join(content.split()), validate=True) if encoding == "base64" else content
        except binascii.Error as error:
            raise ToolError(f"the content is not base64 ({error}); for text, leave the encoding out") from None
        return f"Wrote {await (await held.use(sandbox)).files.write(path, data)} bytes."

    @tool(server, reads_only=True)
    async def list_files(sandbox: SandboxId, path: Path = ".") -> str:
        """List a folder in the sandbox, with each file's size in bytes. Folders end in a slash."""
        lines = [
            entry.name + {"dir": "/", "symlink": f" -> {entry.target}"}.get(entry.type, f"  {entry.size}")
            for entry in await (await held.use(sandbox)).files.list_dir(path, limit=100_000)
        ]
        return replies.clean(str(replies.Trimmed(limit, "\n".join(lines)))) or "The folder is empty."

    if held.settings.workspace:

        @tool(server, reads_only=True)
        async def show_changes(sandbox: SandboxId) -> str:
            """Get the changes in the sandbox's /workspace as a patch. The user's own folder never changes, so give them
            this patch when you are done."""
            exact = await (await held.use(sandbox)).diff()
            if (patch := exact.decode(errors="replace")).encode() != exact:
                patch = f"[not exact: some files are not UTF-8; read those with run_command and base64]\n{patch}"
            return str(replies.Trimmed(8 * limit, patch)) or "Nothing has changed."
