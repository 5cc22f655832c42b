// The default template as a developer's machine, and the parts of sessions and costs that depend on the guest's kernel.
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

TEST_CASE_METHOD(Rig, "what a model types first works") {
  const Value result = call("exec", {{"user", "user"}, {"command", R"sh(set -e
    python -V | cut -c1-8; printf é | wc -m; locale charmap; sudo id -u; sudo -u nobody id -un
    echo 'int main(void) { return 6 * 7; }' >answer.c; make -s answer; ./answer || echo $?
    git init -q; git add answer.c; git commit -qm First; git log --format=%an
    ! getent hosts packages.test)sh"}});
  CHECK(result["stdout"].text() + result["stderr"].text() == "Python 3\n1\nUTF-8\n0\nnobody\n42\nsandpool\n");
  CHECK(result["network_refused"].items().at(0).text() == "packages.test");
  CHECK(sh("sudo -n id", {{"user", "nobody"}, {"cwd", "/"}}).exit_code != 0);
}

TEST_CASE_METHOD(Rig, "a session outlasts a timeout and goes on in a fork and each command has its own cost") {
  call("start_interpreter", {{"interpreter", "main"}, {"language", "bash"}});
  const auto in_session = [&](const std::string& sandbox, const char* command, Map more = {}) {
    more.insert(more.end(), {{"sandbox", sandbox}, {"session", "main"}, {"command", command}});
    return protocol::from_result<ExecResult>(client().call("exec", std::move(more)));
  };
  const char* hungry = "cd /usr; word=kept; sleep 600 & dd if=/dev/zero of=/dev/null bs=64M count=1";
  CHECK(in_session(box(), hungry).usage.peak_memory_bytes >= 64 * kMiB);
  CHECK(sh(hungry).usage.peak_memory_bytes >= 64 * kMiB);
  const ExecResult cut = in_session(box(), "(setsid yes >/dev/null &); tail -f /dev/null", {{"timeout_ms", 1500}});
  CHECK((cut.timed_out && cut.usage.duration >= Millis(1400) && cut.usage.cpu > Millis(0)));
  const ExecResult later = in_session(client().fork(box()).at(0), "echo $PWD $word; kill $!; pgrep -c 'yes|tail'");
  CHECK(later.out.data + later.err.data == "/usr kept\n0\n");
  CHECK(later.usage.peak_memory_bytes < 64 * kMiB);
}

}  // namespace
}  // namespace sandpool::testing
