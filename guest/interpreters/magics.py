"""What a notebook takes besides Python: `!command`, `%magic`, `%%magic`, and code that is indented as a whole.

python.py loads this only for code that is not plain Python.
"""

from __future__ import annotations

import contextlib
import os
import re
import runpy
import shlex
import subprocess
import sys
import tempfile
import time
import timeit
import types
from collections.abc import Callable, Iterator
from typing import Any

#: The name under which the rewritten code finds `Magics`.
NAME = "__magics__"

SHELL = "/bin/bash" if os.access("/bin/bash", os.X_OK) else "/bin/sh"
COMMANDS = ("ls", "cat", "cp", "mv", "rm", "mkdir", "rmdir")
NEEDLESS = ("matplotlib", "config")

_MAGIC_LINE = re.compile(r"([ \t]*(?:[\w.,\[\]() ]+=[ \t]*)?)(!|%|(?=pip3? (?:un)?install ))((?:\\\n|.)*)")
_TOKEN = re.compile(r"""(?s)#[^\n]*|('''|\"\"\"|'|")(?:\\.|(?!\1).)*?(?:\1|\Z)|\\\n|[][(){}\n]""")
_VARIABLE = re.compile(r"'[^']*'|\{\{|\}\}|\$\$|\$\{[^}]*\}|\$[A-Za-z_]\w*|\{[^{}]+\}")


class UsageError(Exception):
    pass


