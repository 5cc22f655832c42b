// The CLI's commands, apart from the parsing of their options. Each returns the exit code, or throws Failure.
#pragma once

#include "client/cli/status_line.h"
#include "client/workspace.h"

namespace sandpool::cli {

/// For sandpool's own failures, apart from the codes that a command is likely to use.
inline constexpr int kFailureExit = 125;

struct Options {
  std::string socket;
  std::optional<std::string> tenant;
  bool json = false;

  std::optional<std::string> template_name;
  std::optional<std::string> checkpoint;
  bool from_disk = false;
  std::optional<std::string> image;
  std::optional<std::string> memory;
  std::optional<std::string> disk;
  std::optional<uint64_t> vcpus;
  std::vector<std::string> volumes;
  std::optional<std::string> name;
  std::optional<uint64_t> warm;
  std::optional<uint64_t> max;
  std::optional<std::string> wait;
  std::optional<std::string> ttl;
  std::optional<std::string> idempotency_key;
  std::vector<std::string> labels;
  std::optional<std::string> workspace;
  bool read_only = false;
  std::vector<std::string> network;
  std::vector<std::string> secrets;
  std::vector<std::string> hosts;
  std::optional<std::string> bandwidth;
  bool is_public = false;
  bool ignored = false;
  std::vector<std::string> include;
  std::vector<std::string> exclude;

  std::vector<std::string> env;
  std::optional<std::string> cwd;
  std::optional<std::string> user;
  std::optional<std::string> timeout;
  bool no_stdin = false;
  bool reset = false;
  bool recursive = false;
  bool quiet = false;
  bool undo = false;
  bool all = false;
  bool force = false;
  FetchOptions fetch;
  bool detach = false;
  bool terminal = false;
  bool for_completion = false;
  std::optional<std::string> signal;
  protocol::WhichInterpreter interpreter;
  std::vector<std::string> argv;

  std::string sandbox;
  std::vector<std::string> targets;
  std::string source;
  std::string destination;
  std::string config;
  std::string backend;

  std::string context;
  std::string target;
  std::vector<std::string> build_args;
  std::optional<bool> service;

  bool watch = false;
  bool prometheus = false;
  std::optional<std::string> interval;
  std::optional<uint32_t> count;
};

/// The value of `option`, if it was given. A bare number is seconds.
std::optional<Millis> duration(const std::optional<std::string>& text, std::string_view option);

/// Likewise, in bytes.
std::optional<uint64_t> size(const std::optional<std::string>& text, std::string_view option);
/// NAME=VALUE, or NAME alone for the value that it has here.
protocol::StringMap variables(const std::vector<std::string>& pairs, std::string_view option);
/// Nothing if there is no --network.
std::optional<protocol::Strings> network_rules(const Options& options);

/// --socket, SANDPOOL_SOCKET, the default configuration file's `socket`, or the default path.
std::string socket_path(const Options& options);
/// If no socket is named and no daemon listens at the default one, it starts a daemon.
Client connect(const Options& options);
Client connect_if_running(const Options& options);

WorkspaceFiles workspace_files(const Options& options);
/// With the terms and the workspace of the options.
protocol::Acquired acquire_sandbox(Client& client, const Options& options, protocol::Acquire terms);
/// Says which hosts the sandbox was kept from, for the result of something that has failed.
void mention_refusals(const protocol::Value& result);
void show_output(std::string_view event, std::string_view data);
protocol::StringMap variables(const Options& options);
protocol::StringMap labels(const Options& options);
std::string show_labels(const protocol::StringMap& labels);
/// Calls `op` with each target as `field`, and goes on after a failure. With --json, those that worked are `done`.
int for_each_target(const Options& options, std::string_view op, const std::string& field, const std::string& done);

int run(const Options& options);
int acquire(const Options& options);
int exec(const Options& options);
int diff(const Options& options);
int sync_folder(const Options& options);
int fetch(const Options& options);
int copy(const Options& options);
int list(const Options& options);
int list_for_completion(const Options& options);
int inspect(const Options& options);
int logs(const Options& options);
int kill_target(const Options& options);
int release(const Options& options);
int stats(const Options& options);
/// A sentence for each reason why the daemon's jail lacks layers.
std::vector<std::string> missing_layers(const protocol::Value& stats);
/// Whether a template's sandboxes are forked, and why not. Empty for one that is not emulated, or not yet built.
std::string how_made(const protocol::Value& pool);
int doctor(const Options& options);
int health(const Options& options);
int drain(const Options& options);
int upgrade(const Options& options);
int shut_down(const Options& options);

int shell(const Options& options);
int forward(const Options& options);
int preview(const Options& options);
int watch(const Options& options);
int code(const Options& options);

int checkpoint(const Options& options);
int list_checkpoints(const Options& options);
int remove_checkpoints(const Options& options);
int restore(const Options& options);
int fork_sandbox(const Options& options);
int pause_sandbox(const Options& options);
int resume_sandbox(const Options& options);
int export_checkpoint(const Options& options);
int import_checkpoint(const Options& options);
int promote(const Options& options);

/// Nothing if there is no --volume.
std::optional<std::vector<protocol::VolumeMount>> volume_mounts(const Options& options);
int create_volume(const Options& options);
int list_volumes(const Options& options);
int remove_volumes(const Options& options);

int add_secret(const Options& options);
int list_secrets(const Options& options);
int remove_secrets(const Options& options);

int build_template(const Options& options);
int list_templates(const Options& options);
int remove_templates(const Options& options);

}  // namespace sandpool::cli
