// What the proxy lets through under a rule for a name.
#include "network/proxy/hello.h"
#include "network/rate_limit.h"
#include "tests/network/relayed.h"
#include "tests/support/checks.h"

namespace sandpool::testing {
namespace {

using namespace std::string_literals;

constexpr std::string_view kAllowedRequest = "GET / HTTP/1.1\r\nHost: site.test\r\n\r\n";
constexpr std::string_view kEmptyResponse = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

TEST_CASE("a TLS hello passes only with an allowed name however it is split") {
  const size_t piece = GENERATE(1, 7, 9999);
  const size_t record = GENERATE(1, 50, 16384);
  const uint64_t port = GENERATE(443, 8443);
  const std::string good = in_records(client_hello(tls_extension(21, "padding") + server_name("Site.Test")), record);
  CHECK(Relayed(port).guest_says(good, piece) == good);

  for (const auto& [extensions, why] : std::initializer_list<std::pair<std::string, const char*>>{
           {server_name("other.test"), "other.test"},
           {"", "names no server"},
           {server_name("site.test") + tls_extension(0xfe0d, "x"), "Encrypted Client Hello"},
           {tls_extension(0xffce, "x") + server_name("site.test"), "Encrypted Client Hello"},
           {server_name("site.test") + server_name("other.test"), "cannot be read"},
           {server_name("site.test\0.other.test"s), "cannot be read"},
           {server_name("site.test") + "x", "cannot be read"}}) {
    Relayed relayed(port);
    CHECK(relayed.guest_says(in_records(client_hello(extensions), record), piece).size() <= 1);
    CHECK(Relayed::take(relayed.out.to_guest) == network::proxy::kDeniedAlert);
    CHECK_THAT(relayed.refusals(), Contains(why));
  }
}

TEST_CASE("a second TLS hello must have the name of the first") {
  const std::string first = in_records(client_hello(server_name("site.test")));
  const std::string other = in_records(client_hello(server_name("other.test")));
  for (const std::string& second : {first, other}) {
    Relayed relayed(443);
    CHECK(relayed.guest_says(first + second) == first);
    CHECK(relayed.server_says(retry_request(), 3).starts_with(retry_request()));
    CHECK(Relayed::take(relayed.out.to_server) == (second == first ? first : ""));
  }
}

TEST_CASE("no request for another host reaches the server in any place or spelling") {
  const size_t piece = GENERATE(1, 9999);
  const uint64_t port = GENERATE(80, 8000);
  for (const std::string_view before : {std::string_view(), kAllowedRequest}) {
    for (const char* request :
         {"GET / HTTP/1.1\r\nHost: other.test\r\n\r\n", "\r\nget / HTTP/1.1\r\nhOST:other.test:80\r\n\r\n",
          "GET / HTTP/1.1\r\nHost: site.test\r\nHost: other.test\r\n\r\n",
          "GET / HTTP/1.1\r\nHost: site.test\r\nHost : other.test\r\n\r\n",
          "GET / HTTP/1.1\r\nHost: site.test\r\n other.test\r\n\r\n",
          "GET / HTTP/1.1\r\nHost: site.test\r\nA: b\nHost: other.test\r\n\r\n", "GET / HTTP/1.1\nHost: other.test\n\n",
          "GET / HTTP/1.1\r\nHost: site.test@other.test\r\n\r\n",
          "GET http://other.test/ HTTP/1.1\r\nHost: site.test\r\n\r\n", "GET\t/\tHTTP/1.1\r\nHost: other.test\r\n\r\n",
          "CONNECT site.test:443 HTTP/1.1\r\nHost: site.test\r\n\r\nother.test", "GET /other.test HTTP/1.0\r\n\r\n",
          "GET /other.test\r\n\r\n", "POST /\r\nHost: other.test\r\n\r\n",
          "PUT / HTTP/1.1\r\nHost: site.test\r\nContent-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\nother.test",
          "POST / HTTP/1.1\r\nHost: site.test\r\nTransfer-Encoding: x, chunked\r\n\r\na\r\nother.test\r\n"}) {
      INFO(request);
      Relayed relayed(port);
      const std::string got = relayed.guest_says(cat(before, request), piece);
      CHECK_THAT(got, StartsWith(std::string(before)) && !Contains("other.test"));
      const std::string_view answer = before.empty() ? "" : kEmptyResponse;
      CHECK_THAT(relayed.server_says(answer), StartsWith(cat(answer, "HTTP/1.1 40")));
      CHECK(relayed.out.to_server.ended);
      CHECK_FALSE(relayed.refusals().empty());
    }
  }
}

TEST_CASE("an empty chunked body passes byte by byte") {
  constexpr std::string_view kRequest =
      "POST / HTTP/1.1\r\nHost: site.test\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n";
  CHECK(Relayed(80).guest_says(kRequest, 1) == kRequest);
}

TEST_CASE("an upgrade hides no later request unless the server has taken it as a WebSocket") {
  const auto upgrade = [](const char* to) {
    return cat("GET / HTTP/1.1\r\nHost: site.test\r\nUpgrade: ", to, "\r\n\r\n");
  };
  const std::string hidden = "GET / HTTP/1.1\r\nHost: other.test\r\n\r\n";
  CHECK(Relayed(80).guest_says(upgrade("h2c") + hidden) == kAllowedRequest);
  for (const bool is_taken : {false, true}) {
    Relayed relayed(80);
    CHECK(relayed.guest_says(upgrade("websocket") + hidden) == upgrade("websocket"));
    relayed.server_says(is_taken ? "HTTP/1.1 101 Yes\r\n\r\n" : kEmptyResponse);
    CHECK(Relayed::take(relayed.out.to_server) == (is_taken ? hidden : ""));
  }
}

TEST_CASE("other protocols pass whoever speaks first but not to a web server") {
  const size_t piece = GENERATE(1, 9999);
  for (const std::string& start :
       {"SSH-2.0-client\r\n"s, "\0\0\0\x08\x04\xd2\x16\x2f"s, "*1\r\n$4\r\nPING\r\n"s, "GET key\r\n"s}) {
    Relayed relayed(5432);
    CHECK(relayed.guest_says(start, piece) == start);
    CHECK(relayed.server_says("answer") == "answer");
    CHECK(Relayed(443).guest_says(start, piece) == (start.starts_with("SSH") ? start : ""));
    CHECK(Relayed(5432, {{"site.test", {"GET"}}}).guest_says(start, piece).empty());
  }
  Relayed mysql(3306);
  CHECK(mysql.server_says("greeting") == "greeting");
  CHECK(mysql.guest_says("\x16\x03\0\x01login"s, piece) == "\x16\x03\0\x01login"s);

  constexpr std::string_view kWithNoLineEnd = R"({"method": "/tools/list"})";
  CHECK(Relayed(9000).guest_says(kWithNoLineEnd, piece) == kWithNoLineEnd);

  for (const std::string& answer : {std::string(kEmptyResponse), retry_request()}) {
    for (const std::string& start : {"nonsense"s, "\x15\x02\0\0\x02\x01\x5a"s}) {
      Relayed disguised(8000);
      disguised.guest_says(start);
      CHECK(disguised.server_says(answer).empty());
      CHECK(disguised.guest_says(kAllowedRequest).empty());
    }
  }
}

TEST_CASE("a request's head and the report of its refusal are bounded") {
  Relayed relayed(80, {{"site.test", {"GET"}}});
  relayed.guest_says(std::string(3000, 'M') + " / HTTP/1.1\r\nHost: site.test\r\n\r\n");
  CHECK(relayed.sandbox.reports.at(0).target == std::string(32, 'M') + " site.test:80/");
  Relayed endless(80);
  endless.guest_says("GET / HTTP/1.1\r\nA");
  for (int line = 0; line < 200; ++line) endless.guest_says(cat(": ", std::string(1000, 'x'), "\r\nA"));
  CHECK_THAT(endless.refusals(), Contains("too large"));
}

TEST_CASE("no spelling of a path leaves the folder that a rule allows") {
  const auto passes = [](std::string_view start, std::string_view header = "A: b") {
    return !Relayed(80, {{"site.test", {"GET"}, "/a/b"}})
                .guest_says(cat(start, " HTTP/1.1\r\nHost: site.test\r\n", header, "\r\n\r\n"))
                .empty();
  };
  for (const char* path :
       {"/a/b", "/a/b/", "/a/b?c=../..//", "/a/b/.git/c..d", "/a/b/@scope%2fname", "/a/b/%C3%A9%20100%25"})
    CHECK(passes(cat("GET ", path)));
  for (const char* path :
       {"/a", "/a/bc", "/A/b", "//a/b", "/a/b//c", "/a/b/..", "/a/b/./../c", "/a/b/%2e%2E/c", "/a/b/..%2fc",
        "/a/b/%252e%252e/c", "/a/b/..;/c", "/a/b/..\\c", "/a/b/%5c..", "/a/b/%c0%ae%c0%ae/c", "/a/b/%u002e%u002e/c",
        "/a/b/.%00./c", "/a/b/..%20/c", "/a/b#/../c", "*"}) {
    INFO(path);
    CHECK_FALSE(passes(cat("GET ", path)));
  }
  CHECK_FALSE(passes("POST /a/b"));
  for (const char* header : {"X-HTTP-Method-Override: DELETE", "x_original_url: /c"})
    CHECK_FALSE(passes("GET /a/b", header));
}

TEST_CASE("a rate limit saves up no more than one burst") {
  network::RateLimit limit;
  const TimePoint start = TimePoint() + Millis(9'000'000);
  TimePoint now = start;
  for (int sent = 0; sent < 100; ++sent) limit.spend(100, 1000, now = std::max(now, limit.free_at()));
  CHECK(limit.free_at() - start == Millis(9900));
}

}  // namespace
}  // namespace sandpool::testing