def _end_of_statement(source: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(source, start):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "\n" and depth <= 0:
            return token.end()
    return len(source)


def to_python(source: str) -> str:
    """Each line keeps its number."""
    source = source.replace("\r\n", "\n")
    if first := re.search(r"(?m)^([ \t]*)[^\s#]", source):
        source = re.sub(f"(?m)^{first[1]}", "", source)
    if cell := re.match(r"(\s*)%%(\w+)(.*)\n?", source):
        return f"{cell[1]}{NAME}.cell({cell[2]!r}, {cell[3].strip()!r}, {source[cell.end() :]!r})"
    pieces, at = [], 0
    while at < len(source):
        if magic := _MAGIC_LINE.match(source, at):
            start, kind, text = magic.groups()
            method = "line" if kind != "!" else "output" if "=" in start else "system"
            pieces += [f"{start}{NAME}.{method}(", repr(text.replace("\\\n", " ")), ")", "\n" * text.count("\n")]
            at = magic.end()
        else:
            pieces.append(source[at : (at := _end_of_statement(source, at))])
    return "".join(pieces)


class Output(list):  # type: ignore[type-arg]  # Python 3.8 has no list[str]
    """The lines that `x = !command` gives."""

    n = property("\n".join)
    s = property(" ".join)


def _in_seconds(seconds: float) -> str:
    unit, scale = next((pair for pair in (("s", 1), ("ms", 1e3), ("µs", 1e6)) if seconds * pair[1] >= 1), ("ns", 1e9))
    return f"{seconds * scale:.3g} {unit}" if seconds < 1000 else f"{seconds:.0f} s"


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


class Magics:
    """`run` runs a piece of code among some variables, and gives the value of its last expression."""

    def __init__(self, run: Callable[[str, dict[str, Any]], object]) -> None:
        self._run = run
        self._variables: dict[str, Any] = {}
        self._last_folder = os.getcwd()

    def _note_caller(self) -> None:
        caller = sys._getframe(2)
        at_top = caller.f_locals is caller.f_globals
        self._variables = caller.f_globals if at_top else {**caller.f_globals, **caller.f_locals}

    def _expanded(self, text: str) -> str:
        """With the values of `{expression}` and `$name`. What Python does not know is left for the shell."""

        def value(found: re.Match[str]) -> str:
            word = found[0]
            if word[0] == "'":  # as in the shell, a dollar means nothing there
                return "'" + re.sub(r"\{\{|\}\}|\{[^{}]+\}", value, word[1:-1]) + "'"
            if word in ("{{", "}}", "$$"):
                return word[0]
            with contextlib.suppress(Exception):
                name = word[2:-1] if word.startswith("${") else word[1:] if word[0] == "$" else None
                if name is not None:
                    return str(self._variables[name])
                if set(compile(word[1:-1].strip(), "", "eval").co_names) & self._variables.keys():
                    return str(eval(word[1:-1].strip(), self._variables))
            return word

        return _VARIABLE.sub(value, text)

    def _shell(self, command: str, **options: Any) -> subprocess.CompletedProcess[str]:
        _flush()
        ran = subprocess.run([SHELL, "-c", command], errors="replace", **options)
        self._variables["_exit_code"] = ran.returncode
        return ran

    def system(self, command: str) -> None:
        self._note_caller()
        self._shell(self._expanded(command))

    def output(self, command: str) -> Output:
        self._note_caller()
        ran = self._shell(self._expanded(command), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return Output(ran.stdout.splitlines())

    def line(self, text: str) -> object:
        self._note_caller()
        name, rest = [*text.split(None, 1), "", ""][:2]
        if name in COMMANDS:
            self._shell(self._expanded(text))
        if name in COMMANDS or name in NEEDLESS:
            return None
        return self._find("%", "line_", "pip" if name == "pip3" else name)(rest.strip())

    def cell(self, name: str, arguments: str, body: str) -> object:
        self._note_caller()
        return self._find("%%", "cell_", name)(arguments, body)

    def _find(self, sign: str, kind: str, name: str) -> Any:
        if hasattr(self, kind + name):
            return getattr(self, kind + name)
        names = [one[len(kind) :] for one in dir(self) if one.startswith(kind)] + list(COMMANDS if sign == "%" else ())
        known = ", ".join(sign + one for one in sorted(names))
        raise UsageError(f"there is no {sign}{name} here; there are {known}")

    def line_pip(self, arguments: str) -> None:
        self._shell(f"{shlex.quote(sys.executable)} -m pip {self._expanded(arguments)}")

    def line_cd(self, arguments: str) -> None:
        folder = re.sub(r"""^(['"])(.*)\1$""", r"\2", self._expanded(re.sub(r"^-q\b\s*", "", arguments))) or "~"
        left = self._last_folder
        with contextlib.suppress(FileNotFoundError):
            left = os.getcwd()
        os.chdir(self._last_folder if folder == "-" else os.path.expanduser(folder))
        self._last_folder = left
        if not arguments.startswith("-q"):
            print(os.getcwd())

    def line_pwd(self, _arguments: str) -> str:
        return os.getcwd()

    def line_env(self, arguments: str) -> object:
        name, *value = re.split(r"\s*=\s*|\s+", self._expanded(arguments), maxsplit=1)
        if value:
            os.environ[name] = value[0]
            print(f"env: {name}={value[0]}")
            return None
        if name and name not in os.environ:
            raise UsageError(f"the environment has no variable {name}")
        return os.environ[name] if name else dict(os.environ)

    def line_run(self, arguments: str) -> None:
        before, sys.argv = sys.argv, shlex.split(self._expanded(arguments)) or [""]
        try:
            made = runpy.run_path(sys.argv[0], run_name="__main__")
        finally:
            sys.argv = before
        self._variables.update((name, value) for name, value in made.items() if not name.startswith("__"))

    def line_time(self, code: str) -> object:
        before, began = os.times(), time.perf_counter()
        value = self._run(code, self._variables)
        wall, after = time.perf_counter() - began, os.times()
        user, system = after.user - before.user, after.system - before.system
        print(f"CPU times: user {_in_seconds(user)}, sys: {_in_seconds(system)}, total: {_in_seconds(user + system)}")
        print(f"Wall time: {_in_seconds(wall)}")
        return value

    def line_timeit(self, arguments: str) -> None:
        self.cell_timeit(*re.match(r"(?s)((?:-[nr] ?\d+\s*)*)(.*)", arguments).groups())  # type: ignore[union-attr]

    def cell_timeit(self, arguments: str, body: str) -> None:
        options = {letter: int(count) for letter, count in re.findall(r"-([nr]) ?(\d+)", arguments)}
        timer = timeit.Timer(body, globals=self._variables)
        loops = options.get("n") or timer.autorange()[0]
        runs = timer.repeat(options.get("r") or 5, loops)
        print(f"{_in_seconds(sum(runs) / len(runs) / loops)} per loop (mean of {len(runs)} runs, {loops} loops each)")

    def cell_time(self, _arguments: str, body: str) -> object:
        return self.line_time(body)

    def cell_bash(self, arguments: str, body: str) -> None:
        with tempfile.NamedTemporaryFile("w", errors="surrogateescape") as script:
            print(body, file=script, flush=True)
            words = shlex.split(self._expanded(arguments))
            ran = self._shell(shlex.join(["exec", SHELL, script.name, *words[words[:1] == ["-s"] :]]))
        if ran.returncode:
            raise subprocess.CalledProcessError(ran.returncode, "%%bash")

    cell_sh = cell_bash

    def cell_writefile(self, arguments: str, body: str) -> None:
        *options, path = shlex.split(self._expanded(arguments)) or [""]
        mode = "a" if {"-a", "--append"} & set(options) else "w"
        verb = "Writing" if not os.path.exists(path) else "Appending to" if mode == "a" else "Overwriting"
        with open(os.path.expanduser(path), mode, encoding="utf-8") as file:
            file.write(body if body.endswith("\n") else body + "\n")
        print(verb, path)

    def cell_capture(self, name: str, body: str) -> None:
        captured, variables = types.SimpleNamespace(), self._variables
        with _captured(1, captured, "stdout"), _captured(2, captured, "stderr"):
            self._run(body, variables)
        if name.isidentifier():
            variables[name] = captured


@contextlib.contextmanager
def _captured(descriptor: int, into: object, name: str) -> Iterator[None]:
    with tempfile.TemporaryFile("w+", errors="replace") as file, open(os.dup(descriptor), "wb") as usual:
        _flush()
        os.dup2(file.fileno(), descriptor)
        try:
            yield
        finally:
            _flush()
            os.dup2(usual.fileno(), descriptor)
            file.seek(0)
            setattr(into, name, file.read())


def _shown_as(name: str, form: str) -> type:
    def set_up(self: Any, data: Any = None, *, filename: str | None = None, **_options: object) -> None:
        is_image = form == "png"
        if filename or (is_image and not isinstance(data, bytes)):
            with open(filename or data, "rb" if is_image else "r") as file:
                data = file.read()
        self.data = data
        self.form = "jpeg" if is_image and data.startswith(b"\xff\xd8") else form

    def bundle(self: Any, **_options: object) -> dict[str, object]:
        return {self.form: self.data}

    def describe(self: Any) -> str:
        return self.data if form in ("html", "markdown", "latex") else f"<{name}>"

    return type(name, (), {"__init__": set_up, "_repr_mimebundle_": bundle, "__repr__": describe})


def ipython_modules(display: Callable[..., None]) -> dict[str, types.ModuleType]:
    """Stands in for the part of IPython that a notebook's code imports, where IPython is not installed."""
    package, module = types.ModuleType("IPython"), types.ModuleType("IPython.display")
    forms = {"HTML": "html", "Markdown": "markdown", "Latex": "latex", "SVG": "svg", "Image": "png"}
    vars(module).update({name: _shown_as(name, form) for name, form in forms.items()})
    vars(module).update(display=display, clear_output=lambda wait=False: None)
    vars(package).update(display=module, get_ipython=lambda: None)
    return {"IPython": package, "IPython.display": module}
