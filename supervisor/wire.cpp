#include "supervisor/wire.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstring>

namespace sandpool::supervisor {
namespace {

/// Linux's own limit for one message.
constexpr size_t kMostFiles = 253;
using ControlBuffer = std::array<char, CMSG_SPACE(kMostFiles * sizeof(int))>;

}  // namespace

void Wire::set_time_limit(Millis limit) const {
  const timeval time{limit.count() / 1000, limit.count() % 1000 * 1000};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) setsockopt(fd(), SOL_SOCKET, option, &time, sizeof time);
}

void Wire::give_up(int error) {
  socket_.reset();
  throw Failure(Code::unavailable, error == EAGAIN ? "the supervisor does not answer" : "the supervisor has ended");
}

void Wire::send(const protocol::Map& fields, std::span<const int> files) {
  if (files.size() > kMostFiles) throw Failure(Code::too_large, "a process has too many descriptors to supervise");
  std::string frame;
  protocol::append_frame(frame, fields);
  alignas(cmsghdr) ControlBuffer control{};
  for (std::string_view rest = frame; !rest.empty(); files = {}) {
    iovec part{const_cast<char*>(rest.data()), rest.size()};
    const msghdr message{.msg_iov = &part,
                         .msg_iovlen = 1,
                         .msg_control = control.data(),
                         .msg_controllen = files.empty() ? 0 : CMSG_SPACE(files.size_bytes())};
    if (cmsghdr* header = CMSG_FIRSTHDR(&message)) {
      *header = {.cmsg_len = CMSG_LEN(files.size_bytes()), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
      std::memcpy(CMSG_DATA(header), files.data(), files.size_bytes());
    }
    const ssize_t sent = TEMP_FAILURE_RETRY(sendmsg(fd(), &message, MSG_NOSIGNAL));
    const bool is_passing = errno == ETOOMANYREFS || errno == ENOMEM || errno == ENOBUFS;
    if (sent < 0 && !(is_passing && rest.size() == frame.size())) give_up(errno);
    rest.remove_prefix(check(sent, "cannot pass descriptors"));
  }
}

Wire::Message Wire::receive() {
  Message received;
  bool has_all_files = true;
  std::array<char, 4 * kKiB> buffer{};
  std::optional<Result<protocol::Map>> frame;
  while (!(frame = frames_.next())) {
    alignas(cmsghdr) ControlBuffer control{};
    iovec part{buffer.data(), buffer.size()};
    msghdr message{.msg_iov = &part, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
    const ssize_t got = TEMP_FAILURE_RETRY(recvmsg(fd(), &message, MSG_CMSG_CLOEXEC));
    if (got <= 0) give_up(got < 0 ? errno : 0);
    has_all_files = has_all_files && (message.msg_flags & MSG_CTRUNC) == 0;
    const cmsghdr* header = CMSG_FIRSTHDR(&message);
    for (size_t at = 0; header != nullptr && CMSG_LEN(at) < header->cmsg_len; at += sizeof(int)) {
      int file = -1;
      std::memcpy(&file, CMSG_DATA(header) + at, sizeof file);
      received.files.emplace_back(file);
    }
    frames_.feed({buffer.data(), static_cast<size_t>(got)});
  }
  if (!has_all_files) throw Failure(Code::overloaded, "too many files are open; raise the daemon's limit on them");
  received.fields = std::move(frame->value());
  return received;
}

Files FileTable::add(const std::vector<std::string>& names, std::vector<Fd> files) {
  if (known_.size() > tidy_at_) {
    std::erase_if(known_, [](const auto& entry) { return entry.second.expired(); });
    tidy_at_ = 2 * known_.size() + kMostFiles;
  }
  Files named;
  for (size_t i = 0; i < names.size(); ++i) {
    struct stat status {};
    check(fstat(files.at(i).get(), &status), "cannot examine", names[i]);
    std::weak_ptr<Fd>& known = known_[{status.st_dev, status.st_ino}];
    known = named[names[i]] = known.expired() ? std::make_shared<Fd>(std::move(files[i])) : known.lock();
  }
  return named;
}

}  // namespace sandpool::supervisor
