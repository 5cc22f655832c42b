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

/// Throws if there is no such op, or if it is new work and the daemon is draining.
void check_op(const std::string& op, bool draining);
/// Runs the request's handler, and answers with any error that it throws.
void dispatch(Request& request);

// lease_ops.cpp
void acquire(Request& request, Services& services);
void run(Request& request, Services& services);
void release(Request& request, Services& services);
void set_ttl(Request& request, Services& services);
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
