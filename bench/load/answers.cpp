#include "bench/load/answers.h"

#include <algorithm>
#include <cstring>

#include "bench/load/load.h"
#include "core/error.h"
#include "core/text.h"

namespace sandpool::load {

// SplitMix64's finaliser.
uint64_t mix(uint64_t word) {
  word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9;
  word = (word ^ (word >> 27)) * 0x94d049bb133111eb;
  return word ^ (word >> 31);
}

std::string contents(uint64_t key, uint64_t offset, size_t size) {
  constexpr size_t kWord = sizeof(uint64_t);
  const size_t skip = offset % kWord;
  std::string data(skip + size + kWord, '\0');
  for (size_t at = 0; at < skip + size; at += kWord) {
    const uint64_t word = mix(key + (offset + at) / kWord);
    std::memcpy(&data[at], &word, kWord);
  }
  data.resize(skip + size);
  data.erase(0, skip);
  return data;
}

std::string token(uint64_t key) { return hex(contents(key, 0, sizeof key)); }

void expect(std::string_view what, std::string_view got, std::string_view wanted) {
  if (got == wanted) return;
  constexpr size_t kExcerpt = 80;
  const size_t same = std::ranges::mismatch(got, wanted).in1 - got.begin();
  const size_t from = same - same % kExcerpt;
  throw Fault(kWrongAnswer,
              cat(what, from > 0 ? cat(" from byte ", from) : "", " was ", quote(got.substr(from, kExcerpt)),
                  " instead of ", quote(wanted.substr(from, kExcerpt))));
}

void expect(std::string_view what, uint64_t got, uint64_t wanted) {
  if (got != wanted) throw Fault(kWrongAnswer, cat(what, " was ", got, " instead of ", wanted));
}

void expect_exit(const protocol::Value& result, uint64_t code, std::string_view out, std::string_view err) {
  if (result["timed_out"].flag()) throw Fault("command_timeout", "a command was killed; raise --timeout");
  expect("a command's stderr", result["stderr"].text(), err);
  expect("a command's exit code", result["exit_code"].number(), code);
  expect("a command's stdout", result["stdout"].text(), out);
}

// Accessors throw Failure for a field that is missing or has another type.
std::optional<Fault> fault_of(const std::function<void()>& action) {
  try {
    action();
    return {};
  } catch (const Fault& fault) {
    return fault;
  } catch (const Failure& failure) {
    return Fault(kWrongAnswer, cat("a result is malformed: ", failure.what()));
  }
}

}  // namespace sandpool::load
