// The helper's name server. It passes only a query's name on to the daemon, so nothing else in one leaves the host.
#pragma once

#include <map>

#include "network/questions.h"

namespace sandpool::network {

class Names {
 public:
  /// Whether the frame holds a datagram for the name server.
  static bool is_query(std::string_view frame);
  /// None if it is malformed, or too many are open.
  std::optional<Lookup> ask(std::string_view frame);
  /// The frame for the guest, or nothing.
  std::string answer(const Found& found);

 private:
  /// Each frame up to the end of its question.
  std::map<uint32_t, std::string> open_;
  uint32_t last_id_ = 0;
};

}  // namespace sandpool::network
