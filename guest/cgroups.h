// A cgroup for each command, which tells what it started and whether memory ran out.
//
// All of them sit under one limit that keeps memory and process ids back for the agent.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>

#include "core/fd.h"

namespace sandpool::guest {

class Cgroup {
 public:
  explicit Cgroup(std::string path);

  /// A process joins by writing "0" to this.
  int entrance() const { return procs_.get(); }
  /// Unknown if a command has removed the cgroup.
  enum class Use { empty, populated, unknown };
  Use use() const;
  uint64_t oom_kills() const;
  void kill_all() const;

 private:
  std::string path_;
  Fd procs_;
  Fd events_;
  Fd memory_events_;
};

class Cgroups {
 public:
  Cgroups();

  /// An empty cgroup. They are reused, because making one takes longer than running a short command.
  std::unique_ptr<Cgroup> take();
  /// It may still hold processes that outlived their command.
  void give_back(std::unique_ptr<Cgroup> cgroup) { spare_.push_back(std::move(cgroup)); }

 private:
  std::deque<std::unique_ptr<Cgroup>> spare_;
  uint64_t made_ = 0;
};

}  // namespace sandpool::guest
