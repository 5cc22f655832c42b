// Finding a user in a guest's /etc/passwd and /etc/group.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace sandpool {

struct User {
  std::string name = "root";
  std::string home = "/root";
  uid_t uid = 0;
  gid_t gid = 0;
  std::vector<gid_t> groups;
};

/// Gives the text of the file at that path, or nothing.
using ReadTable = std::function<std::string(const char* path)>;

/// `who` is USER or USER:GROUP. Each is a name, or a number, which needs no entry. A uid with no entry
/// has the group 0. Throws `bad_request`.
User find_account(std::string_view who, const ReadTable& read);

}  // namespace sandpool
