// Pausing sandboxes, moving them to disk, and waking them, in this daemon or in the next.
#pragma once

#include "sandboxes/means.h"

namespace sandpool::sandboxes {

class Parking {
 public:
  /// One that uses more of a core than this is not idle.
  static constexpr double kBusyCores = 0.05;
  /// One that could not be moved is left alone for this long.
  static constexpr Millis kRetryAfter = std::chrono::minutes(1);

  /// Takes over the sandboxes that an earlier daemon left on disk.
  explicit Parking(const Means& means);

  /// Gives whether it is detached, and so has been saved too. If that fails, the sandbox is as it was.
  io::Future<bool> pause(Owner owner, std::string id);
  /// Does nothing but wait for its turn if the sandbox is running. `how` is for an explicit `resume`.
  io::Future<> wake(Owner owner, std::string id, std::optional<protocol::Resume> how = {});
  // These take effect at once, and are done when the store knows.
  io::Future<> release(Owner owner, std::string id);
  io::Future<> set_ttl(Owner owner, std::string id, Millis ttl);
  io::Future<> set_labels(Owner owner, std::string id, protocol::StringMap labels);
  /// In its turn, and after waking it.
  io::Future<> set_network(Owner owner, std::string id, protocol::Strings rules);

  /// By id, why each sandbox could not be saved.
  using Losses = std::map<std::string, std::string>;
  /// Saves every detached sandbox, as the daemon is stopping.
  io::Future<Losses> put_away();
  /// Has no effect unless `put_away` is waiting for room on the disk just now.
  void stop_waiting_for_room();

 private:
  io::Future<> store_terms(const Lease& lease);
  void tick();
  bool is_due(const Lease& lease) const;
  io::Future<> park(Owner owner, std::string id, bool stopping);
  io::Future<> park_patiently(Owner owner, std::string id, TimePoint deadline);
  std::vector<std::pair<Owner, std::string>> detached(bool only_in_memory) const;
  bool any_unsaved() const;
  io::Future<> let_machines_stop();
  io::Future<> await_room(uint64_t free_bytes);
  // The caller has its turn.
  io::Future<> halt_and_save(Owner owner, std::string id, store::ManifestWriter::Purpose purpose);
  io::Future<> halt(Owner owner, std::string id);
  io::Future<> save(Owner owner, std::string id, store::ManifestWriter::Purpose purpose);
  io::Future<> go_on(Owner owner, std::string id, protocol::Resume how);

  const Means& means_;
  size_t moving_ = 0;
  bool stopping_ = false;
  bool awaits_room_ = false;
  TimePoint room_deadline_;
  Losses losses_;
  io::Timer ticker_;
};

}  // namespace sandpool::sandboxes
