// What the audit log says of a request. Only the fields named here can reach it.
#pragma once

#include "core/logs/audit.h"
#include "core/units.h"
#include "protocol/value.h"

namespace sandpool::server {

class AuditEntry {
 public:
  /// A `routine` one is recorded only if it is forbidden.
  AuditEntry(uint64_t connection, const std::string& op, bool routine, const protocol::Map& arguments);

  /// Takes the sandbox, checkpoint and template that the map names.
  void note(const protocol::Map& map);
  /// `reply` is the whole frame, or null if the client has gone.
  void finish(const Owner& owner, const protocol::Map* reply);

 private:
  bool routine_;
  TimePoint began_ = Clock::now();
  std::vector<log::Field> fields_;
};

}  // namespace sandpool::server
