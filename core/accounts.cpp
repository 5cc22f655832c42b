#include "core/accounts.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "core/text.h"

namespace sandpool {
namespace {

std::optional<uint32_t> to_id(std::string_view text) {
  uint32_t id = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), id);
  const bool whole = parsed.ec == std::errc() && parsed.ptr == text.data() + text.size();
  return whole && id != UINT32_MAX ? std::optional(id) : std::nullopt;  // the kernel reads -1 as "leave it"
}

User with_groups(User user, std::string_view table) {
  user.groups = {user.gid};
  for (const std::string_view line : split(table, '\n')) {
    const auto parts = split(line, ':');
    const auto gid = parts.size() < 4 ? std::nullopt : to_id(parts[2]);
    if (gid && std::ranges::count(split(parts[3], ','), user.name) > 0) user.groups.push_back(*gid);
  }
  return user;
}

User user_named(std::string_view name, const ReadTable& read) {
  if (name == "root" || name == "0") return {};
  const auto wanted = to_id(name);
  const std::string table = read("/etc/passwd");
  for (const std::string_view line : split(table, '\n')) {
    const auto parts = split(line, ':');
    if (parts.size() < 6) continue;
    const auto uid = to_id(parts[2]);
    const auto gid = to_id(parts[3]);
    if (!uid || !gid || (wanted ? uid != wanted : parts[0] != name)) continue;
    return with_groups({std::string(parts[0]), std::string(parts[5]), *uid, *gid}, read("/etc/group"));
  }
  if (wanted) return {std::string(name), "/", *wanted, 0, {0}};  // as in Docker
  throw Failure(Code::bad_request,
                cat("the sandbox has no user ", quote(name), "; use a name from its /etc/passwd, or a uid"));
}

gid_t group_named(std::string_view name, const ReadTable& read) {
  if (const auto gid = to_id(name)) return *gid;
  const std::string table = read("/etc/group");
  for (const std::string_view line : split(table, '\n')) {
    const auto parts = split(line, ':');
    const auto gid = parts.size() < 3 ? std::nullopt : to_id(parts[2]);
    if (gid && parts[0] == name) return *gid;
  }
  if (name == "root") return 0;
  throw Failure(Code::bad_request,
                cat("the sandbox has no group ", quote(name), "; use a name from its /etc/group, or a gid"));
}

}  // namespace

User find_account(std::string_view who, const ReadTable& read) {
  const size_t colon = who.find(':');
  User user = user_named(who.substr(0, colon), read);
  if (colon == std::string_view::npos) return user;
  user.gid = group_named(who.substr(colon + 1), read);
  user.groups = {user.gid};
  return user;
}

}  // namespace sandpool
