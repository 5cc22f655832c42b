#include "supervisor/program/service.h"

#include <poll.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <set>

#include "core/text.h"
#include "protocol/replies.h"
#include "supervisor/program/children.h"

namespace sandpool::supervisor {
namespace {

using protocol::from_map;
using protocol::to_map;

constexpr Millis kTick{1000};
constexpr Millis kLongestHello{5000};

bool is_state_folder(const Fd& given) {
  struct stat ours {};
  struct stat theirs {};
  return fstat(kStateFolderFd, &ours) == 0 && fstat(given.get(), &theirs) == 0 && ours.st_dev == theirs.st_dev &&
         ours.st_ino == theirs.st_ino;
}

void require_fit(const Wire& caller, Wire::Message hello) {
  ucred peer{};
  socklen_t size = sizeof peer;
  check(getsockopt(caller.fd(), SOL_SOCKET, SO_PEERCRED, &peer, &size), "cannot identify the daemon");
  if (peer.uid != geteuid() || hello.files.size() != 1 || !is_state_folder(hello.files[0]))
    throw Failure(Code::permission_denied, "its supervisor belongs to another user");
  const auto greeting = from_map<Hello>(std::move(hello.fields), protocol::Unknown::ignore);
  if (greeting.version != kVersion) {
    throw Failure(Code::unsupported, cat("its supervisor, process ", getpid(), ", speaks version ", kVersion,
                                         " and not ", greeting.version, ", so it needs the release that started it"));
  }
  if (greeting.pid != static_cast<uint64_t>(peer.pid))
    throw Failure(Code::unsupported, "its supervisor runs in another PID namespace");
}

class Service {
 public:
  explicit Service(const Fd& cgroups) : cgroups_file_(cgroups) {}

  void run() {
    sigset_t stop;
    sigemptyset(&stop);
    sigaddset(&stop, SIGTERM);
    const Fd signals(check(signalfd(-1, &stop, SFD_CLOEXEC), "cannot watch for signals"));
    for (TimePoint next_tick; daemon_.is_open() || awaits_daemon();) {
      if (Clock::now() >= next_tick) {
        children_.end_strays();
        next_tick = Clock::now() + kTick;
      }
      std::array<pollfd, 3> watched{{{daemon_.fd(), POLLIN, 0}, {kListenerFd, POLLIN, 0}, {signals.get(), POLLIN, 0}}};
      poll(watched.data(), watched.size(), static_cast<int>(kTick.count()));
      if (watched[0].revents != 0) {
        answer_request();
      } else if (watched[2].revents != 0) {
        if (!daemon_.is_open()) return;
        // The daemon may be saving its sandboxes. Left pending, the signal would end them at its next upgrade.
        signalfd_siginfo ignored{};
        std::ignore = read(signals.get(), &ignored, sizeof ignored);
      } else if (watched[1].revents != 0) {
        meet(Wire(Fd(accept4(kListenerFd, nullptr, nullptr, SOCK_CLOEXEC))));
      }
    }
  }

 private:
  // With its socket gone, as when the state folder has been deleted, no daemon could find it.
  bool awaits_daemon() const {
    return Clock::now() < deadline_ && faccessat(kStateFolderFd, kSocketName.data(), F_OK, 0) == 0;
  }

  // Only the holder of the state folder's lock comes here, so any earlier daemon has gone.
  void meet(Wire caller) {
    caller.set_time_limit(kLongestHello);
    const bool is_fit = reply(caller, [&] {
      require_fit(caller, caller.receive());
      if (daemon_.is_open()) on_daemon_gone();
      const auto janitor = static_cast<uint64_t>(getppid() == janitor_ ? janitor_ : 0);
      return Answer{to_map(Welcome{static_cast<uint64_t>(getpid()), janitor, children_.pids()})};
    });
    if (!is_fit) return;
    caller.set_time_limit(Millis(0));
    daemon_ = std::move(caller);
  }

  void answer_request() {
    reply(daemon_, [this] { return carry_out(daemon_.receive()); });
    if (!daemon_.is_open()) on_daemon_gone();
  }

  // A daemon that ends before it has said `configure` does not put the deadline off.
  void on_daemon_gone() {
    daemon_ = {};
    children_.end_unwanted();
    if (patience_) deadline_ = Clock::now() + *std::exchange(patience_, std::nullopt);
    if (children_.empty()) deadline_ = Clock::now();
  }

  struct Answer {
    protocol::Map fields;
    std::vector<int> files;
    Fd opened;
  };

  /// Returns whether `work` has succeeded and its answer has left.
  static bool reply(Wire& to, const std::function<Answer()>& work) {
    try {
      try {
        Answer answer = work();
        to.send(protocol::result_frame(0, std::move(answer.fields)), answer.files);
        return true;
      } catch (const std::exception& exception) {
        to.send(protocol::error_frame(0, to_error(exception)));
      }
    } catch (const Failure&) {
      // The daemon has gone.
    }
    return false;
  }

  Answer carry_out(Wire::Message request) {
    const std::string op = protocol::take(request.fields, "op").text();
    const auto pid = [&] { return static_cast<pid_t>(from_map<Process>(std::move(request.fields)).pid); };
    Answer answer;
    if (op == "start") {
      const pid_t started = children_.start(from_map<Start>(std::move(request.fields)), request.files);
      answer.fields = to_map(Process{static_cast<uint64_t>(started)});
    } else if (op == "claim") {
      children_.claim(pid());
    } else if (op == "keep") {
      children_.keep(from_map<Holding>(std::move(request.fields)), std::move(request.files));
    } else if (op == "end") {
      answer.fields = to_map(children_.end(pid()));
    } else if (op == "describe") {
      auto [holding, files] = children_.describe(pid());
      answer = {to_map(std::move(holding)), std::move(files)};
    } else if (op == "open_memory") {
      answer.opened = children_.open_memory(pid());
      answer.files = {answer.opened.get()};
    } else if (op == "configure") {
      configure(from_map<Settings>(std::move(request.fields)), std::move(request.files));
    } else {
      throw Failure(Code::unsupported, cat("the supervisor has no op ", quote(op)));
    }
    return answer;
  }

  void configure(const Settings& settings, std::vector<Fd> files) {
    patience_ = settings.patience;
    for (const std::string& start : settings.cgroups) {
      if (cgroups_.insert(start).second) write_all(cgroups_file_.get(), start + "\n", "the list of cgroups");
    }
    if (!files.empty()) held_.insert(held_table_.add({"held"}, std::move(files)).at("held"));
  }

  const Fd& cgroups_file_;
  const pid_t janitor_ = getppid();
  std::set<std::string> cgroups_;
  FileTable held_table_;
  std::set<std::shared_ptr<Fd>> held_;
  Wire daemon_;
  Children children_;
  std::optional<Millis> patience_;
  TimePoint deadline_ = Clock::now() + kLongestHello;
};

}  // namespace

void serve(const Fd& cgroups) { Service(cgroups).run(); }

}  // namespace sandpool::supervisor
