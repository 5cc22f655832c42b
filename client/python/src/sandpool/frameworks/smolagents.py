"""An executor for smolagents' `CodeAgent`, on a sandbox's Python interpreter."""

from __future__ import annotations

import base64
import io
import json
import re
from collections.abc import Sequence
from typing import Any, Unpack, cast

import PIL.Image
from smolagents.default_tools import FinalAnswerTool
from smolagents.local_python_executor import CodeOutput, InterpreterError
from smolagents.monitoring import AgentLogger, LogLevel
from smolagents.remote_executors import RemotePythonExecutor
from smolagents.tools import Tool, get_tools_definition_code

from ..blocking import Client, Sandbox
from ..options import Terms
from ..results import CodeResult

_SETUP_TIMEOUT = 600
#: smolagents lifts the optional imports in its wrapper of `final_answer` out of their `try` blocks.
_WRAPPERS_IMPORTS = re.compile(r"^import (numpy|PIL)[\w. ]*$", re.MULTILINE)
_IF_PRESENT = r"try: \g<0>\nexcept ImportError: pass"
_DTYPE = re.compile(r"bool|object|(u?int|float|complex)\d+|(datetime|timedelta)64\[\w+\]|<U(?P<width>[1-9]\d*)")
_MOST_TEXT_IN_ARRAYS = 256 << 20
#: Prints those of its arguments that are neither a module nor an installed package.
_FIND_MISSING = """
import importlib.metadata, importlib.util, json, sys
def present(name):
    module = name[:-2] if name.endswith(".*") else name
    try:
        if all(part.isidentifier() for part in module.split(".")) and importlib.util.find_spec(module):
            return True
    except ImportError:
        pass
    try:
        return bool(importlib.metadata.version(name))
    except importlib.metadata.PackageNotFoundError:
        return False
print(json.dumps([name for name in sys.argv[1:] if not present(name)]))
"""


def _value_of(result: CodeResult) -> object:
    shown = next((one for one in result.results if one.is_value), None)
    if shown and (picture := shown.png or shown.jpeg):
        return PIL.Image.open(io.BytesIO(picture), formats=["PNG", "JPEG"])
    return result.value


def _check_answer(encoded: str) -> None:
    """Code can write any JSON, which smolagents would pass to any of Pillow's decoders, and to NumPy at any size."""
    room = _MOST_TEXT_IN_ARRAYS

    def check(item: dict[str, Any]) -> dict[str, Any]:
        nonlocal room
        if item.get("__type__") == "PIL.Image":
            PIL.Image.open(io.BytesIO(base64.b64decode(item["data"])), formats=["PNG"])
        elif item.get("__type__") == "ndarray":
            if not (dtype := _DTYPE.fullmatch(item["dtype"])):
                raise ValueError(f"an array cannot have the dtype {item['dtype']!r}")
            room -= 4 * int(dtype["width"] or 0) * (json.dumps(item["data"]).count(",") + 1)
            if room < 0:
                raise ValueError("its arrays of text would take more than 256 MiB")
        return item

    if encoded.startswith("safe:"):
        json.loads(encoded.removeprefix("safe:"), object_hook=check)


