#include "sandboxes/parking.h"

namespace sandpool::sandboxes {
namespace {

constexpr Millis kTick{500};
constexpr size_t kMostMoving = 2;

bool is_active(machine::Machine& machine) {
  return machine.used_network() || machine.agent()->busy() || machine.reading().cores > Parking::kBusyCores;
}

}  // namespace

Parking::Parking(io::Loop& loop, const ParkingConfig& config, const Sandboxes& sandboxes)
    : config_(config), sandboxes_(sandboxes), ticker_(loop), moves_(loop) {
  tick();
}

void Parking::tick() {
  ticker_.after(kTick, [this] { tick(); });
  for (const Sandboxes::Handle& sandbox : sandboxes_.all()) {
    if (sandbox->blocks_calls()) continue;
    if (sandbox->state() == State::running && is_active(*sandbox->machine())) sandbox->note_use();
    if (moving_ < kMostMoving && is_due(*sandbox)) moves_.spawn(move(sandbox));
  }
}

// A request that is open lives in the daemon too, so its sandbox stays in memory.
bool Parking::is_due(const Sandbox& sandbox) const {
  const auto after = sandbox.state() == State::running ? config_.idle_after : config_.paused_after;
  const bool failed_lately =
      sandbox.last_failed_move() != TimePoint() && elapsed(sandbox.last_failed_move()) < kRetryAfter;
  return after && has_machine(sandbox.state()) && elapsed(sandbox.last_used()) >= *after && !failed_lately &&
         !sandbox.machine()->agent()->busy();
}

io::Task<> Parking::move(Sandboxes::Handle sandbox) {
  ++moving_;
  const auto still_due = [&] { return is_due(*sandbox); };
  co_await sandbox->move_to_disk(machine::Saver::Purpose::checkpoint, still_due).result();  // it logs its failure
  --moving_;
}

}  // namespace sandpool::sandboxes
