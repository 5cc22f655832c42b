#include "guest/events.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <unistd.h>
#include <uv.h>

#include <memory>
#include <span>
#include <vector>

#include "core/error.h"

namespace sandpool::guest {
namespace {

/// libuv frees a handle only after the current callback has returned, which is what makes self-destruction safe.
template <class Handle>
void close_and_delete(Handle* handle) {
  uv_close(reinterpret_cast<uv_handle_t*>(&handle->uv), [](uv_handle_t* uv) { delete static_cast<Handle*>(uv->data); });
}

std::vector<Callback>& deferred() {
  static std::vector<Callback> tasks;
  return tasks;
}

}  // namespace

struct Poll::Handle {
  Callback on_ready;
  uv_poll_t uv{};
  int events = 0;
};

Poll::Poll(Fd fd, Callback on_ready) : fd_(std::move(fd)), handle_(new Handle{std::move(on_ready)}) {
  handle_->uv.data = handle_;
  if (const int error = uv_poll_init(uv_default_loop(), &handle_->uv, fd_.get()); error < 0) {
    delete handle_;
    throw Failure(errno_error("cannot watch a descriptor", -error));
  }
}

Poll::Poll(Poll&& other, Callback on_ready)
    : fd_(std::move(other.fd_)), handle_(std::exchange(other.handle_, nullptr)) {
  handle_->on_ready = std::move(on_ready);
}

Poll::~Poll() {
  if (handle_ != nullptr) close_and_delete(handle_);
}

void Poll::want(bool readable, bool writable) {
  const int events = (readable ? UV_READABLE : 0) | (writable ? UV_WRITABLE : 0);
  if (std::exchange(handle_->events, events) == events) return;
  uv_poll_start(&handle_->uv, events, [](uv_poll_t* uv, int status, int /*events*/) {
    auto* handle = static_cast<Handle*>(uv->data);
    if (status < 0) handle->events = 0;  // libuv has stopped the handle
    handle->on_ready();
  });
}

struct Timer::Handle {
  Callback task;
  uv_timer_t uv{};
};

Timer::~Timer() {
  if (handle_ != nullptr) close_and_delete(handle_);
}

void Timer::after(Millis delay, Callback task) {
  if (handle_ == nullptr) {
    handle_ = new Handle;
    handle_->uv.data = handle_;
    uv_timer_init(uv_default_loop(), &handle_->uv);
  }
  handle_->task = std::move(task);
  uv_update_time(uv_default_loop());
  uv_timer_start(
      &handle_->uv, [](uv_timer_t* uv) { std::exchange(static_cast<Handle*>(uv->data)->task, nullptr)(); },
      // libuv 1.44 runs a timer of 0 ms again without polling in between, and rounds the present down.
      delay.count() + 1, 0);
}

void Timer::cancel() {
  if (handle_ != nullptr) uv_timer_stop(&handle_->uv);
}

void defer(Callback task) { deferred().push_back(std::move(task)); }

void in_background(Callback work, Callback done) {
  struct Job {
    Callback work;
    Callback done;
    uv_work_t uv{};
  };
  auto* job = new Job{std::move(work), std::move(done)};
  job->uv.data = job;
  uv_queue_work(
      uv_default_loop(), &job->uv, [](uv_work_t* uv) { static_cast<Job*>(uv->data)->work(); },
      [](uv_work_t* uv, int /*status*/) { std::unique_ptr<Job>(static_cast<Job*>(uv->data))->done(); });
}

// uv_loop_fork would also replace a descriptor that the worker threads write to.
void renew_watches() {
  const uv_loop_t& loop = *uv_default_loop();
  const Fd fresh(check(epoll_create1(EPOLL_CLOEXEC), "cannot make an epoll set"));
  for (const uv__io_t* watch : std::span(loop.watchers, loop.nwatchers)) {
    if (watch == nullptr || watch->events == 0) continue;
    epoll_event wanted{.events = watch->events, .data = {.fd = watch->fd}};
    check(epoll_ctl(fresh.get(), EPOLL_CTL_ADD, watch->fd, &wanted), "cannot watch a descriptor");
  }
  check(dup3(fresh.get(), loop.backend_fd, O_CLOEXEC), "cannot replace the epoll set");
}

void run_loop() {
  uv_prepare_t before_sleep;
  uv_prepare_init(uv_default_loop(), &before_sleep);
  uv_prepare_start(&before_sleep, [](uv_prepare_t* /*handle*/) {
    while (!deferred().empty()) {
      for (const Callback& task : std::exchange(deferred(), {})) task();
    }
  });
  uv_run(uv_default_loop(), UV_RUN_DEFAULT);
}

}  // namespace sandpool::guest
