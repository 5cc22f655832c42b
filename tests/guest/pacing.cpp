// When a command's output is gathered.
#include "guest/commands/pacer.h"
#include "tests/support/checks.h"

namespace sandpool::testing {
namespace {

using sandpool::guest::Pacer;

constexpr size_t kPipe = 64 * kKiB;

TEST_CASE("output that is not chatty is never held") {
  Pacer pacer;
  TimePoint now(Millis(1000));
  for (int burst = 0; burst < 20; ++burst, now += Pacer::kQuiet + Millis(1)) {
    for (unsigned i = 1; i < Pacer::kBurst; ++i) REQUIRE(pacer.hold(10, kPipe, now) == Millis(0));
  }
}

TEST_CASE("chatty output is held for a bounded time and less as its pipe fills") {
  Pacer pacer;
  TimePoint now(Millis(1003));
  const auto last_hold = [&](size_t got) {
    Millis hold{};
    for (int i = 0; i < 30; ++i, now += hold) {
      hold = pacer.hold(got, kPipe, now);
      REQUIRE(hold <= (got > 10 ? Pacer::kLongestFloodHold : Pacer::kLongestHold));
    }
    return hold;
  };
  CHECK(last_hold(10) == Pacer::kLongestHold);
  CHECK(now.time_since_epoch() % Pacer::kLongestHold == Millis(0));
  CHECK(last_hold(4 * kKiB) == Pacer::kLongestFloodHold);
  CHECK(last_hold(10) == Pacer::kLongestHold);
  CHECK(last_hold(kPipe) == Millis(0));
  last_hold(10);
  pacer.reset();
  CHECK(pacer.hold(10, kPipe, now) == Millis(0));
}

TEST_CASE("a hold that ends late is not taken for a pause in the output") {
  Pacer pacer;
  TimePoint now(Millis(1000));
  while (!pacer.chatty()) now += pacer.hold(10, kPipe, now);
  pacer.end_hold(now += 10 * Pacer::kQuiet);
  const Millis hold = pacer.hold(10, kPipe, now);
  CHECK(hold > Millis(0));
  pacer.end_hold(now += hold);
  CHECK(pacer.hold(10, kPipe, now + 2 * Pacer::kQuiet) == Millis(0));
}

}  // namespace
}  // namespace sandpool::testing
