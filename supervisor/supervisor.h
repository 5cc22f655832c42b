// The daemon's end of the supervisor: the process that is the parent of all that may outlive the daemon.
// Any thread may use it. All of it blocks, except `cpu` and `last_pid`.
#pragma once

#include <atomic>
#include <mutex>

#include "io/child.h"
#include "supervisor/messages.h"
#include "supervisor/wire.h"

namespace sandpool::supervisor {

/// What the supervisor keeps with a process, for the next daemon. It looks into none of it.
struct Belongings {
  std::string kind;
  std::string label;
  pid_t needs = 0;  ///< A process that must last as long as this one.
  Files files;
};

template <protocol::Message Label>
std::string to_label(Label label) {
  std::string bytes;
  protocol::encode(protocol::to_map(std::move(label)), bytes);
  return bytes;
}

template <protocol::Message Label>
Label from_label(std::string_view bytes) {
  return protocol::from_map<Label>(protocol::decode(bytes), protocol::Unknown::ignore);
}

/// A process that has outlived an earlier daemon. It may have ended since.
struct Survivor : Belongings {
  pid_t pid = 0;
};

class Supervisor {
 public:
  static constexpr Millis kLongestGreeting = std::chrono::seconds(30);
  /// One that takes longer over a request is killed.
  static constexpr Millis kLongestAnswer = std::chrono::minutes(5);

  /// Joins the supervisor of that state folder, or starts one. The caller must have locked the folder.
  explicit Supervisor(std::string state_dir);
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  /// Unless it has something to keep, the supervisor ends, and this waits for that.
  ~Supervisor();

  /// Those that it had when this daemon joined it.
  std::vector<Survivor> survivors();
  /// The supervisor keeps `held` open, unless that is -1. Its successors get the same.
  void configure(Millis patience, std::function<protocol::Strings(pid_t supervisor)> cgroups, int held);
  /// If the supervisor has died, this and `start` make a new one.
  pid_t pid();
  pid_t last_pid() const { return last_pid_; }
  std::chrono::microseconds cpu() const { return std::chrono::microseconds(earlier_cpu_us_ + cpu_us_); }

  // A child keeps its id until its handle is destroyed, even if it has ended. No handle may outlive this object.
  std::unique_ptr<io::Child> start(const io::Invocation& invocation);
  /// For a process that one of its children has started as its own sibling. Throws unless that is so, and it is new.
  std::unique_ptr<io::Child> claim(pid_t pid);
  /// For a survivor.
  std::unique_ptr<io::Child> take_over(pid_t pid);
  void keep(pid_t pid, const Belongings& belongings);
  /// Its /proc/PID/mem, which Yama may let only an ancestor open.
  Fd open_memory(pid_t pid);

 private:
  // These need the lock.
  bool greet(Fd socket);
  void start_program();
  void ensure_running();
  void send_settings();
  Wire::Message call(std::string_view op, protocol::Map arguments, std::span<const int> files = {});
  std::unique_ptr<io::Child> handle_for(pid_t pid);
  int end(pid_t pid);

  std::string state_dir_;
  std::recursive_mutex mutex_;
  Wire wire_;
  Welcome welcome_;
  Fd process_;
  Fd janitor_;
  size_t children_ = 0;
  Millis patience_{};
  std::function<protocol::Strings(pid_t)> cgroups_;
  int held_ = -1;
  std::atomic<pid_t> last_pid_ = 0;
  std::atomic<int64_t> cpu_us_ = 0;
  std::atomic<int64_t> earlier_cpu_us_ = 0;
};

}  // namespace sandpool::supervisor
