// Owners among one another: their quotas, their turns in the queue, and the audit log.
#include <fcntl.h>
#include <unistd.h>

#include <list>

#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

Map as_tenant(const char* tenant, Map arguments = {}) {
  arguments.emplace_back("tenant", tenant);
  return arguments;
}

std::string proxy_config(const std::string& more) { return cat("proxy_uids = [", geteuid(), "]\n", more); }

TEST_CASE("each owner has its own quota of sandboxes") {
  Rig rig(proxy_config(
      cat("templates.default = {warm = 1, max = 5}\nquota.sandboxes = 2\nquotas.'", geteuid(), "/big'.sandboxes = 4")));
  const auto first = rig.client().submit("acquire", {{"idempotency_key", "k"}});
  const auto retry = rig.client().submit("acquire", {{"idempotency_key", "k"}});
  const std::string box = rig.client().wait(first)["sandbox"].text();
  CHECK(rig.client().wait(retry)["sandbox"].text() == box);
  CHECK_THAT(refusal([&] { rig.client().fork(box, 2); }), Contains("quota_exceeded") && Contains("quota.sandboxes"));
  const std::string copy = rig.client().fork(box).at(0);
  for (const auto& [op, arguments] : {std::pair("acquire", Map{}), {"run", shell("true")}})
    CHECK(error_of([&, op = op, arguments = arguments] { rig.client().call(op, arguments); }).code ==
          Code::quota_exceeded);

  for (int i = 0; i < 3; ++i) rig.client().call("acquire", as_tenant("big"));
  const auto waiting = rig.client().submit("acquire", as_tenant("big"));  // the pool is full
  CHECK(error_of([&] { rig.client().call("acquire", as_tenant("big")); }).code == Code::quota_exceeded);
  rig.client().call("cancel", {{"request", waiting}});
  rig.client().release(copy);
  CHECK(rig.client().call("run", shell("true"))["exit_code"].number() == 0);
  rig.client().call("acquire", as_tenant("big"));
}

TEST_CASE("a cancelled acquire gives its place in the quota to the very next request") {
  Rig rig("templates.default = {warm = 0, max = 1}\nquota.sandboxes = 2");
  const std::string only = rig.box();
  RawClient raw(rig.daemon());
  raw.send({{"id", 1}, {"op", "acquire"}});
  REQUIRE(eventually([&] { return rig.daemon().count("waiting") == 1; }));
  std::string frames;
  protocol::append_frame(frames, {{"id", 2}, {"op", "cancel"}, {"request", 1}});
  protocol::append_frame(frames, {{"id", 3}, {"op", "acquire"}});
  raw.write(frames);
  CHECK(code_of(raw.reply_to(1)) == "cancelled");
  rig.client().release(only);
  CHECK(code_of(raw.reply_to(3)) == "ok");
}

TEST_CASE("each owner has its own quota in the store") {
  Rig rig(proxy_config(cat("templates.default.warm = 0\nquota = {checkpoints = 1, templates = 0}\nquotas.'", geteuid(),
                           "/small' = {checkpoints = 5, storage = '1M'}")));
  rig.client().checkpoint(rig.box(), {"first"});
  CHECK_THAT(refusal([&] { rig.client().checkpoint(rig.box()); }),
             Contains("quota_exceeded") && Contains("quota.checkpoints"));
  CHECK_THAT(refusal([&] {
               rig.client().call("promote", {{"checkpoint", "first"}, {"template", "mine"}});
             }),
             Contains("quota.templates"));
  rig.client().call("delete_checkpoint", {{"checkpoint", "first"}});
  rig.client().checkpoint(rig.box());

  const Value box = rig.client().call("acquire", as_tenant("small", {{"detached", true}}))["sandbox"];
  const Map write = as_tenant("small", shell("head -c 3000000 /dev/urandom >/noise", {{"sandbox", box}}));
  rig.client().call("exec", write);
  CHECK_THAT(refusal([&] {
               rig.client().call("checkpoint", as_tenant("small", {{"sandbox", box}}));
             }),
             Contains("quota of storage is 1 MiB"));
  rig.client().call("pause", as_tenant("small", {{"sandbox", box}}));  // which saves it, whatever the quota
  for (const char* op : {"checkpoint", "fork"})
    CHECK_THAT(refusal([&] {
                 rig.client().call(op, as_tenant("small", {{"sandbox", box}}));
               }),
               Contains("quota.storage"));
  CHECK(rig.stored("checkpoints") == 1);
  CHECK(rig.client().call("exec", write)["exit_code"].number() == 0);
  rig.client().call("release", as_tenant("small", {{"sandbox", box}}));
}

TEST_CASE("what only a running sandbox needs of the store counts towards its owner's quota") {
  Rig rig("templates.default.warm = 0\nquota.storage = '38M'");
  rig.output("head -c 20M /dev/urandom >/dev/shm/noise");
  const auto fork_refusal = [&] { return refusal([&] { rig.client().fork(rig.box()); }); };
  const std::string copy = rig.client().fork(rig.box()).at(0);
  CHECK_THAT(fork_refusal(), Contains("quota.storage"));
  rig.client().release(copy);
  REQUIRE(eventually([&] { return rig.stored("bytes") < 10 * kMiB; }));

  rig.client().checkpoint(rig.box(), {"gone"});
  protocol::Acquire terms;
  terms.checkpoint = "gone";
  rig.client().acquire(terms);
  rig.client().call("delete_checkpoint", {{"checkpoint", "gone"}});
  CHECK_THAT(fork_refusal(), Contains("quota.storage"));
}

