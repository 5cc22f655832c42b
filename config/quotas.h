// Counts what each owner holds of one thing, against its quota or its share.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "config/config.h"
#include "core/error.h"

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

/// Likewise, for `quota.memory`.
class MemoryQuota {
 public:
  explicit MemoryQuota(const Config& config) : config_(config) {}

  /// The `freed` bytes are about to be given back.
  QuotaCounter::Permit take(const Owner& owner, uint64_t bytes, uint64_t freed = 0);
  QuotaCounter::Permit add(const Owner& owner, uint64_t bytes);

 private:
  const Config& config_;
  std::shared_ptr<std::map<Owner, uint64_t>> held_ = std::make_shared<std::map<Owner, uint64_t>>();
};

/// Work of which only so much may be under way, and half of that for one owner. Any more is refused.
class WorkLimit {
 public:
  /// `what` is the work's name, in the plural.
  WorkLimit(size_t most, std::string_view what) : most_(most), what_(what) {}

  /// The work counts until the result is destroyed. Throws `overloaded`.
  std::shared_ptr<void> take(const Owner& owner);
  /// Why `take` would refuse.
  std::optional<Error> why_full(const Owner& owner) const;
  bool is_idle() const { return under_way_.empty(); }
  bool has_work_of(const Owner& owner) const { return under_way_.contains(owner); }

 private:
  size_t most_;
  std::string_view what_;
  std::multiset<Owner> under_way_;
};

}  // namespace sandpool
