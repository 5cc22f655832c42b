// Ops that change a sandbox's machine, sent at seeded moments and all at once, while its streams carry data.
#include <thread>

#include "tests/conformance/fixture.h"

namespace sandpool::testing {
namespace {

uint64_t setting(const char* variable, uint64_t usual) {
  const std::string text = environment(variable);
  return text.empty() ? usual : std::stoull(text);
}

/// Keeps small frames going both ways on a sandbox's channel, from a connection of its own. The gaps between them are
/// about as long as a save, so that often the first frame that a stopped guest is sent comes in the middle of one.
class Chatter {
 public:
  Chatter(const Daemon& daemon, std::string sandbox, uint64_t seed)
      : thread_([client = daemon.connect(), sandbox = std::move(sandbox), seed](const std::stop_token& stop) mutable {
          Dice dice(seed);
          while (!stop.stop_requested() && talk(client, sandbox, dice, stop)) {
          }
        }) {}

 private:
  /// Whether the sandbox is still there.
  static bool talk(Client& client, const std::string& sandbox, Dice& dice, const std::stop_token& stop) {
    const auto echo =
        client.submit("exec", {{"sandbox", sandbox}, {"argv", Array{"cat"}}, {"stream", true}, {"stdin_open", true}},
                      [](std::string_view /*event*/, std::string_view /*data*/) {});
    try {
      while (!stop.stop_requested() && !client.done(echo)) {
        client.forget(client.submit("send", {{"request", echo}, {"data", "chatter\n"}}));
        client.call("ping");
        std::this_thread::sleep_for(Millis(dice.below(120)));
      }
      if (client.done(echo)) client.wait(echo);
    } catch (const Failure& failure) {
      return failure.error().code == Code::interrupted;  // by a restore
    }
    return true;
  }

  std::jthread thread_;
};

class Race : public Rig {
 public:
  Race() : Rig("templates.default = {warm = 0, max = 12}") {}

  /// Returns how many checkpoints were acknowledged, each of which it has started.
  size_t run(uint64_t seed) {
    Dice dice(seed);
    const std::string note = cat(seed, "\n");
    const std::string first = client().acquire({{.detached = true}}).sandbox;
    output_in(first, cat("echo ", seed, " >/note"));
    sandboxes_.try_emplace(first, daemon(), first, seed);
    checkpoints_ = {client().checkpoint(first).checkpoint};
    for (int wave = 0; wave < 4; ++wave) {
      std::vector<Sent> sent;
      for (int i = 0; i < 4; ++i) {
        sent.push_back(send_any(dice, first));
        client().call("ping");
        std::this_thread::sleep_for(Millis(dice.below(40)));
      }
      for (const Sent& one : sent) collect(one);
    }
    for (const auto& entry : std::exchange(sandboxes_, {})) {
      CHECK(output_in(entry.first, "cat /note") == note);
      client().release(entry.first);
    }
    for (const std::string& checkpoint : checkpoints_) {
      CHECK(client().call("run", shell("cat /note", {{"checkpoint", checkpoint}}))["stdout"].text() == note);
      client().call("delete_checkpoint", {{"checkpoint", checkpoint}});
    }
    return checkpoints_.size();
  }

 private:
  struct Sent {
    std::string op;
    std::string sandbox;
    Client::RequestId request;
  };

  Sent send_any(Dice& dice, const std::string& kept) {
    constexpr std::array kOps{"checkpoint", "checkpoint", "checkpoint", "fork",
                              "pause",      "resume",     "restore",    "release"};
    const std::string sandbox = std::next(sandboxes_.begin(), static_cast<long>(dice.below(sandboxes_.size())))->first;
    std::string op = kOps.at(dice.below(kOps.size()));
    if ((op == "release" && sandbox == kept) || (op == "fork" && sandboxes_.size() > 2)) op = "checkpoint";
    Map arguments{{"sandbox", sandbox}};
    if (op == "restore") arguments.emplace_back("checkpoint", checkpoints_.at(dice.below(checkpoints_.size())));
    if (op == "release") released_.insert(sandbox);
    return {op, sandbox, client().submit(op, std::move(arguments))};
  }

  void collect(const Sent& sent) {
    if (sent.op == "release") sandboxes_.erase(sent.sandbox);
    try {
      const Value result = client().wait(sent.request);
      if (sent.op == "checkpoint") checkpoints_.push_back(result["checkpoint"].text());
      if (sent.op != "fork") return;
      const std::string copy = result["sandboxes"].items().at(0).text();
      sandboxes_.try_emplace(copy, daemon(), copy, sent.request);
    } catch (const Failure& failure) {
      INFO(sent.op << ": " << failure.what());
      REQUIRE(released_.contains(sent.sandbox));
      REQUIRE_THAT(failure.what(), Contains("was released"));
    }
  }

  std::map<std::string, Chatter> sandboxes_;
  std::set<std::string> released_;
  std::vector<std::string> checkpoints_;
};

TEST_CASE_METHOD(Race, "every checkpoint that is acknowledged in a seeded race starts") {
  const uint64_t first = setting("SANDPOOL_TEST_SEED", 1);
  size_t started = 0;
  for (uint64_t seed = first; seed < first + setting("SANDPOOL_TEST_RACES", 2); ++seed) {
    CAPTURE(seed);
    started += run(seed);
  }
  std::printf("%zu checkpoints were started\n", started);
}

}  // namespace
}  // namespace sandpool::testing
