// Starting the daemon again with the same command line: in its own process for an upgrade, or after a crash.
#pragma once

#include "io/child.h"

namespace sandpool::server {

/// What a daemon gets from the one that it replaces, from its parent, or from a service manager.
struct Inheritance {
  Fd listener;                  ///< Clients wait at this meanwhile.
  bool owns_socket = false;     ///< Otherwise the listener's file is not the daemon's to remove.
  std::vector<pid_t> children;  ///< Those that were left by the daemon that it replaces, and need waiting for.
};

/// Call this before any child is started.
Inheritance take_inheritance();
/// The versions of all that one daemon leaves for the next.
std::string handover_format();

class Successor {
 public:
  /// It is found by the path that this daemon was started with, so a link that leads to a new release counts.
  explicit Successor(char** argv);

  /// Has it check the configuration and build the templates. Throws if it could not take over. Blocks.
  void prepare(const std::stop_token& stop) const;
  /// It gets this process. Returns only by throwing.
  void exec(const Inheritance& inheritance) const;
  /// Runs it as a child, again after each crash, and passes on the `signals`. Gives its last exit code.
  int keep_running(const Fd& signals, const Fd& listener, Millis downtime) const;
  /// Whether this process is such a child.
  static bool is_kept_running();

 private:
  std::vector<std::string> argv_;
};

}  // namespace sandpool::server
