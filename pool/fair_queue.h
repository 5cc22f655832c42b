// The order in which one pool's callers are served: its owners take turns, and each one's callers keep their order.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "core/ids.h"

namespace sandpool::pool {

using WaiterId = uint64_t;

/// The least is served first.
struct QueuePosition {
  uint64_t round = 0;
  WaiterId waiter = 0;
  auto operator<=>(const QueuePosition&) const = default;  // NOLINT(modernize-use-nullptr): as for Owner
};

class FairQueue {
 public:
  /// An owner has one position in each round, and none in the round that is being served.
  QueuePosition join(const Owner& owner, WaiterId waiter) {
    std::set<QueuePosition>& own = positions_[owner];
    return *own.insert({std::max(round_, own.empty() ? 0 : own.rbegin()->round) + 1, waiter}).first;
  }

  void serve(QueuePosition position) { round_ = std::max(round_, position.round); }

  void leave(const Owner& owner, QueuePosition position) {
    const auto own = positions_.find(owner);
    own->second.erase(position);
    if (own->second.empty()) positions_.erase(own);
  }

  /// For a full queue: the last caller of the owner with the most, if that would still have no fewer than `newcomer`.
  std::optional<WaiterId> to_displace(const Owner& newcomer) const {
    const auto most = std::ranges::max_element(positions_, {}, [](const auto& own) { return own.second.size(); });
    const size_t has = positions_.contains(newcomer) ? positions_.at(newcomer).size() : 0;
    if (most == positions_.end() || most->second.size() < has + 2) return {};
    return most->second.rbegin()->waiter;
  }

 private:
  uint64_t round_ = 0;
  std::map<Owner, std::set<QueuePosition>> positions_;
};

}  // namespace sandpool::pool
