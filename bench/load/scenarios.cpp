// What each scenario sends, and what it accepts as the right answer.
#include "bench/load/scenarios.h"

#include <algorithm>
#include <deque>

#include "core/ids.h"
#include "core/text.h"

namespace sandpool::load {
namespace {

using protocol::Array;
using protocol::Bytes;
using protocol::Map;
using protocol::Value;

constexpr size_t kChunk = 256 * kKiB;
constexpr size_t kSendsInFlight = 4;
constexpr size_t kAgentFile = 4 * kKiB;
constexpr std::string_view kFolder = "/var/tmp/sandpool-load";
/// Lets the daemon's own timeouts, which say more, come first.
constexpr Millis kSlack = std::chrono::seconds(1);
/// How often a connection that hears nothing looks at its deadline.
constexpr Millis kTick{500};

}  // namespace

Caller::Caller(Shared& shared) : shared_(shared), plan_(shared.plan), client_(std::make_unique<Client>(plan_.socket)) {
  client_->set_timeout(kTick);
}

Answer Caller::perform(uint64_t ticket) {
  key_ = mix(mix(plan_.seed) + ticket);
  warm_ = false;
  allow(plan_.scenario == Scenario::ping ? plan_.timeout : plan_.wait + plan_.timeout);
  std::optional<Fault> fault = fault_of([&] {
    switch (plan_.scenario) {
      case Scenario::ping:
        return ping();
      case Scenario::acquire:
        return acquire();
      case Scenario::run:
      case Scenario::sustained:
        return run();
      case Scenario::agent:
        return agent();
      case Scenario::bulk:
        return bulk();
      case Scenario::chaos:
        return;  // it has jobs of its own
    }
  });
  const TimePoint answered = Clock::now();
  const std::optional<Fault> release_fault = fault_of([&] { release(); });
  return {answered, warm_, fault ? fault : release_fault};
}

Value Caller::ask(std::string_view op, TimePoint deadline) {
  deadline_ = deadline;
  return call(op, {});
}

void Caller::ping() { expect("ping's protocol", call("ping", {})["protocol"].number(), protocol::kProtocolVersion); }

void Caller::acquire() {
  const Value lease = call("acquire", {{"template", plan_.template_name}, {"wait_ms", plan_.wait.count()}});
  sandbox_ = lease["sandbox"].text();
  warm_ = lease["warm"].flag();
  expect_new(sandbox_);
}

void Caller::expect_new(const std::string& sandbox) {
  if (!is_sandbox_id(sandbox)) throw Fault(kWrongAnswer, cat(quote(sandbox), " is not a sandbox id"));
  const std::lock_guard lock(shared_.mutex);
  if (!shared_.sandboxes_seen.insert(sandbox).second) throw Fault(kWrongAnswer, sandbox + " was handed out twice");
}

void Caller::run() {
  const Value result = call("run", {{"template", plan_.template_name},
                                    {"wait_ms", plan_.wait.count()},
                                    {"timeout_ms", plan_.timeout.count()},
                                    {"argv", Array{"echo", token(key_)}}});
  warm_ = result["warm"].flag();
  expect_exit(result, 0, token(key_) + "\n", "");
}

// Writes a source, builds from it, looks at the result, sees a command fail, and tidies up.
void Caller::agent() {
  acquire();
  const std::string name = token(key_);
  const std::string source = cat(kFolder, "/", name, ".in");
  const std::string product = cat(kFolder, "/", name, ".out");
  const std::string text = hex(contents(key_, 0, kAgentFile / 2));

  expect("the size written", call_inside("write_file", {{"path", source}, {"data", Bytes{text}}})["size"].number(),
         text.size());
  expect_exit(exec({"cat", source}), 0, text, "");
  expect_exit(exec({"sh", "-c", R"(cat "$0" "$0" > "$1")", source, product}), 0, "", "");
  expect("the file read", call_inside("read_file", {{"path", product}})["data"].text(), text + text);

  // The folder is the same for every request, so a sandbox that was used before shows here.
  const Value listing = call_inside("list_dir", {{"path", kFolder}});
  std::vector<std::string> names;
  for (const Value& entry : listing["entries"].items()) names.push_back(entry["name"].text());
  expect("the listing", join(names, " "), cat(name, ".in ", name, ".out"));

  expect_exit(exec({"sh", "-c", R"(echo "$0" >&2; exit 3)", name}), 3, "", name + "\n");
  call_inside("remove", {{"path", product}});
}

void Caller::bulk() {
  acquire();
  const std::string path = cat(kFolder, "/", token(key_));
  upload(path, plan_.size);
  download(path, plan_.size);
}

void Caller::upload(const std::string& path, uint64_t size) {
  const auto write = submit("write_file", {{"sandbox", sandbox_}, {"path", path}, {"stream", true}});
  std::deque<Client::RequestId> sends;
  const auto settle_sends = [&](size_t left_open) {
    for (; sends.size() > left_open; sends.pop_front()) {
      await([&] { return client_->done(sends.front()); });
      fault_of([&] { collect(sends.front()); });  // a send that fails makes the write fail, and that reply says why
    }
  };
  for (uint64_t at = 0; at < size && !client_->done(write); at += kChunk) {
    Map send{{"request", write}, {"eof", at + kChunk >= size}};
    send.emplace_back("data", Bytes{contents(key_, at, std::min(kChunk, size - at))});
    sends.push_back(client_->submit("send", std::move(send)));
    settle_sends(kSendsInFlight - 1);
  }
  settle_sends(0);
  expect("the size written", collect(write)["size"].number(), size);
}

void Caller::download(const std::string& path, uint64_t size) {
  uint64_t received = 0;
  std::optional<uint64_t> first_bad;
  const auto compare = [&](std::string_view /*event*/, std::string_view data) {
    if (!first_bad && data != contents(key_, received, data.size())) first_bad = received;
    received += data.size();
  };
  const Value result = call_inside("read_file", {{"path", path}, {"stream", true}}, compare);
  if (first_bad) throw Fault(kWrongAnswer, cat("the file came back changed, in the chunk at byte ", *first_bad));
  expect("the number of bytes read", received, size);
  expect("the size read", result["size"].number(), size);
}

void Caller::release() {
  const std::string sandbox = std::exchange(sandbox_, {});
  if (sandbox.empty() || !connected()) return;
  allow(plan_.timeout);
  call("release", {{"sandbox", sandbox}});
}

Client::RequestId Caller::submit(std::string_view op, Map arguments, Client::OnOutput on_output) {
  last_op_ = op;
  return client_->submit(op, std::move(arguments), std::move(on_output));
}

Value Caller::call(std::string_view op, Map arguments, Client::OnOutput on_output) {
  return collect(submit(op, std::move(arguments), std::move(on_output)));
}

Value Caller::call_inside(std::string_view op, Map arguments, Client::OnOutput on_output) {
  arguments.emplace_back("sandbox", sandbox_);
  return call(op, std::move(arguments), std::move(on_output));
}

Value Caller::exec(Array argv) {
  return call_inside("exec", {{"argv", std::move(argv)}, {"timeout_ms", plan_.timeout.count()}});
}

// The client's own timeout is for silence alone, which a trickle of output would put off for ever.
void Caller::await(const std::function<bool()>& condition) {
  const auto over = [&] { return condition() || shared_.abandon || Clock::now() >= deadline_; };
  while (!over()) {
    try {
      client_->wait_until(over);
    } catch (const Failure& failure) {
      if (failure.error().code == Code::timeout) continue;
      client_.reset();
      hung_up_on_ = true;
      throw Fault(code_name(failure.error().code), failure.what());
    }
  }
  if (condition()) return;
  client_.reset();
  if (shared_.abandon) throw Fault("abandoned", "the request was still open when the run was cut short");
  throw Fault("no_answer", cat("the daemon did not answer ", last_op_, " in time; see its log, or raise --timeout"));
}

Value Caller::collect(Client::RequestId id) {
  await([&] { return client_->done(id); });
  try {
    Value result = client_->wait(id);
    if (on_reply_) on_reply_("ok", "");
    return result;
  } catch (const Failure& failure) {
    if (on_reply_) on_reply_(code_name(failure.error().code), failure.what());
    throw Fault(code_name(failure.error().code), failure.what(), true);
  }
}

void Caller::allow(Millis time) { deadline_ = Clock::now() + time + kSlack; }

}  // namespace sandpool::load
