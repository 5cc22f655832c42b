#include "core/ids.h"

#include <sys/random.h>

#include <algorithm>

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

bool is_start_of_id(std::string_view text) { return text.size() > kPrefix.size() && text.starts_with(kPrefix); }

bool is_sandbox_name(std::string_view text) {
  const auto is_plain = [](unsigned char letter) { return letter < 0x80 && std::isalnum(letter) != 0; };
  const auto is_allowed = [&](char letter) {
    return is_plain(letter) || letter == '_' || letter == '-' || letter == '.';
  };
  return !text.empty() && text.size() <= 64 && is_plain(text[0]) && !text.starts_with(kPrefix) &&
         std::ranges::all_of(text, is_allowed);
}

}  // namespace sandpool
