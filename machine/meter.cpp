#include "machine/meter.h"

namespace sandpool::machine {

Meter::Meter(io::Loop& loop, Events events) : events_(std::move(events)), timer_(loop), worker_(loop, 1) {
  timer_.after(kInterval, [this] { measure(); });
}

Meter::Reading Meter::next(const Reading& last, const io::Usage& usage) {
  const TimePoint now = Clock::now();
  if (usage.memory == 0 || usage.cpu < last.usage.cpu) return last;  // it has ended, or `last` is the newer
  return {usage, std::chrono::duration<double>(usage.cpu - last.usage.cpu) / (now - last.taken), now};
}

void Meter::measure() {
  const auto machines = events_.list();
  const auto usages = std::make_shared<std::vector<io::Usage>>();
  worker_.run(
      [machines, usages] {
        for (const auto& machine : machines) usages->push_back(machine.second());
      },
      lifetime_.guard([this, machines, usages](const Status& /*what was read counts*/) {
        timer_.after(kInterval, [this] { measure(); });
        for (size_t i = 0; i < usages->size(); ++i) events_.on_reading(machines[i].first, usages->at(i));
        events_.on_round();
      }));
}

}  // namespace sandpool::machine
