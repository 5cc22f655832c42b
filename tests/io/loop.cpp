// The event loop.
#include "io/loop.h"

#include <unistd.h>

#include "tests/support/skips.h"

namespace sandpool::testing {
namespace {

TEST_CASE("a cancelled wait wakes no other once the ring has wrapped round") {
  io::Loop loop = loop_or_skip();
  Pipe busy = make_pipe();
  set_nonblocking(busy.read.get());
  int wakes = 0;
  int false_wakes = 0;
  const io::Watch watch(loop, std::move(busy.read), [&] {
    char byte = 0;
    ++(read(watch.fd(), &byte, 1) == 1 ? wakes : false_wakes);
  });
  for (int round = 1; round <= 20'000; ++round) {
    write_all(busy.write.get(), "x", "a pipe");
    loop.run_until([&] { return wakes == round; });
  }
  for (int round = 0; round < 100; ++round) {
    Pipe quiet = make_pipe();
    const io::Watch cancelled(loop, std::move(quiet.read), [] {});
  }
  bool rested = false;
  io::Timer rest(loop);
  rest.after(Millis(20), [&] { rested = true; });
  loop.run_until([&] { return rested; });
  CHECK(false_wakes == 0);
}

}  // namespace
}  // namespace sandpool::testing
