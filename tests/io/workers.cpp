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
  const auto job = [&] {
    const std::vector<std::string> buffers(16, std::string(kMiB, 'x'));
    during = memory();
  };
  io::block_on(loop, worker.run(job)).value();
  REQUIRE(during > before + 15 * kMiB);
  CHECK(eventually([&] { return memory() < before + 4 * kMiB; }, std::chrono::seconds(20)));
}

}  // namespace
}  // namespace sandpool::testing
