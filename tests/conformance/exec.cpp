// Commands: their input, output, settings and ends.
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

using namespace std::string_literals;

TEST_CASE_METHOD(Rig, "the default template has Python and the usual tools") {
  CHECK(output("python3 -c 'print(6*7)'; bash -c 'echo $((6*7))'; git init -q r && git -C r status -s") == "42\n42\n");
  CHECK(output("python3 -c 'print(len(\"é\"), \"é\")'; printf é | LANG=C.UTF-8 wc -m") == "1 é\n1\n");
  CHECK(output("python3 -c 'import socket; s = socket.create_server((socket.gethostname(), 0)); "
               "socket.create_connection(s.getsockname()); print(1)'") == "1\n");
  CHECK(output("ip route | grep -v 'dev lo' || true").empty());
}

TEST_CASE_METHOD(Rig, "output is exactly the bytes that were written") {
  const ExecResult result = sh(R"(printf '\376\000x'; printf abc >&2; exit 3)");
  CHECK(result.out.data == "\376\0x"s);
  CHECK(result.err.data == "abc");
  CHECK(result.exit_code == 3);
  CHECK_FALSE((result.signal || result.timed_out || result.oom_killed || result.truncated));
  CHECK(call("exec", {{"argv", Array{"printf", "%s|", "", "a b", "$HOME;", "\xff"}}})["stdout"].text() ==
        "|a b|$HOME;|\xff|");
}

TEST_CASE_METHOD(Rig, "stdin of any size reaches the command") {
  const std::string data = Dice(1).bytes(3 * kMiB);
  CHECK((output("cat", {{"stdin", Bytes{data}}}) == data));
  CHECK(output("cat").empty());
  CHECK(output("cat", {{"stdin", ""}}).empty());
  CHECK(output("head -c 1 | wc -c", {{"stdin", Bytes{data}}}) == "1\n");

  std::string echoed;
  const auto cat = submit("exec", shell("cat", {{"stdin", "a"}, {"stdin_open", true}, {"stream", true}}),
                          [&](auto /*event*/, auto bytes) { echoed += bytes; });
  client().call("send", {{"request", cat}, {"data", "b"}});
  client().wait_until([&] { return echoed == "ab"; });
  client().call("send", {{"request", cat}, {"eof", true}});
  CHECK(client().wait(cat)["exit_code"].number() == 0);
}

TEST_CASE_METHOD(Rig, "collected output is capped and streamed output is not") {
  const ExecResult capped = sh("head -c 6000000 /dev/zero; echo done >&2");
  CHECK(capped.out.data.size() == protocol::kDefaultMaxOutput);
  CHECK(capped.err.data == "done\n");
  CHECK(capped.truncated);
  CHECK_FALSE(sh("printf abc", {{"max_output", 3}}).truncated);
  CHECK(sh("printf abcd", {{"max_output", 3}}).out.data == "abc");

  std::string streamed;
  std::string expected;
  for (int i = 1; i <= 1'000'000; ++i) expected += cat(i, "\n");
  client().wait(
      submit("exec", shell("seq 1000000", {{"stream", true}}), [&](auto /*event*/, auto data) { streamed += data; }));
  CHECK((streamed == expected));
}

TEST_CASE_METHOD(Rig, "a command ends when its process does") {
  CHECK(output("echo up; sleep 600 &") == "up\n");
  CHECK(eventually([&] { return runs("sleep"); }));
  output("(until [ -e go ]; do sleep 0.1; done; seq 100000 && touch survived) &");
  output("touch go; until [ -e survived ]; do sleep 0.1; done");
  CHECK(sh("yes & sleep 0.2", {{"max_output", 10}}).exit_code == 0);
}

TEST_CASE_METHOD(Rig, "a timeout ends all that the command started") {
  output("setsid sleep 0; tail -f /dev/null &");
  const ExecResult result = sh("echo early; trap '' TERM; setsid sleep 500 & sleep 500 & wait", {{"timeout_ms", 2000}});
  CHECK(result.timed_out);
  CHECK(result.exit_code == 137);
  CHECK_FALSE(result.oom_killed);
  CHECK(result.out.data == "early\n");
  CHECK_FALSE(runs("sleep"));
  CHECK(runs("tail"));
}

TEST_CASE_METHOD(Rig, "a signal is told from an exit code") {
  const ExecResult killed = sh("kill -KILL $$");
  CHECK(killed.exit_code == 137);
  CHECK(killed.signal == 9);
  CHECK_FALSE((killed.timed_out || killed.oom_killed));
  CHECK_FALSE(sh("exit 137").signal);
  CHECK(sh("kill -PIPE $$").signal == 13);
}

TEST_CASE_METHOD(Rig, "a missing command is reported as a shell would") {
  const auto run = [&](const char* name) {
    const Value result = call("exec", {{"argv", Array{name}}});
    return cat(result["exit_code"].number(), " ", result["stdout"].text(), result["stderr"].text());
  };
  output("echo 'echo no shebang' > script; chmod +x script");
  CHECK(run("nope") == "127 nope: command not found\n");
  CHECK(run("./nope") == "127 ./nope: No such file or directory\n");
  CHECK(run("/etc/passwd") == "126 /etc/passwd: Permission denied\n");
  CHECK(run("./script") == "0 no shebang\n");
}

