// The stateful interpreter.
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

Value run_code(Rig& rig, const std::string& code, Map more = {}) {
  more.emplace_back("code", code);
  return rig.call("run_code", std::move(more));
}

/// The text of the last expression.
std::string value_in(Rig& rig, const std::string& sandbox, const std::string& code) {
  protocol::RunCodeRequest request;
  request.code = code;
  const protocol::CodeResult result = rig.client().run_code(sandbox, request);
  if (result.exception) FAIL(result.exception->traceback << result.exception->message);
  return result.results.empty() ? "" : result.results.back().text;
}

std::string value_of(Rig& rig, const std::string& code) { return value_in(rig, rig.box(), code); }

TEST_CASE_METHOD(Rig, "run_code keeps its state and gives output and values and tracebacks") {
  const Value first = run_code(
      *this, "\xef\xbb\xbfimport os, sys\r\nx = 6\r\nprint('é', end=''); os.system('echo child >&2')\r\nx * 7");
  CHECK((first["stdout"].text() == "é" && first["stderr"].text() == "child\n" && first["fresh"].flag()));
  CHECK((first["results"].items().at(0)["text"].text() == "42" && first["exception"].is_nil()));
  CHECK(run_code(*this, "def f():\n    return x / 0\n")["results"].items().empty());
  const Value raised = run_code(*this, "x += 1\nf()")["exception"];
  CHECK((raised["name"].text() == "ZeroDivisionError" && raised["message"].text() == "division by zero"));
  CHECK_THAT(raised["traceback"].text(), Contains("line 2, in f\n    return x / 0") && !Contains("interpreter.py"));
  for (const auto& [code, name] :
       {std::pair("1 +", "SyntaxError"), {"input()", "EOFError"}, {"sys.exit(3)", "SystemExit"}})
    CHECK(run_code(*this, code)["exception"]["name"].text() == name);
  const Value odd = run_code(*this, "class Odd(Exception):\n  def __getattr__(self, name): raise KeyError\nraise Odd");
  CHECK((odd["exception"]["name"].text() == "Odd" && !odd["state_lost"].flag()));
  run_code(*this, "from __future__ import annotations\nexit()");
  CHECK(run_code(*this, "def h(a: Later): input()\nh(1)")["exception"]["name"].text() == "EOFError");
  CHECK(error_of([&] { run_code(*this, "1", {{"cwd", "/none"}}); }).may_have_started == false);
  CHECK(value_of(*this, "x, _, __name__") == "(7, 42, '__main__')");
  CHECK(value_of(*this, "import asyncio\nawait asyncio.sleep(0, 'awaited')") == "'awaited'");
  CHECK(
      value_of(
          *this,
          "import multiprocessing\ndef g(n): return n * x\nwith multiprocessing.Pool(1) as p: y = p.map(g, [2])\ny") ==
      "[14]");
  CHECK(value_of(*this, "pid = os.fork()\npid and os.wait()[1]") == "0");

  const Value large = run_code(*this, "for i in range(30): print('x' * 99999)\nsys.stderr.write('end')");
  CHECK((large["stdout"].text().size() == 3'000'000 && large["stderr"].text() == "end"));
  std::vector<Client::RequestId> queued;
  for (const char* code : {"order = [1]", "order += [2]", "order"})
    queued.push_back(submit("run_code", {{"code", code}}));
  CHECK(client().wait(queued.back())["results"].items().at(0)["text"].text() == "[1, 2]");
  CHECK(run_code(*this, "x", {{"reset", true}})["exception"]["name"].text() == "NameError");
  CHECK(error_of([&] { run_code(*this, std::string(kMiB + 1, '#')); }).code == Code::too_large);
}

TEST_CASE_METHOD(Rig, "run_code gives rich results within a limit") {
  run_code(*this, R"(
class Rich:
    def __init__(self, size): self.size = size
    def __repr__(self): return 'rich\0\udc80'
    def _repr_html_(self): return '<b>x</b>'
    def _repr_png_(self): return b'\x89' * self.size, {}
    def _repr_svg_(self): raise ValueError
)");
  const Value both = run_code(*this, "display(Rich(3), Rich); Rich(5 << 20)");
  const Array& shown = both["results"].items();
  REQUIRE(shown.size() == 3);
  CHECK(
      (shown[0]["png"].text() == "\x89\x89\x89" && shown[0]["html"].text() == "<b>x</b>" && shown[0]["svg"].is_nil()));
  CHECK((shown[0]["text"].text() == "rich\\x00\\udc80" && !shown[0]["is_value"].flag() && shown[1]["html"].is_nil()));
  CHECK((shown[2]["is_value"].flag() && shown[2]["png"].is_nil() && both["truncated"].flag()));
  const Value flood =
      run_code(*this, "for i in range(300): display('\\U0001f600' * 9999)\nraise ValueError('\\0' * 10**7)");
  CHECK(
      (flood["truncated"].flag() && !flood["state_lost"].flag() && flood["exception"]["name"].text() == "ValueError"));
}

