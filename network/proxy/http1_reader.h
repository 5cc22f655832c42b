// Reads a stream of HTTP/1 requests or responses, a piece at a time, with Boost.Beast.
#pragma once

#include <memory>

#include "core/byte_queue.h"
#include "network/proxy/message.h"

namespace sandpool::network::proxy {

struct Http1Head {
  // Of a request.
  std::string method;
  std::string target;
  // Of a response.
  unsigned status = 0;
  std::string reason;

  bool is_old = false;  ///< HTTP/1.0.
  Headers headers;
  bool is_chunked = false;
  bool has_body = false;
  bool ends_with_connection = false;
};

class Http1Reader {
 public:
  /// The next part of a message.
  struct Piece {
    std::optional<Http1Head> head;
    std::string body;
    bool is_last = false;
  };

  explicit Http1Reader(bool reads_requests);
  Http1Reader(const Http1Reader&) = delete;
  Http1Reader& operator=(const Http1Reader&) = delete;
  ~Http1Reader();

  /// Nothing if it needs more input. Throws Failure for a message that is malformed, or whose length is in doubt. A
  /// response that starts now has no body if `is_bodiless`. Trailers are dropped.
  std::optional<Piece> next(bool is_bodiless = false);

  ByteQueue input;

 private:
  class Parser;
  template <bool IsRequest>
  class BeastParser;

  bool reads_requests_;
  std::unique_ptr<Parser> parser_;
};

}  // namespace sandpool::network::proxy
