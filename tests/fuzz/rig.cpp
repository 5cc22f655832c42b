#include "tests/fuzz/rig.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "io/unix_socket.h"

namespace sandpool::fuzz {
namespace {

namespace wire = protocol::guest;

constexpr size_t kMostCallers = channel::Agent::kMaxTransfers + 16;
/// Enough to fill both slots and come round again. It keeps a run short, and the daemon's backlog with it.
constexpr size_t kMostInput = 3 * wire::kLaneSlot;
/// The input, the slots, a frame and this guest's own buffers, each with room to grow.
constexpr size_t kMostMemory = 64 * kMiB;
constexpr size_t kPeriod = 251;
constexpr int kQuietTurns = 4;
constexpr std::array kOps{"exec", "read_file", "write_file", "attach", "input", "stat"};

io::Loop& the_loop() {
  static auto* loop = new io::Loop;
  return *loop;
}

void turn() {
  bool turned = false;
  the_loop().post([&] { turned = true; });
  the_loop().run_until([&] { return turned; });
}

}  // namespace

std::string_view input_at(uint64_t offset, size_t size) {
  static const std::string pattern = [] {
    std::string bytes;
    while (bytes.size() < kPeriod) bytes += static_cast<char>(bytes.size());
    while (bytes.size() < wire::kLaneSlot + kPeriod) bytes += bytes;
    return bytes;
  }();
  return std::string_view(pattern).substr(offset % kPeriod, std::min(size, wire::kLaneSlot));
}

Rig::Rig(bool batching, bool with_lane) : input_left_(kMostInput) {
  if (with_lane) {
    lane_.reset(check(memfd_create("lane", MFD_CLOEXEC), "cannot make a lane"));
    check(ftruncate(lane_.get(), wire::kLaneSize), "cannot make a lane");
  }
  agent_.emplace(the_loop(),
                 channel::Agent::Events{[this] { return connect(); },
                                        [this](const std::string& why) {
                                          INSIST(!over() && !why.empty() && is_tame(why) && why.size() < 2 * kKiB);
                                          lost_ = why;
                                          if (close_when_lost_) close();
                                        }},
                 batching, with_lane ? Fd(dup(lane_.get())) : Fd());
}

Rig::~Rig() {
  close();
  for (const Caller& caller : callers_) INSIST(caller.ended || caller.abandoned);
  INSIST(!agent_->busy());
  agent_.reset();
  for (int i = 0; i < kQuietTurns; ++i) turn();
}

Fd Rig::connect() {
  INSIST(!over());
  auto ends = io::socket_pair();
  socket_ = std::move(ends.second);
  return std::move(ends.first);
}

void Rig::close() {
  closed_ = true;
  agent_->close({Code::sandbox_lost, "it was closed"});
}

Rig::Caller* Rig::open(std::string_view op, bool prompt) {
  if (callers_.size() == kMostCallers) return nullptr;
  Caller& caller = callers_.emplace_back(Caller{agent_->next_id(), std::string(op), prompt});
  const channel::Agent::Handler handler{
      [this, &caller](Result<protocol::Value> outcome) { take_outcome(caller, std::move(outcome)); },
      [this, &caller](std::string_view event, const std::string& data) { take_output(caller, event, data); },
      [this, &caller] {
        INSIST(!caller.ended && !caller.abandoned);
        feed(caller);
        react(caller, std::exchange(caller.reflex, {}));
      }};
  caller.ended = failure_of([&] { INSIST(agent_->call(op, {}, handler) == caller.id); }).has_value();
  INSIST(caller.ended == closed_);
  return &caller;
}

void Rig::take_outcome(Caller& caller, Result<protocol::Value> outcome) {
  INSIST(!std::exchange(caller.ended, true) && !caller.abandoned);
  if (outcome.ok()) {
    if (on_result) on_result(outcome.value());
  } else if (const Error& error = outcome.error(); !closed_) {
    for (const Code own :
         {Code::sandbox_lost, Code::shutting_down, Code::interrupted, Code::unavailable, Code::corrupt})
      INSIST(error.code != own);
    INSIST(is_tame(error.message) && is_tame(error.errno_name) && error.message.size() <= 8 * kKiB);
  }
  react(caller, std::exchange(caller.reflex, {}));
}

void Rig::take_output(Caller& caller, std::string_view event, const std::string& data) {
  INSIST(!caller.ended && !caller.abandoned && !over());
  INSIST(caller.op == "read_file" ? event == "data"
                                  : (caller.op == "exec" || caller.op == "attach") && event.starts_with("std"));
  if (data.size() > wire::kMaxChunk) {
    INSIST(lane_ && data.size() <= wire::kLaneSlot && ++slots_held_ <= wire::kSlotsEachWay);
  } else {
    INSIST(caller.window_used < wire::kOutputWindow);
    caller.window_used += data.size() + wire::kEventCost;
  }
  caller.unconsumed.push_back(data.size());
  if (on_output) on_output(caller, data);
  if (caller.prompt) consume(caller);
  react(caller, std::exchange(caller.reflex, {}));
}

void Rig::consume(Caller& caller) {
  if (caller.unconsumed.empty()) return;
  const size_t size = caller.unconsumed.front();
  caller.unconsumed.pop_front();
  size > wire::kMaxChunk ? --slots_held_ : caller.window_used -= size + wire::kEventCost;
  if (!caller.abandoned) agent_->consumed(caller.id, size);
}

void Rig::offer(Caller& caller, size_t bytes) {
  if (caller.wants_end) return;
  bytes = std::min(bytes, input_left_);
  input_left_ -= bytes;
  caller.offered += bytes;
  feed(caller);
}

void Rig::feed(Caller& caller) {
  if (caller.ended || caller.abandoned || caller.input_ended) return;
  while (caller.written < caller.offered) {
    const std::string_view data = input_at(caller.written, caller.offered - caller.written);
    const size_t taken = agent_->write(caller.id, data);
    INSIST(taken <= data.size());
    if (taken == 0) return;
    caller.written += taken;
  }
  if (caller.wants_end) caller.input_ended = agent_->end_input(caller.id);
}

void Rig::react(Caller& caller, Reflex reflex) {
  if (reflex == Reflex::cancel) agent_->cancel(caller.id);
  if (reflex == Reflex::call) open(caller.op);
  if (reflex == Reflex::close) close();
  if (reflex != Reflex::abandon) return;
  caller.abandoned = true;
  while (!caller.unconsumed.empty()) consume(caller);
  agent_->abandon(caller.id);
}

void Rig::act_as_caller(Input& in) {
  const size_t choice = in.below(10);
  if (choice == 0 || callers_.empty()) {
    const char* op = kOps.at(in.below(kOps.size()));
    open(op, !in.flag());
    return;
  }
  Caller& caller = callers_.at(in.below(callers_.size()));
  const auto reflex = [&] { return static_cast<Reflex>(in.below(static_cast<size_t>(Reflex::count))); };
  if (choice == 1) offer(caller, in.amount());
  if (choice == 2) caller.wants_end = true;
  if (choice == 2) feed(caller);
  if (choice == 3) consume(caller);
  if (choice == 4) react(caller, reflex());
  if (choice == 5) caller.reflex = reflex();
  if (choice == 6) agent_->reconnect();
  if (choice == 7) close_when_lost_ = false;
  if (choice == 8) wait(Millis(3));
  for (size_t i = 0; choice == 9 && i < channel::Agent::kMaxTransfers; ++i) open("write_file");
}

void Rig::say(const protocol::Map& frame) {
  std::string bytes;
  protocol::append_frame(bytes, frame);
  say_bytes(bytes);
}

void Rig::put_on_wire(std::string_view bytes) {
  link_.take_wire(unwritten_);
  unwritten_ += bytes;
}

void Rig::hang_up() { socket_.reset(); }

bool Rig::exchange() {
  static std::array<char, 256 * kKiB> buffer;
  const ssize_t got = deaf ? 0 : recv(socket_.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
  if (got > 0) {
    const auto received = link_.receive({buffer.data(), static_cast<size_t>(got)});
    if (received.greeted) unwritten_.clear();
    frames_.feed(received.bytes);
    while (auto frame = frames_.next()) {
      INSIST(frame->ok());
      if (on_heard) on_heard(std::move(frame->value()));
    }
  }
  link_.take_wire(unwritten_);
  const ssize_t sent = unwritten_.empty() ? 0 : send(socket_.get(), unwritten_.data(), unwritten_.size(), MSG_DONTWAIT);
  unwritten_.erase(0, std::max<ssize_t>(sent, 0));
  return got > 0 || sent > 0;
}

void Rig::settle() {
  for (int quiet = 0; quiet < kQuietTurns; quiet = exchange() ? 0 : quiet + 1) turn();
  INSIST(growth_.bytes() < kMostMemory);
}

void Rig::wait(Millis time) {
  if (waits_left_-- <= 0) return;
  settle();
  bool passed = false;
  io::Timer timer(the_loop());
  timer.after(time, [&] { passed = true; });
  the_loop().run_until([&] { return passed; });
  settle();
}

}  // namespace sandpool::fuzz