TEST_CASE_METHOD(Rig, "a timeout interrupts code and keeps its state unless it cannot") {
  run_code(*this, "import os, signal, subprocess, time; x = 1");
  for (const char* endless : {"while True: pass", "time.sleep(500)", "subprocess.run(['sleep', '500'])"}) {
    const Value result = run_code(*this, cat("print('before')\n", endless), {{"timeout_ms", 2000}});
    CHECK((result["timed_out"].flag() && !result["state_lost"].flag() && result["stdout"].text() == "before\n"));
    CHECK(result["exception"]["name"].text() == "KeyboardInterrupt");
  }
  CHECK_FALSE(runs("sleep"));
  bool began = false;
  const auto running = submit("run_code", {{"code", "print(); time.sleep(500)"}, {"stream", true}},
                              [&](std::string_view /*event*/, std::string_view /*data*/) { began = true; });
  const auto behind = submit("run_code", {{"code", "x = 2"}});
  client().wait_until([&] { return began; });
  for (const auto request : {behind, running}) {
    client().call("cancel", {{"request", request}});
    CHECK(error_of([&] { client().wait(request); }).code == Code::cancelled);
  }
  CHECK(value_of(*this, "x") == "1");

  const Value deaf = run_code(*this, "signal.signal(2, signal.SIG_IGN); time.sleep(500)", {{"timeout_ms", 2000}});
  CHECK((deaf["timed_out"].flag() && deaf["state_lost"].flag()));
  for (const auto& [fatal, cause] : {std::pair("import os; os._exit(9)", "the code 9"),
                                     {"a = []\nwhile True: a.append(bytearray(1 << 20))", "out of memory"}}) {
    const Value ended = run_code(*this, fatal);
    CHECK((ended["fresh"].flag() && ended["state_lost"].flag()));
    CHECK_THAT(ended["exception"]["message"].text(), Contains(cause));
  }
  CHECK_THAT(refusal([&] { run_code(*this, "1", {{"env", Map{{"PATH", "/none"}}}}); }), Contains("needs Python 3.8"));
  CHECK(value_of(*this, "1 + 1") == "2");
}

TEST_CASE("a ready interpreter takes its caller's settings and shares no randomness") {
  Rig rig("templates.default = {warm = 1, python = 'import os, random, tempfile; made = tempfile.mktemp()'}");
  protocol::Acquire terms;
  terms.env = {{"MODE", "fast"}};
  terms.cwd = "/tmp";
  const std::string box = rig.client().acquire(terms).sandbox;
  CHECK(value_in(rig, box, "os.environ['MODE'], os.getcwd(), made[:5]") == "('fast', '/tmp', '/tmp/')");
  value_in(rig, box, "os.chdir('/usr'); os.environ['MODE'] = 'own'");
  CHECK(value_in(rig, box, "os.environ['MODE'], os.getcwd()") == "('own', '/usr')");
  const Value other = run_code(rig, "import os; print(os.getuid(), os.getcwd(), 'made' in dir())", {{"user", "user"}});
  CHECK(other["stdout"].text() == "1000 /home/user False\n");

  std::set<std::string> drawn;
  for (const std::string& one : {box, rig.box(), rig.client().acquire().sandbox, rig.client().fork(box).at(0)}) {
    for (const char* draw : {"random.random()", "tempfile.mktemp()"}) drawn.insert(value_in(rig, one, draw));
  }
  CHECK(drawn.size() == 8);
}

TEST_CASE_METHOD(Rig, "an interpreter's state follows checkpoints and forks") {
  run_code(*this, "import os, random, time; x = 1; random.seed(5)");
  const std::string saved = client().checkpoint(box()).checkpoint;
  const std::string drawn = value_of(*this, "x = 2; random.random()");
  CHECK(drawn == value_of(*this, "random.Random(5).random()"));  // the original is no copy
  client().restore(box(), saved);
  CHECK(value_of(*this, "x") == "1");
  CHECK(value_of(*this, "random.random()") != drawn);

  bool began = false;
  const auto running = submit(
      "run_code",
      {{"code", "print()\nwhile not os.path.exists('/go'): time.sleep(0.05)\ny = random.random()"}, {"stream", true}},
      [&](std::string_view /*event*/, std::string_view /*data*/) { began = true; });
  client().wait_until([&] { return began; });
  std::vector<std::string> all = client().fork(box(), 2);
  all.push_back(box());
  std::set<std::string> values;
  for (const std::string& one : all) {
    output_in(one, ": >/go");
    values.insert(value_in(*this, one, "y"));
  }
  CHECK(values.size() == 3);
  CHECK(client().wait(running)["exception"].is_nil());

  const auto endless = submit("run_code", {{"code", "open('/began', 'w'); time.sleep(500)"}});
  REQUIRE(eventually([&] { return sh("test -e /began").exit_code == 0; }));
  client().restore(box(), client().checkpoint(box()).checkpoint);
  CHECK(error_of([&] { client().wait(endless); }).code == Code::interrupted);
  CHECK(run_code(*this, "1", {{"reset", true}})["fresh"].flag());
}

TEST_CASE_METHOD(Rig, "sandpool code prints results and saves images") {
  const TempFolder folder;
  const std::string said = io::run_tool({{"/bin/sh", "-c", R"sh(export SANDPOOL_SOCKET="$1"
      printf 'class P:\n  def _repr_png_(self): return b"png"\n  def __repr__(self): return "P"' | "$0" code "$2" -
      "$0" code "$2" 'print(1); [P(), 2]'; "$0" code "$2" --save "$3" 'display(P()); P()' 2>/dev/null
      "$0" code "$2" '1/0'; echo $?)sh",
                                          program_path("sandpool"), daemon().socket(), box(), folder / "new"}});
  CHECK_THAT(said, StartsWith("1\n[P, 2]\nP\nP\nTraceback") && EndsWith("by zero\n1\n"));
  CHECK(read_text(folder / "new/result-2.png") == "png");
}

}  // namespace
}  // namespace sandpool::testing
