#include "guest/commands/sudo.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "core/paths.h"
#include "core/text.h"
#include "guest/commands/process.h"
#include "guest/scripts.h"

namespace sandpool::guest {
namespace {

constexpr const char* kSudoRule = "/etc/sudoers.d/sandpool";
constexpr const char* kSudoStandIn = "/run/sandpool/sudo";
/// Only the account `user` can enter this folder.
constexpr const char* kSudoerFolder = "/run/sandpool/sudoer";
constexpr size_t kLargestSudoRequest = 2 * kMiB;

protocol::NewProcess read_sudo_request(const Fd& file) {
  std::string buffer(std::min(size_of(file), kLargestSudoRequest), '\0');
  const std::vector<std::string_view> fields = split(read_at(file, 0, buffer, "sudo's request"), '\0');
  protocol::NewProcess command;
  command.cwd = fields.at(0);
  size_t at = 1;
  for (; !fields.at(at).empty(); ++at) {
    const size_t equals = fields[at].find('=');
    command.env.emplace(fields[at].substr(0, equals), fields[at].substr(equals + 1));
  }
  command.argv.assign(fields.begin() + static_cast<ptrdiff_t>(at) + 1, fields.end());
  return command;
}

/// The command is killed when its caller goes, as that does at a timeout.
class SudoCaller final : Process::Observer {
 public:
  SudoCaller(Fd connection, ProcessTable& process_table)
      : process_table_(process_table), connection_(std::move(connection), [this] { on_readable(); }) {
    connection_.want(true, false);
  }

  static inline std::list<SudoCaller> all;

 private:
  void on_readable() {
    try {
      if (process_ || access(kSudoRule, F_OK) != 0) return leave();
      std::array<int, 4> numbers{};
      alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof numbers)> control{};
      char ignored = 0;
      iovec data{&ignored, 1};
      msghdr message{.msg_iov = &data, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = control.size()};
      const cmsghdr* sent =
          recvmsg(connection_.fd(), &message, MSG_CMSG_CLOEXEC) > 0 ? CMSG_FIRSTHDR(&message) : nullptr;
      if (sent == nullptr || sent->cmsg_len != CMSG_LEN(sizeof numbers)) return leave();
      std::memcpy(numbers.data(), CMSG_DATA(sent), sizeof numbers);
      const std::array<Fd, 4> owned{Fd(numbers[0]), Fd(numbers[1]), Fd(numbers[2]), Fd(numbers[3])};
      process_.reset(new Process(process_table_, read_sudo_request(owned[3]), *this,
                                 {.standard = std::array{numbers[0], numbers[1], numbers[2]}}));
    } catch (const std::exception&) {
      leave();
    }
  }

  void leave() {
    connection_.want(false, false);
    defer([self = this] { all.remove_if([self](const SudoCaller& one) { return &one == self; }); });
  }

  bool wants_output() const override { return true; }
  void on_output(std::string_view /*stream*/, std::string_view /*data*/) override {}
  void on_input_taken(size_t /*bytes*/) override {}

  void on_exit(const protocol::ExitStatus& status) override {
    const auto code = static_cast<char>(status.exit_code);
    send(connection_.fd(), &code, 1, MSG_NOSIGNAL);
    leave();
  }

  ProcessTable& process_table_;
  Poll connection_;
  std::unique_ptr<Process> process_;
};

}  // namespace

void serve_sudo(ProcessTable& process_table) {
  const std::string account = "user:x:1000:";
  if (access(kSudoRule, F_OK) != 0 || read_text("/etc/passwd").find("\n" + account) == std::string::npos) return;
  make_folders(kSudoerFolder, 0700);
  check(chown(kSudoerFolder, 1000, 0), "cannot serve sudo");
  Fd listener(check(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "cannot serve sudo"));
  sockaddr_un address{AF_UNIX};
  cat(kSudoerFolder, "/socket").copy(address.sun_path, sizeof address.sun_path - 1);
  check(bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "cannot serve sudo");
  check(chown(address.sun_path, 1000, 0) < 0 ? -1 : listen(listener.get(), SOMAXCONN), "cannot serve sudo");
  const int number = listener.get();
  static Poll callers(std::move(listener), [number, &process_table] {
    if (Fd caller(accept4(number, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)); caller)
      SudoCaller::all.emplace_back(std::move(caller), process_table);
  });
  callers.want(true, false);
  write_text(kSudoStandIn, kSudoScript, 0755);
  std::ignore = symlink(kSudoStandIn, "/usr/local/bin/sudo");  // a disk that is booted again has it
}

}  // namespace sandpool::guest
