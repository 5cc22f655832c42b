#include "bench/load/chaos/resident.h"

#include <thread>

#include "core/text.h"

namespace sandpool::load::chaos {
namespace {

using protocol::Array;
using protocol::Map;
using protocol::Value;

constexpr const char* kOnDisk = "/var/tmp/mark";
constexpr const char* kInMemory = "/dev/shm/mark";
/// It prints both marks, and then any line that a command has added twice.
constexpr const char* kShow = R"sh(echo "$(cat $0)"; echo "$(cat $1)"; sort /dev/shm/ran | uniq -d)sh";

/// The daemon has gone in the middle of a request.
struct Crash : std::exception {};

void expect_among(const std::string& what, std::string_view value, const std::set<std::string>& right) {
  if (!right.contains(std::string(value)))
    throw Fault(kWrongAnswer, cat(what, " is ", quote(value), ", and not ", join(right, " or ")));
}

}  // namespace

Resident::Resident(RunState& state, uint64_t number)
    : state_(state), labels_{{"resident", cat(number)}}, dice_(mix(mix(state.plan.seed) + number)) {}

void Resident::live() {
  for (bool is_last = false; !is_last && !state_.abandon;) {
    try {
      is_last = state_.calm;
      if (!client_) connect();
      if (!is_last) step();
      for (; is_last && !boxes_.empty(); release(std::string(boxes_.begin()->first))) check(boxes_.begin()->second);
    } catch (const Crash&) {
      if (!last_op_.empty()) state_.count("crash_in_" + last_op_, "");
      client_.reset();
      std::this_thread::sleep_for(Millis(5));
    } catch (const Fault& fault) {
      return state_.count(fault.code, fault.what());
    }
  }
}

// Nothing but the daemon's death goes wrong in this run, so any error is a wrong answer.
Value Resident::call(std::string_view op, Map arguments) {
  const Client::RequestId id = client_.value().submit(last_op_ = op, std::move(arguments));
  try {
    client_.value().wait_until([&] { return client_.value().done(id); });
  } catch (const Failure& failure) {
    if (failure.error().code == Code::unavailable) throw Crash();
    throw Fault("no_answer", cat(op, ": ", failure.what()));
  }
  try {
    Value result = client_.value().wait(id);
    state_.count("ok", "");
    return result;
  } catch (const Failure& failure) {
    const bool was_released = std::string_view(failure.what()).find(" was released") != std::string_view::npos;
    if (op == "release" && was_released) return {};
    throw Fault(kWrongAnswer, cat(op, ": ", failure.what()));
  }
}

Value Resident::call_in(const Box& box, std::string_view op, Map arguments) {
  arguments.emplace_back("sandbox", box.id);
  return call(op, std::move(arguments));
}

void Resident::connect() {
  last_op_.clear();
  try {
    client_.emplace(state_.plan.socket).set_timeout(state_.plan.wait + state_.plan.timeout);
  } catch (const Failure&) {
    throw Crash();
  }
  for (const auto& [id, box] : std::map(boxes_)) box.is_going ? release(id) : void(call_in(box, "reclaim"));
  clear_strays();
}

// These are from requests whose answers were lost.
void Resident::clear_strays() {
  const Value listed = call("list", {{"labels", labels_}});
  for (const Value& one : listed["sandboxes"].items()) {
    const auto box = boxes_.find(one["sandbox"].text());
    if (box == boxes_.end()) {
      call("release", {{"sandbox", one["sandbox"]}});
    } else {
      const Value& label = one["labels"]["mark"];
      expect_among("the label of " + box->first, label.is_nil() ? "" : label.text(), box->second.label);
    }
  }
  const Value stored = call("list_checkpoints", {{"labels", labels_}});
  for (const Value& one : stored["checkpoints"].items()) {
    if (!checkpoint_ || one["checkpoint"].text() != checkpoint_->first)
      call("delete_checkpoint", {{"checkpoint", one["checkpoint"]}});
  }
}

Resident::Box& Resident::add(const std::string& id, Box like) {
  const std::lock_guard lock(state_.mutex);
  if (!state_.sandboxes_seen.insert(id).second) throw Fault(kWrongAnswer, id + " was handed out twice");
  like.id = id;
  return boxes_[id] = std::move(like);
}

// A new sandbox must have no marks, which another tenant would have left.
void Resident::check(const Box& box) {
  if (box.is_going) return;
  const std::string shown =
      call_in(box, "exec", {{"argv", Array{"sh", "-c", kShow, kOnDisk, kInMemory}}})["stdout"].text();
  const auto lines = split(shown, '\n');
  if (lines.size() != 3) throw Fault(kWrongAnswer, cat("a command ran twice in ", box.id, ": ", quote(shown)));
  expect_among("the file on the disk of " + box.id, lines[0], box.on_disk);
  expect_among("the file in the memory of " + box.id, lines[1], box.in_memory);
}

void Resident::write(Box& box) {
  const std::string value = new_value();
  const auto set = [&](Values& known, std::string_view op, Map arguments) {
    known.insert(value);
    call_in(box, op, std::move(arguments));
    known = {value};
  };
  set(box.on_disk, "write_file", {{"path", kOnDisk}, {"data", value}});
  set(box.label, "set_labels", {{"labels", Map{{"mark", value}}}});
  set(box.in_memory, "write_file", {{"path", kInMemory}, {"data", value}});
  call_in(box, "exec", {{"argv", Array{"sh", "-c", "echo $0 >>/dev/shm/ran", value}}});
}

void Resident::go_back(Box& box) {
  if (!checkpoint_) {
    checkpoint_.emplace(call_in(box, "checkpoint", {{"labels", labels_}})["checkpoint"].text(), box);
    return;
  }
  const auto [checkpoint, then] = *checkpoint_;
  box.on_disk.insert(then.on_disk.begin(), then.on_disk.end());
  box.in_memory.insert(then.in_memory.begin(), then.in_memory.end());
  call_in(box, "restore", {{"checkpoint", checkpoint}});
  std::tie(box.on_disk, box.in_memory) = std::tie(then.on_disk, then.in_memory);
  checkpoint_.reset();
  call("delete_checkpoint", {{"checkpoint", checkpoint}});
}

void Resident::release(const std::string& id) {
  boxes_.at(id).is_going = true;
  call("release", {{"sandbox", id}});
  boxes_.erase(id);
}

void Resident::step() {
  const uint64_t choice = roll(20);
  const bool has_room = boxes_.size() < kMostSandboxes;
  if (boxes_.empty() || (choice < 2 && has_room))
    return check(add(call("acquire", {{"labels", labels_}, {"detached", roll(2) == 0}})["sandbox"].text(), {}));
  Box& box = std::next(boxes_.begin(), static_cast<ptrdiff_t>(roll(boxes_.size())))->second;
  check(box);
  if (choice == 2 && has_room) {
    check(add(call_in(box, "fork")["sandboxes"].items().at(0).text(), box));
  } else if (choice == 3 || choice == 4) {
    go_back(box);
  } else if (choice == 5) {
    call_in(box, "pause");
  } else if (choice == 6 && boxes_.size() > 1) {
    release(std::string(box.id));
  } else if (const std::string word = new_value(); choice == 7) {
    expect_exit(call("run", {{"argv", Array{"echo", word}}}), 0, word + "\n", "");
  } else {
    write(box);
  }
}

}  // namespace sandpool::load::chaos
