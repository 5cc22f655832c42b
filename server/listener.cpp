#include "server/listener.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <thread>

#include "core/error.h"
#include "core/logs/log.h"
#include "core/paths.h"
#include "io/unix_socket.h"

namespace sandpool::server {
namespace {

constexpr int kClientsPerTurn = 64;
constexpr Millis kRest{200};
/// A killed daemon's ring holds its socket open until the kernel has finished with it.
constexpr Millis kLingering{1000};

void remove_stale_socket(const std::string& path) {
  struct stat status {};
  if (lstat(path.c_str(), &status) < 0) return;
  if (!S_ISSOCK(status.st_mode))
    throw Failure(Code::conflict, cat(path, " exists and is not a socket; choose another --socket"));
  try {
    for (const TimePoint deadline = Clock::now() + kLingering; Clock::now() < deadline;) {
      io::connect_to(path);
      std::this_thread::sleep_for(Millis(50));
    }
  } catch (const Failure& failure) {
    if (failure.error().errno_name != "ECONNREFUSED") throw;
    check(unlink(path.c_str()), "cannot remove the old socket", path);
    return;
  }
  throw Failure(Code::conflict, cat("a daemon already listens at ", path, "; stop it, or choose another --socket"));
}

}  // namespace

Listener::Listener(io::Loop& loop, Fd given, bool owns_given, std::string path, mode_t mode,
                   std::function<void(Fd)> on_client)
    : loop_(loop), path_(std::move(path)), on_client_(std::move(on_client)), socket_(std::move(given)), rest_(loop) {
  const bool owns_file = owns_given || !socket_;
  if (!socket_) {
    make_folders(parent_path(path_), mode == 0600 ? 0700 : 0755);
    remove_stale_socket(path_);
    socket_ = io::listen_at(path_, mode);
  }
  if (struct stat status{}; owns_file && lstat(path_.c_str(), &status) == 0) inode_ = status.st_ino;
  set_nonblocking(socket_.get());
  watch();
}

Listener::~Listener() {
  if (struct stat status{}; lstat(path_.c_str(), &status) == 0 && status.st_ino == inode_) unlink(path_.c_str());
}

void Listener::stop_accepting() {
  watch_.reset();
  rest_.cancel();
}

void Listener::watch() {
  Fd copy(fcntl(socket_.get(), F_DUPFD_CLOEXEC, 0));
  if (!copy) return rest_.after(kRest, [this] { watch(); });
  watch_.emplace(loop_, std::move(copy), [this] { accept_clients(); });
}

void Listener::accept_clients() {
  for (int i = 0; i < kClientsPerTurn; ++i) {
    Fd client(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (client) {
      on_client_(std::move(client));
    } else if (errno == EAGAIN) {
      return;
    } else if (errno != ECONNABORTED && errno != EINTR) {
      // Out of descriptors, most likely. The socket stays readable, so without a rest the loop would spin.
      log::warning("cannot accept a connection", {{"error", errno_text(errno)}});
      watch_.reset();
      return rest_.after(kRest, [this] { watch(); });
    }
  }
}

}  // namespace sandpool::server
