#include "guest/copies/generators.h"

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "guest/copies/process_memory.h"

namespace sandpool::guest {
namespace {

/// The limits in the middle of each of OpenSSL's generators. They are the same from 1.1.1 to 4.0.
struct Limits {
  uint64_t strength;
  uint64_t most_output;
  uint64_t least_entropy;
  uint64_t most_entropy;
  uint64_t least_nonce;
  uint64_t most_nonce;
  uint64_t most_personalisation;
  uint64_t most_input;
};

/// What comes before those: the fields with a 1 in version 1.1.1, and those with a 3 from version 3 on. The fork id is
/// the id of the process that last used the generator.
struct Head {
  uint32_t is_secure_1;
  uint32_t cipher_1;
  int32_t fork_id_1;
  uint32_t flags_1;
  uint64_t pool_1;
  int32_t fork_id_3;
  uint32_t flags_3;
};

struct Generator {
  Head head;
  Limits limits;
};
static_assert(sizeof(Generator) <= ProcessMemory::kOverlap);

constexpr size_t kGeneratorWords = sizeof(Generator) / sizeof(uint64_t);
constexpr uint64_t kNoLimit = INT32_MAX;
constexpr uint64_t kMostOutput = 1 << 16;
/// OpenSSL's numbers for AES in counter mode, with keys of 128 and of 256 bits.
constexpr uint32_t kFirstCipher = 904;
constexpr uint32_t kLastCipher = 906;
constexpr int32_t kNoProcess = -1;
/// A flag's page is merged with those of other copies of the library, if they are next to it.
constexpr uint64_t kLargestFlagMapping = 4 * ProcessMemory::kPage;

bool are_openssl_limits(const Limits& limits) {
  return (limits.strength == 128 || limits.strength == 192 || limits.strength == 256) &&
         limits.most_output == kMostOutput && limits.least_entropy == limits.strength / 8 &&
         limits.least_nonce == limits.strength / 16 && limits.most_entropy == kNoLimit &&
         limits.most_nonce == kNoLimit && limits.most_personalisation == kNoLimit && limits.most_input == kNoLimit;
}

// Of all that makes it reseed, only the fork id is not set back by a reseed that was under way when it was stopped.
void expire_if_generator(const ProcessMemory& memory, uint64_t address, const uint64_t* words) {
  Generator found{};
  std::memcpy(&found, words, sizeof found);
  if (!are_openssl_limits(found.limits)) return;
  const Head& head = found.head;
  if (head.is_secure_1 <= 1 && head.cipher_1 >= kFirstCipher && head.cipher_1 <= kLastCipher)
    return memory.write(address + offsetof(Head, fork_id_1), kNoProcess);
  // Version 3 leaves its limits behind in freed memory, where other data may since have taken the fork id's place.
  if (head.fork_id_3 > 0 && memory.calls_itself(head.fork_id_3))
    memory.write(address + offsetof(Head, fork_id_3), kNoProcess);
}

// A generator ends in three equal words, so only every third word needs a look.
void expire_openssl(ProcessMemory& memory) {
  memory.search_small_blocks([&](uint64_t address, std::span<const uint64_t> piece) {
    const uint64_t* const words = piece.data();
    const size_t count = piece.size();
    for (size_t i = kGeneratorWords - 3; i < count; i += 3) {
      if (words[i] != kNoLimit) continue;
      for (size_t end = std::max(i + 1, kGeneratorWords); end <= std::min(i + 3, count); ++end) {
        const size_t start = end - kGeneratorWords;
        if (words[start + offsetof(Generator, limits.most_output) / sizeof *words] == kMostOutput)
          expire_if_generator(memory, address + start * sizeof *words, words + start);
      }
    }
  });
}

// BoringSSL and AWS-LC keep a 1 alone in a page that a fork wipes. Other such pages may hold what a program still
// needs. Where there are none, as on gVisor, these libraries ask the kernel each time.
void expire_boringssl(ProcessMemory& memory) {
  for (const ProcessMemory::Range& mapping : memory.mappings()) {
    if (mapping.size() > kLargestFlagMapping) continue;
    for (uint64_t page = mapping.start; page < mapping.end; page += ProcessMemory::kPage) {
      const auto words = memory.read(page, ProcessMemory::kPage);
      const bool is_flag =
          !words.empty() && words[0] == 1 && std::ranges::all_of(words.subspan(1), [](uint64_t w) { return w == 0; });
      if (is_flag && memory.is_wiped_on_fork(mapping)) memory.write(page, 0);
    }
  }
}

}  // namespace

void expire_generators(pid_t process) {
  ProcessMemory memory(process);
  expire_openssl(memory);
  expire_boringssl(memory);
}

}  // namespace sandpool::guest
