// Terminals, by the protocol and through `sandpool shell`.
#include <pty.h>
#include <sys/ioctl.h>

#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

/// A terminal in a rig's sandbox, and all that it has shown.
class Screen {
 public:
  explicit Screen(Rig& rig, Map arguments = {})
      : rig_(rig), process_(rig.call("terminal", std::move(arguments))["process"]) {
    attach();
  }

  void attach(bool replay = true) {
    attached_ = rig_.submit("attach", {{"process", process_}, {"replay", replay}},
                            [this](std::string_view /*event*/, std::string_view data) { shown += data; });
  }
  Value call(std::string_view op, Map arguments) {
    arguments.emplace_back("process", process_);
    return rig_.call(op, std::move(arguments));
  }
  void type(const std::string& keys) { call("input", {{"data", keys}}); }
  void await(const std::string& text) {
    const bool came = eventually([&] {
      rig_.client().call("ping");
      return shown.find(text) != std::string::npos;
    });
    INFO(text << " in " << printable(shown));
    REQUIRE(came);
  }
  Value end() { return rig_.client().wait(attached_); }

  std::string shown;

 private:
  Rig& rig_;
  Value process_;
  Client::RequestId attached_ = 0;
};

TEST_CASE_METHOD(Rig, "a terminal has a login shell with a size and with keys that signal") {
  Screen screen(*this, {{"rows", 30}, {"columns", 100}, {"user", "user"}});
  screen.type(
      "echo $(stty size) $TERM $(whoami) $(test -t 0 -a -t 2 -a -O $(tty) && shopt -q login_shell && echo own)\n");
  screen.await("30 100 xterm-256color user own");
  screen.type("sh -c 'trap \"echo size \\$(stty size)\" WINCH; echo $((6*7)); while :; do sleep 0.1; done'\n");
  screen.await("42\r\n");
  screen.call("resize", {{"rows", 50}, {"columns", 132}});
  screen.await("size 50 132");
  screen.type("\3");
  REQUIRE(eventually([&] { return sh("pgrep -u user -x sh").exit_code != 0; }));
  screen.type("sh -c 'echo $((7*7)); exec sleep 500'; echo ended $?\n");
  screen.await("49\r\n");
  REQUIRE(eventually([&] { return sh("pgrep -fx 'sleep 500'").exit_code == 0; }));
  screen.call("signal", {{"signal", SIGQUIT}});
  screen.await("ended 131");
  screen.type("exit 7\n");
  CHECK(screen.end()["exit_code"].number() == 7);
  CHECK_THAT(refusal([&] { screen.call("resize", {{"rows", 0}, {"columns", 1}}); }), Contains("from 1 to 65535"));
  const Value plain = call("spawn", shell("true"))["process"];
  CHECK_THAT(refusal([&] {
               call("resize", {{"process", plain}, {"rows", 1}, {"columns", 1}});
             }),
             Contains("no terminal"));
}

