#include "core/ids.h"

#include <sys/random.h>

#include "core/error.h"
#include "core/text.h"

namespace sandpool {
namespace {
constexpr std::string_view kPrefix = "sb-";
constexpr size_t kRandomBytes = 12;
}  // namespace

std::string random_bytes(size_t count) {
  std::string bytes(count, '\0');
  for (size_t done = 0; done < count;) {
    const ssize_t got = getrandom(bytes.data() + done, count - done, 0);
    if (got < 0 && errno == EINTR) continue;
    done += check(got, "cannot get random bytes");
  }
  return bytes;
}

std::string new_sandbox_id() { return cat(kPrefix, hex(random_bytes(kRandomBytes))); }

std::string new_checkpoint_id() { return cat("cp-", hex(random_bytes(kRandomBytes))); }

bool is_sandbox_id(std::string_view text) {
  return text.size() == kPrefix.size() + 2 * kRandomBytes && text.starts_with(kPrefix) &&
         text.find_first_not_of("0123456789abcdef", kPrefix.size()) == std::string_view::npos;
}

}  // namespace sandpool
