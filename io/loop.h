// The event loop, timers and descriptor watches. Asio and io_uring stay behind this header.
//
// Destroying any object here cancels its callback, and a callback may destroy the object that called it.
#pragma once

#include <functional>
#include <memory>

#include "core/fd.h"
#include "core/units.h"

namespace asio {
class io_context;
}

namespace sandpool::io {

using Callback = std::function<void()>;

/// What this program was linked with: "io_uring" or "epoll".
std::string_view engine();

/// From now on, an exception that one of this thread's callbacks lets out goes to `handler`, and the loop goes on.
void on_stray_exception(std::function<void(const std::exception&)> handler);
/// For a `catch` block. Gives the exception to that handler, or throws it again if there is none.
void report_stray(const std::exception& exception);

/// Runs one of several callbacks, whose failure must not keep the others from running.
template <class Function>
void contain(const Function& callback) {
  try {
    callback();
  } catch (const std::exception& exception) {
    report_stray(exception);
  }
}

class Loop {
 public:
  /// Throws Failure if the host does not offer that.
  Loop();
  ~Loop();

  void run_until(const std::function<bool()>& finished);
  /// Runs `task` after the callbacks that are already due. The only call that other threads may make.
  void post(Callback task);

  /// Like `post`, but also after what has just been written to a stream has gone to the kernel.
  void post_after_output(Callback task);

  asio::io_context& context() { return *context_; }

 private:
  std::unique_ptr<asio::io_context> context_;
};

class Timer {
 public:
  explicit Timer(Loop& loop);
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer();

  /// Replaces any earlier setting.
  void at(TimePoint when, Callback task);
  void after(Millis delay, Callback task) { at(Clock::now() + delay, std::move(task)); }
  void cancel();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Calls back for as long as a descriptor is readable. It may do so spuriously, so reads must not block.
class Watch {
 public:
  Watch(Loop& loop, Fd fd, Callback on_readable);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

  int fd() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace sandpool::io
