// The network's policy. Closed addresses are tried here, and never dialled.
#include "config/config.h"
#include "tests/support/checks.h"

namespace sandpool::testing {
namespace {

using Rules = std::vector<std::string>;

NetworkCeiling ceiling_of(const std::string& toml) { return parse_config("[network]\n" + toml, "file").network; }

bool reaches(const Rules& rules, const char* address, uint16_t port = 443, const Rules& names = {},
             const NetworkCeiling& limits = {}) {
  return refusal_to_reach(parse_network_rules(rules), limits, {Address::parse(address).value(), port, names}).empty();
}

bool resolves(const Rules& rules, const char* name, const NetworkCeiling& limits = {}) {
  return refusal_to_resolve(parse_network_rules(rules), limits, host_name(name)).empty();
}

TEST_CASE("a denied address is out of reach whatever else allows it") {
  const Rules rules{"public", "11.0.0.2", "a.test", "deny 11.0.0.0/8", "DENY [2a00::/16]:443"};
  CHECK_FALSE(reaches(rules, "11.0.0.2", 80, {"a.test"}));
  CHECK_FALSE(reaches(rules, "::ffff:11.0.0.3"));
  CHECK_FALSE(reaches(rules, "2a00::1", 443));
  CHECK(reaches(rules, "2a00::1", 80));
  CHECK(reaches(rules, "12.0.0.1"));
  CHECK_FALSE(reaches({"deny 11.0.0.0/8"}, "12.0.0.1"));
  CHECK_FALSE(resolves({"deny 11.0.0.0/8"}, "a.test"));

  const NetworkCeiling limits = ceiling_of("ceiling = ['a.test', 'deny 11.0.0.0/8']");
  CHECK_FALSE(reaches({"a.test"}, "11.0.0.2", 443, {"a.test"}, limits));
  CHECK(reaches({"a.test"}, "12.0.0.2", 443, {"a.test"}, limits));
  CHECK(error_of([&] { limits.require_within({"11.0.0.2"}); }).code == Code::permission_denied);
  CHECK_NOTHROW(limits.require_within({"deny 10.0.0.0/8"}));
  for (const char* bad : {"deny a.test", "deny public", "deny GET 11.0.0.2"})
    CHECK(error_of([&] { parse_network_rules({bad}); }).code == Code::bad_request);
}

TEST_CASE("no rule of a client's opens a closed address in any spelling or by any name") {
  const Rules everything{"public", "0.0.0.0/0", "::/0", "2000::/3", "example.com"};
  for (const char* closed : {"127.0.0.1",
                             "127.255.255.254",
                             "0.0.0.0",
                             "10.0.0.1",
                             "172.16.0.1",
                             "172.31.255.255",
                             "192.168.1.1",
                             "169.254.169.254",
                             "169.254.170.2",
                             "100.100.100.200",
                             "168.63.129.16",
                             "192.0.0.2",
                             "192.0.0.192",
                             "198.19.0.1",
                             "224.0.0.1",
                             "255.255.255.255",
                             "::",
                             "::1",
                             "fe80::1",
                             "fec0::1",
                             "fc00::1",
                             "fd00:ec2::254",
                             "ff02::1",
                             "::ffff:127.0.0.1",
                             "::ffff:a9fe:a9fe",
                             "::10.0.0.1",
                             "64:ff9b::a9fe:a9fe",
                             "2002:a00:1::1",
                             "2001::1",
                             "2001:db8::1"}) {
    INFO(closed);
    CHECK_FALSE(reaches(everything, closed, 80, {"example.com"}));
    CHECK_FALSE(reaches({closed}, closed));
  }
  for (const char* open : {"1.0.0.0", "9.255.255.255", "11.0.0.0", "172.15.255.255", "172.32.0.0", "100.128.0.0",
                           "223.255.255.255", "::ffff:11.0.0.1", "2001:200::1", "2a00::1"}) {
    INFO(open);
    CHECK(reaches({"public"}, open));
    CHECK_FALSE(reaches({}, open));
  }
  CHECK_FALSE(refusal_to_reach(parse_network_rules(everything), {}, {Address::parse("11.0.0.1").value(), 80, {}, true})
                  .empty());
}

TEST_CASE("network rules match whole labels and ranges and ports") {
  CHECK(resolves({"Example.COM."}, "eXample.com."));
  CHECK(resolves({" Public "}, "example.com"));
  CHECK(resolves({"*.example.com"}, "a.b.example.com"));
  for (const char* other : {"example.com", "badexample.com", "a.example.com.evil.test", ".example.com", "*.example.com",
                            "a\\.example.com", "a b.example.com", ""})
    CHECK_FALSE(resolves({"*.example.com", "11.0.0.0/8"}, other));
  CHECK_FALSE(resolves({"example.com"}, "a.example.com"));

  CHECK(reaches({"example.com:443"}, "11.0.0.1", 443, {"other.test", "example.com"}));
  CHECK_FALSE(reaches({"example.com:443"}, "11.0.0.1", 80, {"example.com"}));
  CHECK_FALSE(reaches({"example.com", "other.test:80"}, "11.0.0.1", 443, {"other.test"}));
  CHECK_FALSE(reaches({"example.com"}, "11.0.0.1"));
  CHECK(reaches({"11.0.0.0/23:8000-8100"}, "11.0.1.255", 8100));
  CHECK_FALSE(reaches({"11.0.0.0/23:8000-8100"}, "11.0.2.0", 8100));
  CHECK_FALSE(reaches({"11.0.0.0/23:8000-8100"}, "11.0.0.1", 8101));
  CHECK(reaches({"[2a00::/16]:443"}, "2a00:1::1"));
  CHECK(reaches({"2a00::1"}, "2a00::1"));
  CHECK_FALSE(reaches({"::/0"}, "11.0.0.1"));
}

TEST_CASE("the operator's ceiling bounds rules and only its own list opens a closed range") {
  const NetworkCeiling limits =
      ceiling_of("ceiling = ['*.example.com:443', '11.0.0.0/8']\nopen = ['10.1.0.0/16:5432']");
  limits.require_within({"a.example.com", "*.a.example.com:443", "11.1.0.0/16", "10.1.2.3"});
  for (const char* more : {"public", "example.com", "*.com", "a.example.com:80", "0.0.0.0/0"})
    CHECK_THAT(refusal([&] { limits.require_within({more}); }), Contains("permission_denied") && Contains("ceiling"));
  for (const char* closed : {"10.0.0.0/8", "10.1.0.1:80", "127.0.0.1"})
    CHECK_THAT(refusal([&] { limits.require_within({closed}); }), Contains("network.open"));

  CHECK_FALSE(resolves({"public"}, "other.test", limits));
  CHECK_FALSE(reaches({"a.example.com"}, "12.0.0.1", 80, {"a.example.com"}, limits));
  CHECK(reaches({"a.example.com"}, "10.1.0.1", 5432, {"a.example.com"}, limits));
  CHECK(reaches({"10.1.0.1"}, "10.1.0.1", 5432, {}, limits));
  CHECK_FALSE(reaches({"10.1.0.1"}, "10.1.0.1", 22, {}, limits));
  CHECK_FALSE(reaches({"public"}, "10.1.0.1", 5432, {}, limits));
  CHECK_FALSE(reaches({"public"}, "11.0.0.1", 443, {}, ceiling_of("ceiling = []")));
}

TEST_CASE("the sites on a connection are those that both the rules and the ceiling allow") {
  const auto sites = [](const Rules& rules, const NetworkCeiling& limits = {}) {
    std::string all;
    for (const NetworkRule& site : sites_allowed(parse_network_rules(rules), limits,
                                                 {Address::parse("11.0.0.1").value(), 443, {"a.example.com"}}))
      all += cat(join(site.methods, "|"), "<", site.name, ">", site.path, " ");
    return all;
  };
  const std::string any = cat("<", kAnyName, "> ");
  CHECK(sites({"*.example.com", "other.test", "a.example.com:80"}) == "<*.example.com> ");
  CHECK(sites({" get|Post  A.example.com:443/Path/* "}) == "GET|POST<a.example.com>/Path ");
  CHECK(sites({"a.example.com/", "11.0.0.1"}) == any);
  CHECK(sites({"public"}) == any);
  CHECK(sites({"11.0.0.1", "*.com"}, ceiling_of("ceiling = ['*.example.com']")).find(any) == std::string::npos);
  CHECK_THAT(refusal([] { ceiling_of("ceiling = ['GET example.com']"); }), Contains("network.ceiling"));
}

TEST_CASE("a bad network rule is refused by name") {
  for (const char* bad : {"",
                          "*",
                          "*.",
                          "a*.example.com",
                          "https://example.com",
                          "example.com/a/../b",
                          "example.com/*.git",
                          "example.com/a?b",
                          "example.com other.test",
                          "GET public",
                          "GET",
                          "example.com/a:443",
                          "GET 11.0.0.1",
                          "example.com:0",
                          "example.com:65536",
                          "example.com:9-8",
                          "example.com:",
                          ":80",
                          "1.2.3",
                          "1.2.3.4/33",
                          "1.2.3.4/",
                          "[::1",
                          "::ffff:1.2.3.4/8",
                          "bücher.test",
                          "none",
                          "None",
                          "all",
                          "11.0.0.2/24",
                          "2130706433"})
    CHECK_THAT(refusal([&] { parse_network_rules({bad}); }), Contains("bad_request") && Contains(quote(bad)));
  CHECK_THAT(refusal([] { parse_network_rules(Rules(257, "public")); }), Contains("256"));
  CHECK_THAT(refusal([] { ceiling_of("open = ['db.test']"); }), Contains("file:2: network.open"));
  CHECK_THAT(refusal([] { ceiling_of("ceiling = ['10.0.0.0/8']"); }), Contains("move it to network.open"));
  CHECK_THAT(refusal([] { ceiling_of("ceiling = []\n[templates.a]\nnetwork = ['public']"); }),
             Contains("file:4: templates.a.network") && Contains("nothing"));
}

}  // namespace
}  // namespace sandpool::testing
