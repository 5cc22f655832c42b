// A jail's Landlock rules. They repeat what its root allows, so that either holds without the other.
#include <fcntl.h>
#include <linux/landlock.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>

#include "jail/jailer/steps.h"
#include "jail/landlock_rights.h"

namespace sandpool::jail {
namespace {

// Debian 12's headers stop at version 2.
constexpr uint64_t kTruncate = uint64_t{1} << 14;
constexpr uint64_t kDeviceIoctl = uint64_t{1} << 15;
constexpr uint64_t kConnectTcp = 2;

constexpr uint64_t kRead = LANDLOCK_ACCESS_FS_READ_FILE;
constexpr uint64_t kWrite = LANDLOCK_ACCESS_FS_WRITE_FILE | kTruncate;
constexpr uint64_t kList = LANDLOCK_ACCESS_FS_READ_DIR;
constexpr uint64_t kMake = LANDLOCK_ACCESS_FS_MAKE_REG | LANDLOCK_ACCESS_FS_MAKE_SOCK | LANDLOCK_ACCESS_FS_REMOVE_FILE;
constexpr uint64_t kWork = LANDLOCK_ACCESS_FS_MAKE_REG | LANDLOCK_ACCESS_FS_MAKE_DIR | LANDLOCK_ACCESS_FS_MAKE_SYM |
                           LANDLOCK_ACCESS_FS_REMOVE_FILE | LANDLOCK_ACCESS_FS_REMOVE_DIR | LANDLOCK_ACCESS_FS_REFER;

}  // namespace

Fd make_ruleset(const Spec& spec, int passed) {
  LandlockRights handled = all_landlock_rights();
  if (spec.access.uses_network) handled.network &= ~kConnectTcp;
  Fd ruleset(static_cast<int>(
      check(syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0), "cannot make Landlock's rules")));
  const auto allow_fd = [&](int fd, uint64_t rights, std::string_view name) {
    const landlock_path_beneath_attr rule{rights & handled.files, fd};
    // A file in memory has no path, and so needs no rule.
    if (syscall(SYS_landlock_add_rule, ruleset.get(), LANDLOCK_RULE_PATH_BENEATH, &rule, 0) < 0 && errno != EBADFD)
      check(-1, "cannot make Landlock's rule for", name);
  };
  const auto allow = [&](const std::string& path, uint64_t rights) {
    allow_fd(open_file(path, O_PATH).get(), rights | (std::filesystem::is_directory(path) ? kList : 0), path);
  };
  for (const std::string& path : spec.access.executable) allow(path, kRead | LANDLOCK_ACCESS_FS_EXECUTE);
  for (const std::string& path : spec.access.readable) allow(path, kRead);
  for (const std::string& path : spec.access.devices) allow(path, kRead | kWrite | kDeviceIoctl);
  if (spec.namespaces) allow("/proc", kRead);
  if (std::filesystem::current_path() != "/") {
    allow(".", kRead | kWrite | (spec.access.makes_files ? kMake : 0) | (spec.access.works_in_folder ? kWork : 0) |
                   (spec.access.runs_own_files ? LANDLOCK_ACCESS_FS_EXECUTE : 0));
  }
  for (int fd = 0; fd < passed; ++fd) {
    if (struct stat status{}; fstat(fd, &status) == 0 && S_ISREG(status.st_mode))
      allow_fd(fd, (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDWR ? kRead | kWrite : kRead, "a passed file");
  }
  return ruleset;
}

void enforce(const Fd& ruleset) {
  check(syscall(SYS_landlock_restrict_self, ruleset.get(), 0), "cannot enforce Landlock's rules");
}

}  // namespace sandpool::jail
