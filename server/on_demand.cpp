#include "server/on_demand.h"

#include <fcntl.h>

#include <cstdio>
#include <thread>

#include "io/child.h"
#include "io/unix_socket.h"
#include "server/state_dir.h"

namespace sandpool::server {
namespace {

constexpr Millis kLongestStart = std::chrono::minutes(1);
/// For a daemon that is stopping, or that is not listening yet.
constexpr Millis kLongestOverlap = std::chrono::seconds(20);
constexpr Millis kBetweenLooks{10};
constexpr Millis kBetweenLooksAtFile{500};

bool is_listening(const std::string& socket) {
  try {
    io::connect_to(socket, kLongestStart);
    return true;
  } catch (const Failure&) {
    return false;
  }
}

/// Returns whether the condition came to hold in that time.
bool await(Millis patience, const std::function<bool()>& condition) {
  for (const TimePoint deadline = Clock::now() + patience; !condition(); std::this_thread::sleep_for(kBetweenLooks)) {
    if (Clock::now() > deadline) return false;
  }
  return true;
}

}  // namespace

void start_on_demand(const Config& config) {
  if (config.socket != default_socket()) {
    throw Failure(Code::unavailable, cat(default_config_file(), " names the socket ", config.socket,
                                         "; start sandpoold yourself, and set SANDPOOL_SOCKET to that"));
  }
  make_folders(config.state_dir, 0700);
  const std::string log_path = config.state_dir + "/daemon.log";
  // Clients that come together take turns, so all but the first find its daemon.
  const Fd turn = open_file(log_path, O_RDONLY | O_CREAT);
  if (!take_lock(turn, log_path, kLongestOverlap + kLongestStart))
    throw Failure(Code::timeout, cat("another client has been starting a daemon for too long; see ", log_path));
  await(kLongestOverlap, [&] { return is_listening(config.socket) || !StateDir::is_in_use(config.state_dir); });
  if (is_listening(config.socket)) return;

  const Fd log = open_file(log_path, O_WRONLY | O_APPEND | O_TRUNC);
  io::Child daemon(
      {.argv = {program_path("sandpoold"), "--restart-on-crash", "--exit-when-idle", "--log-level", "warning"},
       .env = io::inherited_environment(),
       .folder = "/",
       .fds = {-1, log.get(), log.get()},
       .death_signal = 0});
  await(kLongestStart, [&] { return is_listening(config.socket) || daemon.ended(); });
  daemon.let_go();
  if (!is_listening(config.socket))
    throw Failure(Code::unavailable, cat("no daemon could be started: ", trim(read_text(log_path))));
  std::fputs(cat("sandpool: started a daemon for you. It ends after ", format_duration(config.limits.idle_exit),
                 " with nothing to do, or at `sandpool shutdown`. Its log is ", printable(log_path), "\n")
                 .c_str(),
             stderr);
}

FileWatch::FileWatch(io::Loop& loop, std::string path, std::function<void()> on_change)
    : timer_(loop), path_(std::move(path)), on_change_(std::move(on_change)) {
  look_later();
}

std::filesystem::file_time_type FileWatch::written() const {
  std::error_code missing;
  return std::filesystem::last_write_time(path_, missing);
}

// A change counts only at the second look, as an editor may be halfway through saving at the first.
void FileWatch::look_later() {
  timer_.after(kBetweenLooksAtFile, [this] {
    const auto now = written();
    if (std::exchange(seen_, now) == now && std::exchange(reported_, now) != now) on_change_();
    look_later();
  });
}

}  // namespace sandpool::server
