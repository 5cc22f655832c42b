// Any bytes from a guest and from a server, in any pieces, on a connection under a rule for a name.
#include "core/url_paths.h"
#include "tests/fuzz/fuzz.h"
#include "tests/network/relayed.h"

namespace sandpool::fuzz {
namespace {

using namespace std::string_literals;
using namespace testing;

constexpr const char* kValue = "the-secret's-value";
enum Turn : uint8_t { guest, server, guest_end, server_end, kTurns };

std::string said(Turn turn, std::string_view bytes) { return static_cast<char>(turn) + with_length(1, bytes); }

std::string http2_frame(char type, char flags, size_t stream, std::string_view payload) {
  return cat(big_endian(payload.size(), 3), std::string{type, flags}, big_endian(stream, 4), payload);
}

}  // namespace

void run(Input in) {
  const uint64_t port = in.flag() ? 80 : 8000;
  const bool is_narrowed = in.flag();
  Relayed relayed(port, {{"site.test", {}, is_narrowed ? "/a" : ""}}, kValue);
  std::string from_guest;
  std::array<bool, 2> has_ended{};
  failure_of([&] {
    while (!in.empty()) {
      const size_t turn = in.below(kTurns);
      const std::string_view bytes = in.text();
      if (has_ended.at(turn % 2) || bytes.empty()) continue;
      has_ended.at(turn % 2) = turn >= guest_end;
      if (turn == guest) from_guest += bytes;
      if (turn == guest) relayed.session.from_guest(bytes);
      if (turn == server) relayed.session.from_server(bytes);
      if (turn == guest_end) relayed.session.on_guest_end();
      if (turn == server_end) relayed.session.on_server_end();
    }
  });
  const std::string_view sent = relayed.out.to_server.bytes.view();
  const auto has = [](std::string_view text, std::string_view part) {
    return text.find(part) != std::string_view::npos;
  };
  const bool is_logged =
      std::ranges::any_of(relayed.sandbox.reports, [](const auto& report) { return report.secret.has_value(); });
  INSIST(!has(sent, kValue) || has(from_guest, kValue) || is_logged);
  // Unless it is HTTP/2, whose names are packed, the first request that passes names the site.
  if (port == 80 && sent.starts_with("GET /") && has(sent, "\r\n\r\n")) {
    INSIST(has(in_lower_case(sent.substr(0, sent.find("\r\n\r\n"))), "host: site.test"));
    INSIST(!is_narrowed || is_plain_path(sent.substr(4, sent.find_first_of(" ?", 4) - 4)));
  }
}

std::vector<std::string> seeds() {
  const std::string request =
      "GET /a/%2ex HTTP/1.1\r\nHost: site.test\r\nAuthorization: Basic eDpQTEFDRUhPTERFUg==\r\n";
  const std::string hello =
      in_records(client_hello(server_name("site.test") + tls_extension(16, with_length(2, "\2h2"))));
  const std::string http2_start = http2_frame(4, 0, 0, "");
  const std::string http2_head = cat("\x83\x86\x04", with_length(1, "/a"), "\x01", with_length(1, "site.test"),
                                     "\x00\x01k"s, with_length(1, "PLACEHOLDER"));
  std::vector<std::string> all;
  for (const std::string& turns :
       {said(guest, request + "Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n") +
            said(server, cat("HTTP/1.1 200 OK\r\nContent-Length: 18\r\n\r\n", kValue)) + said(server_end, "."),
        said(guest, request + "\r\n") +
            said(server, "HTTP/1.1 200 OK\r\nContent-Encoding: deflate\r\n\r\n\x78\x01\x01\x01\0\xfe\xffx"s),
        said(guest, request + "Upgrade: websocket\r\n\r\n") +
            said(server, "HTTP/1.1 101 Yes\r\n\r\n\x01\x04the-\x89\x01p\x80\x01s"),
        said(guest, hello) + said(server, retry_request()) + said(guest, hello),
        said(guest, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + http2_start + http2_frame(1, 4, 1, http2_head) +
                        http2_frame(0, 1, 1, "x")) +
            said(server, http2_start + http2_frame(1, 4, 1, "\x88") + http2_frame(0, 1, 1, kValue)),
        said(server, "SSH-2.0-a\r\n") + said(guest, "SSH-2.0-b\r\n") + said(guest_end, ".")}) {
    for (const std::string& choices : {"\0\0"s, "\1\1"s}) all.push_back(choices + turns);
  }
  return all;
}

}  // namespace sandpool::fuzz
