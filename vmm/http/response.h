// Reads HTTP responses from a VMM, which is not trusted to answer well.
#pragma once

#include <memory>
#include <optional>
#include <string>

namespace sandpool::vmm::http {

struct Response {
  unsigned status = 0;
  std::string body;
};

class ResponseReader {
 public:
  ResponseReader();
  ~ResponseReader();

  void feed(std::string_view bytes) { unread_ += bytes; }
  /// The next whole response, if there is one yet. Throws Failure if there never will be.
  std::optional<Response> next();

 private:
  struct Parser;

  std::string unread_;
  std::unique_ptr<Parser> parser_;
};

}  // namespace sandpool::vmm::http
