// A daemon with real sandboxes for one test, and the check that the test leaked nothing.
#pragma once

#include "tests/support/daemon.h"
#include "tests/support/skips.h"
#include "vmm/backends.h"

namespace sandpool::testing {

using protocol::Array;
using protocol::Bytes;
using protocol::ExecResult;
using protocol::Map;
using protocol::Value;

/// Skips if it cannot run here.
std::shared_ptr<const vmm::Backend> require_backend(const std::string& name = backend_under_test());
/// Whether the guests under test run Linux.
bool has_own_kernel();

/// Those that a process has made.
std::vector<std::string> cgroups_of(pid_t maker);

Map shell(const std::string& script, Map more = {});

/// A reply's error code, or "ok".
std::string code_of(const Value& reply);

class Rig {
 public:
  explicit Rig(const std::string& config = "templates.default.warm = 1", std::vector<std::string> options = {});
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  ~Rig();

  Daemon& daemon() { return daemon_.value(); }
  Client& client() { return client_.value(); }
  /// A sandbox of `client()`, acquired on first use.
  const std::string& box();

  /// An op in `box()`.
  Client::RequestId submit(std::string_view op, Map arguments = {}, Client::OnOutput on_output = {});
  Value call(std::string_view op, Map arguments = {}) { return client().wait(submit(op, std::move(arguments))); }
  ExecResult sh(const std::string& script, Map more = {});
  /// The stdout of a script that must succeed.
  std::string output(const std::string& script, Map more = {});
  /// Likewise in any sandbox.
  ExecResult sh_in(const std::string& sandbox, const std::string& script);
  std::string output_in(const std::string& sandbox, const std::string& script);
  /// Its entry in `list`, or nil.
  Value listing(const std::string& sandbox);
  pid_t supervisor() { return static_cast<pid_t>(client().call("stats")["supervisor_pid"].number()); }
  /// A field of `store` in the stats.
  uint64_t stored(std::string_view field) { return client().call("stats")["store"][field].number(); }
  /// Ends the daemon with `signal`, runs `meanwhile`, and starts it again with a new `client()` and no `box()`.
  void restart(
      int signal, const std::function<void()>& meanwhile = [] {});
  /// Gives the daemon a new configuration. Returns why it was refused, if it was.
  std::string reload(const std::string& config);
  /// Returns once a command that runs `script` has printed something.
  Client::RequestId start(const std::string& script, Map more = {});
  bool runs(const std::string& process_name) { return sh("pgrep -x " + process_name).exit_code == 0; }

  /// The daemon's own memory at its highest, in bytes.
  void check_memory_below(uint64_t limit);

 private:
  std::vector<std::string> descriptors();
  size_t await_machines();
  void check_for_leaks();

  std::optional<Daemon> daemon_;
  std::optional<Client> client_;
  std::string box_;
  pid_t first_pid_ = 0;
  pid_t first_supervisor_ = 0;
  std::vector<std::string> first_descriptors_;
};

struct Terminal : Rig {
  using Rig::Rig;
  /// What a bash script prints on both streams. It runs in `work`, and finds the CLI, and in $SOURCE this project.
  std::string bash(const std::string& script);

  TempFolder work;
};

/// A connection that sends whatever bytes a test likes.
class RawClient {
 public:
  explicit RawClient(const Daemon& daemon);

  void write(std::string_view bytes);
  void send(const Map& frame);
  void half_close();
  /// Nil at the end of the connection.
  Value receive();
  /// Skips events, and keeps other replies for later.
  Value reply_to(uint64_t id);

 private:
  Fd socket_;
  protocol::FrameReader frames_;
  std::map<uint64_t, Value> replies_;
};

}  // namespace sandpool::testing
