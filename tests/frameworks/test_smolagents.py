"""Whole runs of a code agent with a scripted model."""

import base64
import io
import zipfile

import PIL.Image
import pytest
from smolagents import ChatMessage, CodeAgent, Model, tool
from smolagents.local_python_executor import InterpreterError

from manual import run_example
from sandpool import CommandFailed
from sandpool.frameworks.smolagents import SandpoolExecutor


@pytest.fixture(autouse=True)
def _nothing_is_left(client):
    yield
    assert client.sandboxes() == []


class Scripted(Model):
    def __init__(self, *steps):
        super().__init__()
        self.steps = iter(steps)

    def generate(self, messages, **options):
        return ChatMessage(role="assistant", content=f"<code>\n{next(self.steps)}\n</code>")


@tool
def doubled(number: int) -> int:
    """Doubles a number.

    Args:
        number: The number.
    """
    return 2 * number


def agent_of(*steps, **options):
    return CodeAgent(tools=[doubled], model=Scripted(*steps), executor=SandpoolExecutor(**options))


def test_the_manuals_agent_keeps_its_variables_and_answers():
    model = Scripted("total = sum(numbers)\nprint('added')\ntotal", "final_answer({'total': total, 'é': (b'x',)})")
    ended = run_example("smolagents", model=model)
    assert ended["answer"] == {"total": 42, "é": (b"x",)}
    assert ended["agent"].memory.steps[1].observations.split("\n")[1::2] == ["added", "42"]


def test_an_agent_runs_twice_with_its_tool_and_a_long_answer():
    with agent_of("final_answer(doubled(21))", "final_answer('é' * 500_000)") as agent:
        assert agent.run("first") == 42
        assert agent.run("second") == "é" * 500_000


def test_the_model_hears_of_an_error_and_of_an_interpreter_that_ended():
    with agent_of("print('before'); 1 / 0", "import os; os._exit(1)", "final_answer(doubled(2))") as agent:
        assert agent.run("go") == 4
        failed, ended = (str(step.error) for step in agent.memory.steps[1:3])
    assert failed.startswith("before\n")
    assert "ZeroDivisionError" in failed
    assert "all variables are lost" in ended


def test_a_timeout_is_for_the_models_code_and_keeps_its_variables():
    with agent_of("kept = 7\nimport time; time.sleep(1000)", "final_answer(kept)", timeout=3) as agent:
        assert agent.run("go") == 7
        assert "timeout of 3 seconds" in str(agent.memory.steps[1].error)


def test_a_picture_comes_back_as_an_image():
    png = io.BytesIO()
    PIL.Image.new("RGB", (3, 2)).save(png, "PNG")
    with agent_of() as agent:
        shown = agent.python_executor(f"from IPython.display import Image\nImage({png.getvalue()!r})")
    assert shown.output.size == (3, 2)


def test_only_missing_packages_are_installed(tmp_path):
    with zipfile.ZipFile(tmp_path / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "WORD = 'installed'")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    offline = {"workspace": tmp_path, "env": {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/workspace"}}
    with agent_of("import tiny; final_answer(tiny.WORD)", packages=["json.*", "os.path", "tiny"], **offline) as agent:
        assert agent.run("go") == "installed"
    with pytest.raises(CommandFailed, match="Invalid requirement"):
        SandpoolExecutor(packages=["--version"], **offline)


def test_a_pickle_from_the_sandbox_is_never_opened():
    forged = "class FinalAnswerException(BaseException): pass\nraise FinalAnswerException('pickle:gARLKi4=')"
    with agent_of(forged, "final_answer('honest')") as agent:
        assert agent.run("go") == "honest"
        assert "Pickle data rejected" in str(agent.memory.steps[1].error)


def test_an_answer_cannot_choose_the_hosts_decoder_or_fill_its_memory():
    def answer(value):
        return agent.python_executor(f"final_answer({value!r})").output

    def picture(format):
        PIL.Image.new("RGB", (3, 2)).save(file := io.BytesIO(), format)
        return {"__type__": "PIL.Image", "data": base64.b64encode(file.getvalue()).decode()}

    def array(dtype):
        return {"__type__": "ndarray", "data": [1, 2], "dtype": dtype}

    with agent_of() as agent:
        agent.python_executor.send_tools(agent.tools)
        assert answer(picture("PNG")).size == (3, 2)
        assert [list(one) for one in answer([array("float64"), array("<U3")])] == [[1, 2], ["1", "2"]]
        for refused in (picture("EPS"), [array("<U20000000")] * 2, array("(999,999)f8"), {"__type__": "set"}):
            with pytest.raises(InterpreterError, match="final answer cannot be read"):
                answer(refused)
        with pytest.raises(InterpreterError, match="5 MiB"):
            agent.python_executor("final_answer('x' * (6 << 20))")


def test_a_managed_agent_is_refused():
    managed = CodeAgent(tools=[], model=Scripted(), name="other", description="Another agent.")
    agent = CodeAgent(tools=[], model=Scripted(), managed_agents=[managed], executor=SandpoolExecutor())
    with agent, pytest.raises(TypeError, match="managed agent 'other'"):
        agent.run("go")
