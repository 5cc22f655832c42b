"""Tools for a sandbox's screen, mouse and keyboard. A model reads their docstrings."""

from typing import Annotated, Any, Literal

from mcp.server.mcpserver import Image, MCPServer
from pydantic import Field

from .holdings import Holdings
from .registry import SandboxId, tool

X = Annotated[int, Field(description="Pixels from the left of the screenshot.")]
Y = Annotated[int, Field(description="Pixels from the top of the screenshot.")]

_DONE = "Done. Take a screenshot to see the effect."


def add_desktop_tools(server: MCPServer[Any], held: Holdings) -> None:
    @tool(server, reads_only=True)
    async def screenshot(sandbox: SandboxId) -> Image:
        """See the screen of a sandbox from the `desktop` template, which has a browser open. Programs may take some
        seconds to react, so look again if nothing has changed yet."""
        return Image(data=await (await held.use(sandbox)).desktop.screenshot(), format="png")

    @tool(server)
    async def click(
        sandbox: SandboxId,
        x: X,
        y: Y,
        button: Annotated[Literal["left", "middle", "right"], Field(description="Of the mouse.")] = "left",
        count: Annotated[int, Field(description="2 is a double click.", ge=1, le=3)] = 1,
    ) -> str:
        """Move the mouse to a point of a desktop's screen, and click."""
        await (await held.use(sandbox)).desktop.click(x, y, button=button, count=count)
        return _DONE

    @tool(server)
    async def type_text(sandbox: SandboxId, text: Annotated[str, Field(description="A newline presses Enter.")]) -> str:
        """Type text on a desktop, into whatever has the focus. Click on a field first."""
        await (await held.use(sandbox)).desktop.type(text)
        return _DONE

    @tool(server)
    async def press_key(
        sandbox: SandboxId,
        keys: Annotated[str, Field(description="Such as Enter, Tab, Escape, PageDown, F5, ctrl+l or ctrl+shift+t.")],
    ) -> str:
        """Press one key on a desktop, or several together. In the browser, ctrl+l goes to the address bar."""
        await (await held.use(sandbox)).desktop.key(keys)
        return _DONE

    @tool(server)
    async def scroll(
        sandbox: SandboxId,
        x: X,
        y: Y,
        down: Annotated[int, Field(description="Notches of the wheel. Negative ones scroll up.")] = 0,
        right: Annotated[int, Field(description="Likewise. Negative ones scroll left.")] = 0,
    ) -> str:
        """Turn the mouse wheel over a point of a desktop's screen."""
        await (await held.use(sandbox)).desktop.scroll(x, y, down=down, right=right)
        return _DONE
