"""`run_code` with the habits of a notebook, and with several interpreters."""

import pytest

from sandpool import Conflict, NotFound, Sandbox, Unsupported


@pytest.mark.parametrize(
    ("code", "stdout", "value"),
    [
        ("print(1)\n!echo {2,3}\nprint(4)", "1\n2 3\n4\n", None),
        ("word = 'a b'\nfor n in (1, 2):\n    !echo {n + 1} $word $HOME", "2 a b /root\n3 a b /root\n", None),
        ("lines = !seq 2\nlines", "", "['1', '2']"),
        ("!true\ntext = '''\n!kept\n%too'''\n(7\n% 4, text)", "", "(3, '\\n!kept\\n%too')"),
        ("%%bash\nx=1\necho $x", "1\n", None),
        ("%cd /usr\n!pwd\n%cd -q -", "/usr\n/usr\n", None),
        ("%env MODE=a b\n!printenv MODE\n%env MODE", "env: MODE=a b\na b\n", "'a b'"),
        ("%%writefile made.py\nprint('made')", "Writing made.py\n", None),
        ("%matplotlib inline\n%run made.py", "made\n", None),
        ("    def f():\n        return 1\n\n    f()\n", "", "1"),
        ("\t!echo in\r\n\t2\r\n", "in\n", "2"),
        ("5;", "", None),
    ],
)
def test_habits(box, code, stdout, value):
    ran = box.run_code(code)
    assert (ran.exception, ran.stdout, ran.value) == (None, stdout, value)


def test_times_and_errors(box):
    for code in ("%time y = 6 * 7\ny", "%%time\ny = 42\ny"):
        assert "Wall time" in (ran := box.run_code(code)).stdout and ran.value == "42"
    assert "there are %cat, %cd" in box.run_code("%nothing").exception.message
    assert box.run_code("%%bash\nexit 3").exception.name == "CalledProcessError"
    assert "line 3" in box.run_code("!true\n\n1 / 0").exception.traceback
    assert box.run_code("1 +").exception.name == "SyntaxError"
    long = box.run_code("raise ValueError('é' * 1_000_000)")
    assert long.exception.message == "é" * 1_000_000 and long.exception.message in long.exception.traceback
    assert not long.truncated and box.run_code("raise ValueError('x' * 6_000_000)").truncated


def test_results_come_in_order_as_they_are_made(box):
    code = "from IPython.display import HTML, display\nimport os, time\nprint(1); display(HTML('<b>2</b>')); print(3)\n"
    code += "display(4)\nwhile not os.path.exists('/tmp/seen'): time.sleep(0.05)\n5"
    seen = ""
    with box.stream_code(code, results=True, timeout=60) as output:
        for chunk in output:
            if (seen := seen + chunk.text).endswith("4\n"):
                box.files.write("/tmp/seen", "")
        assert seen == "1\n<b>2</b>\n3\n4\n5\n" and output.result().results[0].html == "<b>2</b>"
    shown = []
    assert box.run_code("display(1); 2", on_result=shown.append).results == shown and len(shown) == 2


def test_interpreters_have_states_of_their_own(client):
    with Sandbox(client=client) as box:
        assert box.interpreters() == []
        box.start_interpreter("other", cwd="/usr", env={"WHO": "other"})
        box.run_code("x = 1")
        box.run_code("import os; x = os.getcwd() + os.environ['WHO']", interpreter="other")
        box.run_code("x=3", language="bash")
        assert [(one.name, one.language) for one in box.interpreters()] == [
            ("other", "python"),
            ("python", "python"),
            ("bash", "bash"),
        ]
        with box.stream_code("print(flush=True); import time; time.sleep(500)") as busy:
            next(busy)
            assert [one.busy for one in box.interpreters()] == [False, True, False]
            assert box.run_code("x", interpreter="other").value == "'/usrother'"
        box.restart_interpreter("other")
        assert box.run_code("x", interpreter="other").exception.name == "NameError"
        assert box.run_code("x").value == "1"
        ran = box.run_code("echo $x; false", language="bash")
        assert (ran.stdout, ran.exception.name) == ("3\n", "CommandFailed")
        with pytest.raises(Conflict, match="is for python"):
            box.run_code("", interpreter="other", language="bash")
        box.remove_interpreter("other")
        with pytest.raises(NotFound):
            box.restart_interpreter("other")
        with pytest.raises(Unsupported, match="needs Node"):
            box.run_code("1", language="javascript")
