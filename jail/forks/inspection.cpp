#include "jail/forks/inspection.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "core/text.h"

namespace sandpool::jail::forks {
namespace {

constexpr std::array kNamespaces{"ns/user", "ns/mnt", "ns/pid", "ns/ipc", "ns/uts", "ns/net", "ns/cgroup"};
constexpr std::string_view kNoCapability = "0000000000000000";

void require(bool holds, std::string_view what) {
  if (!holds) throw Failure(Code::unavailable, cat("its clone is not jailed: it ", what));
}

/// From the text of /proc/PID/status.
std::string_view field_of(std::string_view status, std::string_view name) {
  const size_t start = status.find(cat("\n", name, ":"));
  if (start == std::string_view::npos) return "?";
  status.remove_prefix(start + name.size() + 2);
  return trim(status.substr(0, status.find('\n')));
}

struct stat look_at(const Fd& process, const char* name) {
  struct stat status {};
  check(fstatat(process.get(), name, &status, 0), "cannot inspect a process's", name);
  return status;
}

void require_only(const Fd& process, const std::string& folder, std::span<const int> given) {
  const std::filesystem::directory_iterator open(folder + "/fd");
  require(static_cast<size_t>(std::distance(begin(open), end(open))) == given.size(), "has other descriptors");
  for (size_t fd = 0; fd < given.size(); ++fd) {
    struct stat ours {};
    check(fstat(given[fd], &ours), "cannot examine a descriptor");
    const struct stat its = look_at(process, cat("fd/", fd).c_str());
    require(its.st_dev == ours.st_dev && its.st_ino == ours.st_ino, "has a descriptor that it was not given");
  }
}

}  // namespace

Inspection::Inspection(const Jail& jail, pid_t server) : jail_(jail) {
  const std::string folder = cat("/proc/", server);
  const Fd process = open_file(folder, O_PATH);
  for (const char* name : kNamespaces) namespaces_.push_back(look_at(process, name).st_ino);
  filters_ = std::atoi(std::string(field_of(read_text(folder + "/status"), "Seccomp_filters")).c_str());
  const std::string maps = read_text(folder + "/maps");
  for (const std::string_view line : split(trim(maps), '\n')) {
    if (split(line, ' ').at(1).ends_with('s'))
      throw Failure(Code::unsupported, "its clones would share this memory: " + printable(line));
  }
}

void Inspection::require_own_namespaces(const Fd& process) const {
  for (size_t i = 0; i < kNamespaces.size(); ++i)
    require(look_at(process, kNamespaces[i]).st_ino != namespaces_[i], cat("has the server's ", kNamespaces[i]));
  const struct stat root = look_at(process, "root");
  const struct stat current = look_at(process, "cwd");
  require(root.st_dev == current.st_dev && root.st_ino == current.st_ino, "is in a folder outside its root");
}

void Inspection::require_jailed(pid_t clone, const Cgroup& cgroup, std::span<const int> given) const {
  const std::string folder = cat("/proc/", clone);
  const Fd process = open_file(folder, O_PATH);
  const std::string status = read_text(folder + "/status");
  const auto has = [&](std::string_view name, std::string_view value) { return field_of(status, name) == value; };
  require(has("Threads", "1"), "has other threads");
  require(has("NoNewPrivs", "1"), "can gain privileges");
  require(has("Seccomp_filters", cat(filters_ + (jail_.has("seccomp") ? 2 : 1))), "lacks a seccomp filter");
  require(cgroup.holds(clone), "is not in its cgroup");
  require_only(process, folder, given);
  if (const auto uid = jail_.uid_for(clone)) {
    const std::string ids = cat(*uid, "\t", *uid, "\t", *uid, "\t", *uid);
    require(has("Uid", ids) && has("Gid", ids) && has("Groups", ""), "has no uid of its own");
  }
  if (!jail_.config().enabled) return;
  require(has("CapPrm", kNoCapability), "has capabilities");
  if (!jail_.has("namespaces")) return;
  require(field_of(status, "NSpid").ends_with("\t1"), "shares its process ids");
  require_own_namespaces(process);
  const std::string mounts = read_text(folder + "/mounts");
  require(mounts.starts_with("empty / tmpfs ro,") && std::ranges::count(mounts, '\n') == 1, "has files in its root");
}

}  // namespace sandpool::jail::forks
