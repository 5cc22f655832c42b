// Measures what machines use of the host, once a second and off the loop.
#pragma once

#include "core/lifetime.h"
#include "io/process.h"
#include "io/workers.h"

namespace sandpool::machine {

class Meter {
 public:
  static constexpr Millis kInterval{1000};

  struct Reading {
    io::Usage usage;
    double cores = 0;  ///< Since the reading before.
    TimePoint taken;
  };

  using Gauges = std::vector<std::pair<uint64_t, std::function<io::Usage()>>>;

  struct Events {
    /// The machines to measure.
    std::function<Gauges()> list;
    std::function<void(uint64_t machine, const io::Usage&)> on_reading;
    io::Task on_round;
  };

  Meter(io::Loop& loop, Events events);

  static Reading next(const Reading& last, const io::Usage& usage);

 private:
  void measure();

  Events events_;
  io::Timer timer_;
  Lifetime lifetime_;
  io::Workers worker_;
};

}  // namespace sandpool::machine
