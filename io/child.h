// The one way in which every child process starts, and the handle that ends it.
#pragma once

#include <csignal>
#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "core/fd.h"
#include "core/units.h"

namespace sandpool::io {

struct Invocation {
  std::vector<std::string> argv;  ///< argv[0] is a path; nothing is searched.
  std::vector<std::string> env;
  std::string folder = "/";
  /// The child's descriptors 0, 1, 2 and so on. It gets no others; -1 stands for /dev/null.
  std::vector<int> fds{-1, -1, -1};
  /// Sent to the child when the thread that started it ends, and by the handle's destructor.
  int death_signal = SIGKILL;
  /// Then only the destructor sends it.
  bool outlives_parent = false;
  /// Either way it has its own process group and no terminal. Linux shares the CPU evenly between sessions, whatever
  /// the priority of their processes.
  bool own_session = true;
};

std::vector<std::string> inherited_environment();

/// A descriptor that stays tied to this process and becomes readable at its end, or none if it has gone.
Fd open_process(pid_t pid);
bool has_ended(int process);
/// Returns false if the process has been waited for, so that its id may be another's.
bool signal_process(const Fd& process, int number);

class Child {
 public:
  /// Throws Failure if any step before its exec fails.
  explicit Child(const Invocation& invocation);
  /// Takes over a process that another child has started as its own sibling.
  explicit Child(pid_t pid) : pid_(pid), death_signal_(SIGKILL) {}
  /// For another process's child. `reap` is called once, when it has ended, and gives its status as wait(2) does.
  Child(pid_t pid, std::function<int()> reap);
  /// What `reap` gives if that parent has ended first.
  static constexpr int kParentEnded = -1;
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  pid_t pid() const { return pid_; }
  void signal(int number) const;
  /// Becomes readable when the child has ended.
  Fd exit_fd() const;
  /// It goes on without this handle.
  void let_go() { reaped_ = true; }
  bool ended();
  /// Blocks until it has, and returns its exit code, or 128 plus the signal.
  int wait();
  /// After `wait`: "exited with code 1", "was killed by SIGKILL".
  std::string ending() const;

 private:
  void wait_for_other(int patience_ms);

  pid_t pid_ = -1;
  int death_signal_;
  int status_ = 0;
  bool reaped_ = false;
  std::function<int()> reap_;
  Fd process_;  ///< With `reap_`, as its id would be free if its parent ended.
};

struct ToolOptions {
  Millis timeout = std::chrono::minutes(1);
  std::stop_token stop;
  std::function<void(std::string_view)> on_line;
  /// In place of a plain start.
  std::function<std::unique_ptr<Child>(const Invocation&)> start;
};

/// Runs a host program to its end, and returns the last 4 KiB of its stdout and stderr, which a Failure also quotes.
std::string run_tool(Invocation invocation, const ToolOptions& options = {});

}  // namespace sandpool::io
