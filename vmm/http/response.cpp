#include "vmm/http/response.h"

#include <utility>

#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include "core/error.h"
#include "core/text.h"
#include "core/units.h"

namespace sandpool::vmm::http {

namespace beast = boost::beast;

struct ResponseReader::Parser : beast::http::response_parser<beast::http::string_body> {
  Parser() {
    header_limit(8 * kKiB);
    body_limit(64 * kKiB);
  }
};

ResponseReader::ResponseReader() : parser_(std::make_unique<Parser>()) {}
ResponseReader::~ResponseReader() = default;

std::optional<Response> ResponseReader::next() {
  // A VMM keeps its connection open, so a response that states no length has no body.
  while (!parser_->is_done() && !(parser_->is_header_done() && parser_->need_eof() && !parser_->content_length())) {
    if (unread_.empty()) return {};
    beast::error_code error;
    const size_t used = parser_->put(boost::asio::buffer(unread_), error);
    if (error && error != beast::http::error::need_more)
      throw Failure(Code::io_error, cat("the unreadable answer ", quote(unread_), " (", error.message(), ")"));
    unread_.erase(0, used);
    if (error) return {};
  }
  auto message = std::exchange(parser_, std::make_unique<Parser>())->release();
  return Response{message.result_int(), std::move(message.body())};
}

}  // namespace sandpool::vmm::http
