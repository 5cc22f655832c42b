// Counts what each owner holds of one thing, against its quota.
#pragma once

#include <map>
#include <memory>

#include "config/config.h"

namespace sandpool {

/// Throws `quota_exceeded`. `key` is the quota's name in the configuration.
[[noreturn]] void refuse_over_quota(std::string_view key, const std::string& held, const std::string& wanted,
                                    const std::string& most);

class QuotaCounter {
 public:
  /// The thing counts until this is destroyed. It may outlive the counter.
  using Permit = std::shared_ptr<void>;

  QuotaCounter(const Config& config, std::string_view key, uint32_t Quota::*limit)
      : config_(config), key_(key), limit_(limit) {}

  /// Throws unless there is room for `count` more.
  void require_room(const Owner& owner, uint64_t count = 1) const;
  /// Whether or not there is room.
  Permit add(const Owner& owner);
  std::vector<Permit> take_many(const Owner& owner, uint64_t count);
  Permit take(const Owner& owner) {
    require_room(owner);
    return add(owner);
  }

 private:
  using Counts = std::map<Owner, uint64_t>;

  const Config& config_;
  std::string_view key_;
  uint32_t Quota::*limit_;
  std::shared_ptr<Counts> held_ = std::make_shared<Counts>();
};

}  // namespace sandpool
