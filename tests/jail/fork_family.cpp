// The processes of a fork server end with it.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "jail/forks/family.h"
#include "tests/support/checks.h"

namespace sandpool::testing {
namespace {

TEST_CASE("a fork server's leftover processes are ended even when no descriptor is free") {
  auto family = std::make_shared<jail::forks::Family>(jail::Jail::of(Config()), jail::ResourceLimits());
  pid_t leftover = 0;
  family->start_server([&](const jail::Cgroup* /*unused*/) {
    if ((leftover = fork()) == 0) _exit(static_cast<int>(sleep(20)));
    return std::make_unique<io::Child>(io::Launch{.argv = {"/bin/true"}});
  });
  rlimit usual{};
  REQUIRE(getrlimit(RLIMIT_NOFILE, &usual) == 0);
  const rlimit none{0, usual.rlim_max};
  REQUIRE(setrlimit(RLIMIT_NOFILE, &none) == 0);
  family.reset();
  REQUIRE(setrlimit(RLIMIT_NOFILE, &usual) == 0);
  CHECK(waitpid(leftover, nullptr, WNOHANG) == -1);
}

}  // namespace
}  // namespace sandpool::testing
