#include "machine/meter.h"

namespace sandpool::machine {

Meter::Meter(io::Loop& loop, std::function<Machines()> list, io::Callback on_round)
    : list_(std::move(list)), on_round_(std::move(on_round)), timer_(loop), tasks_(loop), worker_(loop, 1) {
  schedule();
}

void Meter::schedule() {
  timer_.after(kInterval, [this] {
    if (!tasks_.closed()) tasks_.spawn(measure());
  });
}

io::Task<> Meter::measure() {
  const Machines machines = list_();
  std::vector<vmm::Vmm::Gauge> gauges;
  for (const auto& machine : machines) gauges.push_back(machine->gauge());
  std::vector<io::Usage> usages;
  const auto read_all = [&] {
    for (const auto& gauge : gauges) usages.push_back(gauge());
  };
  co_await worker_.run(read_all).result();  // what was read counts
  schedule();
  for (size_t i = 0; i < usages.size(); ++i) machines[i]->note_usage(usages[i]);
  on_round_();
}

}  // namespace sandpool::machine
