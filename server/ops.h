// The table of ops. A new op is a message type, a handler and a line in ops.cpp.
#pragma once

#include "pool/leases.h"
#include "server/request.h"

namespace sandpool::server {

struct Services {
  io::Loop& loop;
  const Config& config;
  pool::Pool& pool;
  pool::Leases& leases;
  TimePoint began = Clock::now();
  size_t connections = 0;
  bool draining = false;
};

/// False for the ops that look on or let open work end. Throws if there is no such op.
bool is_new_work(const std::string& op);
/// A `send` takes its place in its target's input as it arrives, even if `after` holds it back. Throws Failure.
void queue_input(Request& request);
/// Runs the request's handler, and answers with any error that it throws.
void dispatch(Request& request);

// lease_ops.cpp
void acquire(Request& request, Services& services);
void run(Request& request, Services& services);
void release(Request& request, Services& services);
void set_ttl(Request& request, Services& services);

// report_ops.cpp
void list(Request& request, Services& services);
void stats(Request& request, Services& services);

// guest_ops.cpp
void exec(Request& request, Services& services);
void spawn(Request& request, Services& services);
void processes(Request& request, Services& services);
void attach(Request& request, Services& services);
void wait_for_process(Request& request, Services& services);
void input(Request& request, Services& services);
void signal_process(Request& request, Services& services);
void write_file(Request& request, Services& services);
void read_file(Request& request, Services& services);
void stat_path(Request& request, Services& services);
void list_dir(Request& request, Services& services);
void make_dir(Request& request, Services& services);
void move_path(Request& request, Services& services);
void remove_path(Request& request, Services& services);
void make_symlink(Request& request, Services& services);

}  // namespace sandpool::server
