#include "guest/users.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "core/fd.h"
#include "core/paths.h"
#include "core/text.h"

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

std::optional<uint32_t> to_id(std::string_view text) {
  uint32_t id = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), id);
  const bool whole = parsed.ec == std::errc() && parsed.ptr == text.data() + text.size();
  return whole && id != UINT32_MAX ? std::optional(id) : std::nullopt;  // the kernel reads -1 as "leave it"
}

std::vector<gid_t> groups_of(const User& user) {
  std::vector<gid_t> groups{user.gid};
  const std::string table = read_table("/etc/group");
  for (const std::string_view line : split(table, '\n')) {
    const auto parts = split(line, ':');
    if (parts.size() < 4 || !to_id(parts[2])) continue;
    if (std::ranges::count(split(parts[3], ','), user.name) > 0) groups.push_back(*to_id(parts[2]));
  }
  return groups;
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
  const auto uid = to_id(*name);
  const std::string table = read_table("/etc/passwd");
  for (const std::string_view line : split(table, '\n')) {
    const auto parts = split(line, ':');
    if (parts.size() < 6 || !to_id(parts[2]) || !to_id(parts[3])) continue;
    if (uid ? to_id(parts[2]) != uid : parts[0] != *name) continue;
    User user{std::string(parts[0]), std::string(parts[5]), *to_id(parts[2]), *to_id(parts[3])};
    user.groups = groups_of(user);
    return user;
  }
  if (uid) return {*name, "/", *uid, *uid};
  throw Failure(Code::bad_request,
                cat("the sandbox has no user ", quote(*name), "; use a name from its /etc/passwd, or a uid"));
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

std::string ActingAs::resolve(const std::string& path) const {
  if (path.empty()) throw Failure(Code::bad_request, "the path is empty; use \".\" for the current folder");
  return resolve_path(cwd_, path);
}

}  // namespace sandpool::guest
