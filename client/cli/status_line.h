// The line on a terminal that shows how long work is getting on. It appears after half a second, and only on stderr.
#pragma once

#include <functional>
#include <string>

namespace sandpool::cli {

/// Shows `title`, with the time and the bytes so far, until it is destroyed or something is printed.
class StatusLine {
 public:
  /// `detail` is asked now and then, on another thread. It must not throw. While it gives nothing, nothing is shown.
  explicit StatusLine(std::string title, std::function<std::string()> detail = {});
  StatusLine(const StatusLine&) = delete;
  StatusLine& operator=(const StatusLine&) = delete;
  ~StatusLine() { end(); }

  /// For --json.
  static void never_show();
  static void add_bytes(size_t bytes);
  /// Takes the line away for good, before other output.
  static void end();
};

}  // namespace sandpool::cli
