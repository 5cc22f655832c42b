// All of a daemon's sandboxes: making them, finding them by id, and ending them with their time or their connection.
#pragma once

#include <list>

#include "sandboxes/endings.h"
#include "sandboxes/sandbox.h"

namespace sandpool::sandboxes {

class Sandboxes {
 public:
  using Handle = std::shared_ptr<Sandbox>;

  /// Who asks for a new sandbox, and for what.
  struct Caller {
    Owner owner;
    HolderId holder = 0;
    protocol::Acquire terms;
    bool one_shot = false;
  };

  Sandboxes(io::Loop& loop, const Config& config, const templates::Registry& templates,
            workspaces::Workspaces& workspaces, Provisioner& provisioner, machine::Saver& saver,
            store::AsyncStore& store, network::HostNetwork& network, network::Secrets& secrets,
            supervisor::Supervisor& supervisor, Endings& endings);

  // For the sandboxes of an earlier daemon.
  Sandbox::Shared& shared() { return shared_; }
  /// Unless it is detached, it waits for its owner.
  void add_recovered(const Handle& sandbox);

  /// A warm sandbox, or null with `caller` left as it is. It never waits.
  Handle acquire_warm(Caller& caller);
  io::Task<Handle> acquire(Caller caller);
  io::Task<std::vector<Handle>> fork(Handle original, protocol::Fork request);

  // Another owner's sandbox is like one that never was.
  /// By its id, its name, or a start of its id that no other has. Null if there is none.
  Handle lookup(const Owner& owner, const std::string& id) const;
  /// Why there is none.
  Error why_missing(const Owner& owner, const std::string& id) const;
  /// Whether a sandbox has that idempotency key, or a caller is waiting for one with it.
  bool is_key_in_use(const Owner& owner, const std::string& key) const;
  /// Oldest first.
  std::vector<Handle> list(const Owner& owner) const;
  std::vector<Handle> all() const;
  size_t count() const { return live_.size(); }
  /// Callers who have no sandbox yet.
  size_t waiting() const { return waiting_.size(); }

  io::Task<> set_ttl(Sandbox& sandbox, Millis ttl);
  io::Task<> set_previews(const Handle& sandbox, std::vector<protocol::Preview> previews);
  /// Of any owner, if it is detached or has had a preview. Otherwise null.
  Handle visitable(const std::string& id) const;
  /// Those that came from it now come from its parent.
  void on_checkpoint_deleted(const store::Record& checkpoint);

  void end_held_by(HolderId holder);
  /// They wait for their owners instead, for `limits.reclaim`.
  void let_go_held_by(HolderId holder);
  /// Ties one that waits for its owner to that connection. Throws `conflict` if it is another connection's.
  void reclaim(const Handle& sandbox, HolderId holder);
  /// How long it goes on waiting for that, if it does.
  std::optional<Millis> time_to_reclaim(const Sandbox& sandbox) const;

  // For a daemon that is stopping.
  void refuse_wakes() { shared_.stopping = true; }
  void end_attached();
  /// A detached one that has a copy in the store leaves that there.
  void end_all();

 private:
  using OwnersId = std::pair<Owner, std::string>;

  struct Waiting {
    const Caller& caller;
    io::Permit quota;
    io::Task<std::vector<pool::Lease>> provisioning;
    Handle from_other_try;  ///< If one with the same idempotency key has got the sandbox.
  };

  /// At most two.
  std::vector<Handle> abbreviated_by(const Owner& owner, const std::string& start) const;
  /// Throws `conflict`.
  void require_free_name(const Caller& caller) const;
  Provisioner::Order order_for(const Caller& caller);
  io::Task<std::vector<pool::Lease>> provision(Provisioner::Order order, protocol::Acquire terms);
  io::Permit quota_for(const Caller& caller);
  io::Permit take_quota(const Owner& owner);
  void share_with_other_tries(const Waiting& winner, const Handle& sandbox);
  Handle begin(Caller caller, io::Permit quota, std::string parent, pool::Lease lease);
  Handle hand_again(const Handle& sandbox, HolderId holder);
  void add(const Handle& sandbox);
  void forget(Sandbox& sandbox, std::string_view how);
  void arm_expiry();
  void await_owners();
  void end_all_held_by(HolderId holder, std::string_view how);
  Sandbox* first_held_by(HolderId holder) const;
  void note_live();

  const Config& config_;
  const templates::Registry& templates_;
  workspaces::Workspaces& workspaces_;
  Endings& endings_;
  Sandbox::Shared shared_;
  std::list<Waiting> waiting_;
  std::map<OwnersId, Handle> live_;
  std::map<OwnersId, Handle> by_name_;
  std::unordered_map<std::string, Handle> by_key_;
  std::unordered_map<std::string, Handle> visitable_;
  std::set<std::pair<HolderId, Sandbox*>> by_holder_;
  std::set<std::pair<TimePoint, Sandbox*>> by_expiry_;
  io::Timer expiry_;
  std::optional<TimePoint> expiry_at_;
  io::Timer reclaim_;
  TimePoint reclaim_by_;
  io::Timer ticker_;
  TimePoint noted_until_ = Clock::now();
};

/// Idempotency keys are an owner's own.
std::string key_of(const Owner& owner, const std::string& idempotency_key);

}  // namespace sandpool::sandboxes
