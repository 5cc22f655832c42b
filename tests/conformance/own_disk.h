// A daemon whose state folder is a file system that only its test sees.
#pragma once

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>

#include <filesystem>

#include "tests/conformance/fixture.h"

namespace sandpool::testing {

struct OwnDisk {
  explicit OwnDisk(const std::string& config = "templates.default.warm = 1") {
    if (unshare(CLONE_NEWNS) != 0 || mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0)
      skip("mounting a disk needs root");
    state = rig.emplace(config).daemon().folder() / "state";
  }

  ~OwnDisk() {  // NOLINT(bugprone-exception-escape): that fails the test, as it should
    make_room();
    if (rig->daemon().running()) rig->daemon().stop(SIGTERM);
    umount2(state.c_str(), MNT_DETACH);
    std::filesystem::remove_all(state);
  }

  /// Restarts the daemon on an empty one, in memory.
  void mount_small() {
    rig->restart(SIGTERM, [&] { REQUIRE(mount("small", state.c_str(), "tmpfs", 0, "size=1000m") == 0); });
  }

  /// Takes all its space but `room`.
  void fill(uint64_t room = 0) const {
    const Fd filler = open_file(state + "/filler", O_WRONLY | O_CREAT | O_TRUNC);
    // A guest may take some of it meanwhile.
    REQUIRE(eventually([&] {
      return fallocate(filler.get(), 0, 0, static_cast<off_t>(std::filesystem::space(state).free - room)) == 0;
    }));
  }

  void make_room() const { std::filesystem::remove(state + "/filler"); }

  std::optional<Terminal> rig;
  std::string state;
};

}  // namespace sandpool::testing
