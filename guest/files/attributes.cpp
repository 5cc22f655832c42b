#include "guest/files/attributes.h"

#include <sys/xattr.h>

#include <array>

#include "core/text.h"
#include "protocol/ops/files.h"

namespace sandpool::guest {
namespace {

constexpr std::string_view kUsersNamespace = "user.";

}  // namespace

std::optional<protocol::StringMap> attributes_of(const std::string& path) {
  const ssize_t size = listxattr(path.c_str(), nullptr, 0);
  if (size <= 0) return {};
  std::string names(size, '\0');
  names.resize(std::max<ssize_t>(listxattr(path.c_str(), names.data(), names.size()), 0));
  protocol::StringMap found;
  std::array<char, protocol::kLargestAttributes> buffer{};
  size_t room = buffer.size();
  for (const std::string_view whole : split(names, '\0')) {
    if (!whole.starts_with(kUsersNamespace)) continue;
    const std::string_view name = whole.substr(kUsersNamespace.size());
    const ssize_t got = getxattr(path.c_str(), std::string(whole).c_str(), buffer.data(), buffer.size());
    if (got < 0 || name.size() + got > room) continue;
    const std::string_view value(buffer.data(), got);
    if (value.find('\0') != std::string_view::npos) continue;
    room -= name.size() + value.size();
    found.emplace(name, value);
  }
  return found.empty() ? std::nullopt : std::optional(std::move(found));
}

void set_attributes(const Fd& file, const protocol::StringMap& attributes, const std::string& path) {
  size_t size = 0;
  for (const auto& [name, value] : attributes) {
    if ((size += name.size() + value.size()) > protocol::kLargestAttributes) {
      throw Failure(Code::bad_request, cat("a file's attributes take at most ",
                                           format_size(protocol::kLargestAttributes), "; keep the rest in a file"));
    }
    check(fsetxattr(file.get(), cat(kUsersNamespace, name).c_str(), value.data(), value.size(), 0),
          "cannot set the attribute", cat(quote(name), " of ", quote(path)));
  }
}

}  // namespace sandpool::guest
