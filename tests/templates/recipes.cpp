// A template's file, the request that builds it, and what a reload may change.
#include "config/template_file.h"
#include "templates/builds/recipe.h"
#include "tests/support/checks.h"
#include "tests/support/daemon.h"

namespace sandpool::testing {
namespace {

TEST_CASE("a template's file reads the same however it was saved") {
  const TempFolder folder;
  write_text(folder / "é, x.txt", "");
  const std::string clean =
      "memory = '512MiB'\nstart = 'serve'\nready = 80\n[[step]]\ncopy = 'é, x.txt'\n[[step]]\nrun = "
      "\"\"\"\na\nb\"\"\"\n";
  std::string saved = "\xef\xbb\xbf" + join(split(clean, '\n'), "\r\n");
  saved.replace(saved.find("MiB"), 3, "M");
  for (const std::string& text : {clean, saved}) {
    const TemplateFile file = parse_template_file(text, folder / "t.toml");
    CHECK(file.settings.memory == 512 * kMiB);
    CHECK(file.settings.service == Service{{"/bin/sh", "-c", "serve"}, {}, 80});
    REQUIRE(file.steps.size() == 2);
    CHECK(file.steps[0].copy == folder / "é, x.txt");
    CHECK(file.steps[1].run.at(2) == "a\nb");
  }
}

TEST_CASE("a fault in a template's file is named with its line and remedy") {
  const auto fault = [](const std::string& text) { return refusal([&] { parse_template_file(text, "t.toml"); }); };
  CHECK_THAT(fault("\nimgae = 'x'"), Contains("t.toml:2: imgae: unknown key; did you mean 'image'?"));
  CHECK_THAT(fault("[[step]]\nrnu = 'x'"), Contains("t.toml:2: step.rnu: unknown key; did you mean 'run'?"));
  CHECK_THAT(fault("[step]\nrun = 'x'"), Contains("start each with [[step]]"));
  CHECK_THAT(fault("[[step]]\nrun = 'x'\ncopy = '/'"), Contains("either run or copy"));
  CHECK_THAT(fault("[[step]]\ncopy = '/no such file'"), Contains("cannot read /no such file"));
  CHECK_THAT(fault("[[step]]\nrun = []"), Contains("names no program"));
  CHECK_THAT(fault("image = 'x'\npackages = ['git']"), Contains("on Debian"));
  CHECK_THAT(fault("image = 'x'\nroot = '/'"), Contains("remove one"));
  CHECK_THAT(fault("ready = 80"), Contains("set start"));
  CHECK_THAT(fault("[templates.a]"), Contains("daemon's configuration"));
  CHECK_THAT(fault("start = 'x'\nready = '80'"), Contains("for a port, remove them"));
  CHECK_THAT(fault("[[step]]\nrun = 'x'\nstart = 'y'"), Contains("above the first [[step]]"));
  CHECK_THAT(fault("imagefile = 'x'"), Contains("did you mean 'image_file'?"));
  CHECK_THAT(fault("# nothing"), Contains("is empty"));
  CHECK_THAT(fault("version = 2"), Contains("upgrade"));
}

TEST_CASE("a client's template stays within the operator's limits") {
  const Config config{.builds = {.memory = 128 * kMiB, .max = 4, .size = 1 * kMiB}};
  const auto recipe = [&](protocol::Map fields) {
    fields.emplace_back("template", "t");
    return templates::make_recipe(protocol::from_map<protocol::BuildTemplate>(fields), {}, config);
  };
  const TemplateConfig usual = recipe({}).settings;
  CHECK(cat(usual.memory / kMiB, " ", usual.warm, " ", usual.warm_max, " ", usual.max) == "128 2 4 4");
  const auto refused = [&](const protocol::Map& fields) { return refusal([&] { recipe(fields); }); };
  using protocol::Array;
  CHECK_THAT(refused({{"memory", 1 * kGiB}}), Contains("allows 128 MiB") && Contains("builds.memory"));
  CHECK_THAT(refused({{"vcpus", uint64_t{1} << 32}}), Contains("builds.vcpus"));
  CHECK_THAT(refused({{"warm", 5}}), Contains("'warm' is more than the max of 4"));
  CHECK_THAT(refused({{"packages", Array{"--force"}}}), Contains("not a Debian package"));
  CHECK_THAT(refused({{"layers", Array{1, UINT64_MAX}}}), Contains("builds.size"));
  CHECK_THAT(refused({{"steps", Array{protocol::Map{{"run", Array{"x"}}, {"usr", "me"}}}}}),
             Contains("did you mean 'user'"));
  CHECK_THAT(refused({{"steps", Array{protocol::Map{}}}}), Contains("neither"));
  CHECK_THAT(refused({{"steps", Array{protocol::Map{{"copy", 0}, {"to", "dev/x"}}}}}), Contains("its own /dev"));
}

TEST_CASE("a reload names the keys that need a restart") {
  Config running = parse_config("", "c.toml");
  const Config next = parse_config("quota.sandboxes = 1\nlimits.queue = 3\ntemplates.a.warm = 1", "c.toml");
  require_reloadable(running, next);
  reload(running, next);
  CHECK(cat(running.quota.sandboxes, " ", running.limits.queue, " ", running.templates.at(0).name) == "1 3 a");
  CHECK_THAT(
      refusal([&] { require_reloadable(running, parse_config("jail.disk_ops = 100\nbatching = false", "c.toml")); }),
      Contains("batching, a key of [jail] cannot change"));
}

}  // namespace
}  // namespace sandpool::testing
