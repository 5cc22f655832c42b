// sandpool-agent: PID 1 of every sandbox.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "guest/boot/boot.h"
#include "guest/commands/exec.h"
#include "guest/commands/namespaces.h"
#include "guest/commands/sudo.h"
#include "guest/kernel/modules.h"
#include "guest/ops.h"
#include "guest/workspace/tools.h"

int main(int argc, char** argv) {
  using namespace sandpool::guest;
  if (argc > 1 && std::string_view(argv[0]) == workspace::kToolPath)
    return workspace::run_tool({argv + 1, argv + argc});
  if (argc > 1 && std::string_view(argv[0]) == kModuleLoader) return load_module(argv[argc - 1]);
  if (argc > 0 && std::string_view(argv[0]) == kReaperName) run_reaper();
  if (getpid() != 1) {
    std::fputs("sandpool-agent is the init process of a sandbox, where sandpoold starts it. Do not run it by hand.\n",
               stderr);
    return 2;
  }
  try {
    setenv("UV_THREADPOOL_SIZE", "2", 1);
    const Platform platform = find_surroundings();
    Devices devices = platform.own_kernel ? boot_machine() : boot_hosted();
    const std::string workspace_disk = devices.workspace;
    Calls calls(std::move(devices));
    ProcessTable process_table(platform, [&] { return calls.batching(); });
    add_identity_ops(calls, platform);
    calls.open<sandpool::protocol::NewProcess, ExecCall>("exec", process_table);
    add_background_ops(calls, process_table);
    add_file_ops(calls);
    add_transfer_ops(calls);
    add_watch_ops(calls);
    add_tunnel_op(calls);
    add_network_ops(calls, platform);
    add_trust_op(calls);
    add_workspace_ops(calls, process_table, workspace_disk);
    add_volume_ops(calls, platform);
    add_resize_op(calls, process_table);
    add_interpreter_ops(calls, process_table);
    if (!platform.own_kernel) serve_sudo(process_table);
    run_loop();
  } catch (const std::exception& exception) {
    // This reaches the daemon through the console. The kernel then panics, which ends the VMM.
    std::fprintf(stderr, "sandpool-agent: %s\n", exception.what());
  }
  return 1;
}
