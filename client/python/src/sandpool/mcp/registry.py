"""Registers a function as a tool whose failures the model can read."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from .. import CommandFailed, SandpoolError

Tool = Callable[..., Awaitable[Any]]
SandboxId = Annotated[str, Field(description="The id that start_sandbox or fork gave, such as sb-1a2b…")]


class StrictServer(MCPServer[Any]):
    """A model that has made an argument up must not believe that it took effect."""

    async def call_tool(self, name: str, arguments: dict[str, Any], context: Any = None) -> Any:
        for one in await self.list_tools():
            known = one.input_schema.get("properties", {})
            if one.name == name and (unknown := arguments.keys() - known):
                raise ToolError(f"{name} has no argument {min(unknown)!r}; it takes: {', '.join(known) or 'none'}")
        return await super().call_tool(name, arguments, context)


def tool(server: MCPServer[Any], *, reads_only: bool = False) -> Callable[[Tool], None]:
    def register(function: Tool) -> None:
        @functools.wraps(function)
        async def guarded(**arguments: object) -> object:
            try:
                return await function(**arguments)
            except (SandpoolError, CommandFailed, ValueError, OSError) as error:
                raise ToolError(str(error)) from None

        server.add_tool(
            guarded,
            description=" ".join((inspect.getdoc(function) or "").split()),
            annotations=ToolAnnotations(read_only_hint=reads_only),
            structured_output=False,
        )

    return register
