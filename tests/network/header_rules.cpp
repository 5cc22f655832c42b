// Which headers a request gets, and which secrets they may have.
#include "network/header_rules.h"

#include "network/proxy/checker.h"
#include "tests/support/checks.h"

namespace sandpool::testing {
namespace {

/// The value of X-Key in a request over TLS to that site, after the proxy has checked it.
std::string key_sent_to(const std::string& site, const protocol::HeaderRules& rules) {
  network::Keyring keyring;
  keyring.replace({.secrets = {{"ANY", "for headers"}, {"OWN", "its own", {"*.a.test"}}}});
  network::ProxySettings settings{"an authority"};
  network::add_headers(network::parse_header_rules(rules), keyring, settings);
  network::proxy::SandboxState sandbox;
  sandbox.configure(std::move(settings));
  network::proxy::Checker checker(sandbox, {"11.0.0.2", "11.0.0.2", 443, {site}, {{std::string(kAnyName)}}});
  if (checker.check_hello(site, false) != network::proxy::Checker::Tls::open) return "not opened";
  network::proxy::Headers headers;
  headers.set("X-KEY", "the guest's");
  REQUIRE_FALSE(checker.check({"GET", site, "/", headers}));
  return headers.value_of("x-key").value();
}

TEST_CASE("a request gets the headers of its most exact host only") {
  const protocol::HeaderRules rules{{"*.test", {{"x-key", "wide"}}},
                                    {"*.a.test", {{"X-Key", "narrow"}}},
                                    {"b.a.test", {{"x-other", "exact"}}},
                                    {"none.a.test"},
                                    {"http://plain.example", {{"x-key", "plain"}}},
                                    {"port.example:8443", {{"x-key", "port"}}}};
  CHECK(key_sent_to("a.test", rules) == "wide");
  CHECK(key_sent_to("c.b.a.test", rules) == "narrow");
  CHECK(key_sent_to("b.a.test", rules) == "the guest's");
  for (const char* site : {"none.a.test", "plain.example", "port.example", "other.example"})
    CHECK(key_sent_to(site, rules) == "not opened");
}

TEST_CASE("a header has a secret only if all of its host is among the secret's") {
  const protocol::StringMap set{{"x-key", "${secret:OWN}, ${secret:ANY}, ${secret:NONE}, ${secret:"}};
  CHECK(key_sent_to("b.a.test", {{"b.a.test", set}}) == "its own, for headers, ${secret:NONE}, ${secret:");
  CHECK(key_sent_to("b.a.test", {{"*.test", set}}) == "${secret:OWN}, for headers, ${secret:NONE}, ${secret:");
}

TEST_CASE("headers that could change where a request goes or ends are refused") {
  for (const protocol::HeaderRules& rules : std::vector<protocol::HeaderRules>{
           {{"a.test", {{"Content-Length", "1"}}}},
           {{"a.test", {{":path", "/"}}}},
           {{"a.test", {{"a", "b\nc: d"}}}},
           {{"a.test", {{"a", std::string(20'000, 'x')}}}},
           {{"a.test", {}, {{"a", "b"}}}},
           {{"a.test"}, {"https://A.test:443"}},
           {{"*"}},
       }) {
    CHECK(error_of([&] { network::parse_header_rules(rules); }).code == Code::bad_request);
  }
}

}  // namespace
}  // namespace sandpool::testing
