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
  explicit Redactor(Secrets secrets = {});

  bool is_idle() const { return secrets_.empty(); }
  /// For a text that stands by itself.
  void redact(std::string& text) const { mask(text, text); }

  // For a stream. Each returns what may be passed on now. The last word waits, whether or not it starts a value:
  // otherwise a guest could have a server repeat its guesses, and see from the pieces which are right.
  std::string add(std::string_view data);
  std::string finish();

 private:
  /// Marks in `shown` what it finds in `real`. They may be the same.
  void mask(std::string_view real, std::string& shown) const;

  Secrets secrets_;
  size_t longest_ = 0;
  /// Whether all spellings have only the letters of a usual key. If not, only a control character ends a word.
  bool are_usual_ = true;
  // The stream's end, as it came and as it will be passed on.
  std::string real_;
  std::string shown_;
};

}  // namespace sandpool::network::proxy
