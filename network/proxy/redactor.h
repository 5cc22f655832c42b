// Takes secrets out of what a server sends. Each byte of one becomes '*', so no length or offset changes.
#pragma once

#include <memory>

#include "network/proxy_messages.h"

namespace sandpool::network::proxy {

struct Secret : ProxySecret {
  /// The ways in which its value may be written, and then those of its latest former values.
  std::vector<std::string> spellings;
};

using Secrets = std::vector<std::shared_ptr<const Secret>>;

/// As it is, in JSON, in a URL, and anywhere in base64.
std::vector<std::string> spellings_of(std::string_view value);
std::string to_base64(std::string_view bytes);
std::optional<std::string> from_base64(std::string_view text);

class Redactor {
 public:
  /// An end that may start a value is held back only from this length on, or ordinary streams would often stall.
  static constexpr size_t kShortestHeld = 4;

  explicit Redactor(Secrets secrets = {}) : secrets_(std::move(secrets)) {}

  bool is_idle() const { return secrets_.empty(); }
  /// For a text that stands by itself.
  void redact(std::string& text) const { mask(text, text); }

  // For a stream. Each returns what may be passed on now.
  std::string add(std::string_view data);
  std::string finish();

 private:
  /// Marks in `shown` what it finds in `real`. They may be the same.
  void mask(std::string_view real, std::string& shown) const;
  size_t longest_start_at_end() const;

  Secrets secrets_;
  // The stream's end, as it came and as it is passed on. The first `passed_` bytes have gone already.
  std::string real_;
  std::string shown_;
  size_t passed_ = 0;
};

}  // namespace sandpool::network::proxy
