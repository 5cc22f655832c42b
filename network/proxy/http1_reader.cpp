#include "network/proxy/http1_reader.h"

// Beast 1.74 wrongly asserts that five bytes are there when an empty chunked body comes in pieces.
#define BOOST_DISABLE_ASSERTS
#include <boost/beast/http/basic_parser.hpp>

#include "core/error.h"

namespace sandpool::network::proxy {

namespace http = boost::beast::http;

class Http1Reader::Parser {
 public:
  virtual ~Parser() = default;
  /// Returns how many bytes it has used.
  virtual size_t read(std::string_view bytes) = 0;

  Piece piece;
};

template <bool IsRequest>
class Http1Reader::BeastParser final : public Parser, http::basic_parser<IsRequest> {
 public:
  explicit BeastParser(bool is_bodiless) {
    this->header_limit(kLargestHead);
    this->body_limit(UINT64_MAX);
    this->skip(is_bodiless);
  }

  size_t read(std::string_view bytes) override {
    const bool had_head = this->is_header_done();
    ErrorCode error;
    const size_t used = this->put(boost::asio::const_buffer(bytes.data(), bytes.size()), error);
    if (error && error != http::error::need_more) throw Failure(Code::bad_request, error.message());
    if (!had_head && (head_size_ += used) > kLargestHead) throw Failure(Code::bad_request, "its headers are too large");
    if (error && bytes.size() - used > kLargestHead) throw Failure(Code::bad_request, "a line is too long");
    if (error && !had_head && bytes.find("\n\n") != std::string_view::npos)
      throw Failure(Code::bad_request, "its lines do not end in CR LF");
    piece.is_last = this->is_done();
    if (!had_head && this->is_header_done()) take_head();
    return used;
  }

 private:
  using Text = boost::beast::string_view;
  using ErrorCode = boost::beast::error_code;

  void take_head() {
    head_.has_body = !this->is_done();
    head_.is_chunked = head_.has_body && this->chunked();
    head_.ends_with_connection = head_.has_body && this->need_eof();
    const std::optional<std::string> coding = head_.headers.value_of("transfer-encoding");
    if (coding && (in_lower_case(*coding) != "chunked" || head_.is_old || head_.headers.value_of("content-length")))
      throw Failure(Code::bad_request, "its length is in doubt");
    if (const auto length = this->content_length(); length && head_.headers.value_of("content-length") != cat(*length))
      head_.headers.set("content-length", cat(*length));
    piece.head = std::move(head_);
  }

  void on_request_impl(http::verb /*verb*/, Text method, Text target, int version, ErrorCode& /*error*/) override {
    head_ = {.method = std::string(method), .target = std::string(target), .is_old = version == 10};
  }
  void on_response_impl(int status, Text reason, int version, ErrorCode& /*error*/) override {
    head_ = {.status = static_cast<unsigned>(status), .reason = std::string(reason), .is_old = version == 10};
  }
  void on_field_impl(http::field /*field*/, Text name, Text value, ErrorCode& /*error*/) override {
    if (!this->is_header_done()) head_.headers.push_back({std::string(name), std::string(value)});
  }
  size_t on_body_impl(Text body, ErrorCode& /*error*/) override {
    piece.body.append(body.data(), body.size());
    return body.size();
  }
  size_t on_chunk_body_impl(uint64_t /*remaining*/, Text body, ErrorCode& error) override {
    return on_body_impl(body, error);
  }
  void on_header_impl(ErrorCode& /*error*/) override {}
  void on_body_init_impl(const boost::optional<uint64_t>& /*length*/, ErrorCode& /*error*/) override {}
  void on_chunk_header_impl(uint64_t /*size*/, Text /*extensions*/, ErrorCode& /*error*/) override {}
  void on_finish_impl(ErrorCode& /*error*/) override {}

  Http1Head head_;
  size_t head_size_ = 0;  ///< Beast counts only what it is given at once.
};

Http1Reader::Http1Reader(bool reads_requests) : reads_requests_(reads_requests) {}
Http1Reader::~Http1Reader() = default;

std::optional<Http1Reader::Piece> Http1Reader::next(bool is_bodiless) {
  if (!parser_) input.consume(std::min(input.view().find_first_not_of("\r\n"), input.size()));
  if (input.empty()) return {};
  if (!parser_ && reads_requests_) parser_ = std::make_unique<BeastParser<true>>(false);
  if (!parser_) parser_ = std::make_unique<BeastParser<false>>(is_bodiless);
  const size_t used = parser_->read(input.view());
  if (used == 0) return {};
  input.consume(used);
  Piece piece = std::exchange(parser_->piece, {});
  if (piece.is_last) parser_.reset();
  return piece;
}

}  // namespace sandpool::network::proxy
