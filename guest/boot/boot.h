// PID 1's first duty: from what the back end started it with to a mounted, writable root.
#pragma once

#include <cstdint>
#include <optional>

#include "core/fd.h"

namespace sandpool::guest {

struct Platform {
  /// Otherwise the clock and the source of randomness are the host's, and no kernel limits memory.
  bool own_kernel = true;
  /// For all commands together. Only without a kernel.
  uint64_t memory = 0;
};

struct Devices {
  Fd port;
  /// The port is a listening socket, and the daemon's latest connection to it is the channel.
  bool port_listens = false;
  Fd lane;
  std::string workspace;  ///< The disk's path, if there are disks.
};

/// Reads the variables of protocol/guest.h. All of these throw Failure.
Platform find_surroundings();
/// From an initramfs, in a virtual machine.
Devices boot_machine();
/// From a read-only root, on a kernel that the back end provides.
Devices boot_hosted();

/// The path of the disk with that serial number, which it sets up for use.
std::string find_disk(std::string_view serial, size_t read_ahead);
void set_read_ahead(const std::string& device, size_t bytes);

/// In bytes, from a line of /proc/meminfo such as "MemTotal".
uint64_t memory_figure(std::string_view name);

}  // namespace sandpool::guest
