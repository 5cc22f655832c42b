// Finding the daemon's own cgroups on the kinds of host that there are.
#include "jail/cgroups.h"

#include "tests/support/checks.h"

namespace sandpool::testing {
namespace {

std::string located(std::string_view mounts, std::string_view membership) {
  std::string text;
  for (const auto& [layer, one] : jail::locate_controllers(mounts, membership))
    text += cat(layer, one.unified ? " 2 " : " 1 ", one.folder, "\n");
  return text;
}

TEST_CASE("each controller is found in the hierarchy that has it") {
  constexpr std::string_view kUnified = "30 20 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";
  CHECK(located(kUnified, "0::/a:b.scope\n") ==
        "cpu 2 /cg/a:b.scope\nio 2 /cg/a:b.scope\nmemory 2 /cg/a:b.scope\npids 2 /cg/a:b.scope\n");
  constexpr std::string_view kLegacy =
      "31 20 0:27 / /cg/set rw - cgroup cgroup rw,cpuset\n"
      "32 20 0:28 / /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
      "33 20 0:29 /box /cg/blkio rw - cgroup cgroup rw,blkio\n"
      "34 20 0:30 /box /cg/pids rw - cgroup cgroup rw,pids\n";
  CHECK(located(kLegacy, "4:cpuset:/x\n3:cpu,cpuacct:/\n2:blkio:/box/in\n1:pids:/boxed\n0::/\n") ==
        "cpu 1 /cg/cpu\nio 1 /cg/blkio/in\n");
  CHECK(located(kUnified, "0::/../outside\n").empty());
  CHECK(located("", "").empty());
}

}  // namespace
}  // namespace sandpool::testing
