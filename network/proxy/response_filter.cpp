#include "network/proxy/response_filter.h"

#define ZLIB_CONST
#include <zlib.h>

#include "core/error.h"

namespace sandpool::network::proxy {

void ResponseFilter::redact(Headers& headers) const {
  for (Header& header : headers) {
    redactor_.redact(header.name);
    redactor_.redact(header.value);
  }
}

std::optional<Refusal> ResponseFilter::expect_body(Headers& headers) {
  if (redactor_.is_idle()) return {};
  has_messages_ = headers.value_of("content-type").value_or("").starts_with("application/grpc");
  const std::string encoding = in_lower_case(headers.value_of("content-encoding").value_or(""));
  if (encoding.empty() || encoding == "identity") return {};
  if (encoding != "gzip" && encoding != "x-gzip" && encoding != "deflate") {
    return Refusal{502, cat("the response has the encoding ", quote(encoding),
                            ", in which secrets cannot be found; have the server send it plain or in gzip")};
  }
  unpacker_.reset(new z_stream{}, [](z_stream* stream) {
    inflateEnd(stream);
    delete stream;
  });
  constexpr int kGzipOrZlib = 32;
  if (inflateInit2(unpacker_.get(), MAX_WBITS + kGzipOrZlib) != Z_OK) throw std::bad_alloc();
  headers.remove("content-encoding");
  headers.remove("content-length");
  return {};
}

std::string ResponseFilter::add(std::string_view body) {
  if (unpacks()) return redactor_.add(unpack(body));
  std::string passing = redactor_.add(body);
  if (has_messages_ && ends_message(body)) passing += redactor_.finish();
  return passing;
}

// Each has a byte of flags and four of length.
bool ResponseFilter::ends_message(std::string_view body) {
  while (body.size() > rest_of_message_) {
    body.remove_prefix(std::exchange(rest_of_message_, 0));
    message_header_ += body[0];
    body.remove_prefix(1);
    if (message_header_.size() < 5) continue;
    for (const char byte : message_header_.substr(1))
      rest_of_message_ = rest_of_message_ << 8 | static_cast<uint8_t>(byte);
    message_header_.clear();
  }
  rest_of_message_ -= body.size();
  return rest_of_message_ == 0 && message_header_.empty();
}

// It grows at most about a thousandfold, and comes in pieces of one read.
std::string ResponseFilter::unpack(std::string_view body) {
  constexpr size_t kStep = 64 * kKiB;
  z_stream& stream = *unpacker_;
  stream.next_in = reinterpret_cast<const Bytef*>(body.data());
  stream.avail_in = body.size();
  std::string unpacked;
  for (bool has_more = !body.empty(); has_more; has_more = stream.avail_in > 0 || stream.avail_out == 0) {
    unpacked.resize(unpacked.size() + kStep);
    stream.next_out = reinterpret_cast<Bytef*>(&unpacked[unpacked.size() - kStep]);
    stream.avail_out = kStep;
    int outcome = inflate(&stream, Z_NO_FLUSH);
    unpacked.resize(unpacked.size() - stream.avail_out);
    if (outcome == Z_STREAM_END) outcome = inflateReset(&stream);  // another member may follow
    if (outcome != Z_OK && outcome != Z_BUF_ERROR) throw Failure(Code::corrupt, "the response cannot be unpacked");
  }
  return unpacked;
}

}  // namespace sandpool::network::proxy
