// Each subject adds its handlers to the router, and gives them the parts of the daemon that they use.
#pragma once

#include "server/router.h"
#include "server/state_dir.h"
#include "store/archiver.h"
#include "templates/builds/builds.h"

namespace sandpool::server {

/// What the daemon knows of itself, for `stats`.
struct DaemonFacts {
  TimePoint began = Clock::now();
  size_t connections = 0;
  uint64_t reloads = 0;
  std::optional<std::string> reload_failure;  ///< Of the latest.
};

/// The gateway that has last offered to serve previews.
struct PreviewGateway {
  std::string url;  ///< With a '*' in place of a preview's name.
  TimePoint heard;
};

void add_connection_ops(Router& router);
void add_sandbox_ops(Router& router, const Config& config, sandboxes::Sandboxes& sandboxes);
void add_command_ops(Router& router, const Config& config, sandboxes::Sandboxes& sandboxes);
void add_file_ops(Router& router, machine::DiskWatch& disk);
void add_interaction_ops(Router& router);
void add_interpreter_ops(Router& router);
void add_checkpoint_ops(Router& router, sandboxes::Sandboxes& sandboxes, store::AsyncStore& store,
                        machine::Loader& loader, store::Archiver& archiver);
void add_template_ops(Router& router, const Config& config, templates::ClientTemplates& templates,
                      templates::Builds& builds);
void add_workspace_ops(Router& router, const Config& config, workspaces::Workspaces& workspaces,
                       const templates::Registry& templates, store::AsyncStore& store, machine::DiskWatch& disk);
void add_volume_ops(Router& router, workspaces::Volumes& volumes, machine::DiskWatch& disk);
void add_secret_ops(Router& router, network::Secrets& secrets);
void add_preview_ops(Router& router, sandboxes::Sandboxes& sandboxes, PreviewGateway& gateway);
void add_daemon_ops(Router& router, const Config& config, const DaemonFacts& facts,
                    const sandboxes::Sandboxes& sandboxes, const pool::Pool& pool, const templates::Registry& templates,
                    store::AsyncStore& store, const machine::Loader& loader, machine::DiskWatch& disk,
                    const network::Traffic& traffic, StateDir& state_dir);

// For the fields of results that are nil where there is nothing to say.
inline std::optional<std::string> unless_empty(const std::string& text) {
  return text.empty() ? std::nullopt : std::optional(text);
}
inline std::optional<uint64_t> unless_zero(uint64_t number) {
  return number == 0 ? std::nullopt : std::optional(number);
}

}  // namespace sandpool::server
