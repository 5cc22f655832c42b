// sandpool-agent: PID 1 of every sandbox.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "guest/boot.h"
#include "guest/ops.h"
#include "guest/process.h"

int main() {
  using namespace sandpool::guest;
  if (getpid() != 1) {
    std::fputs("sandpool-agent is the init process of a sandbox, where sandpoold starts it. Do not run it by hand.\n",
               stderr);
    return 2;
  }
  try {
    setenv("UV_THREADPOOL_SIZE", "2", 1);
    const Surroundings surroundings = find_surroundings();
    Calls calls(surroundings.own_kernel ? boot_machine() : boot_hosted());
    Supervisor supervisor(surroundings, [&] { return calls.batching(); });
    add_identity_ops(calls, surroundings);
    add_exec_op(calls, supervisor);
    add_background_ops(calls, supervisor);
    add_file_ops(calls);
    add_transfer_ops(calls);
    add_watch_ops(calls);
    add_tunnel_op(calls);
    add_interpreter_op(calls, supervisor);
    run_loop();
  } catch (const std::exception& exception) {
    // This reaches the daemon through the console. The kernel then panics, which ends the VMM.
    std::fprintf(stderr, "sandpool-agent: %s\n", exception.what());
  }
  return 1;
}
