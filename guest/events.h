// libuv's handles as objects. Destroying one cancels its callback, and a callback may destroy its own object.
#pragma once

#include <functional>

#include "core/fd.h"
#include "core/units.h"

namespace sandpool::guest {

using Callback = std::function<void()>;

/// Owns a non-blocking descriptor, and calls back while it is ready or in error.
class Poll {
 public:
  Poll(Fd fd, Callback on_ready);
  /// Takes over from `other`, with no system call.
  Poll(Poll&& other, Callback on_ready);
  Poll(const Poll&) = delete;
  Poll& operator=(const Poll&) = delete;
  ~Poll();

  int fd() const { return fd_.get(); }
  void want(bool readable, bool writable);

 private:
  struct Handle;
  Fd fd_;
  Handle* handle_;
};

class Timer {
 public:
  Timer() = default;
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer();

  void after(Millis delay, Callback task);
  void cancel();

 private:
  struct Handle;
  Handle* handle_ = nullptr;
};

/// Runs `task` once the callbacks that are due have run, before the loop sleeps.
void defer(Callback task);
/// Runs `work`, which must not throw, on another thread, then `done` on the loop.
void in_background(Callback work, Callback done);
/// Moves all watches to a new epoll set. gVisor's restore can bring back entries that had been removed, which then stay
/// ready for ever.
void renew_watches();
void run_loop();

}  // namespace sandpool::guest
