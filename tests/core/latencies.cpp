// How latencies are summarised.
#include "core/latencies.h"

#include "tests/support/checks.h"

namespace sandpool::testing {
namespace {

TEST_CASE("percentiles cover the latest times and totals cover all") {
  Latencies latencies;
  for (int time = 100; time >= 1; --time) latencies.add(std::chrono::microseconds(time));
  const Latencies::Summary first = latencies.summary();
  CHECK(std::array{first.count, first.sum, first.p50, first.p90, first.p99, first.max} ==
        std::array<uint64_t, 6>{100, 5050, 50, 90, 99, 100});
  for (size_t i = 0; i < Latencies::kKept; ++i) latencies.add(std::chrono::microseconds(2));
  CHECK(latencies.summary().max == 2);
  CHECK(latencies.summary().sum == 5050 + 2 * Latencies::kKept);
}

}  // namespace
}  // namespace sandpool::testing
