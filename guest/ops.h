// Each group of the agent's ops adds itself to the dispatch table.
#pragma once

#include "guest/channel/calls.h"

namespace sandpool::guest {

class ProcessTable;

void add_identity_ops(Calls& calls, const Platform& platform);
void add_background_ops(Calls& calls, ProcessTable& process_table);
void add_file_ops(Calls& calls);
void add_transfer_ops(Calls& calls);
void add_watch_ops(Calls& calls);
void add_tunnel_op(Calls& calls);
void add_network_ops(Calls& calls, const Platform& platform);
void add_trust_op(Calls& calls);
void add_workspace_ops(Calls& calls, ProcessTable& process_table, const std::string& disk);
void add_volume_ops(Calls& calls, const Platform& platform);
void add_resize_op(Calls& calls, ProcessTable& process_table);
void add_interpreter_ops(Calls& calls, ProcessTable& process_table);

}  // namespace sandpool::guest
