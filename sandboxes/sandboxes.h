// Who holds which sandbox, on what terms and until when.
#pragma once

#include "config/quotas.h"
#include "core/ids.h"
#include "io/semaphore.h"
#include "pool/pool.h"
#include "protocol/requests.h"

namespace sandpool::sandboxes {

/// Stands for the connection that a sandbox ends with.
using HolderId = uint64_t;

struct Lease {
  struct Size {
    uint64_t vcpus = 0;
    uint64_t memory = 0;
    uint64_t disk = 0;
  };

  std::string id;
  Owner owner;
  HolderId holder = 0;
  std::shared_ptr<const TemplateConfig> settings;
  protocol::Acquire terms;
  bool one_shot = false;  ///< It belongs to one `run`, and is never handed to another request.
  bool warm = false;
  TimePoint began;
  TimePoint expires;
  std::string isolation;
  Size size;            ///< All 0 until it has had a machine of this daemon's.
  std::string parent;   ///< The checkpoint that it last took or came from.
  std::string copy_of;  ///< The sandbox that it was forked from, for the audit log.
  QuotaCounter::Permit permit;
  // Only with a network.
  std::shared_ptr<network::DnsHistory> resolved;
  std::shared_ptr<network::RefusalLog> refused;

  // Its machine. It has none while it is on disk.
  pool::SlotId slot = 0;
  std::shared_ptr<channel::Agent> agent;
  templates::Timings* timings = nullptr;
  int pid = 0;

  bool paused = false;
  bool saved = false;  ///< It is paused, and the store has its present state.
  TimePoint last_used;
  TimePoint stays_until;  ///< In memory, as moving it has failed.
  std::unique_ptr<std::pair<TimePoint, Error>> failed_wake;
  std::unique_ptr<io::Gate> turns;
  std::weak_ptr<void> hold;

  /// Otherwise a request must wait for its turn, and wake it.
  bool takes_calls() const { return !paused && hold.expired(); }

  const protocol::Strings& network() const { return terms.network ? *terms.network : settings->network; }
  /// Fills in what a request leaves out: first from the lease, then from its template.
  void apply_defaults(protocol::Actor& actor) const;
  void apply_defaults(protocol::Command& command) const;
};

class Leases {
 public:
  /// This many ended sandboxes are remembered, so that an error can say what became of one.
  static constexpr size_t kRemembered = 4096;
  static constexpr size_t kMostTurns = 8192;

  using Done = std::function<void(Result<const Lease*>)>;
  struct Supply {
    std::string parent;
    /// Gets a sandbox by other means than from a template's pool. Optional.
    std::function<io::Future<pool::Pool::Grant>(pool::WaiterId)> start;
    /// What is done to it before it is handed out. Optional.
    std::function<io::Future<pool::Pool::Grant>(pool::Pool::Grant)> furnish;
  };
  /// The right to change a sandbox's machine. It lasts as long as this does.
  struct Turn {
    io::Gate::Permit permit;
    std::shared_ptr<void> hold;
  };

  Leases(io::Loop& loop, pool::Pool& pool, const Config& config);

  /// A warm sandbox, or null with `terms` left as they are.
  const Lease* acquire_now(const Owner& owner, HolderId holder, protocol::Acquire& terms);
  /// `done` may run before this returns. Throws Failure for terms that cannot be met.
  pool::WaiterId acquire(const Owner& owner, HolderId holder, protocol::Acquire terms, bool one_shot, Done done,
                         const Supply& supply = {});
  bool is_waiting(pool::WaiterId waiter) const { return pending_.contains(waiter); }
  void cancel(pool::WaiterId waiter);
  /// Places in the owner's quota, for leases that are to be added. Throws `quota_exceeded`.
  std::vector<QuotaCounter::Permit> permits(const Owner& owner, uint64_t count);
  /// For a lease whose id and times are set. One with no permit is counted even beyond the quota.
  Lease& add(Lease lease);

  /// Gives the lease this machine, and destroys any that it had with `why`. Throws Failure if the new one has ended.
  void attach(Lease& lease, pool::Pool::Grant grant, const Error& why = {});
  /// For one that is running. Its connections are cut.
  void set_network(Lease& lease, protocol::Strings rules);
  /// Destroys its machine, and leaves it on disk.
  void detach(Lease& lease, const Error& why);
  /// Turns come in the order of asking. With `hold`, requests to the guest wait from now until the turn's end.
  io::Future<Turn> turn(Owner owner, std::string id, bool hold);

  // Another owner's sandbox is `not_found`, like one that never was.
  Lease& find(const Owner& owner, const std::string& id);
  Lease* lookup(const Owner& owner, const std::string& id);
  void set_ttl(const Owner& owner, const std::string& id, Millis ttl);
  /// Succeeds for a sandbox that is known to be lost.
  void release(const Owner& owner, const std::string& id);

  /// Does nothing if the lease has already ended. `how` completes "sandbox X ...".
  void end(const std::string& id, std::string_view how);
  void end_held_by(HolderId holder);
  /// All that are not detached, as the daemon is stopping.
  void end_attached();
  /// A saved one that is detached is only forgotten, and stays in the store.
  void end_all();
  /// A lease that was saved has ended.
  void on_saved_ended(std::function<void(const std::string& id)> callback) { on_saved_ended_ = std::move(callback); }
  /// `visit` may not add or end any.
  void for_each(const std::function<void(Lease&)>& visit);

  /// Oldest first.
  size_t count() const { return leases_.size(); }
  std::vector<const Lease*> list(const Owner& owner, const protocol::StringMap& labels) const;

 private:
  struct Pending {
    Lease lease;
    Done done;
    pool::SlotId furnishing = 0;
  };
  struct Ended {
    Owner owner;
    Error error;
  };

  void on_outcome(pool::WaiterId waiter, Result<pool::Pool::Grant> grant);
  Lease& begin(Lease lease, pool::Pool::Grant grant);
  void connect(Lease& lease, const pool::Pool::Slot& slot, const protocol::Strings& rules);
  void on_lost(const std::string& id, pool::SlotId slot, const Error& error);
  void hand_again(Lease& lease, HolderId holder, const Done& done);
  void expire_at(Lease& lease, TimePoint when);
  void arm_expiry();
  void forget(const std::string& id, std::string_view how, Error later_error);

  io::Loop& loop_;
  pool::Pool& pool_;
  const Config& config_;
  QuotaCounter tally_;
  std::map<pool::WaiterId, Pending> pending_;
  std::unordered_map<std::string, Lease> leases_;
  std::unordered_map<std::string, std::string> by_key_;
  std::set<std::pair<HolderId, const Lease*>> by_holder_;
  std::set<std::pair<TimePoint, const Lease*>> by_expiry_;
  std::function<void(const std::string&)> on_saved_ended_;
  io::Timer expiry_;
  std::optional<TimePoint> expiry_at_;
  std::unordered_map<std::string, Ended> ended_;
  std::deque<std::string> ended_order_;
};

}  // namespace sandpool::sandboxes
