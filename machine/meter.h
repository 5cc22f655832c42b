// Measures what machines use of the host, once a second and off the loop.
#pragma once

#include "machine/machine.h"

namespace sandpool::machine {

class Meter {
 public:
  static constexpr Millis kInterval{1000};

  using Machines = std::vector<std::shared_ptr<Machine>>;

  /// `list` gives the machines to measure. `on_round` runs when each of them has its new reading.
  Meter(io::Loop& loop, std::function<Machines()> list, io::Callback on_round);

  io::Task<> close() { return tasks_.close({Code::shutting_down, "the meter is closing"}); }

 private:
  void schedule();
  io::Task<> measure();

  std::function<Machines()> list_;
  io::Callback on_round_;
  io::Timer timer_;
  io::Gate tasks_;
  io::Workers worker_;
};

}  // namespace sandpool::machine
