// Futures, promises and gates.
#include "io/semaphore.h"
#include "tests/support/skips.h"

namespace sandpool::testing {
namespace {

io::Future<int> pass_through(io::Gate& gate, io::Future<int> inside, std::vector<int>& order, int number) {
  const io::Gate::Permit permit = co_await gate.enter();
  order.push_back(number);
  co_return co_await inside;
}

TEST_CASE("a gate keeps its order and a dropped promise frees its waiter") {
  io::Loop loop = loop_or_skip();
  io::Gate gate(loop, 1);
  std::vector<int> order;
  std::vector<std::string> results;
  std::vector<std::function<void(Result<int>)>> callbacks;
  for (int i = 0; i < 3; ++i) {
    const io::Promise<int> promise(loop);
    callbacks.push_back(promise.callback());
    pass_through(gate, promise.future(), order, i).then([&](Result<int> result) {
      results.push_back(result.ok() ? cat(result.value()) : std::string(code_name(result.error().code)));
    });
  }
  CHECK(order == std::vector{0});
  callbacks[2](7);
  callbacks[2](8);
  callbacks[1](Error{Code::timeout, ""});
  callbacks[0] = nullptr;
  loop.run_until([&] { return results.size() == 3; });
  CHECK(order == std::vector{0, 1, 2});
  CHECK(results == std::vector<std::string>{"cancelled", "timeout", "7"});
}

}  // namespace
}  // namespace sandpool::testing
