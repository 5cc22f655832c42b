// The table of ops. A new op is a message type, a handler and a line in ops.cpp.
#pragma once

#include "sandboxes/branching.h"
#include "sandboxes/parking.h"
#include "server/request.h"
#include "templates/builds/builds.h"
#include "templates/client_templates.h"
#include "workspaces/workspaces.h"

namespace sandpool::server {

struct Services {
  io::Loop& loop;
  const Config& config;
  pool::Pool& pool;
  sandboxes::Leases& leases;
  store::AsyncStore& shelf;
  machine::Loader& loader;
  sandboxes::Branching& branching;
  sandboxes::Parking& parking;
  templates::ClientTemplates& promotions;
  templates::Builds& builds;
  workspaces::Workspaces& workspaces;
  /// A thread for each export or import. One owner may have half of them.
  static constexpr size_t kMostArchives = 8;
  io::Workers& archivers;
  std::multiset<Owner> archives;
  TimePoint began = Clock::now();
  size_t connections = 0;
  bool stopping = false;
  bool draining = false;  ///< The operator wants no new sandboxes here.
  size_t acquiring = 0;   ///< Callers who have no sandbox yet.
  uint64_t reloads = 0;
  std::string reload_failure;  ///< Of the latest.
};

/// False for the ops that look on or let open work end. Throws if there is no such op.
bool is_new_work(const std::string& op);
/// A `send` takes its place in its target's input as it arrives, even if `after` holds it back. Throws Failure.
void queue_input(Request& request);
/// Runs the request's handler, and answers with any error that it throws.
void dispatch(Request& request);

/// Keeps the request open, whatever a `cancel` says, until the result is called with what makes its answer or throws.
std::function<void(const std::function<protocol::Map()>&)> answer_later(Request& request);

/// Answers with `describe` of what `work` gives.
template <class T, class Describe>
void answer_with(Request& request, io::Future<T> work, Describe describe) {
  work.then([answer = answer_later(request), describe = std::move(describe)](Result<T> result) {
    answer([&] { return describe(result.value()); });
  });
}

inline void answer_with(Request& request, io::Future<> work) {
  answer_with(request, std::move(work), [](std::monostate /*done*/) { return protocol::Map(); });
}

inline constexpr size_t kLongestTenant = 256;
void validate_tenant(const std::string& tenant);
/// Root or the daemon's own user, acting for no tenant.
bool is_operator(const Owner& owner);
void validate_labels(const protocol::StringMap& labels);
void validate(const protocol::TakeCheckpoint& naming);
protocol::CheckpointInfo describe(const store::Record& record);

// lease_ops.cpp
void acquire(Request& request, Services& services);
void run(Request& request, Services& services);
void release(Request& request, Services& services);
void set_ttl(Request& request, Services& services);
void set_labels(Request& request, Services& services);
void set_network(Request& request, Services& services);

// checkpoint_ops.cpp
void checkpoint(Request& request, Services& services);
void restore(Request& request, Services& services);
void fork_sandbox(Request& request, Services& services);
void pause_sandbox(Request& request, Services& services);
void resume_sandbox(Request& request, Services& services);
void list_checkpoints(Request& request, Services& services);
void delete_checkpoint(Request& request, Services& services);
void promote(Request& request, Services& services);
void delete_template(Request& request, Services& services);

// archive_ops.cpp
void export_checkpoint(Request& request, Services& services);
void import_checkpoint(Request& request, Services& services);

// build_ops.cpp
void build_template(Request& request, Services& services);

// workspace_ops.cpp
void put_workspace(Request& request, Services& services);
void find_workspace(Request& request, Services& services);
void delete_workspace(Request& request, Services& services);
void diff(Request& request, Services& services);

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

// interaction_ops.cpp
void open_terminal(Request& request, Services& services);
void resize_terminal(Request& request, Services& services);
void connect_port(Request& request, Services& services);
void start_watch(Request& request, Services& services);
void ask_changes(Request& request, Services& services);
void end_watch(Request& request, Services& services);
void run_code(Request& request, Services& services);

}  // namespace sandpool::server
