// The state folder, which one daemon at a time uses for its machines' files.
#pragma once

#include "core/fd.h"

namespace sandpool::server {

class StateDir {
 public:
  /// Locks the folder, checks its format, and removes what a daemon that was killed left there.
  explicit StateDir(const std::string& path);

  const std::string& sandboxes() const { return sandboxes_; }

 private:
  Fd lock_;
  std::string sandboxes_;
};

}  // namespace sandpool::server
