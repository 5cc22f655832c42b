#include "io/loop.h"

#include <utility>

#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/posix/basic_stream_descriptor.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>

#include "core/error.h"
#include "core/text.h"

namespace sandpool::io {

using Executor = asio::io_context::executor_type;
using AsioTimer = asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Executor>;

#ifdef ASIO_HAS_IO_URING
std::string_view engine() { return "io_uring"; }
#else
std::string_view engine() { return "epoll"; }
#endif

namespace {
thread_local std::function<void(const std::exception&)> stray_handler;
}

void on_stray_exception(std::function<void(const std::exception&)> handler) { stray_handler = std::move(handler); }

void report_stray(const std::exception& exception) {
  if (!stray_handler) throw;
  stray_handler(exception);
}

Loop::Loop() : context_(std::make_unique<asio::io_context>(1)) {
  try {
    const AsioTimer first_user_sets_up_the_ring(*context_);
  } catch (const std::system_error& error) {
    throw Failure(Code::unsupported, cat("cannot set up ", engine(), " (", error.what(), "); run `sandpool doctor`"));
  }
}

Loop::~Loop() = default;

void Loop::run_until(const std::function<bool()>& finished) {
  context_->restart();
  const auto keep_waiting = asio::make_work_guard(*context_);
  while (!finished()) contain([this] { context_->run_one(); });
}

void Loop::post(Callback task) { asio::post(*context_, std::move(task)); }

// A stream prepares its write in one turn, and Asio submits that in the next.
void Loop::post_after_output(Callback task) {
  post([this, task = std::move(task)]() mutable { post(std::move(task)); });
}

struct Timer::State {
  AsioTimer timer;
  Callback task;
  uint64_t generation = 0;  // a wait that has already completed cannot be cancelled, only ignored
};

Timer::Timer(Loop& loop) : state_(std::make_shared<State>(State{AsioTimer(loop.context())})) {}
Timer::~Timer() { cancel(); }

void Timer::at(TimePoint when, Callback task) {
  state_->task = std::move(task);
  state_->timer.expires_at(when);
  state_->timer.async_wait([state = state_, generation = ++state_->generation](std::error_code /*cancelled*/) {
    if (generation == state->generation) std::exchange(state->task, nullptr)();
  });
}

void Timer::cancel() {
  ++state_->generation;
  state_->task = nullptr;
  state_->timer.cancel();
}

struct Watch::State {
  asio::posix::basic_stream_descriptor<Executor> descriptor;
  Callback on_readable;
  bool closed = false;

  // The handler keeps the descriptor open until the ring has let go of it.
  static void wait(const std::shared_ptr<State>& state) {
    state->descriptor.async_wait(asio::posix::descriptor_base::wait_read, [state](std::error_code /*cancelled*/) {
      if (!state->closed) contain(state->on_readable);
      if (!state->closed) wait(state);
    });
  }
};

Watch::Watch(Loop& loop, Fd fd, Callback on_readable)
    : state_(std::make_shared<State>(State{{loop.context(), fd.release()}, std::move(on_readable)})) {
  State::wait(state_);
}

Watch::~Watch() {
  state_->closed = true;
  std::error_code ignored;
  state_->descriptor.cancel(ignored);
}

int Watch::fd() const { return state_->descriptor.native_handle(); }

}  // namespace sandpool::io