TEST_CASE_METHOD(Rig, "a terminal loses no output or input and lasts through a restore and a pause") {
  Screen lines(*this, shell("seq 20000"));
  CHECK(lines.end()["exit_code"].number() == 0);
  CHECK(std::ranges::count(lines.shown, '\n') == 20000);
  CHECK_THAT(lines.shown, EndsWith("20000\r\n"));

  Screen reopened(*this, shell("own=$(tty); exec </dev/null >/dev/null 2>&1; sleep 0.2; echo back >$own"));
  reopened.end();
  CHECK(reopened.shown == "back\r\n");

  Screen counter(*this, shell("stty -echo; echo go; wc -c"));
  counter.await("go");
  call("pause");
  const std::string saved = client().checkpoint(box()).checkpoint;
  client().restore(box(), saved);
  CHECK(error_of([&] { counter.end(); }).code == Code::interrupted);
  counter.attach(false);
  call("pause");
  std::string pasted;
  while (pasted.size() < 100'000) pasted += "123456789\n";
  counter.call("input", {{"data", pasted}, {"eof", true}});
  counter.end();
  CHECK(counter.shown == "go\r\n100000\r\n");
}

/// `sandpool shell` at a terminal of the test's own.
class Typist {
 public:
  explicit Typist(Rig& rig, const std::string& sandbox) {
    int master = -1;
    int slave = -1;
    const winsize size{.ws_row = 33, .ws_col = 111};
    check(openpty(&master, &slave, nullptr, nullptr, &size), "cannot make a terminal");
    master_ = Fd(master);
    slave_ = Fd(slave);
    set_nonblocking(master);
    io::Invocation invocation{.argv = {program_path("sandpool"), "shell", "--socket", rig.daemon().socket()},
                              .env = {"TERM=vt100"},
                              .fds = {slave, slave, slave}};
    if (!sandbox.empty()) invocation.argv.push_back(sandbox);
    child.emplace(invocation);
    await("# ");
  }

  void type(std::string_view keys) const { write_all(master_.get(), keys, "keys"); }
  void resize(winsize size) {
    ioctl(master_.get(), TIOCSWINSZ, &size);
    child->signal(SIGWINCH);
  }
  bool is_raw() const {
    termios modes{};
    tcgetattr(slave_.get(), &modes);
    return (modes.c_lflag & ICANON) == 0;
  }
  void await(const std::string& text) {
    const bool came = eventually([&] {
      std::array<char, 4096> buffer{};
      shown_.append(buffer.data(), std::max<ssize_t>(read(master_.get(), buffer.data(), buffer.size()), 0));
      return shown_.find(text) != std::string::npos;
    });
    INFO(text << " in " << printable(shown_));
    REQUIRE(came);
  }

  std::optional<io::Child> child;

 private:
  Fd master_;
  Fd slave_;
  std::string shown_;
};

TEST_CASE_METHOD(Rig, "sandpool shell passes on keys and sizes and leaves the terminal as it was") {
  Typist typist(*this, "");
  CHECK(typist.is_raw());
  typist.type("echo $TERM $(stty size)\r");
  typist.await("vt100 33 111");
  typist.resize({.ws_row = 40, .ws_col = 90});
  typist.type("until [ \"$(stty size)\" = '40 90' ]; do sleep 0.1; done; sh -c 'echo $((6*7)); exec sleep 500'\r");
  typist.await("42\r\n");
  const std::string own = client().call("list")["sandboxes"].items().at(0)["sandbox"].text();
  REQUIRE(eventually([&] { return !output_in(own, "pgrep -x sleep || true").empty(); }));
  typist.type("\3");
  REQUIRE(eventually([&] { return output_in(own, "pgrep -x sleep || true").empty(); }));
  typist.type("exit 5\r");
  CHECK(typist.child->wait() == 5);
  CHECK_FALSE(typist.is_raw());
  CHECK(eventually([&] { return client().call("list")["sandboxes"].items().empty(); }));
}

TEST_CASE_METHOD(Rig, "a shell is hung up when its client leaves in any way") {
  for (const bool killed : {false, true}) {
    Typist typist(*this, box());
    if (killed) {
      typist.type("PS1=plain$((6*7)) exec sh\r");  // which passes no hang-up on
      typist.await("plain42");
    }
    typist.type("nohup tail -f /dev/null >/dev/null 2>&1 & sleep 500\r");
    REQUIRE(eventually([&] { return runs("sleep") && runs("tail"); }));
    killed ? typist.child->signal(SIGKILL) : typist.type("~.");
    typist.child->wait();
    CHECK(typist.is_raw() == killed);
    CHECK(eventually([&] { return !runs("sleep") && !runs("bash"); }));
    CHECK(output("pkill -x tail && echo survived") == "survived\n");
  }
  const std::string piped =
      io::run_tool({{"/bin/sh", "-c", R"(printf 'a\n~.' | "$0" shell --socket "$1" "$2" -- wc -c)",
                     program_path("sandpool"), daemon().socket(), box()}});
  CHECK_THAT(piped, EndsWith("5\r\n"));
  CHECK_NOTHROW(io::run_tool({{"/bin/sh", "-c", R"(echo cat | "$0" shell --socket "$1" "$2")", program_path("sandpool"),
                               daemon().socket(), box()}},
                             {std::chrono::minutes(2)}));
}

}  // namespace
}  // namespace sandpool::testing
