"""Inspect's own checks of a provider, and whole evaluations with a scripted model."""

import asyncio
import re
import subprocess

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import (
    OutputLimitExceededError,
    SandboxEnvironmentSpec,
    SandboxUnavailableError,
    sandbox,
)
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from harness import PROGRAMS
from manual import example, run_example
from sandpool import Sandbox, SandpoolError
from sandpool.frameworks.inspect import SandpoolConfig, SandpoolEnvironment
from sandpool.frameworks.inspect.environment import resolve

pytestmark = pytest.mark.usefixtures("daemon")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INSPECT_DISPLAY", "none")


@pytest.fixture(scope="module")
async def sandbox_env(daemon):
    """Three of the checks expect a file's mode to stop the default user, so that is not root."""
    config = SandpoolConfig(user="user", cwd="/home/user")
    environments = await SandpoolEnvironment.sample_init("checks", config, {})
    yield environments["default"]
    await SandpoolEnvironment.sample_cleanup("checks", config, environments, False)


def scripted(*turns):
    """Each turn is an answer, or a tool's name and arguments. Without a usage, Inspect would download a tokenizer."""
    outputs = [
        ModelOutput.from_content("mockllm", turn) if isinstance(turn, str) else ModelOutput.for_tool_call("m", *turn)
        for turn in turns
    ]
    for output in outputs:
        output.usage = ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)
    return get_model("mockllm/model", custom_outputs=outputs, memoize=False)


def evaluate(config, script, samples=1, **options):
    @solver
    def run_script():
        async def solve(state, generate):
            result = await sandbox().exec(["sh", "-c", script])
            state.metadata["printed"] = result.stdout + result.stderr
            return state

        return solve

    spec = SandboxEnvironmentSpec("sandpool", config)
    task = Task(dataset=[Sample("go") for _ in range(samples)], solver=run_script(), sandbox=spec)
    return eval(task, model=scripted(), **options)[0]


def printed(log):
    assert log.status == "success", log.error
    return [sample.metadata["printed"] for sample in log.samples]


def test_the_manuals_task_is_solved_and_scored(client):
    model = scripted(("bash", {"command": "awk '{ n += $1 } END { print n }' numbers.txt"}), "42")
    (log,) = run_example("Inspect", model=model)["logs"]
    assert log.status == "success", log.error
    assert [message.text for message in log.samples[0].messages if message.role == "tool"] == ["42\n"]
    assert log.results.scores[0].metrics["accuracy"].value == 1


def test_inspects_command_finds_the_provider_and_the_tasks_dockerfile(tmp_path, image):
    (tmp_path / "task").mkdir()
    (tmp_path / "task/word").write_text("copied")
    (tmp_path / "task/Dockerfile").write_text(f"FROM {image}\nWORKDIR /app\nCOPY word .\nRUN echo ' built' >>word\n")
    (tmp_path / "task/task.py").write_text("""
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def read():
    async def solve(state, generate):
        state.metadata["printed"] = await sandbox().read_file("word")
        return state
    return solve

@task
def written_for_docker():
    return Task(dataset=[Sample("go")], solver=read(), sandbox="docker")
""")
    words = ["eval", "task/task.py", "--sandbox", "sandpool", "--model", "mockllm/model"]
    subprocess.run([PROGRAMS / "inspect", *words], check=True)
    assert printed(read_eval_log(next((tmp_path / "logs").glob("*.eval")))) == ["copied built\n"]


def test_each_sample_has_its_own_sandbox_of_the_image(image):
    log = evaluate(image, "echo $FROM_IMAGE $PWD; echo x >>count; cat count", samples=3)
    assert printed(log) == ["yes /\nx\n"] * 3


def test_the_manuals_compose_file_is_honoured(tmp_path, image):
    (tmp_path / "Dockerfile").write_text(f"FROM {image}\n")
    text = example("Inspect", "yaml")
    (tmp_path / "compose.yaml").write_text(text)
    assert resolve("compose.yaml").build_network == ["public:443"]
    assert resolve("compose.yaml").network == ["pypi.org:443"]
    assert resolve("compose.yaml").memory == 512 << 20
    (tmp_path / "compose.yaml").write_text(re.sub(r"[\w.]+:443", "127.0.0.1:1", text))
    log = evaluate("compose.yaml", "echo $PWD $MODE; ps -o args | grep -c '^tail -f /dev/nul[l]'")
    assert printed(log) == ["/work test\n1\n"]


@pytest.mark.parametrize(
    ("services", "message"),
    [
        ("{a: {image: x}, b: {image: x}}", "2 services"),
        ("{a: {image: x, privileged: true, volumes: ['.:/x']}}", "`privileged`, `volumes`"),
        ("{a: {image: x, network_mode: host}}", "network_mode 'host'"),
        ("{a: {image: '${SAMPLE_METADATA_IMAGE}'}}", "the variable in"),
        ("{a: {image: x, mem_limit: lots}}", "the size 'lots'"),
        ("{a: {build: {no_cache: true}}}", "no_cache"),
        ("{a: {image: x, x-sandpool: {netwrok: []}}}", "netwrok"),
        ("{a: {image: x, x-sandpool: {template: y}}}", "only one of template and image"),
        ("{a: {image: x}}\nx-sandpool: {network: []}", "move it into the service"),
        ("{a: {image: x, working_dir: work}}", "an absolute path"),
    ],
)
def test_what_a_compose_file_asks_in_vain_is_refused(tmp_path, services, message):
    (tmp_path / "compose.yaml").write_text(f"services: {services}")
    with pytest.raises(ValueError, match=message):
        resolve("compose.yaml")


