#include "tests/support/daemon.h"

#include <fcntl.h>

#include <algorithm>
#include <filesystem>
#include <thread>

#include "core/text.h"
#include "io/process.h"

namespace sandpool::testing {
namespace {

namespace fs = std::filesystem;

}  // namespace

// The name holds what breaks careless quoting: in a shell, in QEMU's options, and by its length in a socket address.
TempFolder::TempFolder()
    : path_(fs::canonical(fs::temp_directory_path()) / "sandpool, \"tést\" of a long name-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) check(-1, "cannot make", path_);
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

bool eventually(const std::function<bool()>& condition, Millis limit) {
  for (const TimePoint deadline = Clock::now() + limit; !condition(); std::this_thread::sleep_for(Millis(10))) {
    if (Clock::now() > deadline) return false;
  }
  return true;
}

std::vector<std::string> names_in(const std::string& folder) {
  std::set<std::string> names;
  std::error_code missing;
  for (const auto& entry : fs::directory_iterator(folder, missing)) names.insert(entry.path().filename());
  return {names.begin(), names.end()};
}

std::vector<pid_t> helpers_under(pid_t supervisor, const std::string& name) {
  std::vector<pid_t> found = io::family_of(supervisor);
  std::erase_if(found, [&](pid_t pid) { return io::text_or_nothing(cat("/proc/", pid, "/comm")) != name + "\n"; });
  return found;
}

std::string backend_under_test() {
  const std::string name = environment("SANDPOOL_TEST_BACKEND");
  return name.empty() ? "auto" : name;
}

bool forks_under_test() { return environment("SANDPOOL_TEST_FORKS") != "0"; }

Daemon::Daemon(const std::string& config, std::vector<std::string> options) : options_(std::move(options)) {
  configure(config);
  start();
}

void Daemon::configure(const std::string& config) const {
  const bool has_limit =
      config.find("limits.memory") != std::string::npos || config.find("limits =") != std::string::npos;
  write_text(folder_ / "config.toml",
             cat(has_limit ? "" : "limits.memory = '64GiB'",  // so that small hosts do the same
                 forks_under_test() ? "\n\n" : "\nfork_server.enabled = false\n", config));
}

void Daemon::start() {
  const Fd log_file = open_file(folder_ / "log", O_WRONLY | O_CREAT | O_APPEND);
  io::Invocation invocation{.argv = {program_path("sandpoold"), "--config", folder_ / "config.toml", "--socket",
                                     socket(), "--state-dir", folder_ / "state", "--backend", backend_under_test()},
                            .env = io::inherited_environment(),
                            .fds = {-1, log_file.get(), log_file.get()}};
  invocation.argv.insert(invocation.argv.end(), options_.begin(), options_.end());
  io::Child& child = child_.emplace(invocation);
  const bool listening = eventually([&] {
    if (child.ended()) throw Failure(Code::unavailable, "sandpoold ended: " + log());
    try {
      // The socket of a daemon that was killed takes connections for a moment longer, and answers none.
      return !connect().call("ping").is_nil();
    } catch (const Failure&) {
      return false;
    }
  });
  if (!listening) throw Failure(Code::timeout, "sandpoold does not listen: " + log());
}

int Daemon::stop(int signal) {
  child_.value().signal(signal);
  return wait_for_exit();
}

int Daemon::wait_for_exit() {
  if (!eventually([&] { return child_.value().ended(); }))
    throw Failure(Code::timeout, "sandpoold does not end: " + log());
  const int code = child_.value().wait();
  child_.reset();
  return code;
}

Client Daemon::connect() const {
  Client client(socket());
  client.set_timeout(std::chrono::minutes(2));
  return client;
}

uint64_t Daemon::count(std::string_view field) const {
  return connect().call("stats")["pools"].items().at(0)[field].number();
}

bool Daemon::settle(uint64_t leased) const {
  Client client = connect();
  return eventually([&] {
    const protocol::Value stats = client.call("stats");
    for (const protocol::Value& pool : stats["pools"].items()) {
      if (pool["state"].text() != "asleep" && (pool["state"].text() != "ready" || pool["warm"] != pool["warm_target"]))
        return false;
      if (pool["leased"].number() != leased) return false;
      for (const char* field : {"starting", "stopping", "waiting"}) {
        if (pool[field].number() != 0) return false;
      }
    }
    return true;
  });
}

uint64_t Daemon::peak_memory() const {
  const std::string status = read_text(cat("/proc/", pid(), "/status"));
  return std::stoull(status.substr(status.find("VmHWM:") + 6)) * kKiB;
}

std::vector<pid_t> Daemon::machines() const {
  std::vector<pid_t> found;
  for (const std::string& name : names_in("/proc")) {
    if (std::isdigit(name[0]) == 0) continue;
    const auto target = [&](std::string_view link) {
      std::error_code gone;
      return fs::read_symlink(cat("/proc/", name, "/", link), gone).string();
    };
    const auto is_its_disk = [&](const std::string& fd) {
      const std::string file = target("fd/" + fd);
      return file.starts_with(folder_ / "") && file.ends_with("/scratch");
    };
    if (target("cwd").starts_with(folder_ / "") ||
        (io::text_or_nothing(cat("/proc/", name, "/comm")).starts_with("qemu") &&
         std::ranges::any_of(names_in(cat("/proc/", name, "/fd")), is_its_disk)))
      found.push_back(std::stoi(name));
  }
  return found;
}

}  // namespace sandpool::testing
