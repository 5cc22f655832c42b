// Runs the host's git, and keeps the temporary folder in which it works.
#pragma once

#include "io/child.h"

namespace sandpool::git {

/// Returns its stdout. Of this process's variables, it sees only `PATH`, unless `as_user` lets it find the user's
/// configuration. Throws Failure.
std::string run(const std::string& folder, std::vector<std::string> arguments, std::string_view input = "",
                bool as_user = false);

/// Likewise for another program, whose path comes first in `argv`. `on_line` gets each line of its stderr.
std::string run_program(const std::string& folder, std::vector<std::string> argv, const Fd& input, bool as_user,
                        const std::function<void(std::string_view)>& on_line = {});

/// Splits what git has ended with `end`.
std::vector<std::string_view> records(std::string_view output, char end);

/// A private folder that goes when this does, or when the process is killed: it may hold a whole history.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::string& path() const { return path_; }

 private:
  std::string path_;
  std::unique_ptr<io::Child> remover_;
  Pipe alive_ = make_pipe();
};

/// With the folders on the way.
void write_file(const std::string& path, std::string_view bytes);

}  // namespace sandpool::git