class SandpoolExecutor(RemotePythonExecutor):
    """It acquires a sandbox as `Sandbox` does. The agent's `with` block, or `cleanup`, releases it.

    `packages` are installed with pip unless the sandbox has them. `timeout` is for each step's code.
    """

    def __init__(
        self,
        template: str | None = None,
        *,
        packages: Sequence[str] = (),
        timeout: float | None = 120,
        logger: AgentLogger | None = None,
        client: Client | None = None,
        **terms: Unpack[Terms],
    ) -> None:
        if isinstance(packages, str):
            raise TypeError("packages is one string; give a list of them")
        # Never pickle: to unpickle a sandbox's answer would run its code on this host.
        super().__init__(list(packages), logger or AgentLogger(LogLevel.ERROR), allow_pickle=False)
        self._timeout = timeout
        self._tool_definitions = ""
        self.sandbox = Sandbox(template, client=client, **terms)
        try:
            self.installed_packages = self.install_packages(list(packages))
        except BaseException:
            self.cleanup()
            raise

    def install_packages(self, additional_imports: list[str]) -> list[str]:
        """What the image has needs no network. Nor does the standard library, which pip would look for in vain."""
        if not additional_imports:
            return []
        found = self.sandbox.run(["python3", "-c", _FIND_MISSING, *additional_imports], timeout=_SETUP_TIMEOUT)
        if missing := json.loads(found.check().stdout):
            pip = ["python3", "-m", "pip", "install", "--retries", "1", "--", *missing]
            self.sandbox.run(pip, timeout=_SETUP_TIMEOUT).check()
        return additional_imports

    def send_tools(self, tools: dict[str, Tool]) -> None:
        if agents := [name for name, tool in tools.items() if not isinstance(tool, Tool)]:
            raise TypeError(f"code in a sandbox cannot call the managed agent {agents[0]!r}; give the agent only tools")
        # The base class would wrap `final_answer` again at each run, and install the numpy and pillow that the wrapper
        # can do without. That would fail in a sandbox with no network.
        unwrapped = {name: tool for name, tool in tools.items() if not hasattr(tool, "_forward")}
        needed = {name for tool in unwrapped.values() for name in tool.to_dict()["requirements"]} - {"smolagents"}
        packages = {"pillow" if name == "PIL" else name for name in needed} - set(self.installed_packages)
        self.installed_packages += self.install_packages(sorted(packages))
        if final_answer := unwrapped.get("final_answer"):
            self._patch_final_answer_with_exception(cast(FinalAnswerTool, final_answer))
        self._tool_definitions = _WRAPPERS_IMPORTS.sub(_IF_PRESENT, get_tools_definition_code(tools))
        self.run_code_raise_errors(self._tool_definitions)

    def __call__(self, code_action: str) -> CodeOutput:
        return self._run(code_action, self._timeout)

    def run_code_raise_errors(self, code: str) -> CodeOutput:
        """smolagents sets variables up through this, which the model's timeout is not meant for."""
        return self._run(code, _SETUP_TIMEOUT)

    def _run(self, code: str, timeout: float | None) -> CodeOutput:
        result = self.sandbox.run_code(code, timeout=timeout)
        logs = result.stdout + result.stderr + "\n[Some output was dropped.]" * result.truncated
        if not (raised := result.exception):
            return CodeOutput(output=_value_of(result), logs=logs, is_final_answer=False)
        if raised.name == self.FINAL_ANSWER_EXCEPTION:
            return CodeOutput(output=self._answer_of(raised.message), logs=logs, is_final_answer=True)
        lines = [logs, raised.traceback or f"{raised.name}: {raised.message}"]
        if result.timed_out:
            lines.append(f"The code was interrupted at its timeout of {timeout:g} seconds.")
        if result.network_refused:
            lines.append(f"The sandbox is not allowed to reach {', '.join(result.network_refused)}.")
        if result.state_lost:
            lines.append("The interpreter has restarted, and all variables are lost.")
            self.sandbox.run_code(self._tool_definitions, timeout=_SETUP_TIMEOUT)
        raise InterpreterError("\n".join(filter(None, lines)))

    def _answer_of(self, encoded: str) -> object:
        try:
            _check_answer(encoded)
            return self._deserialize_final_answer(encoded)
        except json.JSONDecodeError as error:  # the daemon leaves out the middle of a long message
            raise InterpreterError("The final answer is too long. It can have up to 5 MiB as JSON.") from error
        except Exception as error:
            raise InterpreterError(f"The final answer cannot be read: {error!r}") from error

    def cleanup(self) -> None:
        self.sandbox.release()
