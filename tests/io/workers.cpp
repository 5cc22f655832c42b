// The threads that work beside the loop.
#include "io/workers.h"

#include <unistd.h>

#include "io/heap.h"
#include "io/process.h"
#include "tests/support/daemon.h"
#include "tests/support/skips.h"

namespace sandpool::testing {
namespace {

TEST_CASE("an idle worker gives back the memory of its last job") {
#ifdef __SANITIZE_ADDRESS__
  skip("ASan has an allocator of its own");
#endif
  io::keep_freed_buffers();
  io::Loop loop = loop_or_skip();
  io::Workers worker(loop, 1);
  const auto memory = [] { return io::usage_of(getpid()).memory; };
  const uint64_t before = memory();
  uint64_t during = 0;
  bool done = false;
  worker.run(
      [&] {
        const std::vector<std::string> buffers(16, std::string(kMiB, 'x'));
        during = memory();
      },
      [&](const Status& /*none*/) { done = true; });
  loop.run_until([&] { return done; });
  REQUIRE(during > before + 15 * kMiB);
  CHECK(eventually([&] { return memory() < before + 4 * kMiB; }, std::chrono::seconds(20)));
}

}  // namespace
}  // namespace sandpool::testing
