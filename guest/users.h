// The guest's accounts, read from its own /etc because a static program cannot use NSS.
#pragma once

#include "core/accounts.h"
#include "core/fd.h"
#include "protocol/ops/commands.h"

namespace sandpool::guest {

/// From /etc/passwd if it can be run, and otherwise /bin/sh.
std::string shell_of(const User& user);

/// As `find_account` does. No name means root.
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
  /// Throws Failure if that open file holds another user's variables, which not every kernel refuses.
  void require_own_variables(const Fd& file, const std::string& path) const;
  bool is_root() const { return user_.uid == 0 && user_.gid == 0; }

 private:
  User user_;
  std::string cwd_;
};

}  // namespace sandpool::guest