@pytest.mark.parametrize(
    ("mode", "rules"), [("", None), ("network_mode: none", []), ("network_mode: bridge", ["public"])]
)
def test_a_compose_file_gets_a_network_only_by_asking(tmp_path, mode, rules):
    (tmp_path / "compose.yaml").write_text(f"services: {{a: {{image: x, {mode}}}}}")
    assert resolve("compose.yaml").network == rules


async def test_a_compose_files_paths_start_from_its_folder_and_a_missing_one_is_named(tmp_path):
    (tmp_path / "task").mkdir()
    (tmp_path / "task/compose.yaml").write_text("services: {a: {x-sandpool: {dockerfile: Lost, context: src}}}")
    assert resolve("task/compose.yaml").context == str(tmp_path / "task/src")
    with pytest.raises(ValueError, match=re.escape(str(tmp_path / "task/Lost"))):
        await SandpoolEnvironment.task_init("lost", "task/compose.yaml")


def test_a_build_gets_the_rules_in_the_variable(tmp_path, image, monkeypatch):
    (tmp_path / "Dockerfile").write_text(f"FROM {image}\nRUN true\n")
    monkeypatch.setenv("SANDPOOL_BUILD_NETWORK", "127.0.0.1:1, not a rule")
    assert "not a rule" in evaluate("Dockerfile", "true").error.message


async def test_two_tasks_can_build_one_dockerfile_at_once(tmp_path, image):
    (tmp_path / "Dockerfile").write_text(f"FROM {image}\nRUN echo shared >/built\n")
    await asyncio.gather(*(SandpoolEnvironment.task_init(name, "Dockerfile") for name in "ab"))
    environment = (await SandpoolEnvironment.sample_init("b", "Dockerfile", {}))["default"]
    async with environment.sandbox:
        assert await environment.read_file("built") == "shared\n"


def test_a_log_gives_its_configuration_back():
    config = SandpoolConfig(env={"WORD": "set"}, network=["127.0.0.1:1"])
    log = evaluate(config, "echo $WORD")
    assert printed(log) == ["set\n"]
    assert read_eval_log(log.location).eval.sandbox.config == config


def test_without_cleanup_a_sandbox_is_kept_as_a_checkpoint(client):
    before = client.sandboxes()
    printed(evaluate(None, "echo evidence >/left", sandbox_cleanup=False))
    assert len(client.sandboxes()) == len(before)
    (kept,) = client.checkpoints()
    with Sandbox(checkpoint=kept.id, client=client) as box:
        assert box.files.read_text("/left") == "evidence\n"
        own = box.checkpoint()
    subprocess.run([PROGRAMS / "inspect", "sandbox", "cleanup", "sandpool"], check=True)
    assert [one.id for one in client.checkpoints()] == [own.id]


def test_a_sample_that_fails_releases_its_sandbox_before_the_next(client):
    @solver
    def count():
        async def solve(state, generate):
            state.metadata["sandboxes"] = len(client.sandboxes({"inspect.task": "counting"}))
            return state

        return solve

    task = Task([Sample("go", setup="exit 3"), Sample("go")], solver=count(), sandbox="sandpool", name="counting")
    failed, following = eval(task, model=scripted(), max_samples=1, fail_on_error=False)[0].samples
    assert "setup script" in failed.error.message
    assert following.metadata["sandboxes"] == 1


async def test_a_sandbox_that_cannot_be_set_up_is_released_at_once(client):
    with pytest.raises(SandpoolError, match="/etc/passwd"):
        await SandpoolEnvironment.sample_init("unfit", SandpoolConfig(cwd="/etc/passwd/below"), {})
    assert client.sandboxes({"inspect.task": "unfit"}) == []


def test_a_command_that_linux_cannot_take_goes_back_to_the_model():
    model = scripted(("bash", {"command": "echo a\0b"}), ("bash", {"command": "echo " + "x" * 200_000}), "done")
    (log,) = eval(Task([Sample("go")], solver=[use_tools(bash()), generate()], sandbox="sandpool"), model=model)
    assert log.status == "success", log.error
    with_nul, too_long = (message for message in log.samples[0].messages if message.role == "tool")
    assert "null byte" in with_nul.error.message
    assert "Linux allows" in too_long.text


def test_inspects_injected_tools_run():
    @solver
    def remote():
        async def solve(state, generate):
            state.metadata["printed"] = (await sandbox().exec_remote(["echo", "remote"], stream=False)).stdout
            return state

        return solve

    task = Task(dataset=[Sample("go")], solver=remote(), sandbox="sandpool")
    assert printed(eval(task, model=scripted())[0]) == ["remote\n"]


async def test_output_is_whole_up_to_inspects_limit(sandbox_env):
    assert len((await sandbox_env.exec(["head", "-c", "10M", "/dev/zero"])).stdout) == 10 << 20
    with pytest.raises(OutputLimitExceededError):
        await sandbox_env.exec(["head", "-c", str((10 << 20) + 1), "/dev/zero"])


async def test_a_scripts_own_126_is_a_result(sandbox_env):
    assert (await sandbox_env.exec(["bash", "-c", "/etc/passwd"])).returncode == 126


async def test_a_sandbox_that_has_ended_is_unavailable(daemon):
    environment = (await SandpoolEnvironment.sample_init("ended", None, {}))["default"]
    words = (await environment.connection(user="user")).command.split()
    assert daemon.cli(*words[1:], "--", "sh", "-c", "echo $USER $PWD").stdout.strip() == "user /"
    await environment.sandbox.release()
    with pytest.raises(SandboxUnavailableError, match="was released"):
        await environment.exec(["true"])
    with pytest.raises(ConnectionError):
        await environment.connection()
