// A real sandpoold in a folder of its own, for tests and benchmarks.
#pragma once

#include <optional>

#include "client/client.h"
#include "core/paths.h"
#include "io/child.h"

namespace sandpool::testing {

class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  const std::string& path() const { return path_; }
  std::string operator/(std::string_view name) const { return std::string(path_).append("/").append(name); }

 private:
  std::string path_;
};

/// Polls. The limit only ends a test that has already failed; nothing is timed by it.
bool eventually(const std::function<bool()>& condition, Millis limit = std::chrono::seconds(90));
std::vector<std::string> names_in(const std::string& folder);

class Daemon {
 public:
  /// `config` is TOML. The back end is SANDPOOL_TEST_BACKEND, or else auto; the cache is the user's own.
  explicit Daemon(const std::string& config, std::vector<std::string> options = {});

  /// Replaces the file that the next start or SIGHUP reads.
  void configure(const std::string& config) const;
  /// Returns once it listens.
  void start();
  /// Returns the exit code.
  int stop(int signal);
  int wait_for_exit();
  bool running() const { return child_.has_value(); }
  pid_t pid() const { return child_.value().pid(); }

  const TempFolder& folder() const { return folder_; }
  std::string socket() const { return folder_ / "socket"; }
  std::string log() const { return read_text(folder_ / "log"); }
  Client connect() const;

  /// A field of the first template's stats.
  uint64_t count(std::string_view field) const;
  /// Waits until every pool holds its warm target, its spares, `leased` sandboxes and nothing else.
  bool settle(uint64_t leased = 0) const;

  /// Its resident memory at its highest, in bytes.
  uint64_t peak_memory() const;

  /// Processes that run in a sandbox's folder or, as forks, hold its disk, whoever their parent is.
  std::vector<pid_t> machines() const;
  std::vector<std::string> machine_folders() const { return names_in(folder_ / "state/sandboxes"); }

 private:
  TempFolder folder_;
  std::vector<std::string> options_;
  std::optional<io::Child> child_;
};

/// The processes under a daemon's supervisor that run the program of that name.
std::vector<pid_t> helpers_under(pid_t supervisor, const std::string& name);

std::string backend_under_test();
/// False if SANDPOOL_TEST_FORKS is 0. Daemons then start with no fork server.
bool forks_under_test();

}  // namespace sandpool::testing
