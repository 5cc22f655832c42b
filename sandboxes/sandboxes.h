// All of a daemon's sandboxes: making them, finding them by id, and ending them with their time or their connection.
#pragma once

#include <list>

#include "sandboxes/sandbox.h"

namespace sandpool::sandboxes {

class Sandboxes {
 public:
  /// This many ended sandboxes are remembered, so that an error can say what became of one.
  static constexpr size_t kRemembered = 4096;

  using Handle = std::shared_ptr<Sandbox>;

  /// Who asks for a new sandbox, and for what.
  struct Caller {
    Owner owner;
    HolderId holder = 0;
    protocol::Acquire terms;
    bool one_shot = false;
  };

  /// Takes over the sandboxes that an earlier daemon left on disk.
  Sandboxes(io::Loop& loop, const Config& config, const templates::Registry& templates,
            workspaces::Workspaces& workspaces, Launcher& launcher, machine::Saver& saver, store::AsyncStore& store,
            network::HostNetwork& network);

  /// A warm sandbox, or null with `caller` left as it is. It never waits.
  Handle acquire_warm(Caller& caller);
  io::Task<Handle> acquire(Caller caller);
  io::Task<std::vector<Handle>> fork(Handle original, protocol::Fork request);

  // Another owner's sandbox is like one that never was.
  /// Null if there is none.
  Handle lookup(const Owner& owner, const std::string& id) const;
  /// Why there is none.
  Error why_missing(const Owner& owner, const std::string& id) const;
  /// Oldest first.
  std::vector<Handle> list(const Owner& owner) const;
  std::vector<Handle> all() const;
  size_t count() const { return live_.size(); }
  /// Callers who have no sandbox yet.
  size_t waiting() const { return waiting_.size(); }

  io::Task<> set_ttl(Sandbox& sandbox, Millis ttl);
  /// Those that came from it now come from its parent.
  void on_checkpoint_deleted(const store::Record& checkpoint);

  void end_held_by(HolderId holder);
  // For a daemon that is stopping.
  void refuse_wakes() { shared_.stopping = true; }
  void end_attached();
  /// A detached one that has a copy in the store leaves that there.
  void end_all();

 private:
  struct Waiting {
    const Caller& caller;
    io::Permit quota;
    io::Task<std::vector<pool::Lease>> launch;
    Handle from_other_try;  ///< If one with the same idempotency key has got the sandbox.
  };
  struct Ended {
    Owner owner;
    Error error;
  };

  void recover_stored();
  Launcher::Order order_for(const Caller& caller);
  io::Task<std::vector<pool::Lease>> launch(Launcher::Order order);
  io::Permit quota_for(const Caller& caller);
  io::Permit take_quota(const Owner& owner);
  void share_with_other_tries(const Waiting& winner, const Handle& sandbox);
  Handle begin(Caller caller, io::Permit quota, std::string parent, pool::Lease lease);
  Handle hand_again(const Handle& sandbox, HolderId holder);
  void add(const Handle& sandbox);
  void forget(Sandbox& sandbox, std::string_view how);
  void arm_expiry();

  const Config& config_;
  const templates::Registry& templates_;
  workspaces::Workspaces& workspaces_;
  Sandbox::Shared shared_;
  std::list<Waiting> waiting_;
  std::unordered_map<std::string, Handle> live_;
  std::unordered_map<std::string, Handle> by_key_;
  std::set<std::pair<HolderId, Sandbox*>> by_holder_;
  std::set<std::pair<TimePoint, Sandbox*>> by_expiry_;
  io::Timer expiry_;
  std::optional<TimePoint> expiry_at_;
  std::unordered_map<std::string, Ended> ended_;
  std::deque<std::string> ended_order_;
};

/// Idempotency keys are an owner's own.
std::string key_of(const Owner& owner, const std::string& idempotency_key);

}  // namespace sandpool::sandboxes
