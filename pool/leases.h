// Who holds which sandbox, on what terms and until when.
#pragma once

#include "core/ids.h"
#include "pool/pool.h"
#include "protocol/requests.h"

namespace sandpool::pool {

/// Stands for the connection that a sandbox ends with.
using HolderId = uint64_t;

struct Lease {
  std::string id;
  Owner owner;
  HolderId holder = 0;
  const TemplateConfig* settings = nullptr;
  Latencies* exec_times = nullptr;
  protocol::Acquire terms;
  bool one_shot = false;  ///< It belongs to one `run`, and is never handed to another request.
  bool warm = false;
  TimePoint began;
  TimePoint expires;
  SlotId slot = 0;
  std::shared_ptr<Agent> agent;
  int pid = 0;
  std::string_view isolation;

  /// Fills in what a request leaves out: first from the lease, then from its template.
  void apply_defaults(protocol::Actor& actor) const;
  void apply_defaults(protocol::Command& command) const;
};

class Leases {
 public:
  /// This many ended sandboxes are remembered, so that an error can say what became of one.
  static constexpr size_t kRemembered = 4096;

  using Done = std::function<void(Result<const Lease*>)>;

  Leases(io::Loop& loop, Pool& pool, Millis default_ttl);

  /// `done` may run before this returns. Throws Failure for terms that cannot be met.
  WaiterId acquire(const Owner& owner, HolderId holder, protocol::Acquire terms, bool one_shot, Done done);
  void cancel(WaiterId waiter);

  // Another owner's sandbox is `not_found`, like one that never was.
  const Lease& find(const Owner& owner, const std::string& id) const;
  void set_ttl(const Owner& owner, const std::string& id, Millis ttl);
  /// Succeeds for a sandbox that is known to be lost.
  void release(const Owner& owner, const std::string& id);

  /// Does nothing if the lease has already ended. `how` completes "sandbox X ...".
  void end(const std::string& id, std::string_view how);
  void end_held_by(HolderId holder);
  void end_all();

  /// Oldest first.
  std::vector<const Lease*> list(const Owner& owner, const protocol::StringMap& labels) const;

 private:
  struct Pending {
    Lease lease;
    Done done;
  };
  struct Ended {
    Owner owner;
    Error error;
  };

  void on_outcome(WaiterId waiter, Result<Pool::Grant> grant);
  void hand_again(Lease& lease, HolderId holder, const Done& done);
  void expire_at(Lease& lease, TimePoint when);
  void arm_expiry();
  void forget(const std::string& id, Error later_error);

  Pool& pool_;
  Millis default_ttl_;
  std::map<WaiterId, Pending> pending_;
  std::unordered_map<std::string, Lease> leases_;
  std::unordered_map<std::string, std::string> by_key_;
  std::set<std::pair<HolderId, std::string>> by_holder_;
  std::set<std::pair<TimePoint, std::string>> by_expiry_;
  io::Timer expiry_;
  std::optional<TimePoint> expiry_at_;
  std::unordered_map<std::string, Ended> ended_;
  std::deque<std::string> ended_order_;
};

}  // namespace sandpool::pool
