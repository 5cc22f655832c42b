// Tests that cannot run on this host.
#pragma once

#include <cstdio>

#include "io/host.h"
#include "io/loop.h"
#include "tests/support/checks.h"

namespace sandpool::testing {

/// Ends the test program with the code that CTest reports as a skip.
[[noreturn]] inline void skip(const std::string& reason) {
  std::puts(("skipped: " + reason).c_str());
  std::fflush(stdout);
#if CATCH_VERSION_MAJOR >= 3
  std::_Exit(4);  // its CMake module puts this in place of our SKIP_RETURN_CODE
#else
  std::_Exit(77);
#endif
}

/// For a loop in the test's own process. Unlike the daemon, the test programs are not linked a second time for epoll.
inline io::Loop loop_or_skip() {
  if (const std::string why = io::io_uring_problem(); !why.empty()) skip(why);
  return {};
}

}  // namespace sandpool::testing
