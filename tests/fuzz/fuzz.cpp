#include "tests/fuzz/fuzz.h"

#include <csignal>
#include <cstdio>

#include "core/fd.h"
#include "core/paths.h"
#include "protocol/codec.h"

extern "C" size_t __sanitizer_get_current_allocated_bytes();

namespace sandpool::fuzz {

void report(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "%s:%d: this does not hold: %s\n", file, line, condition);
  std::abort();
}

size_t Input::below(size_t count) {
  const std::string_view byte = take(1);
  return byte.empty() ? 0 : static_cast<uint8_t>(byte[0]) % count;
}

uint64_t Input::amount(uint64_t most) {
  const size_t form = below(256);
  uint64_t number = form;
  if (form == 255) {
    take(sizeof number).copy(reinterpret_cast<char*>(&number), sizeof number);
  } else if (form >= 64) {
    number = (uint64_t{1} << form % 64) + form / 64 - 2;
  }
  return std::min(number, most);
}

std::string_view Input::take(size_t size) {
  const std::string_view taken = bytes_.substr(0, size);
  bytes_.remove_prefix(taken.size());
  return taken;
}

std::optional<Error> failure_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Failure& failure) {
    return failure.error();
  }
  return {};
}

std::string encoded(const protocol::Map& map) {
  std::string bytes;
  protocol::encode(map, bytes);
  return bytes;
}

bool is_tame(std::string_view text) { return printable(text) == text; }

HeapGrowth::HeapGrowth() : before_(__sanitizer_get_current_allocated_bytes()) {}
size_t HeapGrowth::bytes() const { return std::max(__sanitizer_get_current_allocated_bytes(), before_) - before_; }

void MessageType::check(const protocol::Map& map, protocol::Unknown unknown) const {
  protocol::Map once;
  if (const auto error = failure_of([&] { once = rebuild(map, unknown); }))
    return INSIST(error->code == Code::bad_request);
  INSIST(rebuild(protocol::decode(encoded(once)), protocol::Unknown::refuse) == once);
}

}  // namespace sandpool::fuzz

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  using namespace sandpool;
  std::signal(SIGPIPE, SIG_IGN);
  const std::string folder = environment("SANDPOOL_FUZZ_SEEDS");
  if (folder.empty()) return 0;
  size_t count = 0;
  for (const std::string& seed : fuzz::seeds()) write_text(cat(folder, "/seed-", ++count), seed);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  sandpool::fuzz::run(sandpool::fuzz::Input({reinterpret_cast<const char*>(data), size}));
  return 0;
}
