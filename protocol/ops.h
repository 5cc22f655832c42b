// The table of all ops. Its rows are in protocol/ops/, each below the messages of its subject.
#pragma once

#include <span>

#include "protocol/ops/checkpoints.h"
#include "protocol/ops/commands.h"
#include "protocol/ops/connection.h"
#include "protocol/ops/daemon.h"
#include "protocol/ops/files.h"
#include "protocol/ops/interaction.h"
#include "protocol/ops/interpreters.h"
#include "protocol/ops/previews.h"
#include "protocol/ops/sandboxes.h"
#include "protocol/ops/secrets.h"
#include "protocol/ops/templates.h"
#include "protocol/ops/volumes.h"
#include "protocol/ops/workspaces.h"

namespace sandpool::protocol {

using AllOps = OpTable<ConnectionOps, SandboxOps, CommandOps, FileOps, InteractionOps, InterpreterOps, CheckpointOps,
                       TemplateOps, WorkspaceOps, VolumeOps, SecretOps, PreviewOps, DaemonOps>;

template <OpName Name, class Arguments, class Result, unsigned Traits>
Op<Name, Arguments, Result, Traits> pick_row(const Op<Name, Arguments, Result, Traits>& table);

/// The row with that name. If there is none, this does not compile.
template <OpName Name>
using OpNamed = decltype(pick_row<Name>(AllOps()));

std::span<const OpInfo> all_ops();
/// Of a call to an agent: that of the client's op with its name, or else one of those that only the daemon makes.
OpInfo agent_op(std::string_view name);

}  // namespace sandpool::protocol
