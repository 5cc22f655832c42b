"""The interpreter behind `run_code`. The agent starts it with a socket as stdin, and reads its output from pipes.

Each message is a 4-byte big-endian length and a body. A request is text in fields that NUL separates: the code, 0 if it
is only a rehearsal, how often the sandbox has been copied, the working folder, and any variables. An answer is a
MessagePack map, and an empty one says "ready".
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import importlib.util
import io
import linecache
import os
import signal
import sys
import traceback
import types
from importlib.machinery import ModuleSpec
from typing import Any

# These keep an answer within the agent's largest frame.
MOST_BYTES = 3 << 20
MOST_RESULTS = 256
LONGEST_TEXT = 64 << 10
MOST_ROWS = 1000

RESEED_SIGNAL = 63
FORMS = ("png", "jpeg", "svg", "html", "markdown", "latex")
CO_COROUTINE = 0x80
CO_FUTURE_ANNOTATIONS = 0x1000000


def pack(value: object) -> bytes:
    """Only the widest form of each type, which any reader of MessagePack takes."""
    if isinstance(value, bool):
        return b"\xc3" if value else b"\xc2"
    if isinstance(value, str):
        text = value.encode("utf-8", "backslashreplace").replace(b"\0", b"\\x00")
        return b"\xdb" + len(text).to_bytes(4, "big") + text
    if isinstance(value, bytes):
        return b"\xc6" + len(value).to_bytes(4, "big") + value
    if isinstance(value, list):
        return b"\xdd" + len(value).to_bytes(4, "big") + b"".join(map(pack, value))
    if isinstance(value, dict):
        return b"\xdf" + len(value).to_bytes(4, "big") + b"".join(pack(k) + pack(v) for k, v in value.items())
    return b"\xc0"


def reseed() -> None:
    """The agent sees to OpenSSL. Generators that the code made for itself are its own business."""
    for module, name in (("random", "seed"), ("numpy.random", "seed"), ("torch", "seed")):
        with contextlib.suppress(Exception):
            getattr(sys.modules[module], name)()
    if "tempfile" in sys.modules:
        vars(sys.modules["tempfile"])["_name_sequence"] = None


def is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def forms_of(value: Any) -> dict[str, object]:
    forms: dict[str, object] = {}
    if is_a(value, "matplotlib.figure", "Figure"):
        image = io.BytesIO()
        value.savefig(image, format="png", bbox_inches="tight")
        return {"png": image.getvalue()}
    if is_a(value, "pandas", "DataFrame") or is_a(value, "pandas", "Series"):
        with contextlib.suppress(Exception):
            head = sys.modules["pandas"].DataFrame(value.head(MOST_ROWS))
            text = head.to_json(orient="split", date_format="iso", default_handler=str)
            forms["table"] = f'{text[:-1]},"rows":{len(value)}}}'
    for form in FORMS:
        # Asking the type passes over classes themselves, and objects that claim every attribute.
        if hasattr(type(value), f"_repr_{form}_"):
            with contextlib.suppress(Exception):
                data = getattr(value, f"_repr_{form}_")()
                data = data[0] if isinstance(data, tuple) else data
                if isinstance(data, bytes if form in ("png", "jpeg") else str):
                    forms[form] = data
    return forms


class Results:
    """What one piece of code shows."""

    def __init__(self) -> None:
        self.items: list[dict[str, object]] = []
        self.truncated = False
        self.room = MOST_BYTES
        self.figures: list[object] = []

    def shorten(self, text: str) -> str:
        if len(text) <= LONGEST_TEXT:
            return text
        self.truncated = True
        return text[: LONGEST_TEXT // 2] + "\n...\n" + text[-LONGEST_TEXT // 2 :]

    def fits(self, data: object) -> bool:
        size = len(pack(data))
        if size > self.room:
            self.truncated = True
            return False
        self.room -= size
        return True

    def show(self, value: object, is_value: bool = False) -> None:
        if len(self.items) >= MOST_RESULTS and not is_value:
            self.truncated = True
            return
        text = self.shorten(repr(value))
        item: dict[str, object] = {"text": text if self.fits(text) else "", "is_value": is_value}
        item.update((form, data) for form, data in forms_of(value).items() if self.fits(data))
        self.items.append(item)
        if is_a(value, "matplotlib.figure", "Figure"):
            self.figures.append(value)

    def show_charts(self) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        for number in pyplot.get_fignums() if pyplot else ():
            assert pyplot
            figure = pyplot.figure(number)
            pyplot.close(figure)  # first, or one that cannot be drawn would fail all later code too
            if figure not in self.figures:
                self.show(figure)

    def describe(self, error: BaseException) -> dict[str, object]:
        try:
            report = traceback.TracebackException.from_exception(error)
            list(report.format())
        except BaseException:  # its attributes are the code's own, and may raise
            report = traceback.TracebackException(Exception, Exception(type(error).__name__), error.__traceback__)
        report.stack[:] = [frame for frame in report.stack if frame.filename != __file__]
        message = self.shorten(str(report))[:4096]
        text = self.shorten("".join(report.format())).encode("utf-8", "backslashreplace")[-2 * LONGEST_TEXT :]
        return {"name": type(error).__name__[:256], "message": message, "traceback": text.decode("utf-8", "ignore")}


class Interpreter:
    def __init__(self) -> None:
        self.main = types.ModuleType("__main__")
        self.results = Results()
        self.count = 0
        self.running = False
        self.interrupted = False
        self.flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self.copies: str | None = None
        self.cwd = ""
        self.env: dict[str, str] = {}
        self.loop: Any = None

    def find_spec(self, name: str, *_where: object) -> ModuleSpec | None:
        """As one of `sys.meta_path`, it makes pyplot's `show` give results."""
        if name != "matplotlib.pyplot":
            return None
        finders: list[Any] = sys.meta_path
        finders.remove(self)
        spec = importlib.util.find_spec(name)
        loader: Any = spec and spec.loader
        load = loader.exec_module

        def load_and_patch(module: types.ModuleType) -> None:
            load(module)
            vars(module)["show"] = lambda *_args, **_options: self.results.show_charts()

        loader.exec_module = load_and_patch
        return spec

    def display(self, *values: object) -> None:
        for value in values:
            self.results.show(value)

    def interrupt(self, *_signal: object) -> None:
        self.interrupted = True
        if self.running:
            raise KeyboardInterrupt

    def on_copied(self, *_signal: object) -> None:
        reseed()
        self.copies = None

    def settle_in(self, copies: str, cwd: str, variables: list[str]) -> None:
        """Applies only what differs from the last request, so that the code's own changes last."""
        if self.copies not in (None, copies):  # the code has taken the signal for itself
            reseed()
        self.copies = copies
        if getattr(sys.stdin, "closed", False):  # as exit() leaves it
            sys.stdin = open(os.devnull)  # noqa: SIM115
        env = {name: value for name, _, value in (variable.partition("=") for variable in variables)}
        if env != self.env:
            for name in self.env.keys() - env.keys():
                os.environ.pop(name, None)
            os.environ.update((name, value) for name, value in env.items() if self.env.get(name) != value)
            self.env = env
        if cwd != self.cwd:
            os.chdir(cwd)
            self.cwd = cwd

    def evaluate(self, tree: Any, name: str, mode: str) -> object:
        code = compile(tree, name, mode, self.flags, dont_inherit=True)
        self.flags |= code.co_flags & CO_FUTURE_ANNOTATIONS
        value = eval(code, vars(self.main))
        if not code.co_flags & CO_COROUTINE:
            return value
        self.loop = self.loop or importlib.import_module("asyncio").new_event_loop()
        task = self.loop.create_task(value)
        try:
            return self.loop.run_until_complete(task)
        finally:
            task.cancel()

    def execute(self, source: str) -> None:
        self.count += 1
        name = f"<code {self.count}>"
        linecache.cache[name] = (len(source), None, io.StringIO(source, newline=None).readlines(), name)
        tree: Any = compile(source, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        if tree.body:
            self.evaluate(tree, name, "exec")
        value = self.evaluate(ast.Expression(last.value), name, "eval") if last else None
        if value is not None:
            vars(builtins)["_"] = value
            self.results.show(value, is_value=True)

    def answer(self, request: bytes) -> dict[str, object]:
        source, counts, copies, cwd, *variables = request.decode("utf-8", "surrogateescape").split("\0")
        self.results = results = Results()
        raised = None
        try:
            try:
                self.running = True
                if self.interrupted:
                    raise KeyboardInterrupt
                self.settle_in(copies, cwd, variables)
                try:
                    self.execute(source.lstrip("\ufeff"))
                finally:
                    results.show_charts()
            finally:
                self.running = False
        except BaseException as error:
            self.running = False  # an interrupt may have come just before the line above
            raised = results.describe(error)
        if counts == "0":
            self.count = 0
        for stream in (sys.stdout, sys.stderr):
            try:  # noqa: SIM105 - a context manager is slow when emulated
                stream.flush()
            except Exception:
                pass
        return {"results": results.items, "exception": raised, "truncated": results.truncated}

    def serve(self, requests: io.BufferedReader, answers: io.BufferedWriter) -> None:
        own = os.getpid()
        answer: dict[str, object] = {}
        while os.getpid() == own:
            body = pack(answer)
            answers.write(len(body).to_bytes(4, "big") + body)
            answers.flush()
            size = requests.read(4)
            if not size:
                break
            self.interrupted = False  # any so far was meant for the last request
            answer = self.answer(requests.read(int.from_bytes(size, "big")))
        os._exit(0)  # also for a child that the code has forked


def main() -> None:
    requests, answers = open(os.dup(0), "rb"), open(os.dup(0), "wb")  # noqa: SIM115 - they last as long as the process
    with open(os.devnull) as null:
        os.dup2(null.fileno(), 0)
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    interpreter = Interpreter()
    signal.signal(signal.SIGINT, interpreter.interrupt)
    signal.signal(RESEED_SIGNAL, interpreter.on_copied)
    vars(builtins)["display"] = interpreter.display
    finders: list[Any] = sys.meta_path
    finders.insert(0, interpreter)
    sys.path[0] = ""
    sys.argv[:] = [""]
    sys.modules["sandpool_interpreter"] = sys.modules["__main__"]
    sys.modules["__main__"] = interpreter.main
    interpreter.serve(requests, answers)


if __name__ == "__main__":
    main()
