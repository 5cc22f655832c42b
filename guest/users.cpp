#include "guest/users.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "core/error.h"
#include "core/fd.h"
#include "core/paths.h"
#include "core/text.h"
#include "guest/commands/namespaces.h"
#include "guest/files/files.h"

namespace sandpool::guest {
namespace {

/// Commands may have removed the file or put anything in its place. That means no accounts, not a stuck agent.
std::string read_table(const char* path) {
  const Fd file(open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat status {};
  if (!file || fstat(file.get(), &status) < 0 || !S_ISREG(status.st_mode)) return {};
  std::string text(std::min<size_t>(status.st_size, kMiB), '\0');
  text.resize(std::max<ssize_t>(read(file.get(), text.data(), text.size()), 0));
  return text;
}

// The C library's wrappers of this call and its kin would change every thread.
void set_thread_groups(const std::vector<gid_t>& groups) { syscall(SYS_setgroups, groups.size(), groups.data()); }

void act_as_root() {
  syscall(SYS_setresuid, -1, 0, -1);
  syscall(SYS_setresgid, -1, 0, -1);
  set_thread_groups({});
}

}  // namespace

User find_user(const std::optional<std::string>& name) {
  if (!name || *name == "root" || *name == "0") return {};
  return find_account(*name, read_table);
}

std::string shell_of(const User& user) {
  const std::string table = read_table("/etc/passwd");
  for (const std::string_view line : split(table, '\n')) {
    const auto parts = split(line, ':');
    if (parts.size() >= 7 && parts[0] == user.name && access(std::string(parts[6]).c_str(), X_OK) == 0)
      return std::string(parts[6]);
  }
  return "/bin/sh";
}

ActingAs::ActingAs(const protocol::Actor& actor)
    : user_(find_user(actor.user)), cwd_(resolve_path(user_.home, actor.cwd.value_or(""))) {
  if (is_root()) return;
  set_thread_groups(user_.groups);
  // The effective ids, as not every kernel has setfsuid. Signals go by the others, so the user cannot kill the agent.
  if (syscall(SYS_setresgid, -1, user_.gid, -1) == 0 && syscall(SYS_setresuid, -1, user_.uid, -1) == 0) return;
  const Error error = errno_error("cannot act as " + quote(user_.name), errno);
  act_as_root();
  throw Failure(error);
}

ActingAs::~ActingAs() {
  if (!is_root()) act_as_root();
}

void ActingAs::require_own_variables(const Fd& file, const std::string& path) const {
  struct statfs system {};
  struct stat status {};
  if (user_.uid == 0 || !kernel_shows_variables()) return;
  if (fstatfs(file.get(), &system) == 0 && system.f_type != PROC_SUPER_MAGIC) return;
  if (fstat(file.get(), &status) == 0 && status.st_uid == user_.uid) return;
  if (link_target(cat("/proc/self/fd/", file.get())).find("/environ") != std::string::npos)
    throw Failure(errno_error("cannot read " + quote(path), EACCES));
}

std::string ActingAs::resolve(const std::string& path) const {
  if (path.empty()) throw Failure(Code::bad_request, "the path is empty; use \".\" for the current folder");
  return resolve_path(cwd_, path);
}

}  // namespace sandpool::guest
