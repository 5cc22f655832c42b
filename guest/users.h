// The guest's accounts, read from its own /etc because a static program cannot use NSS.
#pragma once

#include <sys/types.h>

#include "protocol/sandbox_ops.h"

namespace sandpool::guest {

struct User {
  std::string name = "root";
  std::string home = "/root";
  uid_t uid = 0;
  gid_t gid = 0;
  std::vector<gid_t> groups;
};

/// From /etc/passwd if it can be run, and otherwise /bin/sh.
std::string shell_of(const User& user);

/// By name or by uid, which needs no account. Throws `bad_request` for an unknown name.
User find_user(const std::optional<std::string>& name);

/// Makes this thread's file operations those of an actor, while it lives.
class ActingAs {
 public:
  explicit ActingAs(const protocol::Actor& actor);
  ActingAs(const ActingAs&) = delete;
  ActingAs& operator=(const ActingAs&) = delete;
  ~ActingAs();

  /// Makes a path absolute, from the actor's `cwd` or home.
  std::string resolve(const std::string& path) const;
  bool is_root() const { return user_.uid == 0; }

 private:
  User user_;
  std::string cwd_;
};

}  // namespace sandpool::guest
