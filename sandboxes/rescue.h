// Saves every detached sandbox when the daemon stops, even if it must wait for room on the disk.
#pragma once

#include "sandboxes/sandboxes.h"

namespace sandpool::sandboxes {

class Rescue {
 public:
  /// By id, why each sandbox could not be saved.
  using Losses = std::map<std::string, std::string>;

  Rescue(io::Loop& loop, const Config& config, Sandboxes& sandboxes, pool::Pool& pool, machine::DiskWatch& disk)
      : loop_(loop), config_(config), sandboxes_(sandboxes), pool_(pool), disk_(disk) {}

  /// Once. No sandbox wakes from now on.
  io::Task<Losses> save_all();
  /// Has no effect unless `save_all` is waiting for room just now.
  void stop_waiting_for_room();

 private:
  std::vector<Sandboxes::Handle> detached() const;
  std::vector<Sandboxes::Handle> detached_in_memory() const;
  void note(const Sandbox& sandbox, const Status& moved);
  io::Task<> save_together();
  /// Gives whether any is left for want of room.
  io::Task<bool> save_one_by_one();
  io::Task<> save_patiently(Sandboxes::Handle sandbox, TimePoint deadline);
  io::Task<> await_room(uint64_t free_bytes);

  io::Loop& loop_;
  const Config& config_;
  Sandboxes& sandboxes_;
  pool::Pool& pool_;
  machine::DiskWatch& disk_;
  bool awaits_room_ = false;
  TimePoint room_deadline_;
  Losses losses_;
};

}  // namespace sandpool::sandboxes
