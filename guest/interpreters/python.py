"""The interpreter behind `run_code` for Python. guest/interpreters/repl.h has what it says to the agent."""

from __future__ import annotations

import _thread
import ast
import builtins
import contextlib
import importlib.util
import io
import linecache
import os
import resource
import signal
import site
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
LONGEST_JSON = 1 << 20
#: In bytes. More than the start of an exception goes ahead of the answer, as the results that are displayed do.
LONGEST_ERROR = 5 << 20
SHORT_ERROR = 16 << 10
PART = 60 << 10

AGENT = 3
RESEED_SIGNAL = 63
BINARY_FORMS = ("png", "jpeg", "pdf")
FORMS = (*BINARY_FORMS, "svg", "html", "markdown", "latex", "javascript")
MAIN_THREAD = _thread.get_ident()
OWN_FOLDER = os.path.dirname(__file__)
CO_COROUTINE = 0x80
CO_FUTURE_ANNOTATIONS = 0x1000000


def encoded(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace").replace(b"\0", b"\\x00")


def pack(value: object) -> bytes:
    """Only the widest form of each type, which any reader of MessagePack takes."""
    if isinstance(value, bool):
        return b"\xc3" if value else b"\xc2"
    if isinstance(value, int):
        return b"\xcf" + value.to_bytes(8, "big")
    if isinstance(value, str):
        text = encoded(value)
        return b"\xdb" + len(text).to_bytes(4, "big") + text
    if isinstance(value, bytes):
        return b"\xc6" + len(value).to_bytes(4, "big") + value
    if isinstance(value, list):
        return b"\xdd" + len(value).to_bytes(4, "big") + b"".join(map(pack, value))
    if isinstance(value, dict):
        return b"\xdf" + len(value).to_bytes(4, "big") + b"".join(pack(k) + pack(v) for k, v in value.items())
    return b"\xc0"


def framed(message: object) -> bytes:
    body = pack(message)
    return len(body).to_bytes(4, "big") + body


def used() -> tuple[float, int]:
    """The CPU time of this process and its children so far, and the most memory that any one of them has had."""
    own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    return own[0] + own[1] + children[0] + children[1], max(own.ru_maxrss, children.ru_maxrss) * 1024


def reseed() -> None:
    """The agent sees to OpenSSL. Generators that the code made for itself are its own business."""
    for module, name in (("random", "seed"), ("numpy.random", "seed"), ("torch", "seed")):
        with contextlib.suppress(Exception):
            getattr(sys.modules[module], name)()
    if "tempfile" in sys.modules:
        vars(sys.modules["tempfile"])["_name_sequence"] = None


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 - a context manager is slow when emulated
            stream.flush()
        except Exception:
            pass


def is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def load_script(name: str) -> Any:
    """One of those beside this one, which most code never needs."""
    if (known := f"sandpool_{name}") not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(known, f"{OWN_FOLDER}/{name}.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        sys.modules[known] = module
    return sys.modules[known]


def as_json(value: object) -> str:
    """NumPy's numbers and arrays have `tolist`, and dates have `isoformat`. Anything else raises."""
    dumps = importlib.import_module("json").dumps
    return str(dumps(value, default=lambda one: one.tolist() if hasattr(one, "tolist") else one.isoformat()))


def forms_of(value: Any, is_short: bool) -> dict[str, object]:
    forms: dict[str, object] = {}
    if is_a(value, "matplotlib.figure", "Figure"):
        image = io.BytesIO()
        value.savefig(image, format="png", bbox_inches="tight")
        forms["png"] = image.getvalue()
        with contextlib.suppress(Exception):
            if chart := load_script("charts").describe(value):
                forms["chart"] = as_json(chart)
        return forms
    with contextlib.suppress(Exception):
        if isinstance(value, (dict, list)) and is_short:
            forms["json"] = as_json(value)
        elif hasattr(type(value), "_repr_json_") and (data := value._repr_json_()) is not None:
            forms["json"] = as_json(data[0] if isinstance(data, tuple) else data)
    if is_a(value, "pandas", "DataFrame") or is_a(value, "pandas", "Series"):
        with contextlib.suppress(Exception):
            head = sys.modules["pandas"].DataFrame(value.head(MOST_ROWS))
            text = head.to_json(orient="split", date_format="iso", default_handler=str)
            forms["table"] = f'{text[:-1]},"rows":{len(value)}}}'
    # Asking the type passes over classes themselves, and objects that claim every attribute.
    if hasattr(type(value), "_repr_mimebundle_"):
        with contextlib.suppress(Exception):
            bundle = value._repr_mimebundle_(include=None, exclude=None)
            for kind, data in (bundle[0] if isinstance(bundle, tuple) else bundle).items():
                form = kind.rpartition("/")[2].partition("+")[0]
                if form in BINARY_FORMS and isinstance(data, str):
                    data = importlib.import_module("base64").b64decode(data)
                if form in FORMS and isinstance(data, bytes if form in BINARY_FORMS else str):
                    forms[form] = data
    for form in FORMS:
        if hasattr(type(value), f"_repr_{form}_"):
            with contextlib.suppress(Exception):
                data = getattr(value, f"_repr_{form}_")()
                data = data[0] if isinstance(data, tuple) else data
                if isinstance(data, bytes if form in BINARY_FORMS else str):
                    forms[form] = data
    return forms


class Results:
    """What one piece of code shows."""

    def __init__(self) -> None:
        #: Those that have not been sent yet.
        self.items: list[dict[str, object]] = []
        self.count = 0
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
        self.count += 1
        if self.count > MOST_RESULTS and not is_value:
            self.truncated = True
            return
        text = self.shorten(whole := repr(value))
        item: dict[str, object] = {"text": text if self.fits(text) else "", "is_value": is_value}
        item.update(
            (form, data) for form, data in forms_of(value, len(whole) <= LONGEST_JSON).items() if self.fits(data)
        )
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

    def describe(self, error: BaseException, most: int) -> dict[str, object]:
        def cut(text: str) -> str:
            if len(data := encoded(text)) <= most:
                return text
            self.truncated = True
            return (data[: most // 2] + b"\n...\n" + data[-most // 2 :]).decode("utf-8", "ignore")

        try:
            report = traceback.TracebackException.from_exception(error)
            list(report.format())
        except BaseException:  # its attributes are the code's own, and may raise
            report = traceback.TracebackException(Exception, Exception(type(error).__name__), error.__traceback__)
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(OWN_FOLDER)]
        text = "".join(report.format())
        return {"name": type(error).__name__[:256], "message": cut(str(report)), "traceback": cut(text)}


class Imports:
    """As the first of `sys.meta_path`, it makes the `show` of pyplot and the `display` of IPython give results."""

    def __init__(self, patches: dict[str, tuple[str, Any]]) -> None:
        self.patches = patches
        self.folders = [site.getusersitepackages(), *site.getsitepackages()][not site.ENABLE_USER_SITE :]
        self.seen = self.stamps()

    def stamps(self) -> list[int]:
        return [os.stat(folder).st_mtime_ns if os.path.isdir(folder) else 0 for folder in self.folders]

    def notice_installs(self) -> None:
        """Python looks for new folders of packages, and for the paths that pip leaves there, only as it starts."""
        before, self.seen = self.seen, self.stamps()
        for folder, old, new in zip(self.folders, before, self.seen):
            if old != new:
                importlib.invalidate_caches()
                site.addsitedir(folder)

    def find_spec(self, name: str, path: object = None, _target: object = None) -> ModuleSpec | None:
        if path is None:
            self.notice_installs()
        if name not in self.patches:
            return None
        attribute, function = self.patches.pop(name)
        spec = importlib.util.find_spec(name)
        loader: Any = spec and spec.loader
        load = loader.exec_module

        def load_and_patch(module: types.ModuleType) -> None:
            load(module)
            # A plain function, as matplotlib sets attributes on its own `show`.
            vars(module)[attribute] = lambda *arguments, **options: function(*arguments, **options)

        loader.exec_module = load_and_patch
        return spec


class Interpreter:
    def __init__(self) -> None:
        self.requests, self.answers = open(os.dup(AGENT), "rb"), open(os.dup(AGENT), "wb")  # noqa: SIM115
        os.close(AGENT)
        self.pid = os.getpid()
        self.main = types.ModuleType("__main__")
        self.results = Results()
        #: Held to talk to the agent. Only while code runs may another thread take it.
        self.talking = _thread.allocate_lock()
        self.talking.acquire()
        self.count = 0
        self.running = False
        self.interrupted = False
        self.flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self.copies: str | None = None
        self.cwd = ""
        self.env: dict[str, str] = {}
        self.loop: Any = None
        self.magics: Any = None

    def send(self, message: dict[str, object]) -> None:
        self.answers.write(framed(message))
        self.answers.flush()

    def send_ahead(self, **outcome: object) -> None:
        data = framed({"results": [], "truncated": False, **outcome})
        for at in range(0, len(data), PART):
            self.send({"part": data[at : at + PART]})
            self.requests.read(1)

    def send_results(self) -> None:
        """An interrupt waits for the end of this, or the agent would get half a message."""
        results = self.results
        if not self.running or os.getpid() != self.pid or not results.items:
            return
        flush_output()
        hushed = _thread.get_ident() == MAIN_THREAD
        try:
            if hushed:
                self.running = False
            with self.talking:
                items, results.items = results.items, []
                self.send_ahead(results=items)
        finally:
            if hushed:
                self.running = True
        if hushed and self.interrupted:
            self.interrupt()

    def display(self, *values: object, **_options: object) -> None:
        for value in values:
            self.results.show(value)
        self.send_results()

    def show_charts(self, *_arguments: object, **_options: object) -> None:
        self.results.show_charts()
        self.send_results()

    def interrupt(self, *_signal: object) -> None:
        self.interrupted = not self.running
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

    def load_magics(self) -> Any:
        if not self.magics:
            module = load_script("magics")
            vars(builtins)[module.NAME] = module.Magics(self.run)
            self.magics = module
        return self.magics

    def evaluate(self, tree: Any, name: str, mode: str, variables: dict[str, Any]) -> object:
        code = compile(tree, name, mode, self.flags, dont_inherit=True)
        self.flags |= code.co_flags & CO_FUTURE_ANNOTATIONS
        value = eval(code, variables)
        if not code.co_flags & CO_COROUTINE:
            return value
        self.loop = self.loop or importlib.import_module("asyncio").new_event_loop()
        task = self.loop.create_task(value)
        try:
            return self.loop.run_until_complete(task)
        finally:
            task.cancel()

    def run(self, source: str, variables: dict[str, Any]) -> object:
        """Gives the value of the last expression."""
        self.count += 1
        name = f"<code {self.count}>"
        linecache.cache[name] = (len(source), None, io.StringIO(source, newline=None).readlines(), name)
        tree: Any = None
        try:  # noqa: SIM105 - a context manager is slow when emulated
            tree = compile(source, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        except SyntaxError:
            pass
        tree = tree or compile(self.load_magics().to_python(source), name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        if tree.body:
            self.evaluate(tree, name, "exec", variables)
        return self.evaluate(ast.Expression(last.value), name, "eval", variables) if last else None

    def execute(self, source: str) -> None:
        lacks_ipython = "IPython" in source and "IPython" not in sys.modules and not importlib.util.find_spec("IPython")
        # Only for now, or libraries would take the stand-ins for the real thing.
        stand_ins = self.load_magics().ipython_modules(self.display) if lacks_ipython else {}
        sys.modules.update(stand_ins)
        try:
            value = self.run(source, vars(self.main))
        finally:
            for name in stand_ins:
                sys.modules.pop(name, None)
        if value is not None and not (source.rstrip().endswith(";") and "#" not in source.rstrip().rpartition("\n")[2]):
            vars(builtins)["_"] = value
            self.results.show(value, is_value=True)

    def answer(self, request: bytes) -> dict[str, object]:
        source, counts, copies, cwd, *variables = request.decode("utf-8", "surrogateescape").split("\0")
        self.results = results = Results()
        failure = None
        cpu_before = used()[0]
        self.talking.release()
        try:
            try:
                self.running = True
                if self.interrupted:
                    self.interrupt()
                self.settle_in(copies, cwd, variables)
                try:
                    self.execute(source.lstrip("\ufeff"))
                finally:
                    results.show_charts()
            finally:
                self.running = False
        except BaseException as error:
            self.running = False  # an interrupt may have come just before the line above
            failure = error
        if counts == "0":
            self.count = 0
        flush_output()
        if os.getpid() != self.pid:  # the code has forked
            os._exit(0)
        self.talking.acquire()
        raised = None if failure is None else results.describe(failure, LONGEST_ERROR)
        truncated = results.truncated
        if failure is not None and len(pack(raised)) > SHORT_ERROR:
            self.send_ahead(exception=raised)
            raised = results.describe(failure, SHORT_ERROR)
        cpu, memory = used()
        usage = {"cpu_ms": round((cpu - cpu_before) * 1000), "peak_memory_bytes": memory}
        return {"results": results.items, "exception": raised, "truncated": truncated, **usage}

    def serve(self) -> None:
        self.send({})
        while size := self.requests.read(4):
            self.interrupted = False  # any so far was meant for the last request
            self.send(self.answer(self.requests.read(int.from_bytes(size, "big"))))
        os._exit(0)


def main() -> None:
    interpreter = Interpreter()
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    signal.signal(signal.SIGINT, interpreter.interrupt)
    signal.signal(RESEED_SIGNAL, interpreter.on_copied)
    vars(builtins)["display"] = interpreter.display
    patches: dict[str, tuple[str, Any]] = {
        "matplotlib.pyplot": ("show", interpreter.show_charts),
        "IPython.display": ("display", interpreter.display),
    }
    finders: list[Any] = sys.meta_path
    finders.insert(0, Imports(patches))
    sys.path[0] = ""
    sys.argv[:] = [""]
    sys.modules["sandpool_interpreter"] = sys.modules["__main__"]
    sys.modules["__main__"] = interpreter.main
    interpreter.serve()


if __name__ == "__main__":
    main()
