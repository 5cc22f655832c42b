// What the daemon holds, as the kernel tells it.
#include <sys/statvfs.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "bench/load/chaos/daemon.h"
#include "core/error.h"
#include "core/text.h"
#include "io/process.h"

namespace sandpool::load::chaos {
namespace {

namespace fs = std::filesystem;

/// A folder that goes meanwhile must not end the walk, as it would that of a recursive iterator.
std::vector<fs::directory_entry> entries_of(const fs::path& folder) {
  std::vector<fs::directory_entry> entries;
  std::error_code gone;
  for (fs::directory_iterator entry(folder, gone); entry != fs::directory_iterator(); entry.increment(gone))
    entries.push_back(*entry);
  return entries;
}

uint64_t count_below(const fs::path& folder, std::string_view prefix) {
  uint64_t count = 0;
  for (const fs::directory_entry& entry : entries_of(folder)) {
    count += entry.path().filename().string().starts_with(prefix) ? 1 : 0;
    if (std::error_code gone; !entry.is_symlink(gone) && entry.is_directory(gone)) count += count_below(entry, prefix);
  }
  return count;
}

}  // namespace

std::vector<pid_t> children_of(pid_t parent) {
  std::vector<pid_t> children;
  for (const fs::directory_entry& thread : entries_of(cat("/proc/", parent, "/task"))) {
    std::ifstream list(thread.path() / "children");
    for (pid_t child = 0; list >> child;) children.push_back(child);
  }
  return children;
}

uint64_t count_descriptors(pid_t daemon) { return entries_of(cat("/proc/", daemon, "/fd")).size(); }
uint64_t count_cgroups(pid_t maker) { return count_below("/sys/fs/cgroup", cat("sandpool-", maker, "-")); }

Levels measure_levels(const DaemonUnderTest& subject) {
  const pid_t daemon = subject.pid();
  const pid_t supervisor = subject.supervisor();
  // Deeper ones are gVisor's stubs for its guest's processes. Their number varies, and they end with its kernel.
  uint64_t processes = subject.orphans().size();
  for (const pid_t child : subject.children()) processes += 1 + children_of(child).size();
  // Not a sum over the files, which would miss those that have no name.
  struct statvfs disk {};
  check(statvfs(subject.disk().c_str(), &disk), "cannot measure", subject.disk());
  return {.descriptors = count_descriptors(daemon) + count_descriptors(supervisor),
          .processes = processes,
          .mounts = static_cast<uint64_t>(std::ranges::count(read_text(cat("/proc/", daemon, "/mountinfo")), '\n')),
          .cgroups = count_cgroups(daemon) + count_cgroups(supervisor),
          .files = count_below(subject.disk(), ""),
          .disk_bytes = (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
          .memory_bytes = io::usage_of(daemon).memory + io::usage_of(supervisor).memory};
}

}  // namespace sandpool::load::chaos
