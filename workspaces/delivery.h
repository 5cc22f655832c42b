// Gives a guest its workspace: as a disk, or on a back end that has none as an archive to unpack.
#pragma once

#include "machine/machine.h"

namespace sandpool::workspaces {

inline constexpr Millis kLongestDelivery = std::chrono::minutes(10);

/// Sends the file `archive` to the guest, as the input of that op. `readers` read it.
io::Task<> unpack_in_guest(io::Loop& loop, io::Workers& readers, std::shared_ptr<channel::Agent> agent, std::string op,
                           protocol::Map how, std::string archive);
/// After that, or after `Machine::insert_workspace`.
io::Task<> mount_in_guest(io::Loop& loop, std::shared_ptr<channel::Agent> agent, protocol::guest::Workspace how);

}  // namespace sandpool::workspaces
