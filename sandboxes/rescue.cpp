#include "sandboxes/rescue.h"

#include <algorithm>

#include "core/logs/log.h"

namespace sandpool::sandboxes {
namespace {

constexpr Millis kBetweenLooks{500};
constexpr Millis kBetweenTries{5000};

io::Task<> save(Sandbox& sandbox) {
  return sandbox.move_to_disk(machine::Saver::Purpose::rescue, [] { return true; });
}

}  // namespace

// All are tried at once, and those that fail again one by one: each machine that ends gives back its disk's space.
io::Task<Rescue::Losses> Rescue::save_all() {
  sandboxes_.refuse_wakes();
  if (!config_.parking.on_stop) co_return losses_;
  sandboxes_.end_attached();
  room_deadline_ = Clock::now() + config_.parking.wait_for_room;
  // A guest that waits for the disk could not be paused.
  const bool all_saved =
      std::ranges::all_of(detached_in_memory(), [](const auto& one) { return has_copy(one->state()); });
  if (disk_.look().full && !all_saved) co_await await_room(0);
  co_await save_together();
  while (true) {
    const machine::DiskSpace before = disk_.look();
    const bool short_of_room = co_await save_one_by_one();
    if (!short_of_room) co_return losses_;
    const uint64_t wanted = before.full ? 0 : before.free_bytes + machine::kLeastFreeDisk;
    co_await await_room(wanted);
  }
}

io::Task<> Rescue::save_together() {
  std::vector<std::pair<Sandboxes::Handle, io::Task<>>> moves;
  for (const Sandboxes::Handle& sandbox : detached()) moves.emplace_back(sandbox, save(*sandbox));
  for (const auto& move : moves) {
    const Status moved = co_await move.second.result();
    note(*move.first, moved);
  }
}

io::Task<bool> Rescue::save_one_by_one() {
  const TimePoint patience_ends = Clock::now() + protocol::guest::kLongestUnplug;
  const bool is_last_try = Clock::now() >= room_deadline_;
  bool short_of_room = false;
  for (const Sandboxes::Handle& sandbox : detached_in_memory()) {
    co_await pool_.finish_stopping();
    const Status moved = co_await save_patiently(sandbox, patience_ends).result();
    note(*sandbox, moved);
    if (moved.ok()) continue;
    if (moved.error().code == Code::no_space && !is_last_try) {
      short_of_room = true;
    } else {
      sandbox->end("could not be saved when the daemon shut down");
    }
  }
  co_return short_of_room;
}

// On gVisor, a connection that has been closed can be in the way for a minute, where the agent cannot see it.
io::Task<> Rescue::save_patiently(Sandboxes::Handle sandbox, TimePoint deadline) {
  while (true) {
    Status moved = co_await save(*sandbox).result();
    if (moved.ok()) co_return;
    if (moved.error().code != Code::conflict || Clock::now() > deadline) moved.value();
    co_await io::sleep(loop_, kBetweenTries);
  }
}

void Rescue::note(const Sandbox& sandbox, const Status& moved) {
  losses_.erase(sandbox.id());
  if (sandbox.ending() && !sandbox.was_lost()) return;  // it was released, or its time was up
  if (!moved.ok()) {
    losses_[sandbox.id()] = moved.error().message;
  } else if (sandbox.failed_trial()) {
    losses_[sandbox.id()] =
        "it is stored, but did not start in a trial; on gVisor, a socket in a multicast group has that effect";
  }
}

std::vector<Sandboxes::Handle> Rescue::detached() const {
  std::vector<Sandboxes::Handle> found = sandboxes_.all();
  std::erase_if(found, [](const Sandboxes::Handle& one) { return !one->info().terms.detached; });
  return found;
}

std::vector<Sandboxes::Handle> Rescue::detached_in_memory() const {
  std::vector<Sandboxes::Handle> found = detached();
  std::erase_if(found, [](const Sandboxes::Handle& one) { return !has_machine(one->state()); });
  return found;
}

io::Task<> Rescue::await_room(uint64_t free_bytes) {
  co_await pool_.finish_stopping();
  for (; Clock::now() < room_deadline_; co_await io::sleep(loop_, kBetweenLooks)) {
    if (const machine::DiskSpace disk = disk_.look(); !disk.full && disk.free_bytes >= free_bytes) break;
    if (std::exchange(awaits_room_, true)) continue;
    log::error("waiting for room to save detached sandboxes; free some space, or signal again to give them up",
               {{"folder", config_.state_dir},
                {"sandboxes", detached_in_memory().size()},
                {"at_most", format_duration(elapsed(Clock::now(), room_deadline_))}});
  }
  awaits_room_ = false;
}

void Rescue::stop_waiting_for_room() {
  if (awaits_room_) room_deadline_ = Clock::now();
}

}  // namespace sandpool::sandboxes
