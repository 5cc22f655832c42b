import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import BUILD


def test_the_javascript_sdks(gateway, tmp_path):
    if not shutil.which("node") or not (BUILD / "javascript/node_modules/@e2b/code-interpreter").is_dir():
        pytest.skip("it needs Node.js, and then scripts/install-python")
    version = subprocess.check_output(["node", "-p", "process.versions.node"], text=True)
    if tuple(map(int, version.split(".")[:2])) < (22, 19):
        pytest.skip("E2B's SDK needs Node.js 22.19 or later")
    (tmp_path / "note").write_text("noted")
    ran = subprocess.run(
        ["node", "--input-type=module"],
        input=Path(__file__).with_name("e2b_client.mjs").read_text(),
        cwd=BUILD / "javascript",
        env=os.environ | gateway.for_e2b() | {"FILES": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (ran.returncode, ran.stdout) == (0, "passed\n"), ran.stderr
