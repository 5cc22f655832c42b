#include "server/state_dir.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <thread>

#include "core/error.h"
#include "core/ids.h"
#include "core/logs/log.h"
#include "core/paths.h"
#include "core/units.h"

namespace sandpool::server {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFormat = "sandpool state 1";
/// A daemon that was just killed holds its lock until the kernel has finished with it.
constexpr auto kLockPatience = std::chrono::seconds(1);
/// It may be removing the disks of thousands of machines.
constexpr auto kJanitorPatience = std::chrono::minutes(5);

Fd lock_folder(const std::string& path) {
  make_folders(path, 0700);
  Fd lock = open_file(path + "/format", O_RDWR | O_CREAT | O_NOFOLLOW);
  if (!take_lock(lock, path, kLockPatience)) {
    throw Failure(Code::conflict,
                  cat("another daemon uses the state folder ", path, "; stop it, or choose another --state-dir"));
  }
  const std::string format = read_text(path + "/format");
  if (format.empty()) {
    write_all(lock.get(), cat(kFormat, "\n"), path + "/format");
    for (const std::string& written : {path + "/format", path, parent_path(path)})
      fsync(Fd(open(written.c_str(), O_RDONLY | O_CLOEXEC)).get());
  } else if (trim(format) != kFormat) {
    throw Failure(Code::unsupported, cat(path, " has the format ", quote(trim(format)), " and this version reads '",
                                         kFormat, "'; upgrade sandpool, or choose another --state-dir"));
  }
  return lock;
}

}  // namespace

bool take_lock(const Fd& file, const std::string& path, Millis patience) {
  for (const TimePoint deadline = Clock::now() + patience; flock(file.get(), LOCK_EX | LOCK_NB) < 0;) {
    if (errno != EWOULDBLOCK) check(-1, "cannot lock", path);
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(Millis(5));
  }
  return true;
}

bool StateDir::is_in_use(const std::string& path) {
  const Fd lock(open((path + "/format").c_str(), O_RDONLY | O_CLOEXEC));
  return lock && !take_lock(lock, path, Millis(0));
}

StateDir::StateDir(const std::string& path)
    : lock_(lock_folder(path)),
      sandboxes_(cat(path, "/", supervisor::kMachinesFolder)),
      drain_marker_(path + "/drained") {
  make_folders(sandboxes_, 0700);
  struct stat status {};
  check(stat(sandboxes_.c_str(), &status), "cannot use", sandboxes_);
  if (status.st_uid != geteuid()) {
    throw Failure(Code::permission_denied, cat(sandboxes_, " belongs to another user; choose another --state-dir"));
  }
  janitors_lock_ = open_file(sandboxes_, O_RDONLY | O_DIRECTORY);
  if (!take_lock(janitors_lock_, sandboxes_, kJanitorPatience))
    throw Failure(Code::conflict,
                  cat("an earlier daemon's sandpool-sweep is still cleaning ", sandboxes_, "; try again"));
  supervisor_ = std::make_unique<supervisor::Supervisor>(path);
}

bool StateDir::is_drained() const { return fs::exists(drain_marker_); }

void StateDir::note_drained(bool drained) const {
  if (drained) return void(open_file(drain_marker_, O_WRONLY | O_CREAT | O_NOFOLLOW));
  if (is_drained()) check(unlink(drain_marker_.c_str()), "cannot remove", drain_marker_);
}

void StateDir::remove_machines_but(const std::set<std::string>& kept) const {
  size_t removed = 0;
  for (const auto& entry : fs::directory_iterator(sandboxes_)) {
    const std::string name = entry.path().filename();
    if (is_sandbox_id(name) && !kept.contains(name) && fs::remove_all(entry) > 0) ++removed;
  }
  if (removed > 0) log::info("removed the files of an earlier daemon's sandboxes", {{"count", removed}});
}

}  // namespace sandpool::server
