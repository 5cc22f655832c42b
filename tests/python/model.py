"""Uses `sandpool-mcp` as a model's host does: through the official client, on stdio."""

import contextlib
import os
import re

from mcp import Client, StdioServerParameters

from harness import PROGRAMS


class Model:
    def __init__(self, client):
        self.client = client

    async def content(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content
        return result.content

    async def text(self, tool, **arguments):
        return (await self.content(tool, **arguments))[0].text

    async def id(self, tool, **arguments):
        return re.search(r"(sb|cp)-\w+", await self.text(tool, **arguments))[0]

    async def error(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error, result.content
        return result.content[0].text


@contextlib.asynccontextmanager
async def model_of(socket, *options):
    command = str(PROGRAMS / "sandpool-mcp")
    server = StdioServerParameters(command=command, args=["--socket", socket, *options], env=dict(os.environ))
    async with Client(server) as client:
        yield Model(client)
