// The folders that clients have sent, packed once and kept in the store while they are in use.
#pragma once

#include "machine/machine.h"
#include "protocol/ops/workspaces.h"
#include "store/async_store.h"
#include "templates/registry.h"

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

  /// One that stays in the store however long its caller waits for a machine.
  struct Opened {
    store::Record record;
    io::Task<store::Entry> entry;
  };

  /// It is packed for the back ends of `templates`. Its files have no names, or names in `folder` that look like
  /// sandboxes' ids.
  Workspaces(io::Loop& loop, const Config& config, store::AsyncStore& store, const templates::Registry& templates,
             std::string folder);

  // The first two give its size in the store.
  /// It replaces any of that name. `input` is a socket. If it is cancelled, it ends when the name is free again.
  io::Task<uint64_t> put(Owner owner, protocol::PutWorkspace request, Fd input);
  /// It waits for a `put` of that name, and counts as a use.
  io::Task<uint64_t> find(Owner owner, std::string name);
  /// The version of that one's folder that was used last. Throws `not_found` if there is none, or it has no listing.
  io::Task<protocol::LatestWorkspace> latest(Owner owner, std::string name);
  io::Task<> remove(const Owner& owner, const std::string& name);
  /// Throws `not_found`.
  Opened open(const Owner& owner, const std::string& name);
  /// Mounts it in a running guest.
  io::Task<> attach(Opened workspace, std::shared_ptr<machine::Machine> machine, protocol::guest::Workspace how);

 private:
  const store::Record* lookup(const Owner& owner, const std::string& name) const;
  const store::Record& use(const Owner& owner, const std::string& name);
  io::Task<uint64_t> pack(const Owner& owner, const protocol::PutWorkspace& request, const Fd& input);
  io::Task<std::pair<store::Pin, std::string>> check_file(const Opened& workspace, std::string_view role);
  void drop_old();

  io::Loop& loop_;
  const Config& config_;
  store::AsyncStore& store_;
  const templates::Registry& templates_;
  std::string folder_;
  /// The puts, each with the finds that wait for it.
  std::map<std::pair<Owner, std::string>, io::Condition<>> under_way_;
  std::map<std::string, TimePoint> last_used_;
  io::FairSemaphore<Owner> packing_;
  io::FairSemaphore<Owner> reading_;
  io::Timer ticker_;
  io::Workers packers_;
  io::Workers readers_;
};

}  // namespace sandpool::workspaces
