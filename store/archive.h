// A checkpoint as one file that needs nothing else. docs/store.md has the format. Both directions block.
#pragma once

#include "core/fd.h"
#include "jail/jail.h"
#include "store/store.h"

namespace sandpool::store {

void write_archive(Store& store, const Entry& entry, const Fd& to);

/// Reads to the end of `from`. The result is not in the catalogue, and has no id, kind or owner.
/// Throws `corrupt` for a file that is damaged, cut short or something else, and `incompatible` for a newer format.
/// If `from` is a socket, its peer ends the file by shutting down for writing, and cancels the import by closing.
Entry read_archive(Store& store, const Fd& from, const jail::Jail& jail);

}  // namespace sandpool::store