TEST_CASE_METHOD(Rig, "a command has its env and cwd and user") {
  CHECK(output("echo $A $PWD $HOME; id -un", {{"env", Map{{"A", "b=c"}}}, {"cwd", "/tmp"}}) ==
        "b=c /tmp /root\nroot\n");
  CHECK(output("echo $PWD $USER > /dev/stdout; id -G", {{"user", "user"}}) == "/home/user user\n1000\n");
  CHECK(output("id -u; id -G", {{"user", "4242"}}) == "4242\n0\n");
  call("write_file", {{"path", "/tmp/bare"}, {"data", Bytes{"x"}}, {"user", "4242"}});
  CHECK(output("stat -c %u:%g /tmp/bare") == "4242:0\n");
  CHECK(sh("touch /etc/x", {{"user", "user"}}).exit_code == 1);
  CHECK(output("ls /proc/$$/fd") == "0\n1\n2\n");
  CHECK(output("exec ps -o comm= -s $$") == "ps\n");

  const Error no_folder = error_of([&] { sh("true", {{"cwd", "/nowhere"}}); });
  CHECK_THAT(no_folder.message, Contains("'/nowhere'"));
  CHECK(no_folder.may_have_started == false);
  CHECK_THAT(refusal([&] { sh("true", {{"user", "4294967295"}}); }), Contains("no user"));
  CHECK_THAT(refusal([&] { sh(std::string(200'000, ' ')); }), Contains("too_large") && Contains("stdin"));
  protocol::Array nearly_two_mib{"/bin/true"};
  nearly_two_mib.resize(30, std::string(64 * kKiB, 'x'));
  CHECK(call("exec", {{"argv", nearly_two_mib}})["exit_code"].number() == 0);
}

TEST_CASE_METHOD(Rig, "many commands run at once") {
  // None can end until all have started.
  constexpr int kCount = 40;
  output("mkfifo gate");
  std::vector<Client::RequestId> ids;
  ids.reserve(kCount);
  for (int i = 0; i < kCount; ++i) ids.push_back(start(cat("exec 3<>gate; echo ready; read go <&3; exit ", i)));
  output(cat("seq ", kCount, " | tr -dc '\\n' > gate"));
  for (size_t i = 0; i < ids.size(); ++i) CHECK(client().wait(ids[i])["exit_code"].number() == i);
}

TEST_CASE_METHOD(Rig, "cancel kills a command") {
  const auto id = start("sleep 500 & yes");
  CHECK(client().call("cancel", {{"request", id}})["cancelled"].flag());
  const Error error = error_of([&] { client().wait(id); });
  CHECK(error.code == Code::cancelled);
  CHECK(error.may_have_started == true);
  CHECK_FALSE((runs("sleep") || runs("yes")));
  CHECK_FALSE(client().call("cancel", {{"request", id}})["cancelled"].flag());
}

TEST_CASE_METHOD(Rig, "the agent outlives a command that exhausts memory") {
  const ExecResult result = sh("exec python3 -c 'a = []\nwhile True: a.append(bytearray(1 << 20))'");
  CHECK(result.oom_killed);
  CHECK(result.signal == 9);
  CHECK_FALSE(result.timed_out);
  CHECK_FALSE(sh("kill -KILL $$").oom_killed);
  for (const char* path : {"/dev/shm/x", "/run/x", "/dev/x"})
    CHECK_THAT(sh(cat("cat /dev/zero > ", path)).err.data, Contains("No space left"));
  CHECK(output("echo alive") == "alive\n");
}

TEST_CASE_METHOD(Rig, "a command that creeps up to the memory limit is ended and its neighbour is not") {
  const auto neighbour = start("echo up; exec cat", {{"stdin_open", true}});
  // Each step reads a file, so the kernel always finds something to drop, and sees no need to kill.
  const ExecResult result = sh(R"(exec python3 -c 'import sys, time
held = [b"x" * (130 << 20)]
while True: held.append(b"x" * (1 << 20)); open(sys.executable, "rb").read(1 << 20); time.sleep(0.02)')");
  CHECK(result.oom_killed);
  client().call("send", {{"request", neighbour}, {"eof", true}});
  CHECK(client().wait(neighbour)["exit_code"].number() == 0);
}

TEST_CASE_METHOD(Rig, "the agent outlives a fork bomb and a wrecked root") {
  CHECK(
      sh("bomb() { while :; do bomb & done; }; (bomb) 2>/dev/null; exec sleep 500", {{"timeout_ms", 3000}}).exit_code !=
      0);
  sh(cat("kill -KILL -1; kill -TERM 1; rmdir /sys/fs/cgroup/commands/*/; ", has_own_kernel() ? "kill -KILL 1" : ""));
  CHECK(output("echo alive") == "alive\n");
  sh("rm -rf /etc /dev/null /usr/bin /root");
  CHECK(call("exec", {{"argv", Array{"ls"}}})["exit_code"].number() == 127);
  client().write_file(box(), "/note", "still here");
  CHECK(client().read_file(box(), "/note") == "still here");
}

TEST_CASE("a guest that crashes is reported as lost") {
  if (!has_own_kernel()) skip("the guest has no kernel of its own to crash");
  Rig rig;
  const Error error = error_of([&] { rig.sh("echo c > /proc/sysrq-trigger"); });
  CHECK(error.code == Code::sandbox_lost);
  CHECK(error.may_have_started == true);
  CHECK_THAT(error.message, Contains("Kernel panic"));
  const Error later = error_of([&] { rig.sh("true"); });
  CHECK(later.code == Code::sandbox_lost);
  CHECK(later.may_have_started == false);
  rig.client().release(rig.box());
}

}  // namespace
}  // namespace sandpool::testing
