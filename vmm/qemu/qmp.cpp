#include "vmm/qemu/qmp.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/ids.h"
#include "core/text.h"
#include "io/unix_socket.h"

namespace sandpool::vmm::qemu {
namespace {

constexpr size_t kLongestLine = 16 * kKiB;
/// QEMU is heard at one byte for each microsecond, after a second's worth. A line counts as this many more.
constexpr size_t kLineCost = 256;

using nlohmann::json;

std::string command_text(std::string_view command, const json& arguments) {
  return json{{"execute", command}, {"arguments", arguments.is_null() ? json::object() : arguments}}.dump();
}

}  // namespace

// The socket's end needs no handling: it means that QEMU has exited, which the machine learns for itself.
Qmp::Qmp(io::Loop& loop, Fd socket, Events events, Start start)
    : loop_(loop),
      events_(std::move(events)),
      socket_(socket.get()),
      stream_(loop, std::move(socket),
              {.on_data = [this](std::string_view bytes) { receive(bytes); }, .on_end = [] {}, .on_broken = [] {}}),
      rest_(loop) {
  if (start == Start::fresh) send("qmp_capabilities", {});
  if (start != Start::in_the_middle) return;
  // No JSON has the first byte, which makes QEMU drop any command that was cut short.
  awaited_mark_ = hex(random_bytes(8));
  stream_.output() += "\xff" + json{{"execute", "query-status"}, {"id", awaited_mark_}}.dump();
}

void Qmp::send(std::string_view command, const json& arguments) {
  unanswered_.emplace_back();
  stream_.output() += command_text(command, arguments);
}

io::Task<> Qmp::call(std::string_view command, const json& arguments) {
  send(command, arguments);
  return unanswered_.back().emplace(loop_).task();
}

void Qmp::pass_fd(std::string_view name, int fd) {
  io::send_with_fds(socket_, command_text("getfd", {{"fdname", name}}), {&fd, 1});
  unanswered_.emplace_back();
}

void Qmp::pass_file(int set, int fd) {
  io::send_with_fds(socket_, command_text("add-fd", {{"fdset-id", set}}), {&fd, 1});
  unanswered_.emplace_back();
}

std::string Qmp::path_of(int set) { return cat("/dev/fdset/", set); }

void Qmp::receive(std::string_view bytes) {
  for (const char letter : bytes) {
    if (letter == '\n') {
      handle(std::exchange(partial_line_, {}));
    } else if (partial_line_.size() < kLongestLine) {
      partial_line_ += letter;
    }
  }
  pace(bytes.size() + kLineCost * std::ranges::count(bytes, '\n'));
}

// A flood is not always hostile: each request that a full disk refuses is an event.
void Qmp::pace(size_t cost) {
  const TimePoint now = Clock::now();
  paid_until_ = std::max(paid_until_, now - std::chrono::seconds(1)) + std::chrono::microseconds(cost);
  if (paid_until_ <= now) return;
  stream_.pause_reading(true);
  rest_.after(std::chrono::ceil<Millis>(paid_until_ - now), [this] { stream_.pause_reading(false); });
}

void Qmp::handle(std::string_view line) {
  if (!awaited_mark_.empty()) {
    if (line.find(awaited_mark_) != std::string_view::npos) awaited_mark_.clear();
    return;
  }
  try {
    const json message = json::parse(line);
    std::optional<io::Promise<>> done;
    if ((message.contains("error") || message.contains("return")) && !unanswered_.empty()) {
      done = std::move(unanswered_.front());
      unanswered_.pop_front();
    }
    if (message.contains("error")) {
      const std::string text = printable(message.at("error").value("desc", ""));
      done ? done->set(Error{Code::io_error, text}) : events_.on_error(text);
    } else if (done) {
      done->set(kOk);
    }
    if (message.contains("event")) {
      events_.on_event(message.value("event", ""), message.value(json::json_pointer("/data/status"), ""));
    }
  } catch (const json::exception&) {
    events_.on_error(cat("unreadable control message ", quote(line)));
  }
}

}  // namespace sandpool::vmm::qemu
