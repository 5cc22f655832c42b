#include "io/hangups.h"

#include <sys/epoll.h>

#include <array>

#include "core/error.h"

namespace sandpool::io {

Hangups::Hangups(Loop& loop, std::function<void(uint64_t)> on_hangup)
    : on_hangup_(std::move(on_hangup)),
      epoll_(loop, Fd(check(epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll set")), [this] { report(); }) {}

void Hangups::add(int socket, uint64_t key) {
  epoll_event event{.events = EPOLLONESHOT, .data = {.u64 = key}};
  check(epoll_ctl(epoll_.fd(), EPOLL_CTL_ADD, socket, &event), "cannot watch a connection");
}

void Hangups::report() {
  std::array<epoll_event, 64> events{};
  const int count = epoll_wait(epoll_.fd(), events.data(), events.size(), 0);
  for (int i = 0; i < count; ++i) on_hangup_(events.at(i).data.u64);
}

}  // namespace sandpool::io
