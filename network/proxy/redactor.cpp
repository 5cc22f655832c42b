#include "network/proxy/redactor.h"

#include <openssl/evp.h>

#include <cstring>

#include "core/text.h"

namespace sandpool::network::proxy {
namespace {

bool is_printable(char letter) { return letter >= ' ' && letter <= '~'; }

bool is_of_usual_key(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
         std::string_view("-._~+/=%\\").find(letter) != std::string_view::npos;
}

size_t find_bytes(std::string_view text, std::string_view part, size_t from) {
  const void* found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  return found != nullptr ? static_cast<const char*>(found) - text.data() : std::string_view::npos;
}

std::string with_backslashes(std::string_view value, std::string_view before) {
  std::string written;
  for (const char letter : value) written.append(before.find(letter) != std::string_view::npos ? "\\" : "") += letter;
  return written;
}

std::string percent_encoded(std::string_view value, std::string_view unchanged) {
  std::string written;
  for (const char letter : value) {
    const bool stays =
        std::isalnum(static_cast<unsigned char>(letter)) != 0 || unchanged.find(letter) != std::string_view::npos;
    written += stays ? std::string(1, letter) : "%" + in_upper_case(hex({&letter, 1}));
  }
  return written;
}

}  // namespace

std::string to_base64(std::string_view bytes) {
  std::string text((bytes.size() + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()), reinterpret_cast<const unsigned char*>(bytes.data()),
                  static_cast<int>(bytes.size()));
  return text;
}

std::optional<std::string> from_base64(std::string_view text) {
  std::string bytes(text.size(), '\0');
  const int size = EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                                   reinterpret_cast<const unsigned char*>(text.data()), static_cast<int>(text.size()));
  const int padding = text.ends_with("==") ? 2 : text.ends_with('=') ? 1 : 0;
  if (size < padding) return {};
  return bytes.substr(0, size - padding);
}

std::vector<std::string> spellings_of(std::string_view value) {
  std::vector<std::string> all{std::string(value), with_backslashes(value, "\"\\"), with_backslashes(value, "\"\\/"),
                               percent_encoded(value, "-._~"), percent_encoded(value, "-._~/")};
  all.push_back(percent_encoded(value, "-._~ "));
  std::ranges::replace(all.back(), ' ', '+');
  for (size_t before = 0; before < 3; ++before) {
    // Only the letters that no neighbouring byte has a part in.
    const size_t first = (before * 8 + 5) / 6;
    all.push_back(
        to_base64(cat(std::string(before, '\0'), value)).substr(first, (before + value.size()) * 8 / 6 - first));
    std::string for_urls = all.back();
    std::ranges::replace(for_urls, '+', '-');
    std::ranges::replace(for_urls, '/', '_');
    all.push_back(std::move(for_urls));
  }
  std::ranges::sort(all);
  all.erase(std::unique(all.begin(), all.end()), all.end());
  return all;
}

Redactor::Redactor(Secrets secrets) : secrets_(std::move(secrets)) {
  for (const auto& secret : secrets_) {
    for (const std::string& spelling : secret->spellings) {
      longest_ = std::max(longest_, spelling.size());
      are_usual_ = are_usual_ && std::ranges::all_of(spelling, is_of_usual_key);
    }
  }
}

void Redactor::mask(std::string_view real, std::string& shown) const {
  std::vector<std::pair<size_t, size_t>> found;
  for (const auto& secret : secrets_) {
    for (const std::string& spelling : secret->spellings) {
      for (size_t at = 0; (at = find_bytes(real, spelling, at)) != std::string_view::npos; ++at)
        found.emplace_back(at, spelling.size());
    }
  }
  for (const auto& [at, size] : found) shown.replace(at, size, size, '*');
}

std::string Redactor::add(std::string_view data) {
  if (is_idle()) return std::string(data);
  real_ += data;
  shown_ += data;
  mask(real_, shown_);
  const auto is_in_word = are_usual_ ? is_of_usual_key : is_printable;
  size_t settled = real_.size();
  while (settled > 0 && real_.size() - settled + 1 < longest_ && is_in_word(real_[settled - 1])) --settled;
  std::string passing = shown_.substr(0, settled);
  real_.erase(0, settled);
  shown_.erase(0, settled);
  return passing;
}

std::string Redactor::finish() {
  real_.clear();
  return std::exchange(shown_, {});
}

}  // namespace sandpool::network::proxy
