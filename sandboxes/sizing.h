// Works out the size of a new sandbox. It does no I/O.
#pragma once

#include "config/config.h"
#include "protocol/ops/sandboxes.h"

namespace sandpool::sandboxes {

/// Throws `bad_request` for a size that no sandbox can have.
void require_sound_size(const protocol::WantedSize& wanted);
/// The source's size fills in what is left out.
Size size_from(const protocol::WantedSize& wanted, const Size& usual);
/// Whether a machine with that hardware can be given that size while it runs.
bool can_shrink(const Size& hardware, const Size& size, bool has_disks);
/// A template's own size is always allowed. Throws `bad_request`.
void require_within_bounds(const Size& size, const Size& usual, const BuildLimits& bounds);

}  // namespace sandpool::sandboxes
