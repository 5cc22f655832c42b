"""LangChain's own suite for sandboxes, and a whole agent with a scripted model."""

import pytest
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_tests.integration_tests import SandboxIntegrationTests

from manual import run_example
from sandpool import AsyncSandbox, NotFound, Sandbox
from sandpool.frameworks.deepagents import SandpoolBackend

RELATIVE = "it expects relative paths, but BackendProtocol.glob requires absolute ones, or deny rules are bypassed"
#: The suite is older than Deep Agents' protocol, so no back end can satisfy both.
OUT_OF_DATE = {
    "test_glob": RELATIVE,
    "test_glob_basic_pattern": RELATIVE,
    "test_glob_hidden_files_explicitly": RELATIVE,
    "test_glob_with_character_class": RELATIVE,
    "test_glob_with_question_mark": RELATIVE,
    "test_glob_with_directories": "it expects folders, but BackendProtocol.glob must return only regular files",
    "test_write_existing_file_fails": "it expects an error, but BackendProtocol.write must overwrite the file",
}


class TestLangChainsSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, backend):
        return backend

    @pytest.fixture(autouse=True)
    def _expect_failure(self, request):
        if reason := OUT_OF_DATE.get(request.node.name):
            request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


@pytest.fixture(scope="module")
def backend(daemon):
    """The tests of permissions need a user whom a file's mode stops."""
    with Sandbox(user="user") as box:
        yield SandpoolBackend(box)


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def test_the_manuals_agent_writes_edits_and_runs_a_program(daemon):
    calls = [
        ("write_file", {"file_path": "/tmp/answer.py", "content": "print(6 * 6)"}),
        ("edit_file", {"file_path": "/tmp/answer.py", "old_string": "* 6", "new_string": "* 7"}),
        ("execute", {"command": "python3 /tmp/answer.py"}),
    ]
    turns = [AIMessage("", tool_calls=[{"name": name, "args": args, "id": name}]) for name, args in calls]
    ended = run_example("Deep Agents", model=Scripted(messages=iter([*turns, AIMessage("done")])))
    assert ended["result"]["messages"][-2].content.startswith("42\n")
    with pytest.raises(NotFound, match="released"):
        ended["box"].info()


def test_both_streams_come_in_order(backend):
    assert backend.execute("echo 1; echo 2 >&2; echo 3; exit 4").output == "1\n2\n3\n"
    assert "syntax error" in backend.execute("if then").output


def test_the_model_is_told_of_a_timeout_and_of_lost_output(backend):
    slow = SandpoolBackend(backend.sandbox, timeout=0.05)
    assert slow.execute("sleep 1000").output.endswith("[The command was killed at its timeout of 0.05 seconds.]")
    assert slow.execute("sleep 0.2; echo late", timeout=0).output == "late\n"
    assert backend.execute("head -c 5M /dev/zero").truncated


def test_a_command_that_cannot_be_sent_does_not_end_the_run(backend):
    refused = backend.execute("echo a\0b")
    assert (refused.exit_code, "NUL byte" in refused.output) == (126, True)


def test_a_file_that_fails_does_not_stop_the_others(backend):
    paths = ["/etc/forbidden", "/tmp", "/etc/passwd/below", "/dev/null", "/tmp/fine"]
    errors = [one.error for one in backend.upload_files([(path, b"x") for path in paths])]
    assert errors[:3] == ["permission_denied", "is_directory", "invalid_path"]
    assert errors[3] is not None
    assert errors[4] is None


def test_a_sandbox_that_has_ended_is_not_a_missing_file(daemon):
    with Sandbox() as box:
        ended = SandpoolBackend(box)
    with pytest.raises(NotFound, match="released"):
        ended.download_files(["/etc/passwd"])


def test_an_async_sandbox_is_refused():
    with pytest.raises(TypeError, match="blocking Sandbox"):
        SandpoolBackend(AsyncSandbox())
