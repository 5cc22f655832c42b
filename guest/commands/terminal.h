// A pseudo-terminal, seen from the side of whoever types at it.
#pragma once

#include "core/fd.h"
#include "guest/users.h"
#include "protocol/ops/interaction.h"

namespace sandpool::guest {

class Terminal {
 public:
  /// What is typed to end the input.
  static constexpr std::string_view kEndOfFile = "\4";

  Terminal(const protocol::TerminalSize& size, const User& user);

  /// For reading what is shown, or for typing. The terminal hangs up once this object and all of these are closed.
  Fd outer_end() const;
  int inner_end() const { return inner_.get(); }
  void resize(const protocol::TerminalSize& size) const;
  /// The process group that keys signal. It is 0 where the kernel does not say; that one tells it of no resize either.
  pid_t foreground() const;
  /// Empty if no key makes that signal.
  static std::string_view key_for(int signal);

 private:
  Fd master_;
  Fd inner_;  ///< While it is open, a process may close the terminal and open it again.
};

}  // namespace sandpool::guest
