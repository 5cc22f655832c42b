// Configuration files, and the text and units that they are made of.
#include "config/config.h"

#include "tests/support/checks.h"

namespace sandpool::testing {
namespace {

Config parse(std::string_view text) { return parse_config(text, "/etc/my pool/sandpool.toml"); }

TEST_CASE("an empty configuration serves the default template") {
  const Config config = parse("");
  REQUIRE(config.templates.size() == 1);
  CHECK(config.templates[0].name == "default");
  CHECK(config.socket_mode == 0600);
}

TEST_CASE("a configuration reads the same with a byte-order mark and CRLF") {
  const std::string start = GENERATE("", "\xef\xbb\xbf");
  const std::string end = GENERATE("\n", "\r\n");
  const Config config =
      parse(cat(start, "state_dir = 'é, x'", end, "[limits]", end, "ttl = '1.5m'", end, "[templates.big]", end,
                "memory = '512M'", end, "warm = 40", end, "env.A = 'b'", end));
  CHECK(config.state_dir == "/etc/my pool/é, x");
  CHECK(config.limits.ttl == Millis(90'000));
  REQUIRE(config.templates.size() == 1);
  CHECK(config.templates[0].memory == 512 * kMiB);
  CHECK(config.templates[0].max == 40);
  CHECK(config.templates[0].env.at("A") == "b");
}

TEST_CASE("a configuration error names the file and line and key") {
  const auto [text, expected] = GENERATE(table<const char*, const char*>({
      {"\n[templates.a]\nmemroy = '1G'", "sandpool.toml:3: templates.a.memroy: unknown key; did you mean 'memory'?"},
      {"[templates.a]\nwarm = 'two'", ":2: templates.a.warm: must be a whole number"},
      {"[templates.a]\nwarm = -1", ":2: templates.a.warm: must be a whole number"},
      {"[templates.a]\nwarm = 5\nmax = 2", ":2: templates.a.warm: is more than max"},
      {"[templates.a]\nwarm = 5\nwarm_max = 2", ":3: templates.a.warm_max: must be from warm (5) to max (32)"},
      {"batching = 'no'", ":1: batching: must be true or false"},
      {"[templates.a]\nmemory = 512", ":2: templates.a.memory: must be a size"},
      {"[templates.a]\nmemory = '1M'", "from 128 MiB"},
      {"[templates.a]\npackages = ['--hook=x']", ":2: templates.a.packages: '--hook=x' is not the name"},
      {"[templates.'../x']", ":1: templates.../x: a template's name"},
      {"[limits]\nttl = '5 parsecs'", ":2: limits.ttl: must be a duration"},
      {"templates.a.backend = 'gvisr'", ":1: templates.a.backend: unknown value 'gvisr'; did you mean 'gvisor'?"},
      {"require_isolation = ['kvm', 'qemu']", ":1: require_isolation: unknown value 'qemu'"},
      {"require_isolation = []", ":1: require_isolation: is empty"},
      {"require_layers = ['landlok']", "did you mean 'landlock'?"},
      {"jail.first_uid = 1000", ":1: jail.first_uid: must be a whole number from 65536"},
      {"jail.readable = ['/usr/..']", ":1: jail.readable: '/usr/..' must be"},
      {"[quotas.alice]", ":1: quotas.alice: must name an owner by its uid"},
      {"proxy_uids = [7]\nquotas.'7/a'.connections = 1", "belong to a uid"},
      {"quotas.'7/a'.sandboxes = 1", "uid 7 is not in proxy_uids"},
      {"firecracker.binary = ''", ":1: firecracker.binary: is empty"},
      {"backend = 'qmeu'", ":1: backend: unknown value 'qmeu'; did you mean 'qemu'?"},
      {"version = 2", ":1: version: this sandpool reads version 1"},
      {"limits = 3", ":1: limits: must be a table"},
      {"\nsocket = /run/x", ":2: 'socket = /run/x'"},
      {"\xff\xfe", "UTF-16"},
  }));
  CHECK_THAT(refusal([text = text] { parse(text); }), Contains(expected));
}

TEST_CASE("a tenant's quota refines its uid's and that everybody's") {
  const Config config = parse_config(
      "quota = {sandboxes = 1, checkpoints = 2, templates = 3}\n"
      "proxy_uids = [7, 70]\n"
      "quotas = {'7/a/b' = {sandboxes = 100}, 7 = {checkpoints = 20}, '70/a' = {templates = 0}}",
      "file");
  const auto limits = [&](const Owner& owner) {
    const Quota& quota = config.quota_of(owner);
    return cat(quota.sandboxes, " ", quota.checkpoints, " ", quota.templates);
  };
  CHECK(limits({7, "a/b"}) == "100 20 3");
  CHECK(limits({7, "other"}) == "1 20 3");
  CHECK(limits({70, "a"}) == "1 2 0");
  CHECK(limits({70}) == "1 2 3");
}

TEST_CASE("options override the sizes of every template") {
  Config config = parse("");
  override_sizes(config, {}, 1);
  CHECK(config.templates[0].warm == 1);
  override_sizes(config, 50, {});
  CHECK(config.templates[0].max == 50);
  CHECK_THAT(refusal([&] { override_sizes(config, 3, 2); }), Contains("--warm 3 is more than --max 2"));
  config = parse("templates.a.max = 4");
  CHECK_THAT(refusal([&] { override_sizes(config, 5, {}); }), Contains("give --max too"));
}

TEST_CASE("a template gets less memory by default where few sandboxes would fit") {
  const auto memories = [](const std::string& limits, uint64_t host) {
    Config config = parse(limits + "\ntemplates.a = {}\ntemplates.b.memory = '1GiB'");
    fit_memory(config, host);
    CHECK(config.builds.usual_memory == config.templates[0].memory);
    return cat(config.templates[0].memory / kMiB, " ", config.templates[1].memory / kMiB);
  };
  CHECK(memories("", 8 * kGiB) == "1024 1024");
  CHECK(memories("", 4 * kGiB) == "512 1024");
  CHECK(memories("", 512 * kMiB) == "256 1024");
  CHECK(memories("limits.memory = '720MiB'", 64 * kGiB) == "256 1024");
  CHECK(memories("limits.memory = '4480MiB'", 1 * kGiB) == "1024 1024");
}

TEST_CASE("a set stands for its rules and a mirror sets its tool's variables") {
  const std::string sets = "network.sets.packages = ['a.test:443', 'b.test']\n";
  const TemplateConfig made =
      parse(sets + "templates.a = {network = ['packages', 'c.test'], mirrors.pip = 'http://a.test:81/s'}").templates[0];
  CHECK(join(made.network, " ") == "a.test:443 b.test c.test");
  CHECK(cat(made.env.at("PIP_INDEX_URL"), " ", made.env.at("PIP_TRUSTED_HOST")) == "http://a.test:81/s a.test:81");
  for (const auto& [text, said] : {std::pair("network.sets.public = []", "another name"),
                                   {"network.sets.inner = ['10.0.0.1']", "10.0.0.1"},
                                   {"templates.a.network = ['pakages']", "did you mean 'packages'"},
                                   {"templates.a.mirrors.pip = 'a.test/simple'", "https://"},
                                   {"templates.a.mirrors.apt = 'http://a.test/#e'", "https://"},
                                   {"templates.a.mirrors.pypi = 'https://a.test'", "pypi"}})
    CHECK_THAT(refusal([&, text = text] { parse(sets + text); }), Contains(said) && Contains(":2"));
}

TEST_CASE("a reserve that is given one size keeps to it") {
  const auto range = [](const char* text, std::optional<uint32_t> warm = {}, std::optional<uint32_t> most = {}) {
    Config config = parse(text);
    override_sizes(config, warm, {}, most);
    return cat(config.templates[0].warm, "-", config.templates[0].warm_max);
  };
  CHECK(range("") == "2-8");
  CHECK(range("templates.a.max = 4") == "2-4");
  CHECK(range("templates.a.warm = 3") == "3-3");
  CHECK(range("templates.a.warm_max = 1") == "1-1");
  CHECK(range("", 0) == "0-0");
  CHECK(range("", 1, 50) == "1-50");
}

TEST_CASE("a time for parking is a duration or never") {
  const Config config = parse_config("parking = {paused_after = 'never', idle_after = '5m'}", "f");
  CHECK_FALSE(config.parking.paused_after);
  CHECK(config.parking.idle_after == std::chrono::minutes(5));
  for (const char* bad : {"'0'", "'soon'", "5", "false"})
    CHECK_THAT(refusal([&] { parse_config(cat("parking.idle_after = ", bad), "f"); }),
               Contains("parking.idle_after") && Contains("never"));
}

}  // namespace
}  // namespace sandpool::testing
