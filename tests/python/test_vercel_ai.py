"""The TypeScript SDK's tools for Vercel's AI SDK."""

import re

import pytest

from harness import SOURCE
from typescript import PACKAGE


@pytest.fixture(scope="module")
def project(typescript):
    """npm installs no optional peer, so it gets those that the package is developed with."""
    for name in ("ai", "zod"):
        (typescript.folder / "node_modules" / name).symlink_to(PACKAGE / "node_modules" / name)
    typescript.compile("scripted-model", (PACKAGE / "test/scripted-model.ts").read_text())
    return typescript


def test_the_tools(project, daemon):
    project.run_tests("ai", SANDPOOL_SOCKET=daemon.socket)


def test_the_manuals_agent_is_strictly_typed_and_runs(project, daemon):
    (example,) = re.findall(r"```ts\n(.*?)```", (SOURCE / "docs/frameworks.md").read_text(), re.DOTALL)
    model = """import { scripted } from "./scripted-model.js";
        const model = scripted(
            ["writeFile", { path: "a.py", text: "print(6 * 7)" }], ["runCommand", { command: "python3 a.py" }]);
    """
    file = project.compile("agent", model + example, "--strict", "--skipLibCheck")
    assert '"stdout":"42\\n"' in project.check_output("node", file, SANDPOOL_SOCKET=daemon.socket)
