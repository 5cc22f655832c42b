// A cgroup for each command, which tells what it started and whether memory ran out.
//
// All of them sit under one limit that keeps memory and process ids back for the agent. Without a kernel of its own,
// the guest has only a pids controller that counts each cgroup by itself, and the limits are kept in other ways.
#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <vector>

#include "core/fd.h"
#include "guest/boot/boot.h"

namespace sandpool::guest {

inline constexpr std::string_view kCommandsCgroup = "/sys/fs/cgroup/commands";

/// Stops all commands, or lets them go on, where the kernel can. It costs nothing if they are in that state.
void freeze_commands(bool frozen);

class Cgroup {
 public:
  Cgroup(std::string path, bool unified);

  /// A process joins by writing "0" to this.
  int entrance() const { return procs_.get(); }
  /// Unknown if a command has removed the cgroup.
  enum class Use { empty, populated, unknown };
  Use use() const;
  std::vector<pid_t> members() const;
  /// Moves a running process here.
  void admit(pid_t process) const;
  /// One of its files, or none if the kernel has no such file.
  Fd open_setting(const char* name, int flags) const;
  /// Since `reopen`.
  uint64_t oom_kills() const { return all_oom_kills() - earlier_oom_kills_; }
  void kill_for_memory(pid_t member);
  /// Repeat it until the cgroup is empty.
  void kill_all();
  /// Freezes it, or thaws it, apart from the other commands.
  void set_aside(bool aside);
  /// For a new command. Undoes `set_aside`, and what `kill_all` did to keep new processes out.
  void reopen();

  /// It holds only an interpreter that stands by, and so runs nobody's code.
  bool standing_by = false;
  /// Its processes are in the group of a session's shell, with other commands'.
  bool shares_group = false;

 private:
  uint64_t all_oom_kills() const;
  void write_setting(const char* name, std::string_view value) const;

  std::string path_;
  bool unified_;
  bool closed_ = false;
  bool aside_ = false;
  uint64_t guard_kills_ = 0;
  uint64_t earlier_oom_kills_ = 0;
  Fd procs_;
  Fd population_;
  Fd memory_events_;
};

class Cgroups {
 public:
  explicit Cgroups(const Platform& platform);

  /// An empty cgroup. They are reused, because making one takes longer than running a short command.
  Cgroup* take() { return ready_ != nullptr ? std::exchange(ready_, nullptr) : find_empty(); }
  /// Does the work of the next `take` now, unless something is running that could remove or enter the cgroup.
  void get_ready();
  /// Undoes that.
  void distrust_ready() {
    if (ready_ != nullptr) give_back(std::exchange(ready_, nullptr));
  }
  /// It may still hold processes that outlived their command.
  void give_back(Cgroup* cgroup) { spare_.push_back(cgroup); }
  bool any_populated() const;
  /// Keeps the processes that there are from running while new commands run, or undoes that.
  void set_aside(bool aside);
  /// Kills the process that holds the most memory.
  void kill_largest();

 private:
  void set_up_parent() const;
  Cgroup* find_empty();

  bool own_kernel_;
  std::list<Cgroup> all_;
  std::deque<Cgroup*> spare_;
  Cgroup* ready_ = nullptr;
  uint64_t made_ = 0;
};

}  // namespace sandpool::guest
