// Takes secrets out of one HTTP response, of any version.
#pragma once

#include "network/proxy/message.h"
#include "network/proxy/redactor.h"

struct z_stream_s;

namespace sandpool::network::proxy {

class ResponseFilter {
 public:
  explicit ResponseFilter(Secrets secrets = {}) : redactor_(std::move(secrets)) {}

  const Redactor& redactor() const { return redactor_; }
  /// Also for trailers.
  void redact(Headers& headers) const;
  /// A server may compress a body although it was asked not to. This then changes the headers to those of the unpacked
  /// body, which has no known length. It refuses a body that it cannot unpack.
  std::optional<Refusal> expect_body(Headers& headers);
  bool unpacks() const { return unpacker_ != nullptr; }

  // Each returns what may be passed on now.
  std::string add(std::string_view body);
  std::string finish() { return redactor_.finish(); }

 private:
  std::string unpack(std::string_view body);
  /// Whether a gRPC message ends with these bytes.
  bool ends_message(std::string_view body);

  Redactor redactor_;
  std::shared_ptr<z_stream_s> unpacker_;
  bool has_messages_ = false;
  std::string message_header_;
  size_t rest_of_message_ = 0;
};

}  // namespace sandpool::network::proxy
