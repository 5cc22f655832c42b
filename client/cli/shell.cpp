// `sandpool shell`: this terminal, joined to one in a sandbox.
#include <sys/ioctl.h>
#include <sys/timerfd.h>
#include <termios.h>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/signals.h"
#include "core/text.h"

namespace sandpool::cli {
namespace {

using protocol::Map;

/// Passes every key on, for as long as it lives.
class RawKeys {
 public:
  RawKeys() : active_(tcgetattr(STDIN_FILENO, &usual_) == 0) {
    termios raw = usual_;
    cfmakeraw(&raw);
    if (active_) tcsetattr(STDIN_FILENO, TCSADRAIN, &raw);
  }
  RawKeys(const RawKeys&) = delete;
  RawKeys& operator=(const RawKeys&) = delete;
  ~RawKeys() {
    if (active_) tcsetattr(STDIN_FILENO, TCSADRAIN, &usual_);
  }

  /// Adds what is to be sent to `out`. Returns false for `~.` at the start of a line.
  bool filter(std::string_view typed, std::string& out) {
    for (const char key : typed) {
      const bool escaped = std::exchange(escaped_, false);
      if (escaped && key == '.') return false;
      if (escaped && key != '~') out += '~';
      escaped_ = active_ && !escaped && at_line_start_ && key == '~';
      if (!escaped_) out += key;
      at_line_start_ = key == '\r' || key == '\n';
    }
    return true;
  }

 private:
  termios usual_{};
  bool active_;
  bool at_line_start_ = true;
  bool escaped_ = false;
};

protocol::TerminalSize own_size() {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO}) {
    if (winsize size{}; ioctl(fd, TIOCGWINSZ, &size) == 0 && size.ws_row > 0 && size.ws_col > 0)
      return {size.ws_row, size.ws_col};
  }
  return {};
}

class Session {
 public:
  Session(Client& client, std::string sandbox, std::string process)
      : client_(client), sandbox_(std::move(sandbox)), process_(std::move(process)) {}

  /// Returns the exit code.
  int run(const Signals& signals) {
    const auto show = [](std::string_view /*event*/, std::string_view data) {
      write_all(STDOUT_FILENO, data, "the output");
    };
    const auto attached = client_.submit("attach", about({{"hang_up", true}}), show);
    while (!client_.done(attached)) {
      if (typing_ != 0 && client_.done(typing_)) client_.forget(std::exchange(typing_, 0));
      if (typing_ == 0) send_keys();
      const bool wants_keys = !input_ended_ && unsent_.size() < kMostUnsent;
      std::array<pollfd, 2> watched{{{signals.fd(), POLLIN, 0},
                                     {wants_keys     ? STDIN_FILENO
                                      : typing_ == 0 ? reminder_.get()
                                                     : -1,
                                      POLLIN, 0}}};
      client_.step(watched);
      const int signal = watched[0].revents != 0 ? signals.take() : 0;
      if (signal == SIGWINCH) {
        client_.forget(client_.submit("resize", about(protocol::to_map(own_size()))));
      } else if (signal != 0) {
        return 128 + signal;
      }
      if (watched[1].revents != 0 && !read_keys()) return 128 + SIGHUP;
    }
    return static_cast<int>(std::min<uint64_t>(client_.wait(attached)["exit_code"].number(), 255));
  }

 private:
  static constexpr size_t kMostUnsent = 64 * kKiB;

  Map about(Map fields) const {
    fields.emplace_back("sandbox", sandbox_);
    fields.emplace_back("process", process_);
    return fields;
  }

  bool read_keys() {
    if (uint64_t ticks = 0; input_ended_) {
      end_sent_ = read(reminder_.get(), &ticks, sizeof ticks) <= 0;
      return true;
    }
    std::array<char, 4096> typed{};
    const ssize_t got = read(STDIN_FILENO, typed.data(), typed.size());
    if (got < 0 && (errno == EINTR || errno == EAGAIN)) return true;
    input_ended_ = got <= 0;
    if (input_ended_) {
      constexpr itimerspec kOften{{0, 250'000'000}, {0, 250'000'000}};
      reminder_ = Fd(check(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC), "cannot make a timer"));
      timerfd_settime(reminder_.get(), 0, &kOften, nullptr);
      return true;
    }
    in_line_ = typed.at(got - 1) != '\n';
    return keys_.filter({typed.data(), static_cast<size_t>(got)}, unsent_);
  }

  void send_keys() {
    const bool last = input_ended_ && !std::exchange(end_sent_, true);
    if (last && std::exchange(in_line_, false)) unsent_ += '\n';  // the end of input counts only at the start of a line
    if (last || !unsent_.empty())
      typing_ = client_.submit("input", about({{"data", protocol::Bytes{std::exchange(unsent_, {})}}, {"eof", last}}));
  }

  Client& client_;
  std::string sandbox_;
  std::string process_;
  RawKeys keys_;
  std::string unsent_;
  /// On a terminal the end of input is a key, which one reader takes or a change of modes loses. So it is repeated.
  Fd reminder_;
  Client::RequestId typing_ = 0;
  bool in_line_ = false;
  bool input_ended_ = false;
  bool end_sent_ = false;
};

}  // namespace

int shell(const Options& options) {
  if (options.json) throw Failure(Code::bad_request, "a shell has no result to print; leave out --json");
  if (!options.sandbox.empty() && (options.template_name || options.checkpoint || options.workspace ||
                                   !options.network.empty() || !options.secrets.empty() || options.bandwidth)) {
    throw Failure(Code::bad_request,
                  "--template, --checkpoint, --workspace, --network, --secret and --bandwidth are for a fresh sandbox; "
                  "leave them or SANDBOX out");
  }
  protocol::OpenTerminal terminal{
      {{options.user, options.cwd}, options.argv, variables(options), duration(options.timeout, "--timeout")}};
  if (const std::string kind = environment("TERM"); !kind.empty()) terminal.env.try_emplace("TERM", kind);
  Client client = connect(options);
  const std::string sandbox =
      options.sandbox.empty() ? acquire_sandbox(client, options, {{}, {options.user}}).sandbox : options.sandbox;
  const Signals signals{SIGWINCH, SIGTERM, SIGHUP, SIGINT, SIGQUIT, SIGPIPE};
  static_cast<protocol::TerminalSize&>(terminal) = own_size();
  const std::string process = client.call("terminal", in_sandbox(sandbox, std::move(terminal)))["process"].text();
  return Session(client, sandbox, process).run(signals);
}

}  // namespace sandpool::cli
