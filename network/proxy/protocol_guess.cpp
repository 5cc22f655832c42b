#include "network/proxy/protocol_guess.h"

#include <algorithm>

#include "network/proxy/hello.h"
#include "network/proxy/message.h"

namespace sandpool::network::proxy {
namespace {

/// As the most lenient servers see it.
bool is_blank(unsigned char byte) { return (byte > 0 && byte <= ' ') || byte == 0x85 || byte == 0xa0; }
bool is_visible(unsigned char byte) { return byte > ' ' && byte < 0x7f; }

Guess guess_tls(std::string_view bytes) {
  const auto may_be = [&](size_t at, char value) { return at >= bytes.size() || bytes[at] == value; };
  if (bytes[0] >= 20 && bytes[0] <= 24 && may_be(1, 3)) return bytes.size() > 1 ? Guess::tls : Guess::unsure;
  // Some servers ignore a record's version.
  if (bytes[0] == kHandshakeRecord && may_be(5, 1)) return bytes.size() > 5 ? Guess::tls : Guess::unsure;
  // A hello in the form of SSL 2, which has no name.
  if ((bytes[0] & 0x80) != 0 && may_be(2, 1) && may_be(3, 3)) return bytes.size() > 3 ? Guess::tls : Guess::unsure;
  return Guess::other;
}

Guess guess_text(std::string_view bytes) {
  const std::string_view text(std::ranges::find_if_not(bytes, is_blank), bytes.end());
  const std::string_view line = text.substr(0, text.find('\n'));
  const std::string_view word(line.begin(), std::ranges::find_if(line, is_blank));
  if (!std::ranges::all_of(word, is_visible) || word.find_first_of("{[<") == 0) return Guess::other;
  const std::string rest = in_lower_case(line.substr(word.size()));
  const std::string_view target(std::ranges::find_if_not(rest, is_blank), rest.end());
  // Some servers need no version.
  const bool is_request = target.starts_with('/') || target.starts_with("http:") || target.starts_with("https:") ||
                          rest.find("http/") != std::string::npos;
  if (line.size() == text.size())
    return bytes.size() > kLargestHead ? Guess::http1 : is_request ? Guess::unsure_http : Guess::unsure;
  if (bytes.starts_with("PRI * HTTP/2.0\r\n")) return Guess::http2;
  // A load balancer's line may come before a request.
  if (is_request || word == "PROXY") return Guess::http1;
  return word.starts_with("SSH-") ? Guess::ssh : Guess::other;
}

}  // namespace

Guess guess_protocol(std::string_view first_bytes) {
  if (first_bytes.empty()) return Guess::unsure;
  const Guess as_tls = guess_tls(first_bytes);
  return as_tls != Guess::other ? as_tls : guess_text(first_bytes);
}

bool is_http2_settings(std::string_view first_bytes) {
  return first_bytes.size() >= 9 && first_bytes[0] == 0 &&
         first_bytes.substr(3, 6) == std::string_view("\4\0\0\0\0\0", 6);
}

}  // namespace sandpool::network::proxy
