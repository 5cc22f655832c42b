// Makes system calls in another process, through one of its threads, as a debugger does. gVisor has no other way to
// reach another process's descriptors.
#pragma once

#include <sys/types.h>
#include <sys/user.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace sandpool::guest {

/// For a process that `hold_processes` has stopped. It ends with the thread as it was. All of it throws Failure.
class BorrowedThread {
 public:
  static constexpr size_t kScratchSize = 64;

  explicit BorrowedThread(pid_t process);
  BorrowedThread(const BorrowedThread&) = delete;
  BorrowedThread& operator=(const BorrowedThread&) = delete;
  ~BorrowedThread();

  /// Gives a negative errno for a call that fails.
  long call(long number, uint64_t first, uint64_t second = 0, uint64_t third = 0, uint64_t fourth = 0,
            uint64_t fifth = 0);

  /// The address of some of its memory, for the calls' arguments and results.
  uint64_t scratch() const { return saved_.rsp; }
  void write_scratch(std::string_view bytes);
  std::string read_scratch() const;

 private:
  void overwrite(uint64_t address, long word);
  /// Whether it is a stop at a system call.
  bool await_stop();

  pid_t process_;
  pid_t thread_ = 0;
  user_regs_struct saved_{};
  std::map<uint64_t, long> overwritten_;
  std::vector<int> postponed_signals_;
};

}  // namespace sandpool::guest
