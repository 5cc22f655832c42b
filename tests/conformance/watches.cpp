// Watching a sandbox's files.
#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

std::string news_of(Rig& rig, const Value& watch, Map more = {}) {
  more.insert(more.end(), {{"watch", watch}, {"wait_ms", 0}});
  const Value news = rig.call("changes", std::move(more));
  std::vector<std::string> lines;
  for (const Value& change : news["changes"].items())
    lines.push_back(cat(change["kind"].text(), " ", change["path"].text(), change["dir"].flag() ? "/" : ""));
  return join(lines, ", ");
}

TEST_CASE_METHOD(Rig, "a watch tells of each change in order and follows folders") {
  output("mkdir -p /w/old /outside; ln -s /outside /w/link");
  const Value deep = call("watch", {{"path", "/w"}, {"recursive", true}})["watch"];
  const Value flat = call("watch", {{"path", "/w"}})["watch"];
  output("cd /w; echo a >old/f; chmod 600 old/f; mv old new; echo b >link/f");
  CHECK(news_of(*this, flat) == "removed old/, created new/");
  CHECK(news_of(*this, deep) ==
        "created old/f, written old/f, attributes old/f, removed old/, created new/, created new/f");
  client().write_file(box(), "/w/new/é x", "text");
  CHECK(news_of(*this, deep) == "created new/é x");
  CHECK(news_of(*this, deep).empty());
  CHECK(news_of(*this, flat, {{"from", 1}}) == "created new/");

  output("mkdir -p /w/a/b/c && : >/w/a/b/c/f");
  CHECK_THAT(news_of(*this, deep), Contains("created a/b/c/f"));
  output("mv /w/a /outside");
  CHECK(news_of(*this, deep) == "removed a/");
  client().restore(box(), client().checkpoint(box()).checkpoint);
  output(": >/outside/a/b/g");
  const auto waiting = submit("changes", {{"watch", deep}});
  call("stat", {{"path", "/"}});
  CHECK_FALSE(client().done(waiting));
  output("rm /w/link");
  CHECK(client().wait(waiting)["changes"].items().at(0)["path"].text() == "link");
  output("mv /w /gone");
  CHECK(news_of(*this, deep) == "removed ./");

  const auto cut_off = submit("changes", {{"watch", deep}});
  call("unwatch", {{"watch", deep}});
  CHECK(error_of([&] { client().wait(cut_off); }).code == Code::not_found);
}

TEST_CASE_METHOD(Rig, "a watch says what it has missed and what it cannot do") {
  output("mkdir /w; chmod 700 /root");
  CHECK(error_of([&] { call("watch", {{"path", "/none"}}); }).code == Code::not_found);
  CHECK(error_of([&] { call("watch", {{"path", "/etc/passwd"}}); }).errno_name == "ENOTDIR");
  CHECK(error_of([&] { call("watch", {{"path", "/root"}, {"user", "user"}}); }).code == Code::permission_denied);
  const Value watch = call("watch", {{"path", "/w"}})["watch"];
  CHECK_THAT(refusal([&] { news_of(*this, watch, {{"from", 5}}); }), Contains("at most 0"));
  output("cd /w; : >a; : >b; python3 -c 'import os\nfor i in range(6000): os.chmod(\"ab\"[i % 2], 0o600)'");
  CHECK_THAT(news_of(*this, watch), StartsWith("missed ./, attributes"));
  output("mkdir -p /above/inner");
  const Value moved = call("watch", {{"path", "/above/inner"}, {"recursive", true}})["watch"];
  output("mv /above /aside; mkdir /aside/inner/new; chmod 700 /aside/inner");
  CHECK(news_of(*this, moved) == "created new/, missed new/, attributes ./");
  for (int i = 0; i < 32; ++i) call("watch", {{"path", "/w"}});
  CHECK_THAT(refusal([&] { news_of(*this, watch); }), Contains("no watch"));
}

TEST_CASE_METHOD(Rig, "sandpool watch prints changes as text that is safe to show") {
  call("spawn", shell("mkdir /w; while :; do : >'/w/\x1b[2J'; rm /w/*; sleep 0.1; done"));
  REQUIRE(eventually([&] { return sh("test -d /w").exit_code == 0; }));
  const std::string said =
      io::run_tool({{program_path("sandpool"), "watch", "--socket", daemon().socket(), box(), "/w", "--count", "4"}});
  CHECK_THAT(said, Contains("created \\x1b[2J") && Contains("removed") && !Contains("\x1b"));
}

}  // namespace
}  // namespace sandpool::testing
