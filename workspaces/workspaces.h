// The folders that clients have sent, packed once and kept in the store while they are in use.
#pragma once

#include "sandboxes/means.h"

namespace sandpool::workspaces {

/// Throws `too_large`.
void require_workspace_fits(uint64_t size, uint64_t limit);

class Workspaces {
 public:
  /// One owner may have half of them. The others wait.
  static constexpr size_t kPackedAtOnce = 4;
  static constexpr size_t kMostPuts = 16;     ///< For one owner, with those that wait.
  static constexpr size_t kMostFinds = 1024;  ///< That wait for one of those.
  static constexpr Millis kLongestPut = std::chrono::minutes(15);
  /// A version that has a successor is kept this long after its last use, for callers who have just found it.
  static constexpr Millis kSupersededFor = std::chrono::minutes(1);

  struct Order {
    Owner owner;
    std::string name;
    std::shared_ptr<Fd> input;
    std::shared_ptr<std::atomic<bool>> cancelled;
  };

  /// Its files have no names, or names in `folder` that look like sandboxes' ids.
  Workspaces(const sandboxes::Means& means, std::string folder);

  // The first two give its size in the store.
  /// It replaces any of that name.
  io::Future<uint64_t> put(Order order);
  /// It waits for a `put` of that name, and counts as a use.
  io::Future<uint64_t> find(Owner owner, std::string name);
  io::Future<> remove(const Owner& owner, const std::string& name);
  /// For `Leases::Supply`. Throws `not_found`.
  std::function<io::Future<pool::Pool::Grant>(pool::Pool::Grant)> furnisher(const Owner& owner,
                                                                            const protocol::Acquire& terms);

 private:
  const store::Record* lookup(const Owner& owner, const std::string& name) const;
  const store::Record& use(const Owner& owner, const std::string& name);
  io::Future<uint64_t> pack(Order order);
  io::Future<pool::Pool::Grant> furnish(pool::Pool::Grant grant, store::Record record, io::Future<store::Entry> opening,
                                        protocol::Acquire terms);
  void drop_old();

  const sandboxes::Means& means_;
  std::string folder_;
  std::map<std::pair<Owner, std::string>, std::vector<std::function<void(Status)>>> under_way_;
  std::map<std::string, TimePoint> last_used_;
  io::SharedGate<Owner> turns_;
  io::SharedGate<Owner> reading_turns_;
  io::Timer ticker_;
  io::Workers packers_;
  io::Workers readers_;
};

}  // namespace sandpool::workspaces
