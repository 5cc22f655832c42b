"""The guides in docs/guides, followed as a reader would.

A guide's `sh` and `python` blocks run in order, from one shell. A `text` block is all that the block before it prints,
where `...` stands for any text. A `console` block needs root, systemd or apt, so it is not run.
"""

import os
import re
import shlex
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import BACKEND, BUILD, PROGRAMS, SOURCE, eventually

GUIDES = sorted((SOURCE / "docs/guides").glob("*.md"))
each_guide = pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)

# A configuration in a guide is for production, but must pass on whatever the tests run on.
FOR_THIS_HOST = {
    'backend = "auto"': f'backend = "{BACKEND}"',
    "require_isolation = [": 'require_isolation = ["emulated", ',
}

# The trap stops a daemon that a failed guide has left running.
PROLOGUE = "set -euo pipefail; trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT"


@dataclass
class Step:
    place: str
    language: str
    code: str
    shown: str | None = None


def steps_of(guide):
    text, steps = guide.read_text(), []
    for block in re.finditer(r"^```(.*?)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
        language, body = block.groups()
        line = text.count("\n", 0, block.start()) + 1
        place = f"{guide.name}:{line}"
        if language == "text":
            assert steps and steps[-1].language != "console" and steps[-1].shown is None, f"{place} is nothing's output"
            steps[-1].shown = body
        else:
            assert language in ("sh", "python", "console"), f"{place} would go untested"
            steps.append(Step(place, language, body))
    return steps


def matches(shown, printed):
    """A line that is only `...` may also stand for no line."""
    return re.fullmatch(".*".join(map(re.escape, re.split(r"^\.\.\.\n|\.\.\.", shown, flags=re.M))), printed, re.S)


def environment(folder, socket):
    """All that a reader has of their own is in `folder`, except the cache."""
    files = {
        "config/sandpool/sandpool.toml": f'backend = "{BACKEND}"\nnetwork = {{ceiling = []}}\n',
        "gitconfig": "[user]\nname = Reader\nemail = reader@example.com\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | {
        "PATH": f"{BUILD / 'bin'}:{PROGRAMS}:{os.environ['PATH']}",
        "SANDPOOL_SOCKET": str(socket),
        "XDG_CONFIG_HOME": str(folder / "config"),
        "XDG_STATE_HOME": str(folder / "state"),
        "GIT_CONFIG_GLOBAL": str(folder / "gitconfig"),
        "GIT_CONFIG_NOSYSTEM": "1",
    }


def follow(steps, folder, socket):
    """Runs the steps until one fails. Gives the output of each that began, and the shell's exit code."""
    script = [PROLOGUE]
    for step in steps:
        code = step.code
        for old, new in FOR_THIS_HOST.items():
            code = code.replace(old, new)
        (folder / step.place).write_text(code)
        file = shlex.quote(str(folder / step.place))
        script.append(f"{'source' if step.language == 'sh' else 'python3'} {file} >{file}.out 2>&1")
    (work := folder / "work").mkdir()
    command, env = ["bash", "-c", "\n".join(script)], environment(folder, socket)
    with subprocess.Popen(command, cwd=work, env=env, stdin=subprocess.DEVNULL, start_new_session=True) as shell:
        try:
            shell.wait(240)
        except subprocess.TimeoutExpired:
            pass  # It is reported as a failure of the step that hangs.
        finally:
            if shell.poll() is None:
                os.killpg(shell.pid, signal.SIGTERM)
    outputs = [folder / f"{step.place}.out" for step in steps]
    return [output.read_text() for output in outputs if output.exists()], shell.returncode


@each_guide
def test_it_runs_and_prints_what_it_shows(guide, daemon, client):
    steps = [step for step in steps_of(guide) if step.language != "console"]
    starts_daemon = any(re.search(r"^sandpoold .*&$", step.code, re.MULTILINE) for step in steps)
    # pytest's own folders can be too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="sandpool") as name:
        own_socket = Path(name, "socket")
        outputs, code = follow(steps, Path(name), own_socket if starts_daemon else daemon.socket)
        for number, (step, printed) in enumerate(zip(steps, outputs, strict=False), 1):
            if code != 0 and number == len(outputs):
                pytest.fail(f"{step.place} ended with {code}:\n{step.code}\nIt printed:\n{printed}", pytrace=False)
            if step.shown is not None and not matches(step.shown, printed):
                pytest.fail(f"{step.place} shows:\n{step.shown}\nIt printed:\n{printed}", pytrace=False)
        assert code == 0 and len(outputs) == len(steps) > 0

    assert not client.sandboxes() and not client.checkpoints(), "the guide does not clean up"
    eventually(lambda: [pool["template"] for pool in client.stats()["pools"]] == ["default"], 30)


@each_guide
def test_commands_that_cannot_run_have_real_options(guide):
    for step in (step for step in steps_of(guide) if step.language == "console"):
        for line in step.code.splitlines():
            program, *words = shlex.split(re.sub(r"^\$ (sudo (-u \w+ )?)?", "", line))
            if program in ("sandpool", "sandpoold"):
                subcommand = words[:1] if program == "sandpool" else []
                usage = subprocess.check_output([BUILD / "bin" / program, *subcommand, "--help"], text=True)
                assert " ".join(["Usage:", program, *subcommand]) in usage, f"{step.place}: {line}"
                options = {word for word in words if re.fullmatch(r"--[\w-]+", word)}
                assert options <= set(re.findall(r"--[\w-]+", usage)), f"{step.place}: {line}"
