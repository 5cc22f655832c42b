// The state folder, which one daemon at a time uses, and its supervisor.
#pragma once

#include <set>

#include "supervisor/supervisor.h"

namespace sandpool::server {

/// Locks the file until it is closed. Returns false if another process holds it for all that time.
bool take_lock(const Fd& file, const std::string& path, Millis patience);

class StateDir {
 public:
  /// Locks the folder, checks its format, and joins or starts its supervisor.
  explicit StateDir(const std::string& path);

  /// Whether a daemon has it now.
  static bool is_in_use(const std::string& path);

  const std::string& sandboxes() const { return sandboxes_; }
  supervisor::Supervisor& supervisor() { return *supervisor_; }
  /// A drain is noted here, so that it outlasts a crash or an upgrade.
  bool is_drained() const;
  void note_drained(bool drained) const;
  /// Removes the folders of machines that ended with an earlier daemon.
  void remove_machines_but(const std::set<std::string>& kept) const;

 private:
  Fd lock_;
  std::string sandboxes_;
  std::string drain_marker_;
  std::unique_ptr<supervisor::Supervisor> supervisor_;
  Fd janitors_lock_;  // after the supervisor, whose janitor can then clean up at the end
};

}  // namespace sandpool::server
