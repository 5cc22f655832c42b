#include "bench/load/chaos/jobs.h"

#include <algorithm>
#include <thread>

#include "core/text.h"

namespace sandpool::load::chaos {
namespace {

using protocol::Array;
using protocol::Bytes;
using protocol::Map;
using protocol::Value;

constexpr size_t kLongestMessage = 400;
constexpr uint64_t kSmallFile = 64 * kKiB;
/// Enough for both of the lane's slots.
constexpr uint64_t kLargeFile = 9 * kMiB;
constexpr std::string_view kFile = "/var/tmp/chaos";
/// One on the guest's disk, and one in its memory alone.
constexpr std::array<std::string_view, 2> kMarks{"/var/tmp/mark", "/dev/shm/mark"};
/// Long enough for a paused sandbox to move to disk.
constexpr Millis kLongPause{2500};

}  // namespace

void RunState::count(std::string_view outcome, std::string_view message) {
  const std::lock_guard lock(mutex);
  auto& requests = findings.requests;
  auto known = std::ranges::find(requests, outcome, &ErrorCount::code);
  if (known == requests.end())
    known = requests.insert(known, {std::string(outcome), 0, printable(message.substr(0, kLongestMessage))});
  ++known->count;
  if (is_fatal(outcome)) calm = true;  // so that the end of the log shows the cause
}

void RunState::rest_until(TimePoint time) const {
  while (!calm && Clock::now() < time) std::this_thread::sleep_until(std::min(time, Clock::now() + Millis(50)));
}

Workload::Workload(RunState& state) : Caller(state), state_(state) {
  on_reply_ = [this](std::string_view outcome, std::string_view message) {
    state_.count(outcome, message.empty() ? "" : cat(last_op_, ": ", message));
    allow(plan_.wait + plan_.timeout);
  };
}

std::optional<Fault> Workload::attempt(std::string_view name, const std::function<void()>& action) {
  allow(plan_.wait + plan_.timeout);
  std::optional<Fault> fault = fault_of(action);
  if (fault && !fault->replied)
    state_.count(fault->code, cat(name, sandbox_.empty() ? "" : " in ", sandbox_, ": ", fault->what()));
  return fault;
}

uint64_t Workload::roll(uint64_t sides) { return mix(++dice_) % sides; }

Value Workload::request(std::string_view op, Map arguments) {
  if (!connected()) throw Fault("unavailable", "the connection is closed");
  allow(plan_.wait + plan_.timeout);
  return call(op, std::move(arguments));
}

std::optional<Fault> Workload::work(Job job, uint64_t key) {
  key_ = key;
  dice_ = mix(key);
  const std::string_view name = kJobNames.at(static_cast<size_t>(job));
  std::optional<Fault> fault = attempt(name, [&] {
    switch (job) {
      case Job::run:
        return run();
      case Job::agent:
        return agent();
      case Job::files:
        return round_trip();
      case Job::disk:
        return write_through();
      case Job::checkpoint:
        return go_back();
      case Job::fork:
        return branch();
      case Job::pause:
        return suspend();
      case Job::detached:
        return take_over();
    }
  });
  if (job == Job::agent && !sandbox_.empty()) chores_.emplace_back("release", Map{{"sandbox", sandbox_}});
  sandbox_.clear();
  for (auto& chore : std::exchange(chores_, {})) {
    if (!connected()) break;
    const std::optional<Fault> failed = attempt(name, [&] { call(chore.first, chore.second); });
    if (failed && failed->code != "not_found") chores_.push_back(std::move(chore));
    if (!fault) fault = failed;
  }
  return fault;
}

void Workload::take() { adopt(call("acquire", {{"wait_ms", plan_.wait.count()}})["sandbox"].text()); }

void Workload::adopt(const std::string& sandbox) {
  chores_.emplace_back("release", Map{{"sandbox", sandbox_ = sandbox}});
  expect_new(sandbox);
}

void Workload::mark(uint64_t version) {
  for (const std::string_view path : kMarks)
    call_inside("write_file", {{"path", path}, {"data", token(key_ + version)}});
}

void Workload::expect_mark(uint64_t version) {
  expect_exit(exec({"cat", kMarks[0], kMarks[1]}), 0, token(key_ + version) + token(key_ + version), "");
}

void Workload::round_trip() {
  take();
  for (const uint64_t size : {1 + roll(kSmallFile), 1 + roll(kLargeFile)}) {
    upload(std::string(kFile), size);
    download(std::string(kFile), size);
  }
  const std::string input = contents(key_, 0, roll(kMiB));
  expect_exit(call_inside("exec", {{"argv", Array{"cat"}}, {"stdin", Bytes{input}}}), 0, input, "");
}

// Each file takes new space on the host, and is read back from there and not from the guest's cache.
void Workload::write_through() {
  take();
  for (int file = 0; file < 6; ++file) {
    const std::string data = contents(key_ + file, 0, 1 + roll(kMiB));
    const Array command{"sh", "-c", "cat >$0 && sync && dd if=$0 iflag=nocache count=0 status=none && cat $0",
                        cat(kFile, file)};
    expect_exit(call_inside("exec", {{"argv", command}, {"stdin", Bytes{data}}}), 0, data, "");
  }
}

void Workload::go_back() {
  take();
  const uint64_t size = 1 + roll(kMiB);
  upload(std::string(kFile), size);
  mark(1);
  const std::string checkpoint = call_inside("checkpoint", {})["checkpoint"].text();
  chores_.emplace_back("delete_checkpoint", Map{{"checkpoint", checkpoint}});
  mark(2);
  expect_mark(2);
  const Map from{{"checkpoint", checkpoint}, {"wait_ms", plan_.wait.count()}};
  if (roll(2) == 0) {
    expect("the restored sandbox", call_inside("restore", from)["sandbox"].text(), sandbox_);
  } else {
    adopt(call("acquire", from)["sandbox"].text());
  }
  expect_mark(1);
  download(std::string(kFile), size);
}

void Workload::branch() {
  take();
  mark(1);
  const std::string original = sandbox_;
  const uint64_t count = 1 + roll(2);
  const Value forked = call_inside("fork", {{"count", count}, {"wait_ms", plan_.wait.count()}});
  expect("the number of copies", forked["sandboxes"].items().size(), count);
  for (const Value& copy : forked["sandboxes"].items()) adopt(copy.text());
  for (const Value& copy : forked["sandboxes"].items()) {
    sandbox_ = copy.text();
    expect_mark(1);
    mark(2);
  }
  sandbox_ = original;
  expect_mark(1);
}

void Workload::suspend() {
  take();
  mark(1);
  call_inside("pause", {});
  if (roll(2) == 0) state_.rest_until(Clock::now() + kLongPause);
  allow(plan_.wait + plan_.timeout);
  if (roll(2) == 0) call_inside("resume", {{"wait_ms", plan_.wait.count()}});  // or else the command does it
  expect_mark(1);
}

void Workload::take_over() {
  {
    std::optional<Workload> first;
    try {
      first.emplace(state_);
    } catch (const Failure& failure) {
      throw Fault(code_name(failure.error().code), failure.what());
    }
    sandbox_ = first->request("acquire", {{"wait_ms", plan_.wait.count()}, {"detached", true}})["sandbox"].text();
  }
  adopt(sandbox_);
  allow(plan_.wait + plan_.timeout);
  mark(1);
  if (roll(2) == 0) call_inside("pause", {});  // which also saves it
  expect_mark(1);
}

bool Workload::get_halfway(FaultKind kind, uint64_t key, uint64_t most_machines) {
  key_ = key;
  dice_ = mix(key);
  return !attempt(kFaultNames.at(static_cast<size_t>(kind)), [&] {
    if (kind == FaultKind::drop_queued) return join_queue(most_machines);
    take();
    if (kind == FaultKind::drop_mid_upload) return start_upload();
    if (kind == FaultKind::drop_mid_stream) return start_stream();
    submit("fork", {{"sandbox", sandbox_}});
    call("ping", {});
    state_.rest_until(Clock::now() + Millis(roll(1000)));
  });
}

void Workload::start_upload() {
  const auto write = submit("write_file", {{"sandbox", sandbox_}, {"path", kFile}, {"stream", true}});
  const Map piece{{"request", write}, {"data", Bytes{contents(key_, 0, 256 * kKiB)}}};
  const auto first = submit("send", piece);
  for (uint64_t more = roll(16); more > 0; --more) submit("send", piece);
  collect(first);
}

void Workload::start_stream() {
  const auto received = std::make_shared<uint64_t>(0);
  const auto command =
      submit("exec", {{"sandbox", sandbox_}, {"argv", Array{"yes"}}, {"stream", true}},
             [received](std::string_view /*event*/, std::string_view data) { *received += data.size(); });
  await([&, enough = roll(kMiB)] { return *received > enough || client_->done(command); });
  if (client_->done(command))
    throw Fault(kWrongAnswer, cat("an endless command ended with code ", collect(command)["exit_code"].number()));
  state_.rest_until(Clock::now() + Millis(roll(500)));  // while unread output piles up
}

// The last of these cannot be served while this connection holds the others.
void Workload::join_queue(uint64_t most_machines) {
  for (uint64_t i = 0; i <= most_machines; ++i) submit("acquire", {{"wait_ms", plan_.wait.count()}});
  call("ping", {});
  state_.rest_until(Clock::now() + Millis(roll(200)));
}

}  // namespace sandpool::load::chaos
