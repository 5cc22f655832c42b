// What the daemon and a fork server say to each other. Both come from the same build, so this is no stored format.
//
// The daemon sends `kParkSignal` to each of the server's threads, and asks how many have parked until all have. For
// each clone it then sends a new socket. The clone says a first `Report` on that, which tells the daemon who it is. It
// gets an `Order` with all its descriptors, says a second `Report`, and closes the socket.
#pragma once

#include <linux/filter.h>
#include <sched.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace sandpool::jail::forks {

/// The server's end of its socket, which keeps messages apart.
inline constexpr int kServerFd = 11;
/// SIGRTMAX, which the C library makes a function call.
inline constexpr int kParkSignal = 64;
inline constexpr size_t kMostThreads = 192;
inline constexpr int kMostDescriptors = 128;
/// A clone's uid and gid as it sees them, if the daemon gives it its own.
inline constexpr unsigned kInnerId = 65534;

/// MADV_COLLAPSE, which Debian 12's headers lack.
inline constexpr int kCollapse = 25;

/// The cgroup namespace comes later, when the clone is in its own cgroup.
inline constexpr uint64_t kCloneNamespaces =
    CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWNET;
/// A clone is the supervisor's child, as its server is.
inline constexpr uint64_t kCloneFlags = CLONE_PARENT | CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID;

struct Request {
  enum class Kind : uint32_t { count_threads, use_huge_pages, fork };

  Kind kind = Kind::count_threads;
  bool namespaces = false;
  /// For `use_huge_pages`.
  uint64_t address = 0;
  uint64_t size = 0;
};

struct Report {
  int error = 0;
  uint32_t threads = 0;
  std::array<char, 56> failed_step{};
};

/// The descriptors that come with it are the clone's from 0 on, and then the files by which it joins its cgroups.
struct Order {
  uint32_t descriptors = 0;
  uint32_t cgroups = 0;
  /// Its other threads go on when this has something to read.
  int control_fd = 0;
  bool own_uid = false;
  /// What Landlock is to refuse, with no exception, as the kernel takes it. Zeros if there is no Landlock.
  std::array<uint64_t, 3> landlock{};
  uint64_t tasks = 0;
  uint32_t filter_length = 0;
  std::array<sock_filter, 1024> filter;  ///< Only so much of it is sent.
};

}  // namespace sandpool::jail::forks
