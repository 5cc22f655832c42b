// What each scenario sends, and what it accepts as the right answer.
#include "bench/load/scenarios.h"

#include <algorithm>
#include <cstring>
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
constexpr size_t kExcerpt = 80;
constexpr std::string_view kFolder = "/var/tmp/sandpool-load";
/// Lets the daemon's own timeouts, which say more, come first.
constexpr Millis kSlack = std::chrono::seconds(1);
/// How often a connection that hears nothing looks at its deadline.
constexpr Millis kTick{500};

/// SplitMix64's finaliser. Different inputs give different outputs.
uint64_t mix(uint64_t word) {
  word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9;
  word = (word ^ (word >> 27)) * 0x94d049bb133111eb;
  return word ^ (word >> 31);
}

/// Any part of the endless bytes that belong to `key`, so that no file need be held whole.
std::string contents(uint64_t key, uint64_t offset, size_t size) {
  constexpr size_t kWord = sizeof(uint64_t);
  const size_t skip = offset % kWord;
  std::string data(skip + size + kWord, '\0');
  for (size_t at = 0; at < skip + size; at += kWord) {
    const uint64_t word = mix(key + (offset + at) / kWord);
    std::memcpy(&data[at], &word, kWord);
  }
  data.resize(skip + size);
  data.erase(0, skip);
  return data;
}

std::string token(uint64_t key) { return hex(contents(key, 0, sizeof key)); }

void expect(std::string_view what, std::string_view got, std::string_view wanted) {
  if (got == wanted) return;
  const size_t same = std::ranges::mismatch(got, wanted).in1 - got.begin();
  const size_t from = same - same % kExcerpt;
  throw Fault(kWrongAnswer,
              cat(what, from > 0 ? cat(" from byte ", from) : "", " was ", quote(got.substr(from, kExcerpt)),
                  " instead of ", quote(wanted.substr(from, kExcerpt))));
}

void expect(std::string_view what, uint64_t got, uint64_t wanted) {
  if (got != wanted) throw Fault(kWrongAnswer, cat(what, " was ", got, " instead of ", wanted));
}

void expect_exit(const Value& result, uint64_t code, std::string_view out, std::string_view err) {
  if (result["timed_out"].flag()) throw Fault("command_timeout", "a command was killed; raise --timeout");
  expect("a command's stderr", result["stderr"].text(), err);
  expect("a command's exit code", result["exit_code"].number(), code);
  expect("a command's stdout", result["stdout"].text(), out);
}

/// Accessors throw Failure for a field that is missing or has another type.
std::optional<Fault> fault_of(const auto& action) {
  try {
    action();
    return {};
  } catch (const Fault& fault) {
    return fault;
  } catch (const Failure& failure) {
    return Fault(kWrongAnswer, cat("a result is malformed: ", failure.what()));
  }
}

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
        return run();
      case Scenario::agent:
        return agent();
      case Scenario::bulk:
        return bulk();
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
  if (!is_sandbox_id(sandbox_)) throw Fault(kWrongAnswer, cat(quote(sandbox_), " is not a sandbox id"));
  const std::lock_guard lock(shared_.mutex);
  if (!shared_.sandboxes_seen.insert(sandbox_).second) throw Fault(kWrongAnswer, sandbox_ + " was handed out twice");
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
  upload(path);
  download(path);
}

void Caller::upload(const std::string& path) {
  const auto write = client_->submit("write_file", {{"sandbox", sandbox_}, {"path", path}, {"stream", true}});
  std::deque<Client::RequestId> sends;
  const auto settle_sends = [&](size_t left_open) {
    for (; sends.size() > left_open; sends.pop_front()) {
      await(sends.front());
      fault_of([&] { collect(sends.front()); });  // a send that fails makes the write fail, and that reply says why
    }
  };
  for (uint64_t at = 0; at < plan_.size && !client_->done(write); at += kChunk) {
    Map send{{"request", write}, {"eof", at + kChunk >= plan_.size}};
    send.emplace_back("data", Bytes{contents(key_, at, std::min(kChunk, plan_.size - at))});
    sends.push_back(client_->submit("send", std::move(send)));
    settle_sends(kSendsInFlight - 1);
  }
  settle_sends(0);
  expect("the size written", collect(write)["size"].number(), plan_.size);
}

void Caller::download(const std::string& path) {
  uint64_t received = 0;
  std::optional<uint64_t> first_bad;
  const auto compare = [&](std::string_view /*event*/, std::string_view data) {
    if (!first_bad && data != contents(key_, received, data.size())) first_bad = received;
    received += data.size();
  };
  const Value result = call_inside("read_file", {{"path", path}, {"stream", true}}, compare);
  if (first_bad) throw Fault(kWrongAnswer, cat("the file came back changed, in the chunk at byte ", *first_bad));
  expect("the number of bytes read", received, plan_.size);
  expect("the size read", result["size"].number(), plan_.size);
}

void Caller::release() {
  const std::string sandbox = std::exchange(sandbox_, {});
  if (sandbox.empty() || !connected()) return;
  allow(plan_.timeout);
  call("release", {{"sandbox", sandbox}});
}

Value Caller::call(std::string_view op, Map arguments, Client::OnOutput on_output) {
  return collect(client_->submit(op, std::move(arguments), std::move(on_output)));
}

Value Caller::call_inside(std::string_view op, Map arguments, Client::OnOutput on_output) {
  arguments.emplace_back("sandbox", sandbox_);
  return call(op, std::move(arguments), std::move(on_output));
}

Value Caller::exec(Array argv) {
  return call_inside("exec", {{"argv", std::move(argv)}, {"timeout_ms", plan_.timeout.count()}});
}

// The client's own timeout is for silence alone, which a trickle of output would put off for ever.
void Caller::await(Client::RequestId id) {
  const auto over = [&] { return client_->done(id) || shared_.abandon || Clock::now() >= deadline_; };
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
  if (client_->done(id)) return;
  client_.reset();
  if (shared_.abandon) throw Fault("abandoned", "the request was still open when the run was cut short");
  throw Fault("no_answer", "the daemon did not answer in time; see its log, or raise --timeout");
}

Value Caller::collect(Client::RequestId id) {
  await(id);
  try {
    return client_->wait(id);
  } catch (const Failure& failure) {
    throw Fault(code_name(failure.error().code), failure.what());
  }
}

void Caller::allow(Millis time) { deadline_ = Clock::now() + time + kSlack; }

}  // namespace sandpool::load
