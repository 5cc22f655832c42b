#include "client/cli/status_line.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <thread>

#include "core/paths.h"
#include "core/text.h"
#include "core/units.h"

namespace sandpool::cli {
namespace {

constexpr Millis kBetweenDrawings{500};
constexpr const char* kEraseLine = "\r\x1b[K";

bool may_draw = true;
std::atomic<uint64_t> bytes_moved = 0;

std::jthread& painter() {
  static std::jthread thread;
  return thread;
}

// A line that wrapped could not be erased.
void draw(const std::string& text) {
  winsize size{};
  const size_t columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1 ? size.ws_col : 80;
  std::fputs((kEraseLine + printable(text.substr(0, columns - 1)).substr(0, columns - 1)).c_str(), stderr);
}

void keep_drawing(const std::stop_token& stop, const std::string& title, const std::function<std::string()>& detail) {
  const TimePoint began = Clock::now();
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any rest;
  bool has_drawn = false;
  while (!rest.wait_for(lock, stop, kBetweenDrawings, [&] { return stop.stop_requested(); })) {
    const std::string more = detail ? detail() : bytes_moved >= 64 * kKiB ? format_size(bytes_moved) : "";
    const bool shown = !detail || !more.empty();
    if (shown || has_drawn) draw(shown ? cat(title, " (", elapsed(began).count() / 1000, "s) ", more) : "");
    has_drawn = shown;
  }
  if (has_drawn) draw("");
}

}  // namespace

StatusLine::StatusLine(std::string title, std::function<std::string()> detail) {
  end();
  bytes_moved = 0;
  // A job in the background would draw over the user's typing.
  if (may_draw && tcgetpgrp(STDERR_FILENO) == getpgrp() && environment("TERM") != "dumb")
    painter() = std::jthread(keep_drawing, std::move(title), std::move(detail));
}

void StatusLine::never_show() { may_draw = false; }
void StatusLine::add_bytes(size_t bytes) { bytes_moved += bytes; }
void StatusLine::end() { painter() = {}; }

}  // namespace sandpool::cli
