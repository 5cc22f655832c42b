"""Tools to start, save, copy and end sandboxes. A model reads their docstrings."""

from typing import Annotated, Any

from mcp.server.mcpserver import MCPServer
from pydantic import Field

from .holdings import Holdings
from .registry import SandboxId, tool

CheckpointId = Annotated[str, Field(description="The id that checkpoint gave, such as cp-1a2b…")]


def add_sandbox_tools(server: MCPServer[Any], held: Holdings) -> None:
    @tool(server)
    async def start_sandbox(
        template: Annotated[
            str | None, Field(description="Leave it out for a general Linux machine. list_sandboxes names the others.")
        ] = None,
        checkpoint: Annotated[str | None, Field(description="Start from this checkpoint, not a template.")] = None,
    ) -> str:
        """Start a clean, isolated Linux machine, and get the id that all other tools need. Files, processes and Python
        variables last from call to call, so start one and keep using it."""
        info = await (await held.start(template, checkpoint)).info()
        return (
            f"sandbox: {info.id}\ntemplate: {info.template}\nuser: {info.user}\n"
            f"folder: {info.cwd or 'the home of that user'}\n"
            f"network: {', '.join(info.network) or 'none, so nothing can be downloaded or installed'}"
        )

    @tool(server, reads_only=True)
    async def list_sandboxes() -> str:
        """List your sandboxes, your checkpoints, and the templates that start_sandbox can use."""
        await held.forget_ended()
        templates = [pool["template"] for pool in (await held.client.stats())["pools"]]
        saved = [f"{one.id} of {one.sandbox} {note}".strip() for one, note in held.checkpoints.values()]
        sections = {"sandboxes": list(held.boxes), "checkpoints": saved, "templates": templates}
        return "\n".join(f"{name}:\n  " + "\n  ".join(lines or ["none"]) for name, lines in sections.items())

    @tool(server)
    async def checkpoint(
        sandbox: SandboxId,
        note: Annotated[str, Field(description="What this state is, for list_sandboxes.", max_length=200)] = "",
    ) -> str:
        """Save the sandbox's files, memory and running processes, so that restore can bring them back. It is quick, and
        the sandbox runs on. Take one before anything that is risky or slow to redo."""
        return f"checkpoint: {await held.save(await held.use(sandbox), note)}"

    @tool(server)
    async def restore(sandbox: SandboxId, checkpoint: CheckpointId) -> str:
        """Roll the sandbox back to a checkpoint, under the same id. Everything in it since then is lost: files,
        processes and Python variables. The checkpoint can be used again."""
        await (await held.use(sandbox)).restore(held.checkpoint(checkpoint))
        return f"{sandbox} is as it was at {checkpoint}."

    @tool(server)
    async def delete_checkpoint(checkpoint: CheckpointId) -> str:
        """Delete a checkpoint that you no longer need. Sandboxes are not affected."""
        await held.client.delete_checkpoint(held.checkpoint(checkpoint))
        held.checkpoints.pop(checkpoint, None)
        return f"{checkpoint} is deleted."

    @tool(server)
    async def fork(
        sandbox: SandboxId, count: Annotated[int, Field(description="How many copies.", ge=1, le=256)] = 1
    ) -> str:
        """Make independent running copies of the sandbox as it is now, to try several approaches side by side. Each
        gets an id of its own, and the original goes on unchanged."""
        return "\n".join(f"sandbox: {copy}" for copy in await held.fork(await held.use(sandbox), count))

    @tool(server)
    async def destroy_sandbox(sandbox: SandboxId) -> str:
        """End the sandbox and delete all that is in it. Read what you need first. Its checkpoints remain."""
        await (await held.use(sandbox)).release()
        held.boxes.pop(sandbox, None)
        return f"{sandbox} is destroyed."