TEST_CASE("an owner whose exports stall does not shut another out") {
  Rig rig(proxy_config("templates.default.warm = 0"));
  const Value box = rig.client().call("acquire", as_tenant("slow"))["sandbox"];
  const Value slow = rig.client().call("checkpoint", as_tenant("slow", {{"sandbox", box}}))["checkpoint"];
  std::list<RawClient> deaf;
  const auto begin_export = [&] {
    deaf.emplace_back(rig.daemon())
        .send(as_tenant("slow", {{"id", 1}, {"op", "export_checkpoint"}, {"checkpoint", slow}}));
    return deaf.back().receive();
  };
  for (int i = 0; i < 4; ++i) CHECK(begin_export()["event"].text() == "data");
  CHECK(code_of(begin_export()) == "overloaded");
  const std::string own = rig.client().checkpoint(rig.box()).checkpoint;
  CHECK(rig.client().export_checkpoint(own, open_file("/dev/null", O_WRONLY).get()) > kMiB);
  rig.client().call("delete_checkpoint", as_tenant("slow", {{"checkpoint", slow}}));
}

TEST_CASE("the CLI acts for a tenant") {
  Rig rig(proxy_config("templates.default.warm = 0"));
  const std::string said = io::run_tool({{"/bin/sh", "-c", R"(export SANDPOOL_SOCKET="$1"
      box=$("$0" --tenant acme acquire)
      "$0" ls | grep -c "$box"; "$0" ls --tenant acme | grep -c "$box"
      echo sent | "$0" cp --tenant acme - "$box:/file"; "$0" exec --tenant acme -n "$box" cat /file
      "$0" ls --tenant ''; "$0" release --tenant acme "$box")",
                                          program_path("sandpool"), rig.daemon().socket()}});
  CHECK_THAT(said, StartsWith("0\n1\nsent\n") && Contains("a tenant has 1 to 256 bytes"));
}

TEST_CASE("a uid has its own quota of connections") {
  Rig rig("quota.connections = 8\ntemplates.default.warm = 0");
  const auto alone = [&] { return rig.client().call("stats")["connections"].number() == 1; };
  REQUIRE(eventually(alone));
  std::list<RawClient> others;
  while (others.size() < 7) others.emplace_back(rig.daemon());
  CHECK_THAT(refusal([&] { rig.daemon().connect().call("ping"); }), Contains("quota.connections"));
  others.clear();
  REQUIRE(eventually(alone));
  CHECK_NOTHROW(rig.daemon().connect().call("ping"));
}

TEST_CASE("an owner who fills the queue does not shut another out") {
  Rig rig(proxy_config("limits.queue = 6\ntemplates.default = {warm = 0, spare = 0, max = 1}"));
  rig.box();
  std::vector<Client::RequestId> greedy(6);
  for (auto& request : greedy) request = rig.client().submit("acquire", as_tenant("greedy"));
  const auto modest = rig.client().submit("acquire", as_tenant("modest"));
  CHECK_THAT(refusal([&] { rig.client().wait(greedy.back()); }), Contains("overloaded") && Contains("your share"));
  rig.client().release(rig.box());
  rig.client().call("release", as_tenant("greedy", {{"sandbox", rig.client().wait(greedy[0])["sandbox"]}}));
  rig.client().wait(modest);
  CHECK_FALSE(rig.client().done(greedy[1]));
}

TEST_CASE("the audit log says who did what and holds no payload") {
  const TempFolder folder;
  Rig rig(proxy_config(cat("audit_log = '", folder / "audit", "'\ntemplates.default.warm = 1")));
  const Map secrets{{"NAME", "secret-1"}};
  const Value box =
      rig.client().call("acquire", as_tenant("a\n\"b", {{"env", secrets}, {"labels", secrets}}))["sandbox"];
  rig.client().call("exec",
                    as_tenant("a\n\"b", shell("echo $NAME secret-2; cat", {{"sandbox", box}, {"stdin", "secret-3"}})));
  rig.client().call("write_file", as_tenant("a\n\"b", {{"sandbox", box}, {"path", "/secret-4"}, {"data", "secret-5"}}));
  REQUIRE(eventually([&] { return read_text(folder / "audit").find("write_file") != std::string::npos; }));
  REQUIRE(rename((folder / "audit").c_str(), (folder / "old").c_str()) == 0);
  error_of([&] { rig.client().call("release", {{"sandbox", "/secret-6"}}); });
  error_of([&] { rig.client().call("list", {{"tenant", "secret-7" + std::string(kMiB, '\1')}}); });
  error_of([&] { rig.client().call("read_file", {{"sandbox", box}, {"path", "/secret-4"}}); });
  REQUIRE(rig.daemon().stop(SIGTERM) == 0);

  const std::string who = cat(R"("uid":)", geteuid(), R"(,"tenant":"a\\n\"b",)");
  const std::string what = cat(R"("sandbox":")", box.text(), R"(",)");
  CHECK_THAT(read_text(folder / "old"),
             StartsWith(R"({"version":1,"time_ms":)") &&
                 Contains(cat(R"("event":"lease_began",)", who, what, R"("template":"default")")) &&
                 Contains(cat(R"("op":"acquire",)", what, R"("outcome":"ok")")) &&
                 Contains(cat(R"("op":"exec",)", what, R"("outcome":"ok")")) && !Contains("secret") &&
                 !Contains("stats"));
  CHECK_THAT(read_text(folder / "audit"), Contains(cat(R"("op":"read_file",)", what, R"("outcome":"not_found")")) &&
                                              Contains(cat(R"("event":"lease_ended",)", who, what)) &&
                                              Contains(R"("op":"release","sandbox":"?")") &&
                                              Contains(R"("op":"list")") && !Contains("secret"));
}

}  // namespace
}  // namespace sandpool::testing
