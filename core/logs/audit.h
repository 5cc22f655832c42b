// The audit log: who did what, as lines of JSON in a file. A thread of its own writes them, so the loop never waits.
#pragma once

#include "core/ids.h"
#include "core/logs/log.h"

namespace sandpool::audit {

/// Throws Failure if the file cannot be written. Nothing is recorded before this.
void start(const std::string& path);
/// Throws as `start` would, but makes no file.
void require_writable(const std::string& path);
/// Both write what is queued.
void flush();
void stop();
bool enabled();

/// No field may hold a payload, a command line or the value of a variable.
void record(std::string_view event, const Owner& owner, const std::vector<log::Field>& fields);

}  // namespace sandpool::audit
